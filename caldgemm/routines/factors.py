"""Factorisations and solves, by block columns, on a device or in LAPACK.

A matrix that fits its site is one block column. A larger one is factored looking left: each block
column is updated by all the earlier ones, which stream past it, and then factored and stored. The
progress is kept here, so another site can go on where one has failed.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from caldgemm.arrays import Matrix, ceil_div, cuts
from caldgemm.on_device.factoring import lu_flops
from caldgemm.planning.solvers import System
from caldgemm.routines import condition, passes
from caldgemm.routines.arguments import Argument
from caldgemm.routines.lapack import Pivots

# A DeviceSite or a HostSite, and a matrix of its own kind.
Site = Any
SiteMatrix = Any

# B is solved in a few parts of at least this width, so that its transfers hide behind the others.
_PARTS, _NARROWEST_PART = 4, 4096


class Factors(ABC):
    """A matrix as a product of triangles, which are given or still to be found.

    They go to the argument's target if they `are_wanted`. Otherwise that is only where they may go
    if they do not fit a device, and without one a temporary array is made.
    """

    sweeps = 2

    def __init__(self, a: Argument, are_wanted: bool = True, with_norms: bool = False) -> None:
        self.a, self._are_wanted, self._with_norms = a, are_wanted, with_norms
        self.info = 0  # as LAPACK's
        self._sums = np.zeros(a.shape[1]), np.zeros(a.shape[0])  # of columns, and of rows
        self._triangles: SiteMatrix = None  # where the site in use finds them

    @property
    def is_factored(self) -> bool:
        return self.a.done == self.a.shape[1]

    def system(self, right_sides: int = 0) -> System:
        """Describe what is left to do."""
        rows, columns = self.a.shape
        flops = self._flops() * (not self.is_factored) + self.sweeps * rows**2 * right_sides
        return System(rows, columns, right_sides, flops, not self.a.done, self.is_factored)

    def norm(self, transposed: bool = False) -> float:
        """Return the matrix's 1-norm, which needs `with_norms`. It is finite if the matrix is."""
        return float(self._sums[transposed].max(initial=0.0))

    def factor(self, site: Site, cores: Collection[int]) -> None:
        a = self.a
        self._triangles = a.target
        if self.is_factored:
            return
        stays = site.holds_all and not self._are_wanted
        if a.target is None and not stays:
            a.target = self._triangles = np.empty(a.shape, order="F")
        if not a.done:
            self.info, self._sums = 0, (np.zeros_like(self._sums[0]), np.zeros_like(self._sums[1]))
        kept = Argument(a.name, a.source) if stays else a
        for columns in cuts(a.shape[1], site.width, start=a.done):
            triangles = self._factor_block(site, kept, columns, cores)
            if site.holds_all:
                self._triangles = triangles
            if not self._goes_on:
                break
            kept.end_write(columns.stop)

    def solve(self, site: Site, b: Argument, transposed: bool = False) -> None:
        """Divide B by the factored matrix, or by its transpose."""
        for columns in cuts(b.shape[1], site.sides_width, start=b.done):
            block, width = site.load_sides(b, columns), columns.stop - columns.start
            part_width = max(_NARROWEST_PART, ceil_div(width, _PARTS)) if site.holds_all else width
            for part in cuts(width, part_width):
                block.need(part.stop)
                zeros = columns.start + part.start if b.source is None else 0
                self._divide(site, block.matrix[:, part], transposed, zeros)
                block.finish(columns=part.stop)
            block.store()
            b.end_write(columns.stop)

    def leave_site(self) -> None:
        """Let go of the site's memory, which another attempt may need."""
        self._triangles = None

    def reciprocal_condition(self, site: Site, transposed: bool = False) -> float:
        divide = partial(self._divide_probes, site, transposed)
        return condition.reciprocal_condition(self.a.shape[0], self.norm(transposed), divide)

    @property
    def _goes_on(self) -> bool:
        return True

    def _divide_probes(self, site: Site, transposed: bool, x: Matrix, by_transpose: bool) -> None:
        self.solve(site, Argument("x", x, x), by_transpose != transposed)

    @abstractmethod
    def _flops(self) -> int: ...

    @abstractmethod
    def _factor_block(
        self, site: Site, a: Argument, columns: slice, cores: Collection[int]
    ) -> SiteMatrix:
        """Update and factor a block column, store it if it has a target, and return it."""

    @abstractmethod
    def _divide(self, site: Site, b: SiteMatrix, transposed: bool, zeros: int) -> None:
        """Divide a block of B, whose first rows are known to be this many `zeros`."""


def _given(factors: Matrix) -> Argument:
    return Argument("a", factors, factors, done=factors.shape[1])


