"""The work behind `caldgemm.linalg`: which calls a device takes, how, and into which arrays."""

import math
from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike, NDArray

from caldgemm.arrays import (
    INT32_MAX,
    Matrix,
    Triangle,
    cuts,
    is_window,
    may_overlap,
    runs_along_rows,
)
from caldgemm.errors import PartialResultError
from caldgemm.execution.problem import is_double
from caldgemm.routines import condition, passes
from caldgemm.routines.arguments import Argument
from caldgemm.routines.call import Call
from caldgemm.routines.factors import LU, Cholesky, Factors, Triangular

Order = Literal["C", "F"]
Structure = Literal["general", "symmetric", "definite", "perhaps definite"]

TRANSPOSES = {0: False, 1: True, 2: True, "N": False, "T": True, "C": True}
_SHORT_NAMES: dict[str, Structure] = {
    "gen": "general",
    "general": "general",
    "sym": "symmetric",
    "her": "symmetric",
    "pos": "definite",
}
STRUCTURES = _SHORT_NAMES | {
    "symmetric": _SHORT_NAMES["sym"],
    "hermitian": _SHORT_NAMES["her"],
    "positive definite": _SHORT_NAMES["pos"],
}
SINGULAR = "A singular matrix detected: slice(s) [0] are singular."
_NOT_OURS = np.empty((0, 0))
_SAFE_FACTORS = 1000  # the product of this many fractions of at least 1/2 is a normal number


