"""Searching the built-in kernels' parameters: from the fastest so far, one change at a time.

A build takes about a second, so two minutes allow some fifty trials. That is too few to fit a
model to, and the defaults are a good place to climb from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from caldgemm.families.base import Variant

# Timings are noisy, so the search goes on from the runners-up too.
_LEADERS = 3


def neighbours(variant: Variant) -> Iterator[Variant]:
    """A step along one ladder; then a step up one, with a step down another."""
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
    """The rate of each variant that was tried. `measure` gives 0 for one that failed."""
    rates: dict[Variant, float] = {}
    while has_time():
        nearby = (other for leader in leaders(rates) for other in neighbours(leader))
        untried = (one for one in chain(seeds, nearby) if one not in rates and can_work(one))
        if (variant := next(untried, None)) is None:
            break
        rates[variant] = measure(variant)
    return rates


def leaders(rates: Mapping[Variant, float]) -> list[Variant]:
    """The few fastest that worked, in order."""
    return sorted(filter(rates.get, rates), key=lambda variant: -rates[variant])[:_LEADERS]


def _step(ladder: tuple[int, ...], value: int, way: int) -> int | None:
    return next((rung for rung in ladder[::way] if way * rung > way * value), None)
