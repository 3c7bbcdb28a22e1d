"""Points measured in turns, one call each, so that drift affects all of them alike."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from caldgemm.system.child import Child, TrialError
from caldgemm.tuning.axes import Point
from caldgemm.tuning.results import PointResult
from caldgemm.tuning.trials import Sample, TrialRunner

_log = logging.getLogger(__name__)

# Without a limit from the user, a point has hung after this much, plus a time for its arithmetic:
_BASE_TIMEOUT_SECONDS = 60.0
_SLOWEST_FLOPS = 1e9  # at this rate until some point has finished,
_SLOWDOWN = 200  # and then at this many times less than the slowest so far
_PREPARE_SECONDS = 600.0


def unmeasured(point: Point) -> PointResult:
    m, n, k = int(point.workload.m), int(point.workload.n), int(point.workload.k)
    return PointResult(values=point.values, flops=2 * m * n * k, shape=f"{m}x{n}x{k}")


def race(
    child: Child,
    points: Sequence[Point],
    results: list[PointResult],
    repeats: int,
    *,
    with_energy: bool = False,
    point_seconds: float | None = None,
    deadline: float = math.inf,
) -> Iterator[int]:
    """Bring `results` up to `repeats` steady calls each, and yield the index of each change.

    It stops at `deadline`, by `time.monotonic`, and leaves the rest unfinished.
    """
    slowest_gflops = min((one.gflops for one in results if one.gflops), default=math.inf)
    for turn in range(repeats):
        # The order alternates, so steady drift cancels and the last engines are still open.
        for index in range(len(points))[:: -1 if turn % 2 else 1]:
            point, before = points[index], results[index]
            if before.status != "unfinished" or len(before.steady_seconds) > turn:
                continue
            is_last = turn == repeats - 1
            try:
                if point.conflict:
                    raise TrialError("failed", point.conflict)
                limit = min(_PREPARE_SECONDS, deadline - time.monotonic())
                child.call(TrialRunner.prepare, point.workload, point.config, seconds=limit)
                limit = point_seconds or _timeout(before.flops, slowest_gflops)
                limit = min(limit, deadline - time.monotonic())
                sample = child.call(TrialRunner.measure, point, with_energy, is_last, seconds=limit)
                results[index] = _with_sample(before, sample, is_last)
                slowest_gflops = min(slowest_gflops, results[index].gflops or math.inf)
                for note in sample.steady_call.notes if sample.startup else ():
                    _log.warning("%s", note)
            except TrialError as error:
                if time.monotonic() >= deadline:
                    return
                results[index] = replace(
                    unmeasured(point), status=error.status, cause=error.summary
                )
            yield index


def _timeout(flops: int, slowest_gflops: float) -> float:
    rate = _SLOWEST_FLOPS if slowest_gflops == math.inf else 1e9 * slowest_gflops / _SLOWDOWN
    return _BASE_TIMEOUT_SECONDS + flops / rate


def _with_sample(result: PointResult, sample: Sample, is_last: bool) -> PointResult:
    if result.first_seconds is None and sample.startup is not None:
        start_seconds, first = sample.startup
        result = replace(
            result,
            start_seconds=start_seconds,
            first_seconds=first.seconds,
            first_allocations=first.allocations,
        )
    call = sample.steady_call
    return replace(
        result,
        status="ok" if is_last else "unfinished",
        steady_seconds=(*result.steady_seconds, call.seconds),
        steady_joules=(*result.steady_joules, *filter(None, [sample.joules])),
        bytes_to_device=call.bytes_to_device,
        bytes_from_device=call.bytes_from_device,
        peak_device_bytes=max(call.peak_device_bytes, result.peak_device_bytes or 0),
        peak_host_bytes=max(call.peak_host_bytes, result.peak_host_bytes or 0),
        emulated_flops=sum(worker.emulated_flops for worker in call.workers),
        ran_on=" + ".join(worker.name for worker in call.workers if worker.flops) or None,
    )
