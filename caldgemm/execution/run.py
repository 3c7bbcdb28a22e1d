"""Running one plan's workers to the end, or stopping them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from caldgemm.execution.tile_queue import TileQueue
from caldgemm.report import WorkerReport
from caldgemm.system.threads import ThreadPool


class Worker(Protocol):
    def run(self) -> None:
        """Take tiles from the queue until the run is over, and then leave it."""

    def report(self) -> WorkerReport: ...


def run_workers(queue: TileQueue, workers: Sequence[tuple[Worker, ThreadPool]]) -> None:
    """However this ends, C is written no more. Devices may go on draining their queues."""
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
