"""This module gets devices ready for one call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from caldgemm.cpu import copiers
from caldgemm.engine.adaptive_planner import AdaptivePlanner
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.device_set import DeviceSet
from caldgemm.engine.sampling import defies_emulation
from caldgemm.errors import ConfigError, DeviceError, OutOfDeviceMemoryError
from caldgemm.execution.device_state import DeviceState
from caldgemm.execution.kept import KeptArray
from caldgemm.execution.problem import Operands
from caldgemm.execution.resources import RunResources
from caldgemm.execution.watch import current_watch
from caldgemm.planning.facts import DeviceFacts, Shape
from caldgemm.planning.plan import Plan
from caldgemm.system.lifecycle import RUNTIME

# The devices that a plan uses, in the order of its workers, and what each has made ready.
ReadyDevices = dict[DeviceState, RunResources]


class Preparation:
    """A preparation builds, plans and allocates for one call, without the devices that fail."""

    def __init__(
        self, device_set: DeviceSet, planner: AdaptivePlanner, log: CallLog, may_use_blas: bool
    ) -> None:
        self._device_set, self._planner, self._log = device_set, planner, log
        self._may_use_blas = may_use_blas
        self.kept: Sequence[KeptArray] = ()  # the arrays that `allocate` makes room for
        self.may_overlap = False  # whether the run may start while the last one is ending

    def build(self, shape: Shape | None = None) -> list[DeviceFacts]:
        """Build the kernels of the devices that work, and calibrate them if `shape` needs it."""
        states = self._healthy()
        measured = shape is not None and self._planner.wants_measured_rates(shape, len(states))
        while True:
            devices = []
            for state in states:
                with self.catching_device_errors(state, state.budget_bytes):
                    devices.append(self._device_set.facts(state, measured))
            if len(devices) == len(states):
                return devices
            states = self._healthy()

    def plan(self, shape: Shape, devices_only: bool = False, data: Operands | None = None) -> Plan:
        """Plan with the devices that work. If emulation is optional, `data` is sampled first."""
        device_set, planner = self._device_set, self._planner
        if not shape.flops or (planner.is_small(shape.flops) and not devices_only):
            return planner.plan(shape, [], device_set.profile)
        while True:
            devices = self.build(shape)
            try:
                plan = planner.plan(shape, devices, device_set.profile, devices_only)
            except ConfigError as error:
                budgets = {state: state.budget_bytes for state in self._healthy()}
                # Another call, or the end of a shortage, may have changed them since `build`.
                is_stale = list(budgets.values()) != [one.budget_bytes for one in devices]
                if is_stale or self._evicts_kept_arrays():
                    continue
                short = [one for one, budget in budgets.items() if budget < one.full_budget_bytes]
                if not short:
                    raise
                self._lose(short[0], DeviceError(f"it is out of memory: {error}"))
            else:
                emulates = any(device.emulates for device in plan.devices)
                if data is not None and emulates and any(one.emulating for one in devices):
                    defies, data = defies_emulation(data.a, data.b), None
                    if defies:
                        shape = replace(shape, defies_emulation=True)
                        continue
                if self._emulators_were_ready(plan, len(devices)):
                    return plan

    def allocate(
        self, plan: Plan, devices_only: bool = False, worst_case: bool = False
    ) -> tuple[Plan, ReadyDevices]:
        """Allocate all the memory of this plan or of a smaller one, before anything is written.

        With `worst_case`, add the buffers that it would need if the workers' shares moved.
        """
        while (ready := self._try_to_allocate(plan, worst_case)) is None:
            plan = self.plan(plan.shape, devices_only)
        return plan, ready

    @contextmanager
    def catching_device_errors(
        self, state: DeviceState, wanted_bytes: int, is_optional: bool = False
    ) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            self.take_failure(state, error, wanted_bytes, is_optional)

    def take_failure(
        self, state: DeviceState, error: DeviceError, wanted_bytes: int, is_optional: bool = False
    ) -> None:
        """Halve the device's budget after a shortage. Any other failure drops it from the call."""
        if isinstance(error, OutOfDeviceMemoryError) and (
            budget := state.shrink(wanted_bytes + state.kept_bytes)
        ):
            # Emulation, kept arrays and overlap take any room there is: a full card is no fault.
            record = self._log.notes.append if is_optional else self._log.add_warning
            record(f"{state.name} ran out of memory, so it gets {budget} bytes")
        else:
            self._lose(state, error)

    def _evicts_kept_arrays(self) -> bool:
        """Free the memory of kept arrays for a product that needs it, and say if there was any."""
        holders = [state for state in self._healthy() if state.kept]
        for state in holders:
            self.kept = ()
            state.drop_kept(state.kept)
            self._log.notes.append(f"{state.name} dropped its kept arrays, to make room")
        return bool(holders)

    def _keeps_and_fits(self, state: DeviceState, needed_bytes: int) -> bool:
        """Allocate the kept arrays' copies, and say whether the plan still fits beside them."""
        for array in self.kept:
            wanted_bytes = state.kept_rows(array) * array.row_bytes + needed_bytes
            with self.catching_device_errors(state, wanted_bytes, is_optional=True):
                state.keep(array)
                continue
            return False
        return not state.kept or needed_bytes <= state.budget_bytes

    def _emulators_were_ready(self, plan: Plan, device_count: int) -> bool:
        """Build and measure the emulating kernels that a plan uses. It is stale if any was not."""
        measured = self._planner.wants_measured_rates(plan.shape, device_count)
        emulating = {one.name for one in plan.workers if one.device and one.device.emulates}
        were_ready = True
        for state, emulator in self._device_set.emulators.items():
            if emulator.failure:
                self._log.notes.append(emulator.failure)
            if state.name in emulating and not emulator.is_ready(measured):
                were_ready = False
                with self.catching_device_errors(state, state.budget_bytes, is_optional=True):
                    state.feeder.call(partial(RUNTIME.without_fork, emulator.prepare, measured))
        return were_ready

    def _try_to_allocate(self, plan: Plan, worst_case: bool) -> ReadyDevices | None:
        watch, log = current_watch(), self._log
        timed = watch is not None and watch.timed
        states = {state.name: state for state in self._healthy()} if plan.devices else {}
        ready: ReadyDevices = {}
        for worker, device in zip(plan.workers, plan.devices, strict=False):
            if (state := states.get(worker.name)) is None:
                return None
            made, held_bytes = state.allocations, state.held_bytes
            if not self._keeps_and_fits(state, device.peak_device_bytes):
                return None
            workspace = state.workspace_for(device, self.may_overlap and not timed)
            other_bytes = held_bytes - workspace.pools.held_bytes
            wanted_bytes = device.peak_device_bytes + other_bytes
            is_optional = device.emulates or other_bytes > 0
            with self.catching_device_errors(state, wanted_bytes, is_optional):
                wanted = replace(device, slots=device.worst_case_slots) if worst_case else device
                ready[state] = state.allocate(workspace, worker, wanted, timed)
            log.allocations += state.allocations - made
            if state not in ready:
                return None
            if worker.threads and (problem := copiers.compiled().problem):
                log.notes.append(problem)
            if held_bytes and state.allocations > made:
                log.notes.append(
                    f"the pools of {state.name} grew by {state.allocations - made} buffers, "
                    f"to {state.held_bytes} bytes on it and {state.staging_bytes} for staging"
                )
        return ready

    def _healthy(self) -> list[DeviceState]:
        if not (states := self._device_set.states()):
            self._planner.note_no_devices()
        lost = self._log.lost
        states = [state for state in states if state.name not in lost]
        if lost and not states and not self._may_use_blas:
            causes = "; ".join(f"{name}: {error}" for name, error in lost.items())
            raise DeviceError(f"no device is left and use_blas is False ({causes})")
        return states

    def _lose(self, state: DeviceState, error: DeviceError) -> None:
        state.record_failure()
        self._log.lost[state.name] = str(error)
        self._log.add_warning(f"{state.name} failed, and its tiles went to the others: {error}")
