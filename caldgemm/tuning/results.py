"""What a sweep measured, and the ranking of its points."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from caldgemm.system.child import Failure

Status = Literal["ok", "unfinished", Failure]
Ranking = Literal["speed", "energy"]

# Repeats can agree by chance, so no difference below this counts.
LEAST_NOISE = 0.01


@dataclass(frozen=True, kw_only=True)
class PointResult:
    """One point of a sweep. What was not measured, or not verified, is None.

    Attributes
    ----------
    values : mapping
        The swept fields' values.
    status, cause : str
        "ok", "failed", "wrong", "crashed", "hung" or "unfinished", and the cause of a failure.
    shape, ran_on : str
        m, n and k as in "4096x4096x1024", and the workers' names joined by " + ".
    flops : int
        2mnk.
    steady_seconds, steady_joules : tuple of float
        The time of each repeat, and its energy in a sweep that ranks by that.
    seconds, gflops, joules, gflops_per_watt : float
        Their medians, and the rates that follow.
    spread : float
        The times' interquartile range, over their median.
    start_seconds : float
        The time to make the engine, which is when it preallocates.
    first_seconds, first_allocations
        The time and the new buffers of that engine's first call.
    bytes_to_device, bytes_from_device, peak_device_bytes, peak_host_bytes, emulated_flops : int
        As in a steady call's report.
    """

    values: Mapping[str, Any]
    flops: int
    status: Status = "unfinished"
    cause: str = ""
    steady_seconds: tuple[float, ...] = ()
    steady_joules: tuple[float, ...] = ()
    start_seconds: float | None = None
    first_seconds: float | None = None
    first_allocations: int | None = None
    bytes_to_device: int | None = None
    bytes_from_device: int | None = None
    peak_device_bytes: int | None = None
    peak_host_bytes: int | None = None
    emulated_flops: int | None = None
    shape: str | None = None
    ran_on: str | None = None

    @property
    def seconds(self) -> float | None:
        """The median time of the steady calls."""
        return statistics.median(self.steady_seconds) if self.steady_seconds else None

    @property
    def spread(self) -> float | None:
        """The steady calls' interquartile range, over their median."""
        return _spread(self.steady_seconds)

    @property
    def gflops(self) -> float | None:
        return self.seconds and self.flops / self.seconds / 1e9

    @property
    def joules(self) -> float | None:
        return statistics.median(self.steady_joules) if self.steady_joules else None

    @property
    def gflops_per_watt(self) -> float | None:
        return self.joules and self.flops / self.joules / 1e9


def score(point: PointResult, rank_by: Ranking = "speed") -> float:
    return (point.gflops_per_watt if rank_by == "energy" else point.gflops) or 0.0


def noise(point: PointResult, rank_by: Ranking = "speed") -> float:
    return _spread(point.steady_joules if rank_by == "energy" else point.steady_seconds) or 0.0


def beats(one: PointResult, other: PointResult, rank_by: Ranking = "speed") -> bool:
    """Tell whether `one` is better by more than the two spreads together."""
    margin = max(LEAST_NOISE, noise(one, rank_by) + noise(other, rank_by))
    return score(one, rank_by) > score(other, rank_by) * (1 + margin)


@dataclass(frozen=True)
class RankedPoints:
    points: tuple[PointResult, ...]  # in the order of the grid
    rank_by: Ranking = "speed"

    @cached_property
    def ranked(self) -> tuple[PointResult, ...]:
        """The verified points, best first."""
        verified = (point for point in self.points if point.status == "ok")
        return tuple(sorted(verified, key=lambda point: -score(point, self.rank_by)))

    @property
    def best(self) -> PointResult | None:
        return self.ranked[0] if self.ranked else None

    def verdict(self, point: PointResult) -> Literal["best", "tie", ""]:
        """Return "best", "tie" for a point within noise of the best, or nothing."""
        if self.best is None or point.status != "ok":
            return ""
        if point is self.best:
            return "best"
        return "" if beats(self.best, point, self.rank_by) else "tie"


def _spread(samples: tuple[float, ...]) -> float | None:
    if len(samples) < 2:
        return None
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / median
