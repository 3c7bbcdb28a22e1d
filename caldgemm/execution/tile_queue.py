"""The one queue from which a run's workers take tiles, and which they ask before writing to C.

A tile is waiting, running, writing or done. Only a tile that is writing may touch C, so a failed
worker's running tiles can be done again by others, and a cancelled run can be made to stop.

A signal handler can raise between any two lines on the calling thread. So a tile is recorded before
its write and again after it, and what C holds is told from those two records alone.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Protocol

from caldgemm.errors import DeviceError
from caldgemm.planning.dispatch import Dispatcher, WorkerLoad
from caldgemm.planning.leftovers import joined
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Batch, Tile
from caldgemm.report import WorkerReport
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock
from caldgemm.system.threads import Latch, ThreadPool

# A worker that was refused a tile asks again this often, in case the others have fallen behind.
_RECONSIDER_SECONDS = 0.02
# After a second Ctrl-C, writes to C that have begun get this long to end.
_LAST_WAIT_SECONDS = 1.0
_Origin = tuple[int, int, int]


class RejectedStepError(DeviceError):
    """A sound device ends the run, so that the rest is planned for data that is not emulated."""


class TileQueue:
    """The dispatcher behind a lock, with a record of the writes to C.

    Once `is_outdated`, it gives out no more tiles, and what is left can get a better plan.
    """

    def __init__(
        self,
        plan: Plan,
        progress: Callable[[int], None] | None = None,
        is_outdated: Callable[[], bool] = lambda: False,
    ) -> None:
        self._dispatcher = Dispatcher(plan)
        self._plan = plan
        self._progress, self._is_outdated = progress, is_outdated
        # Blocks enter the bare lock, since Ctrl-C while entering a Condition leaves it held.
        self._lock = SignalSafeLock()
        self._changed = threading.Condition(self._lock)
        self._writing: dict[_Origin, int] = {}  # the thread that began each write
        self._written: dict[_Origin, bool] = {}  # whether the tile is right
        self.loads = self._dispatcher.loads
        self.cancelled = False
        self.ended = Latch()  # every worker has left
        self.failures: dict[str, BaseException] = {}  # by worker, until they are dealt with

    def incomplete(self) -> tuple[list[Tile], list[Tile]]:
        """Return the blocks that can still be computed, and the tiles that are damaged."""
        with self._lock:
            cut_short = dict.fromkeys(self._writing if self._plan.shape.reads_c else (), False)
            is_right = cut_short | self._written
        unfinished: list[Tile] = []
        damaged: list[Tile] = []
        for worker in self._plan.workers:
            for tile in chain.from_iterable(worker.batches):
                if not is_right.get(tile.origin):
                    (damaged if tile.origin in is_right else unfinished).append(tile)
        return joined(self._plan.tiling, unfinished) if is_right else unfinished, damaged

    @property
    def is_finished(self) -> bool:
        return self._dispatcher.finished

    def has_unclaimed(self) -> bool:
        if self._is_outdated():
            return False
        return bool(self._dispatcher.orphans) or any(load.waiting for load in self.loads)

    def claim(self, load: WorkerLoad) -> Batch | None:
        """Return the worker's next tiles, if there are any for it right now."""
        with self._lock:
            return self._claim(load)

    def await_claim(self, load: WorkerLoad, gave_up: Callable[[], bool]) -> Batch | None:
        """Wait for the worker's next tiles. Return None once nobody has any left to claim."""
        with self._lock:
            while not (self.cancelled or gave_up()) and self.has_unclaimed():
                if batch := self._claim(load):
                    return batch
                self._changed.wait(_RECONSIDER_SECONDS)
            return None

    def begin_write(self, tile: Tile) -> bool:
        """Say whether a finished tile may be written. If so, `end_write` must follow."""
        with self._lock:
            if not self.cancelled:
                self._writing[tile.origin] = threading.get_ident()
            return not self.cancelled

    def end_write(self, load: WorkerLoad, tile: Tile, done: bool, damaged: bool = False) -> None:
        with self._lock:
            if done or damaged:
                self._written[tile.origin] = done
                self._dispatcher.complete(load, tile, time.perf_counter())
            del self._writing[tile.origin]
            self._changed.notify_all()
        if done and self._progress is not None:
            self._progress(2 * tile.area * self._plan.tiling.k)

    def leave(self, load: WorkerLoad, failure: BaseException | None) -> None:
        """Take the worker out of the run. What it has not finished goes to the others."""
        with self._lock:
            self._dispatcher.retire(load)
            if failure is not None:
                self.failures[load.plan.name] = failure
                # Only a device's failure can be made good by the others.
                self.cancelled |= not isinstance(failure, DeviceError)
            if isinstance(failure, RejectedStepError):
                self._is_outdated = lambda: True
            self._changed.notify_all()
            if not any(one.active for one in self.loads):
                self.ended.set()

    def cancel(self) -> None:
        """Refuse all further writes."""
        with self._lock:
            self.cancelled = True
            self._changed.notify_all()

    def stop(self) -> None:
        """Cancel, and wait until no other thread writes to C, or briefly if interrupted."""
        this_thread, deadline = {threading.get_ident()}, math.inf
        interruption: BaseException | None = None

        def is_over() -> bool:
            with self._lock:
                return set(self._writing.values()) <= this_thread or time.monotonic() > deadline

        while True:
            try:
                self.cancel()
                RUNTIME.wait_until(is_over)
                break
            except BaseException as error:
                interruption = error
                deadline = min(deadline, time.monotonic() + _LAST_WAIT_SECONDS)
        if interruption is not None:
            raise interruption

    def _claim(self, load: WorkerLoad) -> Batch | None:
        if self.cancelled or self._is_outdated():
            return None
        batch = self._dispatcher.claim(load, time.perf_counter())
        if batch and len(self.loads) > 1:
            self._changed.notify_all()
        return batch


class Worker(Protocol):
    def run(self) -> None:
        """Take tiles until none is left to claim. Leave the queue once they are finished."""

    def report(self) -> WorkerReport: ...


def start_workers(workers: Sequence[tuple[Worker, ThreadPool | None]]) -> None:
    """Run the workers, on this thread if one has no pool, until they have claimed every tile."""
    started = [pool.start([worker.run]) for worker, pool in workers if pool]
    for worker, pool in workers:
        if pool is None:
            worker.run()
    for jobs in started:
        jobs.wait()
