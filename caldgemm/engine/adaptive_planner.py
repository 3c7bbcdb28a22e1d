"""The pure planner's facts about this machine."""

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from caldgemm.arrays import (
    MAX_PITCH,
    Matrix,
    as_stored,
    first_matrix,
    is_window,
    row_pitch,
    runs_along_rows,
)
from caldgemm.backends.discovery import size_of_card
from caldgemm.config import Config, Placement, forces_planning, is_repeatable
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.engine import calibration
from caldgemm.engine.profiles import Profile
from caldgemm.errors import ConfigError
from caldgemm.execution.problem import Problem
from caldgemm.planning import corrections, unused_settings
from caldgemm.planning.blas_pieces import PIECE_FLOPS_PER_THREAD
from caldgemm.planning.emulation import faster_plan
from caldgemm.planning.facts import DeviceFacts, HostRates, Machine, Shape, Storage
from caldgemm.planning.model import blas_seconds
from caldgemm.planning.on_card import SHORTEST_SECONDS, CardWork, beats_library, plan_on_card
from caldgemm.planning.plan import Plan
from caldgemm.planning.planner import copy_threads_for, make_plan, plan_in_pieces
from caldgemm.planning.resident import Limits, ResidentPlan
from caldgemm.planning.search import preallocated_tiling
from caldgemm.planning.solvers import SolverPlan, System, host_seconds, plan_solver, solver_seconds
from caldgemm.report import WorkerReport
from caldgemm.system import topology
from caldgemm.system.cache import Record
from caldgemm.system.lifecycle import RUNTIME

# Below this, about 800 cubed, no device has won by enough to be worth starting a driver for.
FLOP_FLOOR = 10**9
# Waking a device's threads can take longer than a BLAS call of this length, on a busy host.
_SHORT_CALL_SECONDS = 0.004
# Speeds are rounded to steps of this ratio, so that a steady workload keeps its plan.
_SPEED_STEP = 1.03
_ADD_RATE_STEP = 1.25
# A smaller copy measures the waking of threads more than the speed of memory.
_MIN_SAMPLE_BYTES = 1 << 29
# The host can be measured only while our BLAS is idle, so a call has to stop for half a second.
# It does once the devices have taken this much of BLAS's work.
_SECONDS_TO_MEASURE_HOST = 4.0
_Factors = tuple[tuple[str, float], ...]  # speed factors by worker, in a form that hashes


def shape_of(
    problem: Problem, pinned: Sequence[bool] = (False,) * 3, kept: Sequence[float] = (0.0, 0.0)
) -> Shape:
    arrays, dtypes = (problem.a, problem.b, problem.c), [problem.c.dtype.type] * 3
    a, b, c = map(_storage_of, arrays, dtypes, pinned, (*kept, 0.0))
    if problem.is_complex:  # BLAS gets a copy of what it must conjugate, and a group no mirror
        a = replace(a, window=a.window and not problem.conjugates[0])
        b = replace(b, window=b.window and not problem.conjugates[1])
        c = replace(c, joins=c.joins and problem.mirror is None)
    return Shape(
        *(*problem.sizes, problem.beta != 0, a, b, c, problem.swapped),
        count=problem.count,
        triangle=problem.triangle,
        is_gram=problem.is_gram,
        is_mirrored=problem.mirror is not None,
        is_complex=problem.is_complex,
    )


def layout_of(problem: Problem, pins: Sequence[object]) -> object:
    """Return a key that is equal for problems of one Shape, and quicker to find."""
    arrays = zip((problem.a, problem.b, problem.c), pins, strict=True)
    storage = [(x.shape, x.strides, x.dtype, x.flags.aligned, not pin) for x, pin in arrays]
    return *storage, problem.beta == 0, problem.triangle, problem.mirror is None


def _storage_of(array: Matrix, dtype: type, pinned: bool, kept: float) -> Storage:
    matrix = first_matrix(array)
    row_major, window = runs_along_rows(matrix), is_window(matrix, MAX_PITCH, dtype)
    if array.ndim == 2:
        return Storage(row_major, window, pinned, kept)
    tall = as_stored(array, row_major)
    joins = tall is not None and (not window or 0 < (row_pitch(tall, dtype) or 0) <= MAX_PITCH)
    return Storage(row_major, window, pinned, kept, broadcast=not array.strides[0], joins=joins)


