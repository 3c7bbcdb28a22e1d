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
    from caldgemm.execution.device_state import Station

# A device that fails this many calls in a row is not asked again.
_FAILURES_TO_RETIRE = 3
# Whoever took the device's memory may give it back, so a shrunken budget does not last.
_SHORTAGE_SECONDS = 60.0


class Fleet:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._opening = threading.Lock()
        self._stations: list[Station] | None = None
        self.profile = Profile()  # the first device's
        self._kernels: dict[Station, KernelFacts] = {}
        self._measured: dict[Station, DeviceRates] = {}
        self._shortages: dict[Station, tuple[int, float]] = {}
        self._failures: Counter[Station] = Counter()

    def stations(self) -> list[Station]:
        """Those that are still worth asking. The first call opens them."""
        with self._opening:
            if self._stations is None:
                devices = chosen_devices(self._config)
                self._stations = self._open(devices) if devices else []
        if needs_device(self._config):
            return self._stations
        return [one for one in self._stations if self._failures[one] < _FAILURES_TO_RETIRE]

    def facts(self, station: Station, measured: bool) -> DeviceFacts:
        """Builds the kernel and calibrates, the first time that either is needed."""
        device, budget = station.device, self.budget_bytes(station)
        if station not in self._kernels:
            self._kernels[station] = station.call(lambda: station.kernel().facts)
        kernel = self._kernels[station]
        if measured and station not in self._measured and budget >= calibration.LEAST_BUDGET_BYTES:
            self._measured[station] = station.call(partial(self._calibrate, station, budget))
        rates = self._measured.get(station) if measured else None
        return DeviceFacts(
            name=station.name,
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
        gpus = [station.device for station in self.stations() if station.device.type != "cpu"]
        if not gpus:
            return None
        from caldgemm.backends.opencl.pinning import pin_covering

        pins = [pin_covering(array, device) for device in gpus]
        return pins[0] if all(pins) else None

    def budget_bytes(self, station: Station) -> int:
        budget, until = self._shortages.get(station, (0, 0.0))
        return budget if time.monotonic() < until else station.budget_bytes

    def shrink(self, station: Station, failed_bytes: int) -> int:
        budget = min(failed_bytes, self.budget_bytes(station)) // 2
        self._shortages[station] = budget, time.monotonic() + _SHORTAGE_SECONDS
        station.reset()
        return budget

    def record_failure(self, station: Station) -> None:
        self._failures[station] += 1
        self._shortages.pop(station, None)
        station.reset()

    def record_success(self, station: Station) -> None:
        self._failures[station] = 0

    def close(self, timeout: float | None = None) -> None:
        with self._opening:
            stations, self._stations = self._stations or [], []
        for station in stations:
            station.close(timeout)

    def _open(self, devices: Sequence[Device]) -> list[Station]:
        from caldgemm.execution.device_state import Station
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
            Station(device, name, devices, config, plugin)
            for device, name, plugin in zip(devices, names, plugins, strict=True)
        ]

    def _calibrate(self, station: Station, budget_bytes: int) -> DeviceRates:
        measure = partial(calibration.measure_device, station.link(), station.pinned, budget_bytes)
        if self._config.plugin is not None:
            return measure()  # its author may change it between any two runs
        record = calibration.device_record(station.device, station.kernel().facts)
        return calibration.remembered(record, DeviceRates, measure)
