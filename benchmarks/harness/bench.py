"""What the command's options mean to a part."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from benchmarks.harness.timing import BenchmarkError, Contender, Pace, Referee, Run, Timing, race
from caldgemm import Config, Engine
from caldgemm.backends.selection import chosen_devices
from caldgemm.diagnostics.energy import EnergyMeter
from caldgemm.engine.engine import ImplicitEngine
from caldgemm.interfaces.device import Device
from caldgemm.report import Report

_LEAST_EDGE = 8
_LEAST_BYTES = 256 << 10  # so that a tiny scale leaves room for a native kernel's step


class OnEngine:
    """A contender that gets a new engine for each turn."""

    report: Report  # of its last call

    def __init__(self, new_engine: Callable[[], Engine], job: Callable[[Engine], Any]) -> None:
        self._new_engine, self._job = new_engine, job

    @contextmanager
    def __call__(self) -> Iterator[Run]:
        with self._new_engine() as engine:
            yield partial(self._job, engine)
            assert engine.last_report is not None
            self.report = engine.last_report


@dataclass(frozen=True)
class Bench:
    scale: float
    devices: str | None
    out: Path
    seconds: float  # of the soak

    def edge(self, full_edge: int) -> int:
        return max(_LEAST_EDGE, round(self.scale * full_edge))

    def budget(self, full_bytes: int) -> int:
        """Scale a device's memory as the matrices' is."""
        return max(_LEAST_BYTES, round(self.scale**2 * full_bytes))

    def config(self, **settings: Any) -> Config:
        """Return the defaults but for these. A named device takes even the calls that it slows."""
        named: dict[str, Any] = {"devices": self.devices, "use_blas": False} if self.devices else {}
        return Config(**named | settings)

    @cached_property
    def device(self) -> Device:
        if not (devices := chosen_devices(self.config())):
            raise BenchmarkError("there is no usable GPU; `caldgemm devices` says why")
        return devices[0]

    def engine(self, **settings: Any) -> Engine:
        """Make an engine like `caldgemm.matmul`'s, which frees its large buffers after a call."""
        return ImplicitEngine(self.config(**settings))

    def on_engine(self, job: Callable[[Engine], Any], **settings: Any) -> OnEngine:
        return OnEngine(partial(self.engine, **settings), job)

    def race(
        self,
        contenders: Mapping[str, Contender],
        referee: Referee,
        pace: Pace,
        with_energy: bool = False,
    ) -> dict[str, Timing]:
        pace = replace(pace, burst_seconds=self.scale * pace.burst_seconds)
        meter = EnergyMeter([self.device.name]) if with_energy else None
        return race(contenders, referee, pace, meter)