class AdaptivePlanner:
    """Planning with measured rates, corrected by the speeds of earlier calls."""

    def __init__(self, config: Config) -> None:
        self._config, self.always_plans = config, forces_planning(config)
        self.cores = topology.usable_cores(config.placement or Placement())
        self.threads = topology.thread_budget(self.cores)
        self.flop_floor = float(FLOP_FLOOR)  # rises as more becomes known of the machine
        self.card_floors: dict[int, float] = {}  # the same for arrays on a card, by its number
        self._spares_devices = config.gpu_ratio == 0 and config.use_blas is not False
        self._limits = Limits(
            tile=config.tile,
            k_tile=config.k_tile,
            overlap=config.overlap is not False,
            is_kernel_named=config.plugin is not None or bool(config.emulation),
            copy_threads=copy_threads_for(config, self.threads, devices=1),
        )
        self._host: tuple[Record, int] | None = None  # the rates in force, and their BLAS threads
        self._offloaded_seconds = 0.0
        self._add_rate: float | None = None
        self._speed_factors: dict[tuple[int, bool], dict[str, float]] = {}

    def is_small(self, flops: int, card: int | None = None) -> bool:
        floor = self.flop_floor if card is None else self.card_floors.get(card, FLOP_FLOOR)
        return flops < floor and not self.always_plans

    def note_no_devices(self) -> None:
        """Raise the floor: without devices, planning only cuts up long calls, for Ctrl-C."""
        self.flop_floor = PIECE_FLOPS_PER_THREAD

    def wants_measured_rates(self, flops: int, device_count: int) -> bool:
        config = self._config
        if config.balancing == "speed" and config.strips is not False and device_count > 1:
            return True
        # Measurements differ between runs, and so would the tiling and the rounding.
        return flops >= FLOP_FLOOR and not is_repeatable(config)

    def seconds_on_host(self, work: Shape | System) -> float:
        """Estimate the time of BLAS or LAPACK, without measuring."""
        rates, blas_threads = self._host_rates(measured=self._host is not None)
        threads = self._config.blas_threads or blas_threads
        if isinstance(work, System):
            return host_seconds(work, rates, threads)
        return blas_seconds(work, rates, threads)

    def seconds_on_card(self, work: CardWork, card: int, native_flops: float | None) -> float:
        """Estimate the time of the arrays' own library. Without a rate, go by the card's size."""
        if native_flops is None:
            if (size := size_of_card(card)) is None:
                return math.inf
            native_flops = calibration.nominal_card_flops(*size)
        if isinstance(work, System):
            return solver_seconds(work, native_flops)
        return work.flops / native_flops

    def measure_host(self, offloaded_seconds: float) -> None:
        """Count the work that BLAS is spared, and measure the host once that has paid for it."""
        self._offloaded_seconds += offloaded_seconds
        if self._offloaded_seconds >= _SECONDS_TO_MEASURE_HOST:
            blas_threads = self._blas_threads()
            measure = functools.partial(calibration.measure_host, self.threads, blas_threads)
            record = calibration.host_record(self.threads, blas_threads)
            RUNTIME.without_fork(calibration.remembered, record, HostRates, measure)

    def plan_meanwhile(self, shape: Shape, is_setting_up: bool) -> Plan:
        """Plan for BLAS to work until the devices are ready."""
        threads = self._blas_threads()
        # BLAS's threads wait for each other, so all would be slowed if one had to share its core.
        if is_setting_up and threads == self.threads > 2:
            threads -= 1
        rates = calibration.NOMINAL_HOST_RATES
        return plan_in_pieces(shape, self._config.blas_threads or threads, rates)

    def plan(
        self,
        shape: Shape,
        devices: Sequence[DeviceFacts],
        profile: Profile,
        devices_only: bool = False,
    ) -> Plan:
        """Plan a product. With `devices_only`, devices take it even where BLAS would be faster."""
        plan_on = functools.partial(self._choose, shape, profile, devices_only)
        tuned = profile.applied_to(self._config, (shape.m, shape.n, shape.k))
        plan = (
            plan_on(devices) if tuned.emulation is False else faster_plan(shape, devices, plan_on)
        )
        # The notes concern the user's own settings, not those that a profile filled in.
        notes = unused_settings.notes_on(plan, self._config)
        return replace(plan, notes=(*plan.notes, *notes)) if notes else plan

    def plan_solver(self, system: System, devices: Sequence[DeviceFacts]) -> SolverPlan | None:
        """Plan for the fastest device, or return None if the host's LAPACK is to take the work."""
        config = self._config
        if not devices or self._spares_devices:
            return None
        plans = (plan_solver(system, device, self._limits) for device in devices)
        plan = min(plans, key=lambda one: one.seconds)
        # Whoever names an OpenCL CPU device wants to see it run, however LAPACK would compare.
        if self.always_plans or plan.device.is_cpu:
            return plan
        rates, blas_threads = self._host_rates(
            self.wants_measured_rates(system.flops, len(devices))
        )
        seconds = host_seconds(system, rates, config.blas_threads or blas_threads)
        return plan if plan.seconds < seconds else None

    def plan_on_card(
        self, work: CardWork, card: int, devices: Sequence[DeviceFacts]
    ) -> ResidentPlan | None:
        """Plan for the arrays' own card, or return None if their library is to take the work."""
        if not devices or self._spares_devices:
            return None
        plan = plan_on_card(work, devices[0], self._limits)
        if self.always_plans:
            return plan
        if devices[0].is_measured:  # no call under the floor comes back here to lower it
            self.card_floors[card] = SHORTEST_SECONDS * plan.native_flops
        return plan if beats_library(plan, work) else None

    def preallocated_shape(self, devices: Sequence[DeviceFacts]) -> Shape:
        tile, k_tile = preallocated_tiling(devices, self._config)
        edge = tile * (self._config.preallocate or 1)
        return Shape(edge, edge, k_tile, reads_c=True)

    def learn(self, plan: Plan, reports: Sequence[WorkerReport]) -> None:
        if not is_repeatable(self._config):
            if plan.shape.reads_c:
                self._learn_add_rate(reports[0])
            if len(plan.workers) > 1 and not plan.shape.was_rejected:
                self._learn_speeds(plan, reports)

    def correct(self, seen: WorkerReport) -> None:
        """Raise the host's measured rates that a worker has beaten."""
        if self._host is None:
            return
        record, blas_threads = self._host
        rates = calibration.recalled(record, HostRates)
        if rates and (proven := corrections.host_rates(rates, seen, blas_threads)) != rates:
            calibration.correct(record, proven)

    def _choose(
        self, shape: Shape, profile: Profile, devices_only: bool, devices: Sequence[DeviceFacts]
    ) -> Plan:
        measured = bool(devices) and self.wants_measured_rates(shape.flops, len(devices))
        rates, blas_threads = self._host_rates(measured)
        devices = [] if self.is_small(shape.flops) and not devices_only else devices
        machine = Machine(
            devices=tuple(devices),
            threads=self.threads,
            blas_threads=blas_threads,
            rates=rates,
            seen_add_rate=self._add_rate if shape.reads_c and shape.c.pinned else None,
        )
        config = self._config
        # The plan depends only on whether there is a plugin, and the object may not be hashable.
        config = config if config.plugin is None else replace(config, plugin="plugin")
        if devices_only:
            config = replace(config, use_blas=False, gpu_ratio=None)
        force_devices = forces_planning(config)
        if devices and config.preallocate:  # the buffers that were reserved fix the tiling
            tile, k_tile = preallocated_tiling(devices, config)
            config = replace(config, tile=tile, k_tile=k_tile)
        speed_class = _speed_class(shape, any(device.emulation for device in devices))
        factors = tuple(sorted(self._speed_factors.get(speed_class, {}).items()))
        tuned = profile.applied_to(config, (shape.m, shape.n, shape.k)) if devices else config
        if tuned is not config:
            # What was tuned on one device may not fit another, or a budget that has shrunk.
            with suppress(ConfigError):
                return _cached_plan(shape, tuned, machine, factors, force_devices)
        return _cached_plan(shape, config, machine, factors, force_devices)

    def _blas_threads(self) -> int:
        return min(self.threads, RUNTIME.without_fork(BLAS_THREADS.current))

    def _host_rates(self, measured: bool) -> tuple[HostRates, int]:
        """Return the rates and BLAS's threads. Measured rates also raise the floor."""
        blas_threads = self._blas_threads()
        if not measured:
            return calibration.NOMINAL_HOST_RATES, blas_threads
        record = calibration.host_record(self.threads, blas_threads)
        if (rates := calibration.recalled(record, HostRates)) is None:
            return calibration.NOMINAL_HOST_RATES, blas_threads
        self._host = record, blas_threads
        short_call = rates.blas_flops_per_thread * blas_threads * _SHORT_CALL_SECONDS
        self.flop_floor = max(FLOP_FLOOR, short_call)
        return rates, blas_threads

    def _learn_add_rate(self, report: WorkerReport) -> None:
        """Update the host's merge rate, so that a busy host is given less of C to merge."""
        if report.bytes_staged >= _MIN_SAMPLE_BYTES:
            seen = report.bytes_staged * report.threads / report.copy_seconds
            self._add_rate = _in_steps(math.sqrt(seen * (self._add_rate or seen)), _ADD_RATE_STEP)

    def _learn_speeds(self, plan: Plan, reports: Sequence[WorkerReport]) -> None:
        """Move each worker's expected speed halfway to what it showed."""
        speed_class = _speed_class(plan.shape, plan.emulates)
        assumed = dict(plan.speed_factors)  # other threads' calls may have moved them since
        factors = dict(self._speed_factors.get(speed_class, {}))
        for expected, seen in zip(plan.workers, reports, strict=True):
            if seen.tiles and seen.seconds > 0:
                modelled = expected.flops_per_second / assumed.get(seen.name, 1.0)
                shown = seen.flops / seen.seconds / modelled
                halfway = math.sqrt(shown * factors.get(seen.name, shown))
                factors[seen.name] = _in_steps(halfway, _SPEED_STEP)
        self._speed_factors[speed_class] = factors


def _in_steps(value: float, step: float) -> float:
    return step ** round(math.log(value, step))


def _speed_class(shape: Shape, emulates: bool) -> tuple[int, bool]:
    """Return the class that speeds are learnt in, since small products run below their rates."""
    return shape.flops.bit_length() // 3, emulates


@functools.lru_cache(maxsize=64)
def _cached_plan(
    shape: Shape, config: Config, machine: Machine, factors: _Factors, force_devices: bool
) -> Plan:
    plan = make_plan(shape, config, machine, dict(factors), force_devices)
    return replace(plan, speed_factors=factors)
