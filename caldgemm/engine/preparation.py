"""Building, planning and allocating for one call.

Each is a straight line that raises StalePlanError if it changes the facts: a device fails, a
budget shrinks, or a kernel gets its rates. `retrying` then starts the attempt again.

Set-up that the call would not win back is left to the background, and it plans with what is ready.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from caldgemm.cpu import copiers
from caldgemm.engine import set_up
from caldgemm.engine.adaptive_planner import AdaptivePlanner, shape_of
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.device_set import DeviceSet
from caldgemm.engine.patience import Patience
from caldgemm.engine.sampling import defies_emulation
from caldgemm.engine.set_up import EMULATION, SOLVERS, SetUp, Step
from caldgemm.errors import ConfigError, DeviceError, OutOfDeviceMemoryError, drop_locals
from caldgemm.execution.device_state import DeviceState, RunResources
from caldgemm.execution.kept import KeptArray
from caldgemm.execution.problem import Problem
from caldgemm.execution.tile_queue import RejectedStepError
from caldgemm.execution.watch import current_watch
from caldgemm.planning.facts import DeviceFacts, Shape
from caldgemm.planning.on_card import CardWork
from caldgemm.planning.plan import Plan, Workspace
from caldgemm.planning.resident import ResidentPlan
from caldgemm.planning.solvers import SolverPlan, System

T = TypeVar("T")
P = TypeVar("P", bound=ResidentPlan)

# The devices that a plan uses, in the order of its workers, and what each has made ready.
ReadyDevices = dict[DeviceState, RunResources]

# A product waits for the devices if BLAS would get through less than this share of it meanwhile.
_SLIGHT_SHARE = 0.25
_CARD_GAIN = 0.5  # the share of a library's time that we hope to save, before anything is measured


class StalePlanError(Exception):
    pass


def retrying(attempt: Callable[[], T]) -> T:
    """Repeat an attempt until the facts hold still. Every change uses something up, so they do."""
    while True:
        with suppress(StalePlanError):
            return attempt()


class Preparation:
    """With a `card`, it knows only the device that CUDA gives that number.

    The set-up that it has put off starts when its `with` block ends, so that a short call is not
    slowed by what comes too late for it.
    """

    def __init__(
        self,
        device_set: DeviceSet,
        planner: AdaptivePlanner,
        background: SetUp,
        log: CallLog,
        may_use_blas: bool,
        card: int | None = None,
    ) -> None:
        self._device_set, self._planner, self._log = device_set, planner, log
        self._may_use_blas, self._card = may_use_blas, card
        self.patience = Patience(device_set, background, log)
        self._was_rejected = False
        self.may_keep = True  # until the call needs the kept arrays' memory

    def __enter__(self) -> "Preparation":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.patience.start_put_off()

    def plan_meanwhile(self, problem: Problem) -> Plan | None:
        """Plan for BLAS to work until the devices are ready, if the call is not to wait."""
        planner, patience = self._planner, self.patience
        if planner.is_small(problem.flops) or patience.has_devices(
            lambda: _SLIGHT_SHARE * planner.seconds_on_host(shape_of(problem))
        ):
            return None
        shape = shape_of(problem)
        plan = planner.plan_meanwhile(shape, is_setting_up=False)
        if plan.tiles > 1:  # to hand some over
            patience.start_put_off()
        return planner.plan_meanwhile(shape, is_setting_up=True) if patience.is_setting_up else plan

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
        if not self.patience.has_devices(partial(planner.seconds_on_host, shape)):
            return planner.plan(shape, [], profile)
        devices = self.build(shape.flops)
        measured = self._measure_host(shape, devices)
        if self._was_rejected:
            shape = replace(shape, was_rejected=True)

        def attempt(some: list[DeviceFacts]) -> Plan:
            return planner.plan(shape, some, self._device_set.profile, devices_only)

        plan_on = partial(self._with_room, attempt)

        plan = plan_on(devices)
        if data is not None and plan.emulates and any(one.emulating for one in devices):
            first = data.matrices(0, 1)
            if defies_emulation(first.a, first.b):
                shape = replace(shape, defies_emulation=True)
                plan = plan_on(devices)
        names = [one.name for one in plan.workers if one.device and one.device.emulates]
        if unready := self._unready_emulators(names, measured):
            native = plan_on(_without_emulation(devices))
            self._set_up_emulators(unready, measured, native.seconds - plan.seconds)
            return native
        return plan

    def plan_solver(self, system: System) -> SolverPlan | None:
        planner = self._planner
        if planner.is_small(system.flops):
            return None
        on_host = partial(planner.seconds_on_host, system)
        if not self.patience.has_devices(on_host, SOLVERS):
            self.patience.put_off(SOLVERS, partial(self._build_in_place, system))
            return None
        devices = self.build(system.flops)
        self._measure_host(system, devices)
        plan_on = partial(planner.plan_solver, system)
        return self._plan_resident(system, devices, plan_on, lambda plan: on_host())

    def plan_on_card(self, work: CardWork) -> ResidentPlan | None:
        assert self._card is not None
        in_library = partial(self._planner.seconds_on_card, work, self._card)
        if not self.patience.has_devices(lambda: _CARD_GAIN * in_library(None), EMULATION, SOLVERS):
            return None
        if not (self._healthy() or self._log.lost):
            self._log.notes.append(f"card {self._card} is not among this engine's CUDA devices")
        devices = self.build(work.flops)
        plan_on = partial(self._planner.plan_on_card, work, self._card)
        return self._plan_resident(work, devices, plan_on, lambda it: in_library(it.native_flops))

    def allocate_resident(self, plan: ResidentPlan) -> tuple[DeviceState, RunResources]:
        state = self._named(plan.device.name)
        if state.built_in_place_kernels is None:
            with self.guarding(state, state.budget_bytes):
                state.feeder.call(state.in_place_kernels)
            set_up.note_taken(SOLVERS)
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
            error.__traceback__ = None  # on Python 3.12 it leads to contextlib, and from there back
            raise StalePlanError from None

    def take_failure(
        self, state: DeviceState, error: DeviceError, wanted_bytes: int, is_optional: bool = False
    ) -> None:
        """Halve the device's budget after a shortage. A fault drops it from the call."""
        drop_locals(error)
        if isinstance(error, RejectedStepError):
            self._was_rejected = True
            self._log.notes.append(f"the product was planned again, since {error}")
        elif isinstance(error, OutOfDeviceMemoryError) and (
            budget := state.shrink(wanted_bytes + state.kept_bytes)
        ):
            # Emulation and kept arrays take any room there is: a full card is no fault.
            record = self._log.notes.append if is_optional else self._log.add_warning
            record(f"{state.name} ran out of memory, so it gets {budget} bytes")
        else:
            self._lose(state, error)

    def _with_room(
        self, plan_on: Callable[[list[DeviceFacts]], T], devices: list[DeviceFacts]
    ) -> T:
        """Plan. If nothing fits, drop the kept arrays, or else a device that is out of memory."""
        try:
            return plan_on(devices)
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
                # What the full budgets would not cure either is no fault of the device's.
                pairs = zip(devices, budgets, strict=True)
                plan_on([_with_budget(one, state.full_budget_bytes) for one, state in pairs])
                self._lose(short[0], DeviceError(f"it is out of memory: {error}"))
            else:
                raise
            raise StalePlanError from None

    def _measure_host(self, work: Shape | System, devices: Sequence[DeviceFacts]) -> bool:
        """Measure the host if that is due, and tell whether the work is planned on measurements."""
        planner = self._planner
        if measured := bool(devices) and planner.wants_measured_rates(work.flops, len(devices)):
            planner.measure_host(
                math.inf if self.patience.must_wait() else planner.seconds_on_host(work)
            )
        return measured

    def _plan_resident(
        self,
        work: CardWork,
        devices: list[DeviceFacts],
        plan_on: Callable[[list[DeviceFacts]], P | None],
        seconds_elsewhere: Callable[[P], float],
    ) -> P | None:
        if (best := self._with_room(plan_on, devices)) is None:
            return None
        measured = self._planner.wants_measured_rates(work.flops, len(devices))
        unready = self._unready_emulators([best.device.name] * best.emulates, measured)
        plan = self._with_room(plan_on, _without_emulation(devices)) if unready else best
        lacks_kernels = self._named((plan or best).device.name).built_in_place_kernels is None
        if unready and plan is not None:
            self._set_up_emulators(unready, measured, plan.seconds - best.seconds)
        elif unready:
            gain = seconds_elsewhere(best) - best.seconds
            self._set_up_emulators(unready, measured, gain, *[SOLVERS] * lacks_kernels)
        if lacks_kernels and not (
            plan
            and self.patience.waits_for(lambda: seconds_elsewhere(plan) - plan.seconds, SOLVERS)
        ):
            self.patience.put_off(SOLVERS, partial(self._build_in_place, work))
            return None
        if plan is not None and len(devices) > 1:
            self._log.notes.append(
                f"a solver uses one device, and the fastest is {plan.device.name}"
            )
        return plan

    def _build_in_place(self, work: CardWork) -> None:
        for state in self._device_set.states():
            state.in_place_kernels(work.rows if isinstance(work, System) else 0)
            set_up.note_taken(SOLVERS)

    def _unready_emulators(self, names: Sequence[str], measured: bool) -> list[DeviceState]:
        emulators = self._device_set.emulators
        self._log.notes += [one.failure for one in emulators.values() if one.failure]
        return [
            one for one in emulators if one.name in names and not emulators[one].is_ready(measured)
        ]

    def _set_up_emulators(
        self, states: Sequence[DeviceState], measured: bool, seconds_to_win: float, *later: Step
    ) -> None:
        """Build and measure their kernels and start again, or else leave that to the background."""
        emulators = self._device_set.emulators
        if self.patience.waits_for(lambda: seconds_to_win, EMULATION, *later):
            with self.guarding(states[0], states[0].budget_bytes, is_optional=True):
                emulators[states[0]].prepare(measured)
            raise StalePlanError

        def prepare_beside() -> None:
            for state in states:
                emulators[state].prepare_beside()

        self.patience.put_off(EMULATION, prepare_beside)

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


def _without_emulation(devices: Sequence[DeviceFacts]) -> list[DeviceFacts]:
    return [replace(device, emulating=None) for device in devices]


def _with_budget(device: DeviceFacts, budget_bytes: int) -> DeviceFacts:
    emulating = device.emulating and _with_budget(device.emulating, budget_bytes)
    return replace(device, budget_bytes=budget_bytes, emulating=emulating)
