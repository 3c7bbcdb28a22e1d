"""The solvers' passes over whole matrices, on several cores."""

from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial

import numpy as np

from caldgemm.arrays import Matrix, Triangle, cuts, row_pitch, runs_along_rows, strips
from caldgemm.cpu.copiers import Copiers
from caldgemm.cpu.elementwise import for_row_chunks, scale
from caldgemm.cpu.views import Destination
from caldgemm.routines import lapack
from caldgemm.system import topology
from caldgemm.system.threads import run_in_parallel

# A merge cannot be interrupted, so a copy goes in pieces.
_PIECE_ELEMENTS = 1 << 26
_ABOVE_DIAGONAL = Triangle("upper", 1)
# A square of this edge is transposed within a core's cache. A power of two would thrash that.
_BAND_ROWS = 248


def copy(
    target: Matrix,
    source: Matrix,
    cores: Collection[int],
    triangle: Triangle | None = None,
    beta: float = 0.0,
) -> None:
    """Set target = source + beta target, or a triangle. The copiers transpose at full speed."""
    if not runs_along_rows(target):
        target, source, triangle = target.T, source.T, triangle and triangle.transposed()
    (height, width), destination = target.shape, Destination(target, triangle)
    with closing(Copiers(topology.thread_budget(cores), cores)) as copiers:
        for rows in cuts(height, max(1, _PIECE_ELEMENTS // max(1, width))):
            copiers.merge(destination[rows, slice(0, width)], source[rows], beta)


def mirror_lower(a: Matrix, cores: Collection[int]) -> None:
    copy(a, a.T, cores, _ABOVE_DIAGONAL)


def symmetrise(a: Matrix, cores: Collection[int]) -> None:
    """Average the triangles. Mirroring one would spoil an ill-conditioned inverse's residual."""
    diagonal = a.diagonal().copy()
    scale(a, 0.5, cores)
    copy(a, a.T, cores, _ABOVE_DIAGONAL.transposed(), beta=1.0)
    np.fill_diagonal(a, diagonal)
    mirror_lower(a, cores)


def clear_upper(a: Matrix, cores: Collection[int]) -> None:
    if runs_along_rows(a):
        scale(a, 0.0, cores, _ABOVE_DIAGONAL)
    else:
        scale(a.T, 0.0, cores, _ABOVE_DIAGONAL.transposed())


def is_finite(a: Matrix, cores: Collection[int]) -> bool:
    stored = a if runs_along_rows(a) else a.T
    verdicts: list[np.bool_] = []
    for_row_chunks(stored, lambda rows: verdicts.append(np.isfinite(stored[rows]).all()), cores)
    return all(verdicts)


def is_zero(a: Matrix, triangle: Triangle, cores: Collection[int]) -> bool:
    if not runs_along_rows(a):
        a, triangle = a.T, triangle.transposed()

    def holds(rows: slice) -> bool:
        blocks = strips(a[rows], triangle.from_corner(rows.start, 0))
        return not any(a[rows][block].any(where=mask) for block, mask in blocks)

    return _holds_for_all_rows(holds, len(a), cores)


def is_symmetric(a: Matrix, cores: Collection[int]) -> bool:
    def holds(rows: slice) -> bool:
        spans = cuts(len(a), _BAND_ROWS, rows.start)
        return all(np.array_equal(a[rows, span], a[span, rows].copy().T) for span in spans)

    return _holds_for_all_rows(holds, len(a), cores)


def _holds_for_all_rows(
    holds: Callable[[slice], bool], height: int, cores: Collection[int]
) -> bool:
    """Test bands of rows until one fails. The first or last row refutes an ordinary matrix."""
    if not (holds(slice(0, 1)) and holds(slice(height - 1, height))):
        return False
    failed: list[slice] = []

    def test(rows: slice) -> None:
        if not failed and not holds(rows):
            failed.append(rows)

    tests = [partial(test, rows) for rows in cuts(height, _BAND_ROWS)]
    run_in_parallel(tests, topology.thread_budget(cores), cores)
    return not failed


def swap_rows(
    a: Matrix, pivots: lapack.Pivots, rows: slice, cores: Collection[int], backwards: bool = False
) -> None:
    """Swap each of these rows with its pivot, in turn."""
    if not a.size or rows.start >= rows.stop:
        return
    swap = lapack.swapper(pivots, rows, backwards)
    if row_pitch(a.T):
        for_row_chunks(a.T, lambda columns: swap(a[:, columns]), cores)
    else:
        swap(order := np.arange(len(a), dtype=np.float64)[:, np.newaxis])
        sources = order[:, 0].astype(np.intp)
        for_row_chunks(a.T, lambda columns: np.copyto(a[:, columns], a[sources, columns]), cores)
