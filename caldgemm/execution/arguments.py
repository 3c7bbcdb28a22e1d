"""From a caller's arguments to a Problem, or to an error before any write."""

import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from caldgemm.arrays import MAX_PITCH, Matrix, Uplo
from caldgemm.cpu.elementwise import copy_into
from caldgemm.execution.problem import Problem, overlaps_itself
from caldgemm.libraries.base import CardMatrix
from caldgemm.planning.facts import Shape, Storage


@dataclass(frozen=True)
class DgemmCall:
    """The checked arguments of dgemm, zgemm or dsyrk. No element has been read yet."""

    alpha: complex
    a: Matrix
    b: Matrix
    beta: complex
    c: Matrix | None
    overwrite_c: bool
    dtype: type = np.float64
    triangle: Uplo | None = None
    conjugates: tuple[bool, bool] = (False, False)

    def start(self, cores: Collection[int]) -> tuple[Problem, Matrix]:
        """Return the product to compute, and the array that holds the result when it is done."""
        is_new = True
        if self.c is None:
            allocate = np.zeros if self.triangle else np.empty
            result: Matrix = allocate((self.a.shape[0], self.b.shape[1]), self.dtype)
        elif self.overwrite_c:
            result, is_new = self.c, False
        else:
            result = np.empty_like(self.c, dtype=self.dtype, subok=False)
            if self.beta != 0 or self.triangle:
                copy_into(result, self.c, cores)
                is_new = False
        beta = 0.0 if self.c is None else self.beta
        product = self.alpha, self.a, self.b, beta, np.asarray(result), is_new
        return Problem.of(*product, triangle=self.triangle, conjugates=self.conjugates), result


def check_dgemm(
    alpha: float,
    a: ArrayLike,
    b: ArrayLike,
    beta: float,
    c: ArrayLike | None,
    trans_a: int,
    trans_b: int,
    overwrite_c: int,
) -> DgemmCall:
    alpha, beta = real_scalar("alpha", alpha), real_scalar("beta", beta)
    a, b = real_matrix("a", a), real_matrix("b", b)
    a = a.T if is_transposed("trans_a", trans_a) else a
    b = b.T if is_transposed("trans_b", trans_b) else b
    c = _checked_c(a, b, c, overwrite_c, np.float64)
    return DgemmCall(alpha, a, b, beta, c, bool(overwrite_c))


def check_zgemm(
    alpha: complex,
    a: ArrayLike,
    b: ArrayLike,
    beta: complex,
    c: ArrayLike | None,
    trans_a: int,
    trans_b: int,
    overwrite_c: int,
) -> DgemmCall:
    alpha, beta = _complex_scalar("alpha", alpha), _complex_scalar("beta", beta)
    a, b = _matrix("a", a, np.complex128), _matrix("b", b, np.complex128)
    a = a.T if is_transposed("trans_a", trans_a) else a
    b = b.T if is_transposed("trans_b", trans_b) else b
    c = _checked_c(a, b, c, overwrite_c, np.complex128)
    conjugates = bool(trans_a == 2), bool(trans_b == 2)
    return DgemmCall(alpha, a, b, beta, c, bool(overwrite_c), np.complex128, None, conjugates)


def check_dsyrk(
    alpha: float,
    a: ArrayLike,
    beta: float,
    c: ArrayLike | None,
    trans: int,
    lower: int,
    overwrite_c: int,
) -> DgemmCall:
    alpha, beta = real_scalar("alpha", alpha), real_scalar("beta", beta)
    a = real_matrix("a", a)
    a = a.T if is_transposed("trans", trans) else a
    if lower not in (0, 1):
        raise ValueError(f"lower must be True or False, not {lower!r}")
    c = _checked_c(a, a.T, c, overwrite_c, np.float64)
    triangle: Uplo = "lower" if lower else "upper"
    return DgemmCall(alpha, a, a.T, beta, c, bool(overwrite_c), triangle=triangle)


