"""One-off elementwise passes over large matrices, on several cores."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from caldgemm.arrays import Matrix, Triangle, cuts, runs_along_rows, strips
from caldgemm.system import topology
from caldgemm.system.threads import run_in_parallel

_CHUNK_ELEMENTS = 1 << 19
# Starting threads takes as long as one of them needs for a few chunks.
_CHUNKS_PER_THREAD = 4


def for_row_chunks(
    matrix: Matrix, function: Callable[[slice], object], cores: Collection[int] = ()
) -> None:
    """Call `function` with slices that cover the matrix's rows; by default on every core."""
    chunks = list(cuts(matrix.shape[0], max(1, _CHUNK_ELEMENTS // max(1, matrix.shape[1]))))
    worthwhile = len(chunks) // _CHUNKS_PER_THREAD
    if worthwhile < 2:
        for chunk in chunks:
            function(chunk)
        return
    threads = min(worthwhile, topology.thread_budget(cores or topology.allowed_cores()))
    run_in_parallel([partial(function, chunk) for chunk in chunks], threads, cores)


def copy_into(target: Matrix, source: Matrix, cores: Collection[int] = ()) -> None:
    if not runs_along_rows(target):
        target, source = target.T, source.T
    for_row_chunks(target, lambda rows: np.copyto(target[rows], source[rows]), cores)


def scale(
    c: Matrix, beta: complex, cores: Collection[int], triangle: Triangle | None = None
) -> None:
    """Set c = beta * c, which is the whole product when alpha or k is 0."""

    def scale_rows(rows: slice) -> None:
        for block, mask in strips(c[rows], triangle and triangle.from_corner(rows.start, 0)):
            part = c[rows][block]
            if beta == 0:
                np.copyto(part, 0.0, where=mask)
            else:
                with np.errstate(all="ignore"):
                    np.multiply(part, beta, out=part, where=mask)

    if beta != 1 and c.size:
        for_row_chunks(c, scale_rows, cores)
