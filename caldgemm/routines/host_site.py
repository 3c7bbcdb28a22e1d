"""The steps of a solver in LAPACK, which takes what remains when no device is left."""

import sys
from collections.abc import Collection
from contextlib import nullcontext
from typing import cast

import numpy as np

from caldgemm.arrays import Matrix, Triangle, cuts
from caldgemm.cpu import blas
from caldgemm.cpu.elementwise import scale
from caldgemm.routines import lapack, passes
from caldgemm.routines.arguments import Argument
from caldgemm.routines.lapack import Pivots

_SUMMED_COLUMNS = 256


class HostBlock:
    """All of an argument's remaining columns, in its target."""

    def __init__(self, matrix: Matrix, lower: bool, sums: bool) -> None:
        self.matrix = matrix
        self._sums = _magnitudes(matrix, lower) if sums else (np.empty(0),) * 2

    def need(self, columns: int) -> None:
        pass

    def finish(self, rows: int = 0, columns: int = 0) -> None:
        pass

    def magnitudes(self) -> tuple[Matrix, Matrix]:
        return cast(tuple[Matrix, Matrix], self._sums)

    def store(self, columns: int | None = None) -> None:
        pass


class HostSite:
    """The methods are those of `DeviceSite`."""

    width = sides_width = sys.maxsize
    holds_all = False
    writing = nullcontext

    def __init__(self, cores: Collection[int]) -> None:
        self._cores, self._pivots = cores, np.empty(0, np.int64)

    def load(
        self, a: Argument, columns: slice, lower: bool = False, sums: bool = False
    ) -> HostBlock:
        place = slice(columns.start if lower else 0, None), columns
        block = cast(Matrix, a.target)[place]
        a.begin_write()
        if a.source is None:
            block[...] = 0.0
            np.fill_diagonal(block[columns], 1.0)
        elif not a.is_in_place:
            passes.copy(block, a.source[place], self._cores, Triangle("lower") if lower else None)
        return HostBlock(block, lower, sums)

    load_sides = load

    def set_pivots(self, pivots: Pivots) -> None:
        self._pivots = pivots

    def swap_rows(self, b: Matrix, rows: slice, backwards: bool = False) -> None:
        passes.swap_rows(b, self._pivots, rows, self._cores, backwards)

    def scale(self, b: Matrix, alpha: float) -> None:
        scale(b, alpha, self._cores)

    def sweep(self, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        t, order = lapack.as_window(t), t.shape[1]
        lapack.trsm(t[:order], b[:order], lower, unit)
        if order < len(t):
            blas.gemm(-1.0, t[order:], b[:order], 1.0, b[order:])

    def subtract_gram(self, c: Matrix, left: Matrix) -> None:
        blas.syrk(-1.0, left, 1.0, c, "lower")

    def getrf(self, block: HostBlock, top: int) -> tuple[Pivots, Matrix]:
        a = block.matrix[top:]
        return top + lapack.getrf(a), a.diagonal()

    def potrf(self, block: HostBlock) -> int:
        return lapack.potrf(block.matrix)


def _magnitudes(a: Matrix, lower: bool) -> tuple[Matrix, Matrix]:
    down, across = np.zeros(a.shape[1]), np.zeros(len(a))
    with np.errstate(all="ignore"):
        for cut in cuts(a.shape[1], _SUMMED_COLUMNS):
            part = np.abs(a[:, cut])
            down[cut] = (np.tril(part, -cut.start) if lower else part).sum(axis=0)
            across += (np.tril(part, -cut.start - 1) if lower else part).sum(axis=1)
    return down, across
