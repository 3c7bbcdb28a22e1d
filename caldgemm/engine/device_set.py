"""An engine's devices: opening them, describing them to the planner, and tracking their health."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from caldgemm.backends.discovery import chosen_devices
from caldgemm.config import Config, needs_device
from caldgemm.engine.engine import calibration
from caldgemm.engine.profiles import Profile, load_profile
from caldgemm.interfaces.kernel import KernelFacts, Plugin
from caldgemm.planning.facts import DeviceFacts, DeviceRates

if TYPE_CHECKING:
    from caldgemm.arrays import Matrix
    from caldgemm.backends.opencl.devices import Device
    from caldgemm.backends.opencl.pinning import Pin
    from caldgemm.execution.device_state import DeviceState

# A device that fails this many calls in a row is not asked again.
_FAILURES_TO_RETIRE = 3
# Whoever took the device's memory may give it back, so a shrunken budget does not last.
_SHORTAGE_SECONDS = 60.0


class DeviceSet:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._opening = threading.Lock()
        self._states: list[DeviceState] | None = None
        self.profile = Profile()  # the first device's
        self._kernels: dict[DeviceState, KernelFacts] = {}
        self._measured: dict[DeviceState, DeviceRates] = {}
        self._shortages: dict[DeviceState, tuple[int, float]] = {}
        self._failures: Counter[DeviceState] = Counter()

    def states(self) -> list[DeviceState]:
        """Those that are still worth asking. The first call opens them."""
        with self._opening:
            if self._states is None:
                devices = chosen_devices(self._config)
                self._states = self._open(devices) if devices else []
        if needs_device(self._config):
            return self._states
        return [one for one in self._states if self._failures[one] < _FAILURES_TO_RETIRE]

    def facts(self, state: DeviceState, measured: bool) -> DeviceFacts:
        """Builds the kernel and calibrates, the first time that either is needed."""
        device, budget = state.device, self.budget_bytes(state)
        if state not in self._kernels:
            self._kernels[state] = state.call(lambda: state.kernel().facts)
        kernel = self._kernels[state]
        if measured and state not in self._measured and budget >= calibration.LEAST_BUDGET_BYTES:
            self._measured[state] = state.call(partial(self._calibrate, state, budget))
        rates = self._measured.get(state) if measured else None
        return DeviceFacts(
            name=state.name,
            kernel=kernel,
            rates=rates or calibration.nominal_device_rates(device, kernel),
            budget_bytes=budget,
            max_allocation_bytes=device.max_allocation_bytes,
            compute_units=device.compute_units,
            is_cpu=device.type == "cpu",
            shares_host_memory=device.shares_host_memory,
        )

    def pin_of(self, array: Matrix) -> Pin | None:
        """The pin that every GPU here can copy this array through."""
        gpus = [state.device for state in self.states() if state.device.type != "cpu"]
        if not gpus:
            return None
        from caldgemm.backends.opencl.pinning import pin_covering

        pins = [pin_covering(array, device) for device in gpus]
        return pins[0] if all(pins) else None

    def budget_bytes(self, state: DeviceState) -> int:
        budget, until = self._shortages.get(state, (0, 0.0))
        return budget if time.monotonic() < until else state.budget_bytes

    def shrink(self, state: DeviceState, failed_bytes: int) -> int:
        budget = min(failed_bytes, self.budget_bytes(state)) // 2
        self._shortages[state] = budget, time.monotonic() + _SHORTAGE_SECONDS
        state.reset()
        return budget

    def record_failure(self, state: DeviceState) -> None:
        self._failures[state] += 1
        self._shortages.pop(state, None)
        state.reset()

    def record_success(self, state: DeviceState) -> None:
        self._failures[state] = 0

    def close(self, timeout: float | None = None) -> None:
        with self._opening:
            states, self._states = self._states or [], []
        for state in states:
            state.close(timeout)

    def _open(self, devices: Sequence[Device]) -> list[DeviceState]:
        from caldgemm.execution.device_state import DeviceState
        from caldgemm.families.defaults import Builtin
        from caldgemm.plugins.loading import load_plugin

        config = self._config
        plugins: list[Plugin]
        if config.plugin is not None:
            plugins = [load_plugin(config.plugin)] * len(devices)
        else:
            distinct = {device.key: device for device in devices}
            tuned = {key: load_profile(device) for key, device in distinct.items()}
            plugins = [Builtin(tuned[device.key].kernel) for device in devices]
            self.profile = tuned[devices[0].key]
        counts = Counter(device.name for device in devices)
        names = [
            f"{device.name} #{position}" if counts[device.name] > 1 else device.name
            for position, device in enumerate(devices)
        ]
        return [
            DeviceState(device, name, devices, config, plugin)
            for device, name, plugin in zip(devices, names, plugins, strict=True)
        ]

    def _calibrate(self, state: DeviceState, budget_bytes: int) -> DeviceRates:
        measure = partial(calibration.measure_device, state.link(), state.pinned, budget_bytes)
        if self._config.plugin is not None:
            return measure()  # its author may change it between any two runs
        record = calibration.device_record(state.device, state.kernel().facts)
        return calibration.remembered(record, DeviceRates, measure)
