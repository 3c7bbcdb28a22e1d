"""The work behind `caldgemm.linalg` for arrays that another library keeps on a card.

Every function is written once, on four routines of LAPACK. Each of those runs on our kernels if the
whole call pays, and else in the library. No argument is written, so that can always take over.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from caldgemm.arrays import Matrix
from caldgemm.engine.on_card import CardCall
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.libraries.base import Array
from caldgemm.on_device import factoring
from caldgemm.on_device.window_blas import WindowBlas
from caldgemm.planning.solvers import System, pitch_for
from caldgemm.routines import condition
from caldgemm.routines.drivers import (
    SINGULAR,
    STRUCTURES,
    TRANSPOSES,
    scaled_product,
    zero_pivot_warning,
)

# Given B and whether to take A's adjoint, this returns inverse(A) B.
Divide = Callable[[Array, bool], Array]


class CardDriver:
    """One call with SciPy's arguments. It makes no use of the leave to overwrite."""

    def __init__(self, call: CardCall, check_finite: bool) -> None:
        self._call, self._check_finite = call, check_finite
        self._library, self._xp = call.library, call.library.xp
        self._work: System | None = None  # for as long as it is ours
        self.warning: str | None = None
        if call.library.card is not None:
            call.library.synchronize()

    def solve(
        self,
        a: object,
        b: object,
        lower: bool,
        transposed: bool,
        assume_a: str | None = None,
        **_: object,
    ) -> Array:
        matrix, sides = self._system(a, b)
        if transposed:
            matrix, lower = _transpose(matrix), not lower
        return _like(self._solve(matrix, sides, assume_a, lower), b)

    def inv(
        self, a: object, assume_a: str | None = None, lower: bool = False, **_: object
    ) -> Array:
        return self._solve(self._square(a), None, assume_a, lower)

    def solve_triangular(
        self, a: object, b: object, trans: int | str, lower: bool, unit_diagonal: bool, **_: object
    ) -> Array:
        t, sides = self._system(a, b)
        t, lower = (_transpose(t), not lower) if _is_transposed(trans) else (t, lower)
        t = t.conj() if trans in (2, "C") else t
        if not unit_diagonal and (zero := self._first_zero(t)) is not None:
            raise LinAlgError(f"singular matrix: resolution failed at diagonal {zero}")
        self._begin(t, sides, 0, sweeps=1)
        return _like(self._trsm(t, sides, bool(lower), bool(unit_diagonal)), b)

    def cholesky(self, a: object, lower: bool, **_: object) -> Array:
        matrix = self._square(a)
        self._begin(matrix, None, matrix.shape[-1] ** 3 // 3)
        if (factor := self._potrf(matrix if lower else _transpose(matrix))) is None:
            raise LinAlgError("a leading minor of the array is not positive definite")
        return factor if lower else _transpose(factor)

    def cho_factor(self, a: object, lower: bool, **_: object) -> tuple[Array, bool]:
        return self.cholesky(a, lower), lower

    def cho_solve(self, c_and_lower: Sequence[Any], b: object, **_: object) -> Array:
        c, lower = c_and_lower
        factor, sides = self._system(c, b)
        self._begin(factor, sides, 0)
        return _like(self._potrs(factor if lower else _transpose(factor).conj(), sides), b)

    def lu_factor(self, a: object, **_: object) -> tuple[Array, Array]:
        (matrix,) = self._matrices(a)
        self._begin(matrix, None, factoring.lu_flops(*matrix.shape[-2:]))
        lu, pivots = self._getrf(matrix)
        if (zero := self._first_zero(lu)) is not None:
            self.warning = zero_pivot_warning(zero + 1)
        return lu, pivots

    def lu_solve(self, lu_and_piv: Sequence[Any], b: object, trans: int, **_: object) -> Array:
        packed, piv = lu_and_piv
        (lu, sides), pivots = self._system(packed, b), self._library.convert(piv)
        order, is_integer = lu.shape[-1], self._library.numpy_type(pivots).kind in "iu"
        fits = is_integer and tuple(pivots.shape) == np.shape(packed)[:-1]
        if not (fits and ((pivots >= 0) & (pivots < order)).all()):
            raise ValueError(f"piv must hold {order} row numbers for each matrix, counted from 0")
        self._begin(lu, sides, 0)
        pivots = self._xp.broadcast_to(self._library.cast(pivots, np.int32), lu.shape[:-1])
        adjoint = _is_transposed(trans)
        if trans in (1, "T"):
            return _like(self._getrs(lu, pivots, sides.conj(), True).conj(), b)
        return _like(self._getrs(lu, pivots, sides, adjoint), b)

    def det(self, a: object, **_: object) -> Array:
        if (pivots := self._signed_pivots(matrix := self._square(a))) is None:
            return self._xp.linalg.det(matrix)
        return self._library.convert(scaled_product(pivots))

    def slogdet(self, a: object) -> Any:
        if (pivots := self._signed_pivots(matrix := self._square(a))) is None:
            sign, logarithm = self._xp.linalg.slogdet(matrix)
        else:
            with np.errstate(divide="ignore"):
                numbers = np.sign(pivots).prod() + 0.0, np.log(np.abs(pivots)).sum()
            sign, logarithm = map(self._library.convert, numbers)
        return np.linalg.slogdet([[1.0]])._replace(sign=sign, logabsdet=logarithm)

    def _matrices(self, *values: object) -> list[Array]:
        """Bring arguments to the card, in one floating-point type. The first must hold matrices."""
        library, xp = self._library, self._xp
        arrays = list(map(library.convert, values))
        if arrays[0].ndim < 2:
            raise ValueError(f"expected a matrix, but the shape is {tuple(arrays[0].shape)}")
        types = (own if own.kind in "fc" else float for own in map(library.numpy_type, arrays))
        dtype = np.result_type(np.float32, *types)
        arrays = [library.cast(one, dtype) for one in arrays]
        for one in arrays if self._check_finite else ():
            # A sum needs no temporary array, but that of finite numbers can overflow too.
            if not (xp.isfinite(one.sum()) or xp.isfinite(one).all()):
                raise ValueError("array must not contain infs or NaNs")
        return arrays

    def _square(self, a: object, *others: object) -> Any:
        matrix, *rest = self._matrices(a, *others)
        if matrix.shape[-1] != matrix.shape[-2]:
            raise LinAlgError(f"expected a square matrix, but the shape is {tuple(matrix.shape)}")
        return (matrix, *rest) if others else matrix

    def _system(self, a: object, b: object) -> tuple[Array, Array]:
        """Return square matrices and their right-hand sides as columns, in stacks of one shape."""
        matrix, given = self._square(a, b)
        sides = given[:, None] if given.ndim == 1 else given
        if sides.ndim < 2 or sides.shape[-2] != matrix.shape[-1]:
            shapes = f"{tuple(matrix.shape)} and {tuple(given.shape)}"
            raise ValueError(f"the shapes of a and b are incompatible: {shapes}")
        stack = np.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
        matrix, sides = (self._xp.broadcast_to(x, stack + x.shape[-2:]) for x in (matrix, sides))
        return matrix, sides

    def _begin(self, a: Array, b: Array, factor_flops: int, sweeps: int = 2) -> bool:
        """Decide once, for all the call's routines, whether it is ours."""
        (rows, columns), right_sides = a.shape[-2:], 0 if b is None else b.shape[-1]
        flops = factor_flops + sweeps * rows**2 * right_sides
        work = System(rows, columns, right_sides, flops, bool(factor_flops), not factor_flops)
        self._work = work if self._call.pays(work, a) else None
        if self._work is None:
            self._call.in_library(flops * math.prod(a.shape[:-2]))
        return self._work is not None

    def _solve(self, a: Array, b: Array, assume_a: str | None, lower: bool) -> Array:
        """Return inverse(a) b, or without b the inverse."""
        xp, order = self._xp, a.shape[-1]
        divide: Divide
        if (structure := STRUCTURES.get(assume_a or "gen")) is None:
            names = ", ".join(map(repr, STRUCTURES))
            raise ValueError(f"on a card, assume_a must be one of {names}, not {assume_a!r}")
        if structure != "general":
            strict = xp.tril(a, -1) if lower else xp.triu(a, 1)
            mirrored = _transpose(strict if assume_a in ("sym", "symmetric") else strict.conj())
            a = (xp.tril(a) if lower else xp.triu(a)) + mirrored
            del strict, mirrored
        self._begin(a, a if b is None else b, order**3 * (1 + (structure != "definite")) // 3)
        if structure == "definite" and (factor := self._potrf(a)) is None:
            raise LinAlgError(SINGULAR)
        if a.ndim > 2 or not order:
            with self._library.raising():
                return xp.linalg.inv(a) if b is None else xp.linalg.solve(a, b)
        if structure == "definite":
            divide = partial(self._potrs, factor)
        else:
            lu, pivots = self._getrf(a)
            if self._first_zero(lu) is not None:
                raise LinAlgError(SINGULAR)
            divide = partial(self._getrs, lu, pivots)
        x = divide(xp.diag(xp.ones_like(a[0])) if b is None else b, False)
        if a.dtype == xp.float64:

            def on_host(vectors: Matrix, adjoint: bool) -> None:
                vectors[:] = self._library.to_numpy(divide(self._library.convert(vectors), adjoint))

            rcond = condition.reciprocal_condition(order, float(xp.linalg.norm(a, 1)), on_host)
            self.warning = condition.warning_for(rcond)
        return x

    def _first_zero(self, a: Array) -> int | None:
        """Return the first place at which a matrix has a zero on its diagonal."""
        is_zero = self._library.to_numpy(a.diagonal(0, -2, -1) == 0)
        return int(np.argwhere(is_zero)[0, -1]) if is_zero.any() else None

    def _signed_pivots(self, a: Array) -> Matrix | None:
        """Return U's diagonal, negated where rows were swapped, unless the call is not ours."""
        if not self._begin(a, None, factoring.lu_flops(*a.shape[-2:])):
            return None
        lu, pivots = self._getrf(a)
        diagonal, rows = map(self._library.to_numpy, (lu.diagonal(), pivots))
        return np.where(rows == np.arange(len(a)), diagonal, -diagonal)

    def _getrf(self, a: Array) -> tuple[Array, Array]:
        def job(blas: WindowBlas, lu: DeviceMatrix, pivots: DeviceMatrix) -> None:
            factoring.getrf(blas, factoring.WholeMatrix(lu), pivots, 0)

        if self._work:
            pivots = self._library.empty((1, min(a.shape)), a.dtype)
            if (lu := self._on_copy(job, a, pivots)) is not None:
                return lu, self._library.convert(pivots[0], self._xp.int32)
        return self._library.getrf(a)

    def _getrs(self, lu: Array, pivots: Array, b: Array, adjoint: bool) -> Array:
        def job(blas: WindowBlas, x: DeviceMatrix, lu: DeviceMatrix, pivots: DeviceMatrix) -> None:
            swaps = blas.kernels.swap_rows(x, pivots, slice(0, len(lu)), backwards=adjoint)
            if not adjoint:
                blas.launch(swaps)
            for lower in (True, False):  # A' = U' L' P'
                blas.trsm(lu.T if adjoint else lu, x, lower, unit=lower != adjoint)
            if adjoint:
                blas.launch(swaps)

        if self._work:
            rows = self._library.convert(pivots[None], lu.dtype)
            if (x := self._on_copy(job, b, self._call.window(lu), rows)) is not None:
                return x
        return self._library.getrs(lu, pivots, b, adjoint)

    def _potrf(self, a: Array) -> Array | None:
        def job(blas: WindowBlas, factor: DeviceMatrix) -> None:
            factoring.potrf(blas, factoring.WholeMatrix(factor))
            # A product of no depth clears the other triangle.
            blas.launch(blas.kernels.multiply(0.0, factor[:, :0], factor[:0], 0.0, factor.T, -1))

        if self._work and (factor := self._on_copy(job, a)) is not None:
            return factor if (factor.diagonal() > 0).all() else None
        return self._library.potrf(a)

    def _potrs(self, factor: Array, b: Array, adjoint: bool = False) -> Array:
        return self._trsm(_transpose(factor).conj(), self._trsm(factor, b, True), False)

    def _trsm(self, t: Array, b: Array, lower: bool, unit: bool = False) -> Array:
        def job(blas: WindowBlas, x: DeviceMatrix, t: DeviceMatrix) -> None:
            blas.trsm(t, x, lower, unit)

        if self._work and (x := self._on_copy(job, b, self._call.window(t))) is not None:
            return x
        return self._library.trsm(t, b, lower, unit)

    def _on_copy(self, job: Callable[..., None], source: Array, *others: Array) -> Array | None:
        """Return a copy, padded as the kernels need, that a job has run on, or else None."""
        assert self._work is not None
        rows, columns = source.shape
        copy = self._library.empty((rows, pitch_for(columns)), source.dtype)[:, :columns]
        copy[...] = source
        if self._call.run(self._work, job, copy, *others):
            return copy
        self._call.in_library(self._work.flops)
        self._work = None
        return None


def _transpose(a: Array) -> Array:
    return a.swapaxes(-1, -2)


def _is_transposed(trans: int | str) -> bool:
    if not isinstance(trans, int | str) or trans not in TRANSPOSES:
        raise ValueError(f"trans must be one of {list(TRANSPOSES)}, not {trans!r}")
    return TRANSPOSES[trans]


def _like(x: Array, b: Any) -> Array:
    return x[..., 0] if np.ndim(b) == 1 else x
