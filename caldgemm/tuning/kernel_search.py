"""Searching the built-in kernels' parameters: from the fastest so far, one change at a time.

A build takes about a second, so two minutes allow some fifty trials. That is too few to fit a
model to, and the defaults are a good place to climb from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from caldgemm.families.base import Variant

_GROUP_EDGES = (1, 2, 4, 8, 16, 32, 64)
# The values that each parameter may take. `Variant.obstacle` rules out combinations.
LADDERS: Mapping[str, Mapping[str, tuple[int, ...]]] = {
    "tensor_core": {
        "warp_rows": (1, 2, 4),
        "warp_columns": (1, 2, 4, 8),
        "band": (1, 2, 4, 8, 16, 32),
    },
    "portable": {
        "item_rows": (2, 4, 8, 16),
        "item_columns": (2, 4, 8, 16),
        "width": (1, 2, 4),
        "step": (4, 8, 16, 32),
        "group_rows": _GROUP_EDGES[2:],
        "group_columns": _GROUP_EDGES[2:],
    },
    "cpu": {
        "item_rows": (2, 3, 4, 5, 6, 8, 10, 12, 14),
        "item_columns": (4, 8, 12, 16, 24, 32),
        "width": (2, 4, 8),
        "group_rows": _GROUP_EDGES,
        "group_columns": _GROUP_EDGES,
    },
}
# Limits on registers and on work-groups bound these products, so one may have to give way.
_TRADES = (
    ("warp_rows", "warp_columns"),
    ("item_rows", "item_columns"),
    ("group_rows", "group_columns"),
    ("item_rows", "group_rows"),
    ("item_columns", "group_columns"),
)
# Timings are noisy, so the search goes on from the runners-up too.
_LEADERS = 3


def neighbours(variant: Variant) -> Iterator[Variant]:
    """A step along one ladder; then a step up one, with a step down another."""
    ladders = LADDERS[variant.family]
    moves = [{name: way} for way in (1, -1) for name in ladders]
    moves += [{up: way, down: -way} for up, down in _TRADES for way in (1, -1)]
    moves += [{"width": way, "item_columns": way} for way in (1, -1)]
    for move in moves:
        changes: dict[str, Any] = {
            name: _step(ladders[name], getattr(variant, name), way) if name in ladders else None
            for name, way in move.items()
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
