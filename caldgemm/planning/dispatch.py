"""Who takes which tile next, as a run unfolds. Pure: the caller supplies the clock and the lock."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from caldgemm.planning.plan import Plan, WorkerPlan
from caldgemm.planning.tiling import Batch, Tile

# BLAS shares its cores with whatever else runs, so its promises are taken with some doubt.
_BLAS_DOUBT = 1.3
# Claimed tiles cannot be stolen. Where cutting a batch is free, allow for paces this far off.
_BATCH_DOUBT = 2.0


class Outlook(NamedTuple):
    pace: float  # elements of C a second
    busy_for: float  # seconds until what the worker has claimed is done


@dataclass(eq=False)
class Account:
    """One worker's work and pace. Work is counted in elements of C."""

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
        return self.active and tile.only in (None, self.plan.kind)

    def outlook(self, now: float) -> Outlook:
        """The plan's pace, until the run proves it wrong."""
        elapsed, unseen = self.busy_seconds, 0.0
        if self.running:
            elapsed += now - self.last_progress
            # The oldest two batches may be nearly done without any of their tiles showing it.
            unseen = 0.9 * min(self.running_area, 2 * next(iter(self.running.values())))
        most = self.done_area + unseen
        pace = max(self.expected_pace, self.done_area / elapsed if elapsed else 0.0)
        if (working := elapsed - self._filling_seconds()) > 0 and most:
            pace = min(pace, most / working)
        progress = min(max(pace * elapsed, self.done_area), most)
        return Outlook(pace, (self.done_area + self.running_area - progress) / pace)

    def _filling_seconds(self) -> float:
        """A device's pipeline starts slowly, which says nothing about its pace."""
        if self.plan.device is None:
            return 0.0
        estimate = self.plan.device.estimate
        return estimate.seconds - estimate.kernel_seconds


class Dispatcher:
    def __init__(self, plan: Plan) -> None:
        self._dynamic, self._slices = plan.dynamic, plan.tiling.slices
        self.accounts = [
            Account(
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
        return not self.orphans and not any(one.waiting or one.running for one in self.accounts)

    def claim(self, account: Account, now: float) -> Batch | None:
        """The worker's next batch, or None if it should take nothing for now."""
        batch = self._own(account, now) or self._orphan(account, now) or self._steal(account, now)
        if batch:
            if not account.running:
                account.last_progress = now
            area = sum(tile.area for tile in batch)
            account.running.update(dict.fromkeys(batch, area))
            account.running_area += area
        return batch

    def complete(self, account: Account, tile: Tile, now: float) -> None:
        del account.running[tile]
        account.running_area -= tile.area
        account.done_area += tile.area
        account.done_tiles += 1
        account.busy_seconds += now - account.last_progress
        account.last_progress = now

    def retire(self, account: Account) -> None:
        """Hand all that the worker has not finished to the others."""
        unfinished = [*account.running, *(t for batch in account.waiting for t in batch)]
        self.orphans.extend(tile._replace(only=None) for tile in unfinished)
        account.running.clear()
        account.waiting.clear()
        account.running_area = account.waiting_area = 0
        account.active = False

    def _own(self, account: Account, now: float) -> Batch | None:
        if not account.waiting:
            return None
        batch = account.waiting[0]
        count = self._affordable(account, batch, now) if self._dynamic else len(batch)
        if not count:
            return self._reserved(account)
        account.waiting.popleft()
        if rest := batch[count:]:
            account.waiting.appendleft(rest)
        account.waiting_area -= sum(tile.area for tile in batch[:count])
        return batch[:count]

    def _affordable(self, account: Account, batch: Batch, now: float) -> int:
        """How many of the batch's first tiles the worker should take now."""
        doubt = _BATCH_DOUBT if self._keeps_panels(account, batch) else 1.0

        def is_too_many(count: int) -> bool:
            return not self._is_best_placed(account, batch[:count], now, doubt if count > 1 else 1)

        return bisect_left(range(1, len(batch) + 1), True, key=is_too_many)

    def _keeps_panels(self, account: Account, batch: Batch) -> bool:
        """If not, each part of a batch that is cut up has to upload its panels again."""
        if (device := account.plan.device) is None:
            return False
        rows, columns = len({tile.row for tile in batch}), len({tile.column for tile in batch})
        return rows * self._slices <= device.slots.a and columns * self._slices <= device.slots.b

    def _reserved(self, account: Account) -> Batch | None:
        """A tile further on that no other worker may take."""
        for batch in account.waiting:
            if not any(other.accepts(batch[0]) for other in self.accounts if other is not account):
                account.waiting.remove(batch)
                account.waiting_area -= sum(tile.area for tile in batch)
                return batch
        return None

    def _orphan(self, account: Account, now: float) -> Batch | None:
        if self.orphans and self._is_best_placed(account, (self.orphans[0],), now):
            return (self.orphans.popleft(),)
        return None

    def _steal(self, thief: Account, now: float) -> Batch | None:
        if not self._dynamic:
            return None
        victims = [other for other in self.accounts if other is not thief and other.waiting]
        victims.sort(key=lambda one: _finish(one.outlook(now), one.waiting_area), reverse=True)
        for victim in victims:
            for position in reversed(range(len(victim.waiting))):
                batch = victim.waiting[position]
                if tile := next(filter(thief.accepts, reversed(batch)), None):
                    break
            if tile is None or not self._is_best_placed(thief, (tile,), now):
                continue
            if rest := tuple(other for other in batch if other != tile):
                victim.waiting[position] = rest
            else:
                del victim.waiting[position]
            victim.waiting_area -= tile.area
            thief.stolen_tiles += 1
            return (tile,)
        return None

    def _is_best_placed(self, account: Account, batch: Batch, now: float, doubt: float = 1) -> bool:
        """Whether the worker would finish this batch's last tile before the others could.

        The others would reach it when they have done all the work that is left. Whoever would
        finish a tile first always qualifies, so no tile is refused by all.
        """
        others = [o for o in self.accounts if o is not account and any(map(o.accepts, batch))]
        if not others:
            return True
        area, last_area = sum(tile.area for tile in batch), batch[-1].area
        left = sum(one.waiting_area for one in self.accounts) + sum(t.area for t in self.orphans)
        left -= area - last_area
        outlooks = {one: one.outlook(now) for one in (account, *others)}
        claimed = sum(outlooks[one].busy_for * outlooks[one].pace for one in others)
        all_done = (left + claimed) / sum(outlooks[one].pace for one in others)

        def finish(one: Account, more: int) -> float:
            return _finish(outlooks[one], more * (_BLAS_DOUBT if one.plan.kind == "blas" else 1))

        soonest = min(finish(one, last_area) for one in others)
        return doubt * finish(account, area) <= max(all_done, soonest)


def _finish(outlook: Outlook, more_area: float) -> float:
    return outlook.busy_for + more_area / outlook.pace
