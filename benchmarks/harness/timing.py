"""The timing loop, in which contenders take turns and every sample is verified."""

import math
import statistics
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol

from caldgemm.diagnostics.energy import EnergyMeter

Run = Callable[[], Any]
# It holds a device's memory only during its turn, since a card has room for one at a time.
Contender = Callable[[], AbstractContextManager[Run]]


class BenchmarkError(Exception):
    """A result is wrong, or a figure would not mean what its label says."""


class Referee(Protocol):
    def prepare(self) -> None:
        """Get ready for a call, so that an earlier result cannot pass for its own."""

    def error(self, result: Any) -> float:
        """Return the result's error over the most that is allowed."""


@dataclass(frozen=True)
class Pace:
    """How long a race lasts. Each turn is a warm-up, and then at least one sample."""

    turns: int = 2
    samples: int = 3  # in a turn, at most
    turn_seconds: float = 1.0  # of samples, after which a turn ends
    burst_seconds: float = 0.0  # a sample is the mean of the calls that fill this time
    slow_seconds: float = math.inf  # a warm-up that takes longer is the turn's one sample


@dataclass
class Timing:
    """Each list holds figures for one call."""

    samples: list[float] = field(default_factory=list)
    warm_ups: list[float] = field(default_factory=list)
    joules: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the range of the samples, as a share of their median."""
        return (max(self.samples) - min(self.samples)) / 2 / self.seconds


def ready(run: Run) -> Contender:
    """Make a contender of a call that needs nothing opened."""
    return lambda: nullcontext(run)


def race(
    contenders: Mapping[str, Contender],
    referee: Referee,
    pace: Pace,
    meter: EnergyMeter | None = None,
) -> dict[str, Timing]:
    timings = {name: Timing() for name in contenders}
    for turn in range(pace.turns):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:  # so that a drift favours nobody
            with contenders[name]() as run:
                _take_turn(name, run, timings[name], referee, pace, meter)
            del run  # which may hold a peer's arrays
    return timings


def _take_turn(
    name: str, run: Run, timing: Timing, referee: Referee, pace: Pace, meter: EnergyMeter | None
) -> None:
    samples: list[float] = []
    is_warm = False
    while not samples or (len(samples) < pace.samples and sum(samples) < pace.turn_seconds):
        referee.prepare()
        if meter and is_warm:
            meter.start()
        seconds, calls, result = _burst(run, pace.burst_seconds)
        if meter and is_warm and (joules := meter.stop()) is not None:
            timing.joules.append(joules / calls)
        # A warm-up's check would rest the card, whose clock follows the last second's work.
        if is_warm or seconds > pace.slow_seconds:
            if not (error := referee.error(result)) <= 1:
                raise BenchmarkError(f"{name} is wrong, by {error:.3g} times the allowed error")
            samples.append(seconds)
        else:
            timing.warm_ups.append(seconds)
        if samples and not is_warm:
            break
        is_warm, result = True, None  # there may be no room for two results
    timing.samples += samples


def _burst(run: Run, least_seconds: float) -> tuple[float, int, Any]:
    """Return the seconds of each call, their number, and the last one's result."""
    start, calls = perf_counter(), 0
    while True:
        result, calls = run(), calls + 1
        if (seconds := perf_counter() - start) >= least_seconds:
            return seconds / calls, calls, result
        del result
