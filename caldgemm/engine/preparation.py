"""Building, planning and allocating for one call.

Each is a straight line that raises StalePlanError if it changes the facts: a device fails, a
budget shrinks, or a kernel gets its rates. `retrying` then starts the attempt again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from caldgemm.cpu import copiers
from caldgemm.engine.adaptive_planner import AdaptivePlanner
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.device_set import DeviceSet
from caldgemm.engine.sampling import defies_emulation
from caldgemm.errors import ConfigError, DeviceError, OutOfDeviceMemoryError
from caldgemm.execution.device_state import DeviceState, RunResources
from caldgemm.execution.kept import KeptArray
from caldgemm.execution.problem import Problem
from caldgemm.execution.watch import current_watch
from caldgemm.planning.facts import DeviceFacts, Shape
from caldgemm.planning.on_card import CardWork
from caldgemm.planning.plan import Plan, Workspace
from caldgemm.planning.resident import ResidentPlan
from caldgemm.planning.solvers import SolverPlan, System
from caldgemm.system.lifecycle import RUNTIME

T = TypeVar("T")
P = TypeVar("P", bound=ResidentPlan)

# The devices that a plan uses, in the order of its workers, and what each has made ready.
ReadyDevices = dict[DeviceState, RunResources]


class StalePlanError(Exception):
    pass


def retrying(attempt: Callable[[], T]) -> T:
    """Repeat an attempt until the facts hold still. Every change uses something up, so they do."""
    while True:
        with suppress(StalePlanError):
            return attempt()


class Preparation:
    """With a `card`, it knows only the device that CUDA gives that number."""

    def __init__(
        self,
        device_set: DeviceSet,
        planner: AdaptivePlanner,
        log: CallLog,
        may_use_blas: bool,
        card: int | None = None,
    ) -> None:
        self._device_set, self._planner, self._log = device_set, planner, log
        self._may_use_blas, self._card = may_use_blas, card
        self.may_keep = True  # until the call needs the kept arrays' memory

    def build(self, flops: int | None = None) -> list[DeviceFacts]:
        """Build the kernels of the devices that work, and calibrate for this much work."""
        states, devices = self._healthy(), []
        measured = flops is not None and self._planner.wants_measured_rates(flops, len(states))
        for state in states:
            with self.guarding(state, state.budget_bytes):
                devices.append(self._device_set.facts(state, measured))
        return devices

    def plan(self, shape: Shape, devices_only: bool = False, data: Problem | None = None) -> Plan:
        """Plan with the devices that work. If emulation is optional, `data` is sampled first."""
        planner, profile = self._planner, self._device_set.profile
        if not shape.flops or (planner.is_small(shape.flops) and not devices_only):
            return planner.plan(shape, [], profile)
        devices = self.build(shape.flops)
        with self._finding_room(devices):
            plan = planner.plan(shape, devices, self._device_set.profile, devices_only)
            emulates = any(device.emulates for device in plan.devices)
            if data is not None and emulates and any(one.emulating for one in devices):
                first = data.matrices(0, 1)
                if defies_emulation(first.a, first.b):
                    shape = replace(shape, defies_emulation=True)
                    plan = planner.plan(shape, devices, self._device_set.profile, devices_only)
        emulating = [one.name for one in plan.workers if one.device and one.device.emulates]
        self._build_emulators(emulating, planner.wants_measured_rates(shape.flops, len(devices)))
        return plan

    def plan_solver(self, system: System) -> SolverPlan | None:
        if self._planner.is_small(system.flops):
            return None
        return self._plan_resident(system.flops, partial(self._planner.plan_solver, system))

    def plan_on_card(self, work: CardWork) -> ResidentPlan | None:
        assert self._card is not None
        if not (self._healthy() or self._log.lost):
            self._log.notes.append(f"card {self._card} is not among this engine's CUDA devices")
        plan_on = partial(self._planner.plan_on_card, work, self._card)
        return self._plan_resident(work.flops, plan_on)

    def allocate_resident(self, plan: ResidentPlan) -> tuple[DeviceState, RunResources]:
        state = self._named(plan.device.name)
        if state.built_in_place_kernels is None:
            with self.guarding(state, state.budget_bytes):
                state.feeder.call(state.in_place_kernels)
        return state, self._allocate_on(state, plan, plan.copy_threads, kept=())

    def allocate(
        self, plan: Plan, kept: Sequence[KeptArray] = (), worst_case: bool = False
    ) -> ReadyDevices:
        """Allocate all of a plan's memory, before anything is written.

        With `worst_case`, add the buffers that it would need if the workers' shares moved.
        """
        ready: ReadyDevices = {}
        for worker, device in zip(plan.workers, plan.devices, strict=False):
            wanted = replace(device, slots=device.worst_case_slots) if worst_case else device
            state = self._named(worker.name)
            ready[state] = self._allocate_on(state, wanted, worker.threads, kept)
        return ready

    @contextmanager
    def guarding(
        self, state: DeviceState, wanted_bytes: int, is_optional: bool = False
    ) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            self.take_failure(state, error, wanted_bytes, is_optional)
            raise StalePlanError from None

    def take_failure(
        self, state: DeviceState, error: DeviceError, wanted_bytes: int, is_optional: bool = False
    ) -> None:
        """Halve the device's budget after a shortage. Any other failure drops it from the call."""
        if isinstance(error, OutOfDeviceMemoryError) and (
            budget := state.shrink(wanted_bytes + state.kept_bytes)
        ):
            # Emulation and kept arrays take any room there is: a full card is no fault.
            record = self._log.notes.append if is_optional else self._log.add_warning
            record(f"{state.name} ran out of memory, so it gets {budget} bytes")
        else:
            self._lose(state, error)

    @contextmanager
    def _finding_room(self, devices: Sequence[DeviceFacts]) -> Iterator[None]:
        """If nothing fits, drop the kept arrays, or else a device that has run out of memory."""
        try:
            yield
        except ConfigError as error:
            budgets = {state: state.budget_bytes for state in self._healthy()}
            # Another call, or the end of a shortage, may have changed them since `build`.
            if list(budgets.values()) != [one.budget_bytes for one in devices]:
                raise StalePlanError from None
            if holders := [state for state in budgets if state.kept]:
                self.may_keep = False
                for state in holders:
                    state.drop_kept(state.kept)
                    self._log.notes.append(f"{state.name} dropped its kept arrays, to make room")
            elif short := [one for one in budgets if budgets[one] < one.full_budget_bytes]:
                self._lose(short[0], DeviceError(f"it is out of memory: {error}"))
            else:
                raise
            raise StalePlanError from None

    def _plan_resident(
        self, flops: int, plan_on: Callable[[list[DeviceFacts]], P | None]
    ) -> P | None:
        devices = self.build(flops)
        with self._finding_room(devices):
            plan = plan_on(devices)
        if plan is not None and plan.emulates:
            measured = self._planner.wants_measured_rates(flops, len(devices))
            self._build_emulators([plan.device.name], measured)
        if plan is not None and len(devices) > 1:
            self._log.notes.append(
                f"a solver uses one device, and the fastest is {plan.device.name}"
            )
        return plan

    def _build_emulators(self, names: Sequence[str], measured: bool) -> None:
        """Build and measure the emulating kernels of these devices."""
        for state, emulator in self._device_set.emulators.items():
            if emulator.failure:
                self._log.notes.append(emulator.failure)
            if state.name in names and not emulator.is_ready(measured):
                with self.guarding(state, state.budget_bytes, is_optional=True):
                    state.feeder.call(partial(RUNTIME.without_fork, emulator.prepare, measured))
                raise StalePlanError

    def _allocate_on(
        self, state: DeviceState, plan: Workspace, copy_threads: int, kept: Sequence[KeptArray]
    ) -> RunResources:
        watch, log, needed_bytes = current_watch(), self._log, plan.peak_device_bytes
        made, held_bytes = state.allocations, state.held_bytes
        try:
            for array in kept:
                wanted_bytes = state.kept_rows(array) * array.row_bytes + needed_bytes
                with self.guarding(state, wanted_bytes, is_optional=True):
                    state.keep(array)
            if needed_bytes > state.budget_bytes:
                raise StalePlanError
            with self.guarding(state, needed_bytes, is_optional=plan.emulates):
                ready = state.allocate(plan, copy_threads, timed=watch is not None and watch.timed)
        finally:
            log.allocations += state.allocations - made
        if copy_threads and (problem := copiers.compiled().problem):
            log.notes.append(problem)
        if held_bytes and state.allocations > made:
            log.notes.append(
                f"the pools of {state.name} grew by {state.allocations - made} buffers, "
                f"to {state.held_bytes} bytes on it and {state.staging_bytes} for staging"
            )
        return ready

    def _named(self, name: str) -> DeviceState:
        for state in self._healthy():
            if state.name == name:
                return state
        raise StalePlanError

    def _healthy(self) -> list[DeviceState]:
        if not (states := self._device_set.states()):
            self._planner.note_no_devices()
        lost = self._log.lost
        states = [
            state
            for state in states
            if state.name not in lost and self._card in (None, state.device.card)
        ]
        if lost and not states and not self._may_use_blas:
            causes = "; ".join(f"{name}: {error}" for name, error in lost.items())
            raise DeviceError(f"no device is left and use_blas is False ({causes})")
        return states

    def _lose(self, state: DeviceState, error: DeviceError) -> None:
        state.record_failure()
        self._log.lost[state.name] = str(error)
        self._log.add_warning(f"{state.name} failed, and its tiles went to the others: {error}")
