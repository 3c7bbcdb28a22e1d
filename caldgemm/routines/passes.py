"""These functions make the solvers' passes over whole matrices, on several cores."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Literal

import numpy as np

from caldgemm.arrays import Matrix, cuts, runs_along_rows
from caldgemm.cpu.elementwise import copy_into, for_row_chunks
from caldgemm.system import topology
from caldgemm.system.threads import run_in_parallel

# A square of this edge stays in a core's cache while it is transposed.
_EDGE = 256
# Rows of a power of two in length would all fall into the same few sets of the cache.
_PADDING = 8


def copied(source: Matrix, order: Literal["F", "K"], cores: Collection[int]) -> Matrix:
    """Return a float64 copy."""
    target = np.empty_like(source, np.float64, order)
    if runs_along_rows(target) == runs_along_rows(source) or min(source.shape) < _EDGE:
        copy_into(target, source, cores)
        return target

    def copy_columns(columns: slice) -> None:
        for rows in cuts(len(source), _EDGE):
            target[rows, columns] = _padded(source[rows, columns])

    _for_each_strip(source.shape[1], copy_columns, cores)
    return target


def mirror(a: Matrix, cores: Collection[int]) -> None:
    """Copy the lower triangle into the upper one."""

    def mirror_rows(rows: slice) -> None:
        for columns in cuts(rows.start, _EDGE):
            a[columns, rows] = _padded(a[rows, columns]).T
        square = a[rows, rows]
        np.copyto(square, square.T, where=~np.tri(len(square), dtype=bool))

    _for_each_strip(len(a), mirror_rows, cores)


def clear_upper(a: Matrix, cores: Collection[int]) -> None:
    def clear_columns(columns: slice) -> None:
        a[: columns.start, columns] = 0.0
        a[columns, columns] = np.tril(a[columns, columns])

    _for_each_strip(len(a), clear_columns, cores)


def is_finite(a: Matrix, cores: Collection[int]) -> bool:
    stored = a if runs_along_rows(a) else a.T
    verdicts: list[np.bool_] = []
    for_row_chunks(stored, lambda rows: verdicts.append(np.isfinite(stored[rows]).all()), cores)
    return all(verdicts)


def one_norm(a: Matrix, cores: Collection[int]) -> float:
    """Return the largest sum of magnitudes in a column."""
    sums = np.zeros(a.shape[1])

    def sum_columns(columns: slice) -> None:
        with np.errstate(all="ignore"):
            for rows in cuts(len(a), 2 * _EDGE):
                sums[columns] += np.abs(a[rows, columns]).sum(axis=0)

    _for_each_strip(a.shape[1], sum_columns, cores)
    return float(sums.max())


def _padded(square: Matrix) -> Matrix:
    if not runs_along_rows(square):
        return _padded(square.T).T
    copy = np.empty((_EDGE, _EDGE + _PADDING))[: square.shape[0], : square.shape[1]]
    copy[:] = square
    return copy


def _for_each_strip(length: int, function: Callable[[slice], None], cores: Collection[int]) -> None:
    jobs = [partial(function, strip) for strip in cuts(length, _EDGE)]
    run_in_parallel(jobs[::-1], topology.thread_budget(cores), cores)
