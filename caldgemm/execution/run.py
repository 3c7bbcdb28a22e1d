"""Running one plan's workers to the end, or stopping them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

import numpy as np

from caldgemm.execution.threads import Pool, run_in_parallel
from caldgemm.execution.tile_queue import TileQueue
from caldgemm.report import WorkerReport
from caldgemm.views import Matrix, ceil_div, cuts

_PASS_CHUNK_ELEMENTS = 1 << 21


class Worker(Protocol):
    def run(self) -> None:
        """Take tiles from the queue until the run is over, and then leave it."""

    def report(self) -> WorkerReport: ...


def run_workers(queue: TileQueue, crew: Sequence[tuple[Worker, Pool]]) -> None:
    """However this ends, C is written no more. Devices may go on draining their queues."""
    for _, pool in crew:
        pool.start_threads()  # if that fails, it must be before any worker writes
    try:
        for jobs in [pool.start([worker.run]) for worker, pool in crew]:
            jobs.wait()
    except BaseException:
        while True:
            with suppress(KeyboardInterrupt):  # a second Ctrl-C must not cut this short
                queue.cancel()
                break
        raise


def scale(c: Matrix, beta: float, threads: int) -> None:
    """c = beta * c: all that there is to do when alpha or k is 0."""

    def scale_rows(rows: slice) -> None:
        with np.errstate(all="ignore"):
            if beta == 0:
                c[rows] = 0.0
            else:
                c[rows] *= beta

    if beta == 1 or not c.size:
        return
    if c.size <= _PASS_CHUNK_ELEMENTS:
        scale_rows(slice(None))
        return
    chunks = cuts(c.shape[0], ceil_div(_PASS_CHUNK_ELEMENTS, c.shape[1]))
    run_in_parallel([partial(scale_rows, rows) for rows in chunks], threads)