class Driver:
    """One call with SciPy's arguments. A method returns None to leave it, untouched, to SciPy."""

    def __init__(self, call: Call, check_finite: bool) -> None:
        self._call, self._cores, self._check_finite = call, call.cores, check_finite
        self.flops = 0
        self.warning: str | None = None

    def solve(
        self,
        a: ArrayLike,
        b: ArrayLike,
        lower: bool,
        overwrite_a: bool,
        overwrite_b: bool,
        transposed: bool,
        assume_a: str | None = None,
    ) -> Matrix | None:
        matrix, sides = _system(a, b)
        structure = self._structure(matrix, sides.shape[1], assume_a, STRUCTURES)
        if structure is None or not self._are_finite(sides):
            return None
        is_apart = not may_overlap(matrix, sides)
        x = _argument("b", sides, overwrite_b and is_apart, "F")
        if structure in ("definite", "perhaps definite"):
            triangle = _lower_view(matrix, structure, lower)
            in_place = overwrite_a and is_apart and structure == "definite"
            if self._by_cholesky(_with_room(triangle, in_place), structure, x):
                return _result(x, b)
        self._by_lu(matrix, structure, lower, overwrite_a and is_apart, x, bool(transposed))
        return _result(x, b)

    def inv(
        self, a: ArrayLike, overwrite_a: bool, assume_a: str | None = None, lower: bool = False
    ) -> Matrix | None:
        matrix = _square(a)
        if (structure := self._structure(matrix, len(matrix), assume_a, _SHORT_NAMES)) is None:
            return None
        in_place = overwrite_a and _is_writable(matrix, "F")
        inverse = np.empty(matrix.shape)
        if structure in ("definite", "perhaps definite") and self._by_cholesky(
            Argument("a", _lower_view(matrix, structure, lower), inverse), structure
        ):
            try:
                self._call.invert_definite(inverse, inverse)
            except PartialResultError as error:  # whose blocks the caller never sees
                raise error.__cause__ or error from None
            passes.mirror_lower(inverse, self._cores)
        else:  # X A = I, as in LAPACK
            is_symmetric = structure != "general" or (
                assume_a is None and passes.is_symmetric(matrix, self._cores)
            )
            self._by_lu(matrix, structure, lower, in_place, Argument("x", None, inverse.T), True)
            if is_symmetric:
                passes.symmetrise(inverse, self._cores)
        if not in_place:
            return inverse
        self._call.will_overwrite("a", matrix)
        passes.copy(matrix, inverse, self._cores)
        return matrix

    def solve_triangular(
        self,
        a: ArrayLike,
        b: ArrayLike,
        trans: int | str,
        lower: bool,
        unit_diagonal: bool,
        overwrite_b: bool,
    ) -> Matrix | None:
        t, sides = _system(a, b)
        triangle = Triangular(t, bool(lower), bool(unit_diagonal))
        if not (
            isinstance(trans, int | str)
            and trans in TRANSPOSES
            and self._pays(triangle, sides.shape[1])
            and self._are_finite(t, sides)
        ):
            return None
        if not unit_diagonal and (zeros := np.flatnonzero(t.diagonal() == 0)).size:
            raise LinAlgError(f"singular matrix: resolution failed at diagonal {zeros[0]}")
        x = _argument("b", sides, overwrite_b and not may_overlap(t, sides), _order_of(sides))
        self._call.solve(triangle, x, TRANSPOSES[trans])
        return _result(x, b)

    def cholesky(self, a: ArrayLike, lower: bool, overwrite_a: bool) -> Matrix | None:
        matrix = _square(a)
        factor = self._cholesky_factor(matrix, lower, overwrite_a, _order_of(matrix))
        if factor is matrix:
            passes.clear_upper(factor if lower else factor.T, self._cores)
        return factor

    def cho_factor(
        self, a: ArrayLike, lower: bool, overwrite_a: bool
    ) -> tuple[Matrix, bool] | None:
        factor = self._cholesky_factor(_square(a), lower, overwrite_a, "F")
        return None if factor is None else (factor, lower)

    def cho_solve(
        self, c_and_lower: Sequence[Any], b: ArrayLike, overwrite_b: bool
    ) -> Matrix | None:
        c, lower = c_and_lower
        factor, sides = _system(c, b)
        if not factor.size:  # the flag of a batch may be an array
            return None
        cholesky = Cholesky.given(factor if lower else factor.T)
        if not (self._pays(cholesky, sides.shape[1]) and self._are_finite(factor, sides)):
            return None
        x = _argument("b", sides, overwrite_b and not may_overlap(factor, sides), "F")
        self._call.solve(cholesky, x)
        return _result(x, b)

    def lu_factor(self, a: ArrayLike, overwrite_a: bool) -> tuple[Matrix, NDArray[np.int32]] | None:
        matrix = _matrix(a)
        if not self._pays(LU(Argument("a", matrix))):
            return None
        lu = LU(_argument("a", matrix, overwrite_a, "F"), with_norms=self._check_finite)
        self._factor(lu)
        if lu.info:
            self.warning = zero_pivot_warning(lu.info)
        return _result(lu.a, matrix), lu.pivots.astype(np.int32)

    def lu_solve(
        self, lu_and_piv: Sequence[Any], b: ArrayLike, trans: int, overwrite_b: bool
    ) -> Matrix | None:
        packed, piv = lu_and_piv
        (factors, sides), pivots = _system(packed, b), np.asarray(piv)
        if not (
            isinstance(trans, int)
            and trans in TRANSPOSES
            and _are_pivots(pivots, len(factors))
            and self._pays(lu := LU.given(factors, pivots.astype(np.int64)), sides.shape[1])
            and self._are_finite(sides)
        ):
            return None
        x = _argument("b", sides, overwrite_b and not may_overlap(factors, sides), "F")
        self._call.solve(lu, x, TRANSPOSES[trans])
        return _result(x, b)

    def det(self, a: ArrayLike, overwrite_a: bool) -> np.float64 | None:
        # SciPy factors the transpose, which decides the scalings that survive elimination.
        if (pivots := self._signed_pivots(_square(a).T, overwrite_a)) is None:
            return None
        return scaled_product(pivots) if pivots.all() else np.float64(0.0)

    def slogdet(self, a: ArrayLike) -> tuple[np.float64, np.float64] | None:
        if (pivots := self._signed_pivots(_square(a), False)) is None:
            return None
        if not pivots.all():
            return np.linalg.slogdet([[0.0]])
        # NumPy's class of results has no public name.
        signed = np.linalg.slogdet([[(-1.0) ** np.count_nonzero(pivots < 0)]])
        return signed._replace(logabsdet=np.log(np.abs(pivots)).sum())

    def _pays(self, factors: Factors, right_sides: int = 0) -> bool:
        self.flops = factors.system(right_sides).flops
        return 0 not in factors.a.shape and self._call.pays_to_solve(factors, right_sides)

    def _are_finite(self, *matrices: Matrix) -> bool:
        return not self._check_finite or all(passes.is_finite(one, self._cores) for one in matrices)

    def _structure(
        self, matrix: Matrix, right_sides: int, assume_a: object, names: dict[str, Structure]
    ) -> Structure | None:
        """Return what is declared or found of a system's matrix, if a device is to take it."""
        declared = names.get(assume_a) if isinstance(assume_a, str) else None
        kind = Cholesky if declared == "definite" else LU
        if not self._pays(kind(Argument("a", matrix)), right_sides):
            return None
        if assume_a is not None:  # SciPy checks the triangle that is not read, too
            return declared if declared == "general" or self._are_finite(matrix) else None
        if _needs_no_factoring(matrix, self._cores):
            return None
        if (matrix.diagonal() > 0).all() and passes.is_symmetric(matrix, self._cores):
            return "perhaps definite"
        return "general"

    def _factor(
        self,
        factors: Factors,
        b: Argument | None = None,
        transposed: bool = False,
        with_condition: bool = False,
    ) -> None:
        """Factor and solve. Inf and NaN are refused before any of the caller's data is written."""
        matrix = factors.a.source
        assert matrix is not None

        def refuse_non_finite() -> None:
            if not self._are_finite(matrix):
                np.asarray_chkfinite(math.nan)  # which is how SciPy raises its error

        def vet() -> None:
            if not math.isfinite(factors.norm()):  # the sum of finite numbers can overflow, too
                refuse_non_finite()

        if factors.a.is_in_place:
            refuse_non_finite()
        vets = self._check_finite and not factors.a.is_in_place
        rcond = self._call.solve(factors, b, transposed, with_condition, vet if vets else None)
        if rcond is not None:
            self.warning = condition.warning_for(rcond)

    def _by_cholesky(self, a: Argument, structure: Structure, b: Argument | None = None) -> bool:
        """Solve, or without B store the factor. Return False if LU is to take over."""
        cholesky = Cholesky(a, are_wanted=b is None, with_norms=True)
        self._factor(cholesky, b, with_condition=True)
        if cholesky.info and structure == "definite":
            raise LinAlgError(SINGULAR)
        return not cholesky.info

    def _by_lu(
        self,
        matrix: Matrix,
        structure: Structure,
        lower: bool,
        overwrite: bool,
        b: Argument,
        transposed: bool,
    ) -> None:
        triangle = matrix if lower else matrix.T
        if structure != "general" and overwrite and runs_along_rows(matrix):
            matrix = matrix.T  # a symmetric matrix is its own transpose, which LU can overwrite
        a = _with_room(matrix, overwrite, "F")
        if structure == "symmetric" and not passes.is_symmetric(matrix, self._cores):
            if a.is_in_place:
                self._call.will_overwrite("a", whole := triangle)
            else:
                a.source = whole = np.empty(matrix.shape)
                passes.copy(whole, triangle, self._cores, Triangle("lower"))
            passes.mirror_lower(whole, self._cores)
        lu = LU(a, are_wanted=False, with_norms=True)
        self._factor(lu, b, transposed, with_condition=True)
        if lu.info:
            raise LinAlgError(SINGULAR)

    def _cholesky_factor(
        self, matrix: Matrix, lower: bool, overwrite: bool, order: Order
    ) -> Matrix | None:
        if not (self._pays(Cholesky(Argument("a", matrix))) and self._are_finite(matrix)):
            return None
        in_place = overwrite and _is_writable(matrix, order=None)
        factor = matrix if in_place else np.zeros(matrix.shape, order=order)
        source, target = (matrix, factor) if lower else (matrix.T, factor.T)
        self._call.solve(
            cholesky := Cholesky(Argument("a", target if in_place else source, target))
        )
        if info := cholesky.info:
            raise _indefinite_error(info)
        return factor

    def _signed_pivots(self, matrix: Matrix, overwrite: bool) -> Matrix | None:
        """Return U's diagonal, negated where rows were swapped. Its product is the determinant."""
        a = _with_room(matrix, overwrite, "F")
        if not self._pays(lu := LU(a, are_wanted=False, with_norms=self._check_finite)):
            return None
        self._factor(lu)
        return np.where(lu.pivots == np.arange(len(matrix)), lu.diagonal, -lu.diagonal)


