"""The child process's side of a measurement: matrices, engines and verified calls."""

import time
import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from caldgemm.api import empty_for
from caldgemm.arrays import Matrix, ceil_div
from caldgemm.backends.selection import chosen_devices
from caldgemm.config import Config
from caldgemm.diagnostics.energy import EnergyMeter
from caldgemm.diagnostics.verification import UNVERIFIED_PLUGIN, QuickCheck, Verdict, fill_random
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine.engine import Engine, TrialEngine, device_states_of
from caldgemm.engine.profiles import ProfileWarning
from caldgemm.errors import CaldgemmWarning
from caldgemm.interfaces.kernel import Plugin
from caldgemm.on_device.trial import TrialProduct, open_alone
from caldgemm.report import Report
from caldgemm.system.child import TrialError
from caldgemm.tuning.axes import Point

# Engines wait for their next turn with their buffers, up to these limits.
MOST_ENGINES = 16
MEMORY_SHARE = 0.6
SHARED_MEMORY_BYTES = 1 << 30  # where a device's memory is the host's
# Energy counters are coarse, and a GPU takes a while to settle at its power limit.
ENERGY_SECONDS = 1.0
_KERNEL_SAMPLE_SECONDS = 0.03
_KERNEL_SAMPLES = 3
_ROW = 1024


class Startup(NamedTuple):
    """How long a new engine took to start, and its first call."""

    start_seconds: float
    first_call: Report


class Sample(NamedTuple):
    steady_call: Report
    joules: float | None
    startup: Startup | None  # None if the point's engine was open already


@dataclass
class _OpenEngine:
    engine: Engine
    device_bytes: int


class Matrices:
    """Random memory from which every size of product is cut, as filling and pinning are slow."""

    def __init__(self) -> None:
        self._memory: dict[tuple[str, object], Matrix] = {}
        self._scalars: dict[object, tuple[float, float]] = {}
        self._random = np.random.default_rng()

    def of(self, workload: Workload, config: Config) -> tuple[Matrix, Matrix, Matrix]:
        """Return op(A), op(B) and C."""
        m, n, k = workload.m, workload.n, workload.k
        a = self._cut("a", (m, k), workload.trans_a, workload, config)
        b = self._cut("b", (k, n), workload.trans_b, workload, config)
        return a, b, self._cut("c", (m, n), False, workload, config)

    def renewed(self, workload: Workload, config: Config) -> tuple[Matrix, Matrix, Matrix]:
        """Return operands whose product is new in every element, so no stale result passes."""
        a, b, c = self.of(workload, config)
        a[:, self._random.integers(workload.k)] = self._random.uniform(-1, 1, workload.m)
        kind, scalars = _kind_of_memory(workload, config), (workload.alpha, workload.beta)
        if abs(workload.beta) > 1 or self._scalars.setdefault(kind, scalars) != scalars:
            fill_random(self._memory["c", kind], seed=0)  # a C that grew would hide any error
            self._scalars[kind] = scalars
        return a, b, c

    def _cut(
        self, name: str, shape: tuple[int, int], transposed: bool, work: Workload, config: Config
    ) -> Matrix:
        key, count = (name, _kind_of_memory(work, config)), shape[0] * shape[1]
        if key not in self._memory or self._memory[key].size < count:
            self._memory.pop(key, None)
            rows = ceil_div(count, _ROW), _ROW
            memory = empty_for(config, rows) if work.pinned else np.empty(rows)
            self._memory[key] = fill_random(memory, seed=ord(name))
        flat = self._memory[key].reshape(-1)[:count]
        return flat.reshape(shape, order="F" if transposed else "C")


