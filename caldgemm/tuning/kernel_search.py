"""A hill climb over kernels: from the fastest variants so far, one change at a time.

A build takes about a second, so two minutes allow some fifty trials. That is too few to fit a
model to, and the defaults are a good place to climb from.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import Any

from caldgemm.families.base import Variant

# Timings are noisy, so the search goes on from this many of the fastest variants.
_FASTEST_COUNT = 3


def neighbours(variant: Variant) -> Iterator[Variant]:
    """Yield the variants one step along a ladder, then those a joint step along two."""
    ladders = variant.ladders
    moves = [{name: way} for way in (1, -1) for name in ladders]
    for step, sign in product(variant.joint_steps, (1, -1)):
        moves.append({name: sign * way for name, way in step.items()})
    for move in moves:
        changes: dict[str, Any] = {
            name: _step(ladders[name], getattr(variant, name), way) for name, way in move.items()
        }
        if None not in changes.values():
            yield replace(variant, **changes)


def climb(
    seeds: Sequence[Variant],
    can_work: Callable[[Variant], bool],
    measure: Callable[[Variant], float],
    has_time: Callable[[], bool],
) -> dict[Variant, float]:
    """Return the rate of each variant that was tried. `measure` gives 0 for one that failed."""
    rates: dict[Variant, float] = {}
    while has_time():
        nearby = (other for fast in fastest_few(rates) for other in neighbours(fast))
        untried = (one for one in chain(seeds, nearby) if one not in rates and can_work(one))
        if (variant := next(untried, None)) is None:
            break
        rates[variant] = measure(variant)
    return rates


def fastest_few(rates: Mapping[Variant, float]) -> list[Variant]:
    """Return the few fastest variants that worked, in order."""
    return sorted(filter(rates.get, rates), key=lambda variant: -rates[variant])[:_FASTEST_COUNT]


def _step(ladder: tuple[int, ...], value: int, way: int) -> int | None:
    return next((other for other in ladder[::way] if way * other > way * value), None)