def imagined_shape(
    m: int, n: int, k: int, beta: float, trans_a: int, trans_b: int, pinned: bool, order: str
) -> Shape:
    """Return the shape that dgemm would find in whole arrays, all stored in this order."""
    m, n, k = map(operator.index, (m, n, k))
    if min(m, n, k) < 0:
        raise ValueError(f"sizes cannot be negative: m={m}, n={n}, k={k}")
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")

    def stored(rows: int, columns: int, along_rows: bool) -> Storage:
        row_major = rows == 1 or (along_rows and columns != 1)
        return Storage(row_major, (columns if row_major else rows) <= MAX_PITCH, bool(pinned))

    a_along_rows = (order == "C") != is_transposed("trans_a", trans_a)
    b_along_rows = (order == "C") != is_transposed("trans_b", trans_b)
    if swapped := not stored(m, n, order == "C").row_major:
        m, n, a_along_rows, b_along_rows = n, m, not b_along_rows, not a_along_rows
    arrays = stored(m, k, a_along_rows), stored(k, n, b_along_rows), stored(m, n, True)
    return Shape(m, n, k, real_scalar("beta", beta) != 0, *arrays, swapped)


def real_scalar(name: str, value: Any) -> float:
    is_plain = isinstance(value, (float, int))  # NumPy has no type for an int past 64 bits
    if not is_plain and (np.ndim(value) or np.asarray(value).dtype.kind not in "biuf"):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    return float(value)


def _complex_scalar(name: str, value: Any) -> complex:
    is_plain = isinstance(value, (complex, float, int))
    if not is_plain and (np.ndim(value) or np.asarray(value).dtype.kind not in "biufc"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return complex(value)


def is_transposed(name: str, value: int) -> bool:
    # As in SciPy, 2 asks for the conjugate transpose, which for real matrices is the transpose.
    if value not in (0, 1, 2):
        raise ValueError(f"{name} must be True or False, or 2 to conjugate too, not {value!r}")
    return bool(value)


def real_matrix(name: str, value: ArrayLike) -> Matrix:
    return _matrix(name, value, np.float64)


def _matrix(name: str, value: ArrayLike, dtype: type) -> Matrix:
    """Return a matrix whose elements can be converted to this type as they are used."""
    matrix = cast(Matrix, value) if isinstance(value, CardMatrix) else np.asarray(value)
    kinds, numbers = ("biuf", "real numbers") if dtype is np.float64 else ("biufc", "numbers")
    if matrix.dtype.kind not in kinds:
        raise TypeError(f"{name} must hold {numbers}, not {matrix.dtype}")
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be a matrix, but its shape is {matrix.shape}")
    return matrix


def _checked_c(
    a: Matrix, b: Matrix, c: ArrayLike | None, overwrite_c: int, dtype: type
) -> Matrix | None:
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"op(a) is {a.shape} and op(b) is {b.shape}: their inner sizes differ")
    if c is None:
        return None
    c = _updatable(c, dtype) if overwrite_c else _matrix("c", c, dtype)
    if c.shape != (a.shape[0], b.shape[1]):
        raise ValueError(f"c is {c.shape}, but the product is {(a.shape[0], b.shape[1])}")
    return c


def _updatable(c: ArrayLike, dtype: type) -> Matrix:
    if not isinstance(c, np.ndarray | CardMatrix) or c.dtype.type is not dtype:
        found = c.dtype if isinstance(c, np.ndarray | CardMatrix) else type(c).__name__
        raise TypeError(f"overwrite_c needs c to be a {dtype.__name__} array, not {found}")
    if not c.flags.writeable:
        raise ValueError("overwrite_c needs c to be writable, but it is read-only")
    if overlaps_itself(c):
        raise ValueError(
            f"overwrite_c cannot update c: with strides {c.strides} it overlaps itself"
        )
    return c
