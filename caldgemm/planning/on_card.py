"""Plans for arrays that another library keeps on a card, and whether to leave them to it.

That library is taken to be as fast as our native kernel, with no tiles and no set-up.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

from caldgemm.planning.facts import DeviceFacts
from caldgemm.planning.resident import (
    Limits,
    ResidentPlan,
    Tiles,
    largest_tiles,
    plan_tiles,
    product_flops,
)
from caldgemm.planning.solvers import (
    System,
    forced_depth,
    largest_update,
    solver_seconds,
    typical_rate,
)

# A shorter call never wins back our start, and even planning it would show.
SHORTEST_SECONDS = 3e-3
_START_SECONDS = 1e-3  # of waiting for the card, and of passing the call between threads
_LEAST_GAIN = 1.05


class CardProduct(NamedTuple):
    sizes: Tiles
    is_triangle: bool

    @property
    def flops(self) -> int:
        return product_flops(*self.sizes, self.is_triangle)


CardWork = CardProduct | System


@functools.lru_cache(maxsize=64)
def plan_on_card(work: CardWork, native: DeviceFacts, limits: Limits) -> ResidentPlan:
    kernels = filter(None, (native, native.emulating))
    plans = (_plan(work, device, native.rates.kernel_flops, limits) for device in kernels)
    return min(plans, key=lambda plan: plan.seconds)


def beats_library(plan: ResidentPlan, work: CardWork) -> bool:
    if isinstance(work, System):
        return _LEAST_GAIN * plan.seconds < solver_seconds(work, plan.native_flops)
    # Neither library's matmul saves the other half of a triangle.
    return _LEAST_GAIN * plan.seconds < product_flops(*work.sizes) / plan.native_flops


def _plan(work: CardWork, device: DeviceFacts, native_flops: float, limits: Limits) -> ResidentPlan:
    if isinstance(work, System):
        largest = largest_update(work)
        tiles = largest_tiles(largest, device, limits, device.budget_bytes)
        plan = plan_tiles(tiles, device, native_flops, limits, forced_depth(work))
        return replace(plan, seconds=solver_seconds(work, typical_rate(plan, largest)))
    tiles = largest_tiles(work.sizes, device, limits, device.budget_bytes)
    plan = plan_tiles(tiles, device, native_flops, limits, forced_depth=0)
    return replace(plan, seconds=_START_SECONDS + plan.product_seconds(*work))
