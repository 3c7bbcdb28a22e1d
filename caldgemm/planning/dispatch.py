"""Assigning tiles to workers during a run. The caller supplies the clock and the lock."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from caldgemm.planning.plan import Plan, WorkerPlan
from caldgemm.planning.tiling import Batch, Tile

# BLAS shares its cores with whatever else runs, so its predicted times are scaled by this.
_BLAS_MARGIN = 1.3
# Claimed tiles cannot be stolen. Where cutting a batch is free, allow for paces this far off.
_BATCH_MARGIN = 2.0
_UNREPORTED_SHARE = 0.9  # of the two oldest running batches may be done before any tile ends


class Forecast(NamedTuple):
    pace: float  # elements of C a second
    busy_for: float  # seconds until what the worker has claimed is done

    def finish(self, more_area: float) -> float:
        return self.busy_for + more_area / self.pace


@dataclass(eq=False)
class WorkerLoad:
    """One worker's work, in elements of C, and its pace."""

    plan: WorkerPlan
    expected_pace: float
    waiting: deque[Batch]
    waiting_area: int
    running: dict[Tile, int] = field(default_factory=dict)  # oldest first, with its batch's area
    running_area: int = 0
    done_area: int = 0
    done_tiles: int = 0
    stolen_tiles: int = 0
    busy_seconds: float = 0.0
    last_progress: float = 0.0
    active: bool = True

    def accepts(self, tile: Tile) -> bool:
        return self.active and tile.only in (None, "device" if self.plan.device else "blas")

    def forecast(self, now: float) -> Forecast:
        """Predict the worker's pace: the plan's, until the run shows another."""
        elapsed, unreported = self.busy_seconds, 0.0
        if self.running:
            elapsed += now - self.last_progress
            oldest_area = next(iter(self.running.values()))
            unreported = _UNREPORTED_SHARE * min(self.running_area, 2 * oldest_area)
        most = self.done_area + unreported
        pace = max(self.expected_pace, self.done_area / elapsed if elapsed else 0.0)
        if (working := elapsed - self._filling_seconds()) > 0 and most:
            pace = min(pace, most / working)
        progress = min(max(pace * elapsed, self.done_area), most)
        return Forecast(pace, (self.done_area + self.running_area - progress) / pace)

    def _filling_seconds(self) -> float:
        """Return the time that a device's pipeline takes to fill, which is not part of its pace."""
        if self.plan.device is None:
            return 0.0
        estimate = self.plan.device.estimate
        return estimate.seconds - estimate.kernel_seconds


