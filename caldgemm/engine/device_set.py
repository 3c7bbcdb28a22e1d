"""An engine's devices."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from caldgemm.arrays import Matrix
from caldgemm.backends.loading import named_drivers
from caldgemm.backends.selection import (
    chosen_devices,
    default_backend,
    default_filter,
    names_devices,
)
from caldgemm.config import Config, may_emulate, needs_device
from caldgemm.cpu import copiers
from caldgemm.engine import calibration, set_up
from caldgemm.engine.emulator import Emulator
from caldgemm.engine.kept_blocks import KEPT_BLOCKS
from caldgemm.engine.profiles import Profile, load_profile
from caldgemm.execution.device_state import DeviceState
from caldgemm.execution.kept import KeptArray
from caldgemm.execution.problem import Operands
from caldgemm.interfaces.kernel import BuiltinPlugin, Plugin, StackingKernel
from caldgemm.planning import corrections
from caldgemm.planning.facts import DeviceFacts, DeviceRates
from caldgemm.planning.plan import DevicePlan
from caldgemm.planning.planner import WORTHWHILE_SHARE
from caldgemm.report import WorkerReport
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock

T = TypeVar("T")

# A device that fails this many calls in a row is not asked again.
_FAILURES_TO_RETIRE = 3


class Internals(NamedTuple):
    """Settings that only the package's own engines have."""

    profile: Profile | None = None  # replaces every device's stored one
    is_implicit: bool = False  # the program cannot close it, so it holds on to little
    always_waits: bool = False  # for its set-up, since its calls are timed


