"""The tuner: search kernel parameters, then settings, then measure against the defaults."""

import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.backends.selection import chosen_devices, filter_for
from caldgemm.config import Config
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine import calibration
from caldgemm.engine.adaptive_planner import AdaptivePlanner
from caldgemm.engine.profiles import (
    Profile,
    describe_kernel,
    profile_record,
    save_profile,
    stored_profile,
)
from caldgemm.errors import CaldgemmError, DeviceError
from caldgemm.families import ozaki
from caldgemm.families.base import Variant
from caldgemm.families.defaults import default_variants
from caldgemm.interfaces.device import Device
from caldgemm.system import memory
from caldgemm.system.child import Child, TrialError
from caldgemm.tuning.axes import Point, check_workload, label
from caldgemm.tuning.kernel_search import climb, fastest_few
from caldgemm.tuning.race import race, unmeasured
from caldgemm.tuning.results import PointResult, beats, score
from caldgemm.tuning.sweeps import check_seconds
from caldgemm.tuning.trials import TrialRunner

DEFAULT_SECONDS = 120.0
# Each stage ends at this share of the time.
_CLIMB_ENDS, _KERNELS_END, _SETTINGS_END = 0.4, 0.5, 0.75
_TRIAL_SHARE = 0.15  # that one kernel may take, or twice what the default took
_REPEATS = 5  # the fewest that a comparison rests on
_FINAL_REPEATS = 21  # if there is time
_KERNEL_SECONDS = 0.02  # of one product on the device
_CALLS_IN_BUDGET = 800  # which sets the size of the product for the engine's settings
_SIZES = (256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_EDGES = (128, 256, 512, 1024, 2048, 4096, 8192)
_RESERVED_SECONDS = 1.0  # for ending the child


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    """The outcome of `tune` for one kind of device.

    Attributes
    ----------
    device : str
        The device's name.
    kernel : mapping or None
        The kernel's family and parameters, or None for the default.
    settings : mapping
        The tuned fields of `Config`.
    default_gflops, tuned_gflops : float or None
        The rates before and after. The second is None if nothing beat the defaults, and both are
        if time ran out.
    path : Path or None
        The profile, if one was written.
    """

    device: str
    kernel: Mapping[str, Any] | None
    settings: Mapping[str, Any]
    default_gflops: float | None
    tuned_gflops: float | None
    path: Path | None


def tune(
    devices: str | None = None,
    *,
    seconds: float = DEFAULT_SECONDS,
    workload: Workload | None = None,
    progress: Callable[[str], object] | None = None,
) -> list[TuneResult]:
    """Search for each kind of device's best kernel and settings, and store them for new engines.

    A result is kept only if it beats the defaults and any earlier profile beyond noise.

    Parameters
    ----------
    devices : str, optional
        A filter, as for `Config.devices`.
    seconds : float, optional
        The time for all devices together, by default 120.
    workload : Workload, optional
        The product to tune the settings on. By default, a square one that suits the device.
    progress : callable, optional
        It gets each line of the tuner's log.

    Returns
    -------
    list of TuneResult
        One for each kind of device.

    Raises
    ------
    ConfigError
        If an argument is invalid.
    DeviceError
        If there is no device to tune.
    CaldgemmError
        If the cache is read-only, or holds a damaged or newer profile for the device.
    """
    check_seconds("seconds", seconds)
    deadline = time.monotonic() + seconds
    if workload is not None:
        check_workload(workload)
    chosen = chosen_devices(Config(devices=devices, use_blas=False))
    kinds = list({device.key: device for device in reversed(chosen)}.values())[::-1]
    if not kinds:
        raise DeviceError("there is no device to tune")
    for device in kinds:
        _check_can_store(device)
    threads = AdaptivePlanner(Config()).threads
    calibration.forget(calibration.host_record(threads, min(threads, BLAS_THREADS.current())))
    results = []
    for done, device in enumerate(kinds):
        share = (deadline - time.monotonic()) / (len(kinds) - done)
        with closing(Child(TrialRunner)) as child:
            tuner = _Tuner(
                child, device, share - _RESERVED_SECONDS, progress or (lambda line: None)
            )
            results.append(tuner.run(workload))
    return results


def worth_keeping(default: Sequence[PointResult], tuned: Sequence[PointResult]) -> bool:
    """Tell whether, beyond noise, `tuned` wins the first product and loses none of the others."""
    if any(result.status != "ok" for result in (*default, *tuned)):
        return False
    return beats(tuned[0], default[0]) and not any(map(beats, default, tuned))


def _check_can_store(device: Device) -> None:
    """Raise now, rather than after the search, if no profile can be stored."""
    stored_profile(device)
    folder = profile_record(device).path.parent
    profile_record(device).make_folder()
    if not os.access(folder, os.W_OK):
        raise CaldgemmError(f"cannot store a profile in {folder}; set CALDGEMM_CACHE_DIR")


class _Tuner:
    def __init__(
        self, child: Child, device: Device, seconds: float, say: Callable[[str], object]
    ) -> None:
        self._child, self._device, self._say = child, device, say
        self._start, self._seconds = time.monotonic(), seconds
        self._config = Config(devices=filter_for(device), use_blas=False)
        self._defaults = default_variants(device)
        self._stored = stored_profile(device)
        self._trial_seconds = _TRIAL_SHARE * seconds
        self._timed: set[Variant] = set()
        self._timed_out: set[Variant] = set()
        self._has_compared_settings = False

    def run(self, workload: Workload | None) -> TuneResult:
        self._say(f"Tuning {self._device.name}")
        self._forget_rates(*self._defaults)
        kernel, flops_per_second = self._search_kernel()
        if workload is None:
            edge = self._size_for(flops_per_second * self._seconds / _CALLS_IN_BUDGET)
            workload = Workload(m=edge, n=edge, k=edge, alpha=1.0, beta=0.0)
        tuned = self._search_settings(Profile(kernel), workload)
        return self._decide([Profile(kernel), tuned, self._stored or Profile()], workload)

    def _time_at(self, share: float) -> float:
        return self._start + share * self._seconds

    def _size_for(self, flops: float) -> int:
        """Return the largest square size within this much work, of which a dozen matrices fit."""
        memory_bytes = min(memory.total_bytes() // 2, self._device.memory_bytes)
        matrix_bytes = min(memory_bytes // 12, self._device.max_allocation_bytes // 2)
        edge = min((flops / 2) ** (1 / 3), math.sqrt(matrix_bytes / DOUBLE_BYTES))
        return max((size for size in _SIZES if size <= edge), default=_SIZES[0])

    def _time_kernel(self, variant: Variant, size: int, seconds: float | None = None) -> float:
        """Return the variant's FLOP/s, or 0 if it fails."""
        left = self._time_at(1.0) - time.monotonic()
        limit = min(left, seconds or self._trial_seconds)
        name = label(describe_kernel(variant) or {})
        try:
            rate = self._child.call(
                TrialRunner.time_kernel, self._config.devices, variant, size, seconds=limit
            )
        except TrialError as error:
            if error.status != "hung":
                self._say(f"  {name}: {error.status}: {error.summary}")
                return 0.0
            self._timed_out.add(variant)  # on a loaded machine, through no fault of its own
            if limit < left:
                self._say(f"  {name}: not measured: {error.summary}")
            return 0.0
        self._timed.add(variant)
        self._say(f"  {name}: {rate / 1e9:.1f} GFLOP/s at {size}")
        return rate

    def _search_kernel(self) -> tuple[Variant | None, float]:
        """Return the fastest variant unless it is the default, and the default's FLOP/s."""
        size = _SIZES[2]
        for default in self._defaults:
            start = time.monotonic()
            if rate := self._time_kernel(default, size, seconds=self._seconds):
                self._trial_seconds = max(self._trial_seconds, 2 * (time.monotonic() - start))
                break
            if time.monotonic() >= self._time_at(1.0):
                return None, 0.0
        else:
            raise DeviceError(f"no built-in kernel works on {self._device.name}")
        # A small product leaves a GPU half idle, so its rate understates the size that it needs.
        while (larger := self._size_for(rate * _KERNEL_SECONDS)) > size:
            size, rate = larger, self._time_kernel(default, larger) or rate

        stored = [self._stored.kernel] if self._stored and self._stored.kernel else []
        # On a CPU, the other defaults are GPU kernels of last resort.
        others = [] if self._device.type == "cpu" else self._defaults
        rates = climb(
            [default, *stored, *others],
            can_work=lambda variant: not variant.obstacle(self._device),
            measure=lambda variant: self._time_kernel(variant, size),
            has_time=lambda: time.monotonic() < self._time_at(_CLIMB_ENDS),
        )
        # The fastest of many noisy trials was also the luckiest, so the top few run again.
        samples: dict[Variant, list[float]] = {one: [] for one in (default, *fastest_few(rates))}
        for _ in range(_REPEATS):
            for variant, so_far in samples.items():
                if time.monotonic() < self._time_at(_KERNELS_END):
                    so_far.append(self._time_kernel(variant, size))
        working = [one for one, again in samples.items() if all(again)] or [default]
        best = max(working, key=lambda one: statistics.median(samples[one] or [rates.get(one, 0)]))
        return (None if best == default else best), rate

    def _search_settings(self, best: Profile, workload: Workload) -> Profile:
        """Try one setting at a time. A value must beat the planner's own choice beyond noise."""
        sizes = int(workload.m), int(workload.n), int(workload.k)
        for name, values in self._choices(workload):
            if time.monotonic() >= self._time_at(_SETTINGS_END):
                break
            changes = ({**best.settings, name: value} for value in values)
            profiles = [best, *(replace(best, settings=one, sizes=sizes) for one in changes)]
            results = self._race(profiles, [workload], _REPEATS, _SETTINGS_END)
            self._has_compared_settings |= any(row[0].status == "ok" for row in results[1:])
            better = [i for i, row in enumerate(results) if worth_keeping(results[0], row)]
            best = profiles[max(better, key=lambda i: score(results[i][0]), default=0)]
        return best

    def _choices(self, work: Workload) -> Iterator[tuple[str, Sequence[object]]]:
        threads = AdaptivePlanner(self._config).threads
        if self._device.type != "cpu":
            yield "emulation", (False,)
        yield "tile", [edge for edge in _EDGES if edge <= max(work.m, work.n)][-4:]
        yield "k_tile", [edge for edge in _EDGES if edge <= work.k][-4:]
        yield "gpu_c", (False, True)
        yield "copy_threads", sorted({threads // 4, threads // 2} - {0})
        yield "output", ("device", "host")
        yield "simple_queuing", (False,)

    def _race(
        self, profiles: Sequence[Profile], workloads: Sequence[Workload], repeats: int, ends: float
    ) -> list[list[PointResult]]:
        """Return, for each profile, its result on each workload."""
        points = [
            Point({}, work, self._config, profile) for work in workloads for profile in profiles
        ]
        results = [unmeasured(point) for point in points]
        # Stopping between turns keeps the child alive, where a deadline would kill it.
        deadline = self._time_at(min(1.0, ends + _TRIAL_SHARE / 2))
        for _ in race(self._child, points, results, repeats, deadline=deadline):
            if time.monotonic() >= self._time_at(ends):
                break
        results = [
            replace(one, status="ok") if len(one.steady_seconds) >= _REPEATS else one
            for one in results
        ]
        table = [results[i :: len(profiles)] for i in range(len(profiles))]
        for profile, (result, *_) in zip(profiles, table, strict=True):
            if result.status != "unfinished":
                outcome = result.cause or f"{result.gflops:.1f} GFLOP/s"
                self._say(f"  {_name(profile)}: {outcome}")
        return table

    def _decide(self, candidates: Sequence[Profile], workload: Workload) -> TuneResult:
        profiles = [Profile()]
        for candidate in candidates:
            if candidate not in profiles:
                profiles.append(candidate)
        # A profile also applies to calls that differ from the tuned one in beta and pinning.
        opposite = replace(workload, beta=float(not workload.beta), pinned=not workload.pinned)
        workloads = [workload, opposite] if len(profiles) > 1 else [workload]
        self._say(f"Measuring again at m={workload.m} n={workload.n} k={workload.k}")
        table = self._race(profiles, workloads, _FINAL_REPEATS, ends=1.0)
        default = table[0][0]
        if default.cause:
            raise DeviceError(f"the defaults fail on {self._device.name}: {default.cause}")
        better = [i for i, row in enumerate(table) if worth_keeping(table[0], row)]
        winner = max(better, key=lambda i: score(table[i][0]), default=0)
        profile, path = profiles[winner], None
        is_decided = default.status == "ok" and (winner or self._defaults_were_tested(table))
        default_gflops = default.gflops if is_decided else None
        tuned_gflops = table[winner][0].gflops if winner else None
        # An earlier profile gives way only to a winner, or if it has lost to the defaults.
        stored = table[profiles.index(self._stored or Profile())][0]
        has_lost = stored.status != "unfinished" and beats(default, stored)
        if default_gflops and (winner or has_lost or self._stored is None):
            measured = {"default_gflops": default_gflops, "gflops": tuned_gflops or default_gflops}
            save_profile(self._device, profile, {name: round(v, 1) for name, v in measured.items()})
            path = profile_record(self._device).path
        # Variants that differ only inside a work-item share one record of rates.
        self._forget_rates(*(one.kernel for one in profiles if one.kernel is not None))
        return TuneResult(
            device=self._device.name,
            kernel=describe_kernel(profile.kernel),
            settings=dict(profile.settings),
            default_gflops=default_gflops,
            tuned_gflops=tuned_gflops,
            path=path,
        )

    def _defaults_were_tested(self, table: Sequence[Sequence[PointResult]]) -> bool:
        """Tell whether the defaults won against measured candidates, and not for lack of time."""
        if any(result.status in ("unfinished", "hung") for result, *_ in table):
            return False
        return len(self._timed) > 1 or (self._has_compared_settings and not self._timed_out)

    def _forget_rates(self, *variants: Variant) -> None:
        for native in (variant.facts for variant in variants):
            emulating = (one.facts_for(native) for one in ozaki.candidates(self._device))
            for facts in (native, *emulating):
                calibration.forget(calibration.device_record(self._device, facts))


def _name(profile: Profile) -> str:
    return label({**(describe_kernel(profile.kernel) or {}), **profile.settings}) or "the defaults"