class Dispatcher:
    """The source of a worker's tiles: its own, then a failed worker's, then stolen ones."""

    def __init__(self, plan: Plan) -> None:
        self._dynamic, self._slices = plan.dynamic, plan.tiling.slices
        self.loads = [
            WorkerLoad(
                worker,
                expected_pace=worker.flops_per_second / (2 * plan.tiling.k),
                waiting=deque(worker.batches),
                waiting_area=sum(tile.area for batch in worker.batches for tile in batch),
            )
            for worker in plan.workers
        ]
        self.orphans: deque[Tile] = deque()  # of workers that failed

    @property
    def finished(self) -> bool:
        return not self.orphans and not any(one.waiting or one.running for one in self.loads)

    def claim(self, load: WorkerLoad, now: float) -> Batch | None:
        """Return the worker's next batch, or None if it should take nothing for now."""
        batch = self._take_own(load, now) or self._take_orphan(load, now) or self._steal(load, now)
        if batch:
            if not load.running:
                load.last_progress = now
            area = sum(tile.area for tile in batch)
            load.running.update(dict.fromkeys(batch, area))
            load.running_area += area
        return batch

    def complete(self, load: WorkerLoad, tile: Tile, now: float) -> None:
        del load.running[tile]
        load.running_area -= tile.area
        load.done_area += tile.area
        load.done_tiles += 1
        load.busy_seconds += now - load.last_progress
        load.last_progress = now

    def retire(self, load: WorkerLoad) -> None:
        """Hand all that the worker has not finished to the others."""
        unfinished = [*load.running, *(t for batch in load.waiting for t in batch)]
        self.orphans.extend(tile._replace(only=None) for tile in unfinished)
        load.running.clear()
        load.waiting.clear()
        load.running_area = load.waiting_area = 0
        load.active = False

    def _take_own(self, load: WorkerLoad, now: float) -> Batch | None:
        if not load.waiting:
            return None
        batch = load.waiting[0]
        count = self._tiles_to_claim(load, batch, now) if self._dynamic else len(batch)
        if not count:
            return self._take_reserved(load)
        load.waiting.popleft()
        if rest := batch[count:]:
            load.waiting.appendleft(rest)
        load.waiting_area -= sum(tile.area for tile in batch[:count])
        return batch[:count]

    def _tiles_to_claim(self, load: WorkerLoad, batch: Batch, now: float) -> int:
        """Return how many of the batch's first tiles the worker should take now."""
        margin = _BATCH_MARGIN if len(batch) > 1 and self._keeps_panels(load, batch) else 1.0

        def is_too_many(count: int) -> bool:
            return not self._ends_first(load, batch[:count], now, margin if count > 1 else 1)

        return bisect_left(range(1, len(batch) + 1), True, key=is_too_many)

    def _keeps_panels(self, load: WorkerLoad, batch: Batch) -> bool:
        """Say whether the batch's panels all stay cached, so that cutting it adds no uploads."""
        if (device := load.plan.device) is None:
            return False
        rows, columns = len({tile.row for tile in batch}), len({tile.column for tile in batch})
        return rows * self._slices <= device.slots.a and columns * self._slices <= device.slots.b

    def _take_reserved(self, load: WorkerLoad) -> Batch | None:
        """Claim a later batch that no other worker may take."""
        for batch in load.waiting:
            if not any(other.accepts(batch[0]) for other in self.loads if other is not load):
                load.waiting.remove(batch)
                load.waiting_area -= sum(tile.area for tile in batch)
                return batch
        return None

    def _take_orphan(self, load: WorkerLoad, now: float) -> Batch | None:
        if self.orphans and self._ends_first(load, (self.orphans[0],), now):
            return (self.orphans.popleft(),)
        return None

    def _steal(self, thief: WorkerLoad, now: float) -> Batch | None:
        if not self._dynamic:
            return None
        victims = [other for other in self.loads if other is not thief and other.waiting]
        victims.sort(key=lambda one: one.forecast(now).finish(one.waiting_area), reverse=True)
        for victim in victims:
            for position in reversed(range(len(victim.waiting))):
                batch = victim.waiting[position]
                if tile := next(filter(thief.accepts, reversed(batch)), None):
                    break
            if tile is None or not self._ends_first(thief, (tile,), now):
                continue
            if rest := tuple(other for other in batch if other != tile):
                victim.waiting[position] = rest
            else:
                del victim.waiting[position]
            victim.waiting_area -= tile.area
            thief.stolen_tiles += 1
            return (tile,)
        return None

    def _ends_first(self, load: WorkerLoad, batch: Batch, now: float, margin: float = 1) -> bool:
        """Say whether the worker would finish this batch's last tile before the others could.

        The others would reach it when they have done all the work that is left. Whoever would
        finish a tile first always qualifies, so no tile is refused by all.
        """
        others = [o for o in self.loads if o is not load and any(map(o.accepts, batch))]
        if not others:
            return True
        area, last_area = sum(tile.area for tile in batch), batch[-1].area
        left = sum(one.waiting_area for one in self.loads) + sum(t.area for t in self.orphans)
        left -= area - last_area
        forecasts = {one: one.forecast(now) for one in (load, *others)}
        claimed = sum(forecasts[one].busy_for * forecasts[one].pace for one in others)
        all_done = (left + claimed) / sum(forecasts[one].pace for one in others)

        def finish(one: WorkerLoad, more: int) -> float:
            return forecasts[one].finish(more * (1 if one.plan.device else _BLAS_MARGIN))

        soonest = min(finish(one, last_area) for one in others)
        return margin * finish(load, area) <= max(all_done, soonest)
