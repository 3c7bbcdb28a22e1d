"""The workers of a run take their tiles from one queue, and ask it before they write to C.

A tile is waiting, running, writing or done. Only a tile that is writing may touch C, so a failed
worker's running tiles can be done again by others, and a cancelled run can be made to stop.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from caldgemm.errors import DeviceError
from caldgemm.planning.dispatch import Dispatcher, WorkerLoad
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Batch, Tile
from caldgemm.report import WorkerReport
from caldgemm.system.threads import ThreadPool

# A worker that was refused a tile asks again this often, in case the others have fallen behind.
_RECONSIDER_SECONDS = 0.02


class TileQueue:
    """A tile queue puts the dispatcher behind a lock, and counts the workers that write to C."""

    def __init__(self, plan: Plan, progress: Callable[[int], None] | None = None) -> None:
        self._dispatcher = Dispatcher(plan)
        self._flops_per_element = 2 * plan.tiling.k
        self._progress = progress
        # Blocks enter the bare lock, since Ctrl-C while entering a Condition leaves it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._writers = 0
        self.loads = self._dispatcher.loads
        self.cancelled = False
        self.damaged: list[Tile] = []
        self.failures: list[tuple[WorkerLoad, BaseException]] = []

    @property
    def unfinished(self) -> list[Tile]:
        """These are the tiles that remain undone once every worker has left."""
        return list(self._dispatcher.orphans)

    def claim(self, load: WorkerLoad) -> Batch | None:
        """Return the worker's next tiles, if there are any for it right now."""
        with self._lock:
            return self._claim(load)

    def await_claim(self, load: WorkerLoad, gave_up: Callable[[], bool]) -> Batch | None:
        """Wait for the worker's next tiles. Return None only when the run is over for it."""
        with self._lock:
            while not (self.cancelled or gave_up() or self._dispatcher.finished):
                if batch := self._claim(load):
                    return batch
                self._changed.wait(_RECONSIDER_SECONDS)
            return None

    def begin_write(self) -> bool:
        """Say whether a finished tile may be written. If so, `end_write` must follow."""
        with self._lock:
            self._writers += not self.cancelled
            return not self.cancelled

    def end_write(self, load: WorkerLoad, tile: Tile, done: bool, damaged: bool = False) -> None:
        with self._lock:
            self._writers -= 1
            if done or damaged:
                self._dispatcher.complete(load, tile, time.perf_counter())
            if damaged:
                self.damaged.append(tile)
            self._changed.notify_all()
        if done and self._progress is not None:
            self._progress(tile.area * self._flops_per_element)

    def leave(self, load: WorkerLoad, failure: BaseException | None) -> None:
        """Take the worker out of the run. What it has not finished goes to the others."""
        with self._lock:
            self._dispatcher.retire(load)
            if failure is not None:
                self.failures.append((load, failure))
                # Only a device's failure can be made good by the others.
                self.cancelled |= not isinstance(failure, DeviceError)
            self._changed.notify_all()

    def cancel(self) -> None:
        """Cancel the run, and wait until no worker writes to C."""
        with self._lock:
            self.cancelled = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._writers)

    def _claim(self, load: WorkerLoad) -> Batch | None:
        batch = None if self.cancelled else self._dispatcher.claim(load, time.perf_counter())
        if batch and len(self.loads) > 1:
            self._changed.notify_all()
        return batch


class Worker(Protocol):
    def run(self) -> None:
        """Take tiles from the queue until the run is over, and then leave it."""

    def report(self) -> WorkerReport: ...


def run_workers(queue: TileQueue, workers: Sequence[tuple[Worker, ThreadPool]]) -> None:
    """Run the workers. However this ends, C is written no more, though devices may still drain."""
    for _, pool in workers:
        pool.start_threads()  # if that fails, it must be before any worker writes
    try:
        for jobs in [pool.start([worker.run]) for worker, pool in workers]:
            jobs.wait()
    except BaseException:
        while True:
            with suppress(KeyboardInterrupt):  # a second Ctrl-C must not cut this short
                queue.cancel()
                break
        raise
