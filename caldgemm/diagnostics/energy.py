"""The hardware's energy counters: NVML for NVIDIA GPUs, and RAPL for CPUs."""

import logging
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from caldgemm.backends.discovery import all_devices
from caldgemm.report import BLAS_NAME

_log = logging.getLogger(__name__)

POWERCAP = Path("/sys/class/powercap")
# NVML's counters advance about ten times a second, and RAPL's a thousand times.
_LONGEST_TICK_SECONDS = 0.25
_POLL_SECONDS = 0.001
_MOST_WATTS = 1000  # of one RAPL zone


@dataclass(frozen=True)
class _Source:
    name: str
    read: Callable[[], float]  # joules; raises OSError or ValueError
    wraps_at: float | None = None


class EnergyMeter:
    """The energy of the named devices and of the CPUs, as far as it can be read.

    `sources` says what is counted. It is empty if a GPU that takes part cannot be read, since the
    CPUs' energy alone would overstate its efficiency. Where NVML does not say which of several
    identical GPUs are in use, all of them count.
    """

    def __init__(self, device_names: Sequence[str]) -> None:
        wanted = Counter(re.sub(r" #\d+$", "", name) for name in device_names if name != BLAS_NAME)
        gpus = _nvml_sources(wanted) if wanted else {}
        found = [*(source for same in gpus.values() for source in same), *_rapl_sources()]
        self._sources = found if _are_cpus(wanted.keys() - gpus.keys()) else []
        self.sources = tuple(source.name for source in self._sources)
        self._before: list[float] | None = None
        self._start = 0.0

    def start(self) -> None:
        """Start counting. This may wait for a tenth of a second, so start the clock afterwards."""
        self._before, self._start = self._read_at_tick(), time.monotonic()

    def stop(self) -> float | None:
        """Return the joules from `start` to the counters' next advance."""
        before, self._before = self._before, None
        if before is None or (after := self._read_at_tick()) is None:
            return None
        seconds, joules = time.monotonic() - self._start, 0.0
        for source, first, last in zip(self._sources, before, after, strict=True):
            used = last - first
            if source.wraps_at is not None:
                if seconds * _MOST_WATTS > source.wraps_at:
                    return None  # the counter may have wrapped more than once
                used %= source.wraps_at
            if used <= 0:
                return None  # the counter is stuck or was reset, as in some virtual machines
            joules += used
        return joules

    def _read_at_tick(self) -> list[float] | None:
        """Read the counters as they advance. A stale reading would lose much of a short call."""
        if not self._sources:
            return None
        deadline = time.monotonic() + _LONGEST_TICK_SECONDS
        try:
            stale = latest = [source.read() for source in self._sources]
            while any(map(float.__eq__, stale, latest)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                latest = [source.read() for source in self._sources]
        except (OSError, ValueError) as error:
            _log.info("cannot read an energy counter: %s", error)
            return None
        return latest


def _are_cpus(names: Collection[str]) -> bool:
    return not names or set(names) <= {one.name for one in all_devices() if one.type == "cpu"}


def _nvml_sources(wanted: Counter[str]) -> dict[str, list[_Source]]:
    try:
        import pynvml
    except ImportError:
        return {}

    def read(handle: object) -> float:
        try:
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1e3
        except pynvml.NVMLError as error:
            raise OSError(f"NVML: {error}") from error

    sources = {}
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        for name, count in wanted.items():
            same = {i: h for i, h in enumerate(handles) if pynvml.nvmlDeviceGetName(h) == name}
            if len(same) > count:
                ours = {i: h for i, h in same.items() if _runs_this_process(pynvml, h)}
                same = ours if len(ours) >= count else same
            found = [_Source(f"NVML {i}: {name}", partial(read, h)) for i, h in same.items()]
            if found and all(map(_is_readable, found)):
                sources[name] = found
    except pynvml.NVMLError as error:
        _log.info("cannot use NVML: %s", error)
        return {}
    return sources


def _runs_this_process(nvml: Any, handle: object) -> bool:
    with suppress(nvml.NVMLError):
        return any(p.pid == os.getpid() for p in nvml.nvmlDeviceGetComputeRunningProcesses(handle))
    return False


def _rapl_sources() -> list[_Source]:
    """Return each CPU package and its memory. Other zones are parts of those, or contain them."""
    sources = []
    for zone in sorted(POWERCAP.glob("intel-rapl:*")):
        with suppress(OSError, ValueError):
            name = (zone / "name").read_text().strip()
            if name.startswith("package") or name == "dram":
                read = partial(_microjoules, zone / "energy_uj")
                wraps_at = _microjoules(zone / "max_energy_range_uj")
                sources.append(_Source(f"RAPL {name}", read, wraps_at))
    return sources if all(map(_is_readable, sources)) else []


def _microjoules(path: Path) -> float:
    return int(path.read_text()) / 1e6


def _is_readable(source: _Source) -> bool:
    try:
        source.read()
    except (OSError, ValueError) as error:
        _log.info("cannot read %s: %s", source.name, error)
        return False
    return True