def zero_pivot_warning(info: int) -> str:
    return f"Diagonal number {info} is exactly zero. Singular matrix."


def _indefinite_error(info: int) -> LinAlgError:
    """Word it as SciPy does, which differs between its versions."""
    import scipy.linalg

    try:
        scipy.linalg.cholesky(-np.eye(1))
    except LinAlgError as error:
        return LinAlgError(str(error).replace("1", str(info), 1))
    raise AssertionError("-1 has no root")


def _matrix(a: ArrayLike) -> Matrix:
    """Return a float64 matrix, or an empty one for anything else."""
    array = _NOT_OURS if np.ma.isMaskedArray(a) else np.asarray(a)
    return array if array.ndim == 2 and is_double(array) else _NOT_OURS


def _square(a: ArrayLike) -> Matrix:
    matrix = _matrix(a)
    return matrix if matrix.shape[0] == matrix.shape[1] else _NOT_OURS


def _system(a: ArrayLike, b: ArrayLike) -> tuple[Matrix, Matrix]:
    """Return a square float64 matrix and its right-hand sides as columns, or two empty ones."""
    matrix, sides = _square(a), _NOT_OURS if np.ma.isMaskedArray(b) else np.asarray(b)
    sides = sides[:, np.newaxis] if sides.ndim == 1 else sides
    fits = sides.ndim == 2 and len(sides) == len(matrix) and np.can_cast(sides.dtype, np.float64)
    return (matrix, sides) if fits and sides.size else (_NOT_OURS, _NOT_OURS)


