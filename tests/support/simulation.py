"""Play a plan through the real dispatcher on a pretend clock."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from caldgemm.planning.dispatch import Dispatcher
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Batch, Tile

_TILES_AHEAD = 2  # on a device


@dataclass(frozen=True)
class Outcome:
    makespan_seconds: float
    batches: tuple[tuple[Batch, ...], ...]  # that each worker claimed


def simulate(plan: Plan, flops_per_second: Sequence[float]) -> Outcome:
    """Workers run at these true speeds, which the plan may not know, and claim tiles ahead."""
    dispatcher = Dispatcher(plan)
    free_at = [0.0] * len(plan.workers)
    claims: list[list[Batch]] = [[] for _ in plan.workers]
    events: list[tuple[float, int, int, Tile]] = []
    order, now = count(), 0.0
    while not dispatcher.finished:
        claimed = True
        while claimed:
            claimed = False
            for index, load in enumerate(dispatcher.loads):
                has_room = len(load.running) < (_TILES_AHEAD if load.plan.device else 1)
                if not (has_room and (batch := dispatcher.claim(load, now))):
                    continue
                claimed = True
                claims[index].append(batch)
                for tile in batch:
                    seconds = 2 * tile.area * plan.tiling.k / flops_per_second[index]
                    free_at[index] = max(now, free_at[index]) + seconds
                    heapq.heappush(events, (free_at[index], next(order), index, tile))
        now, _, index, tile = heapq.heappop(events)
        dispatcher.complete(dispatcher.loads[index], tile, now)
    return Outcome(now, tuple(map(tuple, claims)))