class DeviceSet:
    """The devices that an engine opens and describes to the planner, and their health."""

    def __init__(self, config: Config, internals: Internals) -> None:
        self._config, self._internals = config, internals
        self.emulators: dict[DeviceState, Emulator] = {}
        self._opening = SignalSafeLock()
        self._states: list[DeviceState] | None = None
        self._is_named = self._is_closed = False
        self.profile = Profile()  # the first device's

    @property
    def is_measuring(self) -> bool:
        """Whether an emulating kernel has a device to itself."""
        return any(one.is_measuring for one in list(self.emulators.values()))

    def is_ready(self) -> bool:
        """Tell whether a call would find every device open, built, measured and free to use."""
        if self._states is None or self.is_measuring:
            return False
        return all(one.built_kernel and not _needs_rates(one) for one in self.states())

    def must_be_awaited(self) -> bool:
        """Open the devices on this thread, if that can raise or warn. Tell if one is a CPU.

        Whoever names an OpenCL CPU device wants to see it run.
        """
        config = self._config
        is_named = config.devices is not None or default_filter() is not None or named_drivers()
        if is_named or RUNTIME.drivers_lost or (config.backend or default_backend()) == "cuda":
            return any(state.device.type == "cpu" for state in self.states())
        return False

    def prepare_beside(self) -> None:
        """Make the devices ready, with the feeders left idle while the kernels compile."""
        for state in self.states():
            RUNTIME.without_fork(state.kernel)
            RUNTIME.without_fork(copiers.compiled)
            self.facts(state, measured=True)

    def states(self) -> list[DeviceState]:
        """Return the devices that are still in use. The first call opens them."""
        with self._opening:
            if self._states is None:
                self._states = RUNTIME.without_fork(self._open)
                if self._is_closed:  # meanwhile, so none of them has a thread yet
                    self._states = []
        if needs_device(self._config):
            return self._states
        working = (one for one in self._states if not one.device.is_lost)
        return [one for one in working if one.failures < _FAILURES_TO_RETIRE]

    def facts(self, state: DeviceState, measured: bool) -> DeviceFacts:
        """Describe a device. Build its kernel and calibrate, the first time either is needed."""
        state.look_for_free_memory()
        device, budget = state.device, state.budget_bytes
        kernel = state.built_kernel or _load_on_feeder(state, state.kernel)
        if state.measured_rates and self._config.plugin is None:
            record = calibration.device_record(device, kernel.facts)
            state.measured_rates = calibration.recalled(record, DeviceRates)  # they may expire
        if measured and _needs_rates(state):
            state.measured_rates = _load_on_feeder(state, partial(self._calibrate, state, budget))
            set_up.note_taken(set_up.DEVICES)
        rates = state.measured_rates if measured else None
        native = DeviceFacts(
            name=state.name,
            kernel=kernel.facts,
            rates=rates or calibration.nominal_device_rates(device, kernel),
            budget_bytes=budget,
            max_allocation_bytes=device.max_allocation_bytes,
            max_matrix_bytes=device.max_matrix_bytes,
            compute_units=device.compute_units,
            is_cpu=device.type == "cpu",
            shares_host_memory=device.shares_host_memory,
            groups_matrices=isinstance(kernel, StackingKernel),
            is_named=self._is_named,
            is_measured=rates is not None,
        )
        emulator = self.emulators.get(state)
        if emulator is None or (emulating := emulator.facts(native, measured)) is None:
            return native
        if self._config.emulation:
            return emulating
        is_faster = emulating.rates.kernel_flops > native.rates.kernel_flops
        return replace(native, emulating=emulating) if is_faster else native

    def correct(self, state: DeviceState, plan: DevicePlan, seen: WorkerReport) -> None:
        """Raise the measured rates that a run has beaten."""
        if not (plan.facts.is_measured and (rates := state.measured_rates)):
            return
        emulator = self.emulators.get(state)
        if emulator and plan.emulates:
            emulator.correct(plan, seen)
        if (proven := corrections.device_rates(rates, seen)) == rates:
            return
        state.measured_rates = proven
        if self._config.plugin is None:
            calibration.correct(
                calibration.device_record(state.device, state.kernel().facts), proven
            )
        if emulator and not plan.emulates and proven.kernel_flops > rates.kernel_flops:
            emulator.forget_rates()  # they may be as far off, and no run would ever show it

    def pins_of(self, *arrays: Matrix) -> list[object]:
        """Return the pin that every GPU that matters can copy each array through, or None."""
        gpus = [state for state in self.states() if state.device.type != "cpu"]
        if len(gpus) > 1 and not self._is_named:  # the planner would leave out the slowest
            rates = {one: one.measured_rates.kernel_flops for one in gpus if one.measured_rates}
            least = WORTHWHILE_SHARE * max(rates.values(), default=0.0)
            gpus = [state for state in gpus if rates.get(state, least) >= least]
        found = [[state.device.pin_covering(array) for state in gpus] for array in arrays]
        return [pins[0] if pins and all(pins) else None for pins in found]

    def release(self, arrays: Sequence[KeptArray]) -> None:
        for kept in arrays:
            kept.is_released = True
        for state in self._states or []:
            state.drop_kept(arrays)

    def kept_arrays(self, operands: Operands) -> dict[str, KeptArray]:
        """Return the kept array that holds each operand, by the operand's side."""
        sides = ("a", operands.a), ("b", operands.b)
        found = {side: kept for side, one in sides if (kept := KEPT_BLOCKS.holding(one, self))}
        for kept in set(found.values()):
            kept.look_for_changes()
        return found

    def give_back_memory(self) -> None:
        """After a call of an engine that the program cannot close, free what is large."""
        for state in self._states or [] if self._internals.is_implicit else []:
            state.free_large_buffers()

    def kept_share(self, kept: KeptArray | None) -> float:
        """Return the share of a kept array that every device holds, or has room for."""
        if kept is None:
            return 0.0
        return min((state.kept_rows(kept) for state in self.states()), default=0) / len(kept.rows)

    def close(self) -> None:
        self._is_closed = True
        for state in self._states or []:
            state.close()
        self._states = []

    def _open(self) -> list[DeviceState]:
        if not (devices := chosen_devices(self._config)):
            return []
        from caldgemm.families import ozaki
        from caldgemm.families.defaults import Builtin

        config, self._is_named = self._config, names_devices(self._config)
        plugins: list[Plugin]
        if isinstance(config.plugin, BuiltinPlugin):
            plugins = [config.plugin] * len(devices)
        elif config.plugin is not None:
            from caldgemm.plugins.loading import load_plugin  # which needs pyopencl

            plugins = [load_plugin(config.plugin)] * len(devices)
        else:
            distinct = {device.key: device for device in devices}
            given = self._internals.profile
            tuned = {key: given or load_profile(one) for key, one in distinct.items()}
            plugins = [Builtin(tuned[device.key].kernel) for device in devices]
            self.profile = tuned[devices[0].key]
        counts = Counter(device.name for device in devices)
        names = [
            f"{device.name} #{position}" if counts[device.name] > 1 else device.name
            for position, device in enumerate(devices)
        ]
        states = [
            DeviceState(device, name, devices, config, plugin)
            for device, name, plugin in zip(devices, names, plugins, strict=True)
        ]
        for state in states:
            if may_emulate(config):
                self.emulators[state] = Emulator(state, ozaki.candidates(state.device))
            state.free_when_idle(own_buffers_too=self._internals.is_implicit)
        return states

    def _calibrate(self, state: DeviceState, budget_bytes: int) -> DeviceRates:
        measure = partial(
            calibration.measure_device, state.link(), state.kernel(), state.pinned, budget_bytes
        )
        if self._config.plugin is not None:
            return measure()  # its author may change it between any two runs
        record = calibration.device_record(state.device, state.kernel().facts)
        return calibration.remembered(record, DeviceRates, measure)


def _needs_rates(state: DeviceState) -> bool:
    return not state.measured_rates and state.budget_bytes >= calibration.LEAST_BUDGET_BYTES


def _load_on_feeder(state: DeviceState, function: Callable[[], T]) -> T:
    """Run a step of a device's first use, in which NumPy and pyopencl import more modules."""
    return state.feeder.call(partial(RUNTIME.without_fork, function))