class LU(Factors):
    """A = P L U, with partial pivoting. A target is column-major."""

    def __init__(self, a: Argument, are_wanted: bool = True, with_norms: bool = False) -> None:
        super().__init__(a, are_wanted, with_norms)
        self.pivots: Pivots = np.arange(min(a.shape))  # row i was swapped with this one
        self.diagonal = np.ones(min(a.shape))  # U's

    @classmethod
    def given(cls, factors: Matrix, pivots: Pivots) -> "LU":
        lu = cls(_given(factors))
        lu.pivots = pivots
        return lu

    def factor(self, site: Site, cores: Collection[int]) -> None:
        site.set_pivots(self.pivots)
        super().factor(site, cores)
        zeros = np.flatnonzero(self.diagonal == 0)
        self.info = int(zeros[0]) + 1 if zeros.size else 0

    def _flops(self) -> int:
        return lu_flops(*self.a.shape)

    def _factor_block(
        self, site: Site, a: Argument, columns: slice, cores: Collection[int]
    ) -> SiteMatrix:
        block, order = site.load(a, columns, sums=self._with_norms), len(self.pivots)
        earlier = slice(0, min(columns.start, order))
        own = slice(columns.start, min(columns.stop, order))
        if earlier.stop:  # [A12; A22] = inverse([L11 0; L21 I]) P' [A12; A22]
            block.need(columns.stop - columns.start)
            site.swap_rows(block.matrix, earlier)
            site.sweep(self._triangles[:, earlier], block.matrix, lower=True, unit=True)
        if own.start < order:
            self.pivots[own], self.diagonal[own] = site.getrf(block, own.start)
        sums = block.magnitudes() if self._with_norms else None
        if a.target is not None:
            block.store()
            with site.writing():
                passes.swap_rows(a.target[:, earlier], self.pivots, own, cores)
        if sums is not None:
            self._sums[0][columns] = sums[0]
            self._sums[1][:] += sums[1]
        return block.matrix

    def _divide(self, site: Site, b: SiteMatrix, transposed: bool, zeros: int) -> None:
        lu, rows = self._triangles, slice(0, len(self.pivots))
        if transposed:  # A' = U' L' P'
            site.sweep(lu.T[zeros:, zeros:], b[zeros:], lower=True, unit=False)
            site.sweep(lu.T, b, lower=False, unit=True)
            site.swap_rows(b, rows, backwards=True)
        else:
            site.swap_rows(b, rows)
            site.sweep(lu, b, lower=True, unit=True)
            site.sweep(lu, b, lower=False, unit=False)


class Cholesky(Factors):
    """A = L L', in the lower triangle alone. For the upper one, pass transposes."""

    @classmethod
    def given(cls, factor: Matrix) -> "Cholesky":
        return cls(_given(factor))

    def norm(self, transposed: bool = False) -> float:
        with np.errstate(all="ignore"):
            return float(np.add(*self._sums).max(initial=0.0))

    @property
    def _goes_on(self) -> bool:
        return not self.info

    def _flops(self) -> int:
        return self.a.shape[0] ** 3 // 3

    def _factor_block(
        self, site: Site, a: Argument, columns: slice, cores: Collection[int]
    ) -> SiteMatrix:
        block, first = site.load(a, columns, lower=True, sums=self._with_norms), columns.start
        if first:  # A22 = A22 - L21 L21'
            block.need(columns.stop - first)
            site.subtract_gram(block.matrix, self._triangles[first:, :first])
        info = site.potrf(block)
        sums = block.magnitudes() if self._with_norms else None
        if a.target is not None:
            block.store(info - 1 if info else None)
        if sums is not None:
            self._sums[0][columns] = sums[0]
            self._sums[1][first:] += sums[1]
        self.info = info and first + info
        return block.matrix

    def _divide(self, site: Site, b: SiteMatrix, transposed: bool, zeros: int) -> None:
        site.sweep(self._triangles[zeros:, zeros:], b[zeros:], lower=True, unit=False)
        site.sweep(self._triangles.T, b, lower=False, unit=False)


class Triangular(Factors):
    """One triangle of a matrix, over `alpha`. A zero on its diagonal is not looked for."""

    sweeps = 1

    def __init__(self, t: Matrix, lower: bool, unit: bool = False, alpha: float = 1.0) -> None:
        super().__init__(_given(t))
        self._lower, self._unit, self._alpha = lower, unit, alpha

    def _flops(self) -> int:
        return 0

    def _factor_block(
        self, site: Site, a: Argument, columns: slice, cores: Collection[int]
    ) -> SiteMatrix:
        raise AssertionError("a triangle is given")

    def _divide(self, site: Site, b: SiteMatrix, transposed: bool, zeros: int) -> None:
        t, lower = self._triangles, self._lower
        if transposed:
            t, lower = t.T, not lower
        first = zeros if lower else 0
        if self._alpha != 1:
            site.scale(b, self._alpha)
        if self._alpha != 0:
            site.sweep(t[first:, first:], b[first:], lower, self._unit)