def _are_pivots(pivots: NDArray[Any], order: int) -> bool:
    if pivots.shape != (order,) or pivots.dtype.kind not in "iu":
        return False
    return bool(((np.arange(order) <= pivots) & (pivots < order)).all())


def _needs_no_factoring(matrix: Matrix, cores: Collection[int]) -> bool:
    """Say whether the matrix is triangular or tridiagonal."""

    def is_zero_from(diagonal: int) -> list[bool]:
        sides = matrix, matrix.T
        return [passes.is_zero(one, Triangle("upper", diagonal), cores) for one in sides]

    return any(is_zero_from(1)) or all(is_zero_from(2))


def _lower_view(matrix: Matrix, structure: Structure, lower: bool) -> Matrix:
    """Put the triangle to be read below the diagonal. Given a choice, rows go up the fastest."""
    return matrix if (lower if structure == "definite" else runs_along_rows(matrix)) else matrix.T


def _order_of(matrix: Matrix) -> Order:
    return "C" if runs_along_rows(matrix) else "F"


def _is_writable(matrix: Matrix, order: Order | None) -> bool:
    """Say whether a result, in this order or in either, can take the matrix's place."""
    fits = is_window(matrix, INT32_MAX) and order in (None, _order_of(matrix))
    return fits and matrix.flags.writeable


def _argument(name: str, matrix: Matrix, overwrite: bool, order: Order) -> Argument:
    in_place = overwrite and _is_writable(matrix, order)
    return Argument(name, matrix, matrix if in_place else np.empty(matrix.shape, order=order))


def _with_room(a: Matrix, overwrite: bool, order: Order | None = None) -> Argument:
    """Offer A's own memory, if we may, to factors that are not wanted and do not fit a device."""
    return Argument("a", a, a if overwrite and _is_writable(a, order) else None)


def _result(argument: Argument, like: ArrayLike) -> Matrix:
    assert argument.target is not None
    return argument.target[:, 0] if np.ndim(like) == 1 else argument.target


def scaled_product(numbers: Matrix) -> np.float64:
    """Multiply with the exponents apart, so that only the result itself can leave the range."""
    fractions, exponents = np.frexp(numbers)
    fraction, exponent = 1.0, int(exponents.sum())
    with np.errstate(all="ignore"):
        for cut in cuts(len(fractions), _SAFE_FACTORS):
            fraction, carry = math.frexp(fraction * fractions[cut].prod())
            exponent += carry
        return np.float64(np.ldexp(fraction, exponent))