class TrialRunner:
    def __init__(self) -> None:
        # A call that fell back on other workers is right, but it is not what the point asked for.
        warnings.simplefilter("error", CaldgemmWarning)
        warnings.simplefilter("ignore", ProfileWarning)  # the parent reports those
        self._matrices = Matrices()
        self._engines: dict[int, _OpenEngine] = {}  # by serial, the longest idle first

    def prepare(self, workload: Workload, config: Config) -> None:
        """Start the drivers and fill the matrices, which must not count against a point's time."""
        chosen_devices(config)
        self._matrices.of(workload, config)

    def measure(self, point: Point, with_energy: bool, is_last: bool) -> Sample:
        """Time one steady call, after a first one if the point has no engine."""
        startup = None
        if (opened := self._engines.pop(point.serial, None)) is None:
            opened, startup = self._open(point)
        self._engines[point.serial] = opened
        report = self._verified_call(opened.engine, point)
        joules = self._joules_per_call(opened.engine, point, report) if with_energy else None
        if is_last:
            self._engines.pop(point.serial).engine.close()
        return Sample(report, joules, startup)

    def time_kernel(self, devices: str, variant: Plugin, size: int) -> float:
        """Return the FLOP/s on data that is already on the device, packing included."""
        config = Config(devices=devices)
        (device,) = chosen_devices(config)
        a, b, _ = self._matrices.renewed(Workload(m=size, n=size, k=size, beta=0.0), config)
        product = TrialProduct(*open_alone(device, variant), a, b)
        _require(QuickCheck(1.0, a, b).check(product.result()))
        repeats = max(1, round(_KERNEL_SAMPLE_SECONDS / product.run()))
        return 2 * size**3 / min(product.run(repeats) for _ in range(_KERNEL_SAMPLES))

    def _open(self, point: Point) -> tuple[_OpenEngine, Startup]:
        work, config = point.workload, point.config
        shape = work.m, work.n, work.k, work.beta, work.trans_a, work.trans_b, work.pinned
        # Compiling and calibrating happen once in a process. They would be charged to
        # whichever point came first, so an engine that is thrown away does them.
        with TrialEngine(replace(config, preallocate=None), point.profile) as warm_up:
            needed_bytes = warm_up.plan(*shape).peak_device_bytes
            self._make_room(config, needed_bytes)
            warm_up.reserve(*shape)
        start = time.perf_counter()
        engine = TrialEngine(config, point.profile)
        start_seconds = time.perf_counter() - start
        try:
            first_call = self._verified_call(engine, point)
        except BaseException:
            engine.close()
            raise
        held_bytes = max(one.held_bytes for one in device_states_of(engine)) if needed_bytes else 0
        self._make_room(config, held_bytes)  # preallocation may have taken more than the plan
        return _OpenEngine(engine, held_bytes), Startup(start_seconds, first_call)

    def _make_room(self, config: Config, needed_bytes: int) -> None:
        limits = (
            SHARED_MEMORY_BYTES if device.shares_host_memory else MEMORY_SHARE * device.memory_bytes
            for device in chosen_devices(config)
        )
        room, engines = min(limits, default=float("inf")) - needed_bytes, self._engines
        while engines and (
            len(engines) >= MOST_ENGINES or sum(r.device_bytes for r in engines.values()) > room
        ):
            engines.pop(next(iter(engines))).engine.close()

    def _verified_call(self, engine: Engine, point: Point) -> Report:
        work, config = point.workload, point.config
        a, b, c = self._matrices.renewed(work, config)
        check = QuickCheck(work.alpha, a, b, work.beta, c)
        engine.dgemm(work.alpha, a, b, work.beta, c, overwrite_c=True)
        _require(check.check(c))
        report = engine.last_report
        assert report is not None
        on_devices = sum(worker.tiles for worker in report.workers if worker.kind == "opencl")
        if config.plugin is not None and config.gpu_ratio != 0 and not on_devices:
            raise TrialError("failed", UNVERIFIED_PLUGIN)
        return report

    def _joules_per_call(self, engine: Engine, point: Point, report: Report) -> float:
        work = point.workload
        a, b, c = self._matrices.of(work, point.config)
        meter = EnergyMeter([worker.name for worker in report.workers])
        meter.start()
        calls, end = 0, time.perf_counter() + ENERGY_SECONDS
        while not calls or time.perf_counter() < end:
            engine.dgemm(work.alpha, a, b, work.beta, c, overwrite_c=True)
            calls += 1
        if (joules := meter.stop()) is None:
            raise TrialError("failed", "the energy of its workers cannot be read")
        return joules / calls


def _kind_of_memory(workload: Workload, config: Config) -> object:
    interleaved = config.placement is not None and config.placement.interleave
    return (tuple(chosen_devices(config)[:1]), interleaved) if workload.pinned else None


def _require(verdict: Verdict) -> None:
    if not verdict.passed:
        raise TrialError(
            "wrong",
            f"{verdict.wrong} of {verdict.checked} rows of C are wrong, the worst by "
            f"{verdict.worst:.3g} times the rounding bound",
        )
