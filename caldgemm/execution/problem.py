"""Validation turns a caller's arguments into one canonical product, or raises before any write."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from caldgemm.arrays import (
    DOUBLE_BYTES,
    Matrix,
    Triangle,
    Uplo,
    first_matrix,
    is_transpose,
    may_overlap,
    runs_along_rows,
)
from caldgemm.cpu.elementwise import copy_into, scale
from caldgemm.cpu.views import in_units
from caldgemm.errors import Block
from caldgemm.planning.tiling import Tile


@dataclass(frozen=True)
class Operands:
    """Operands define c = alpha * a @ b + beta * c, with the transposes applied to the views."""

    alpha: float
    a: Matrix
    b: Matrix
    beta: float
    c: Matrix

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.c.shape[-2], self.c.shape[-1], self.a.shape[-1]

    @property
    def flops(self) -> int:
        return 2 * self.c.size * self.sizes[2]

    def corner(self, m: int, n: int, k: int) -> Operands:
        return replace(self, a=self.a[:m, :k], b=self.b[:k, :n], c=self.c[:m, :n])

    def transposed(self) -> Operands:
        return replace(self, a=self.b.T, b=self.a.T, c=self.c.T)


@dataclass(frozen=True)
class Problem(Operands):
    """A problem views the caller's arrays so that c runs along its rows and overlaps no input.

    For a stack, all three arrays have a third axis in front, alpha is 1 and beta is 0.

    The planner and the devices see a complex product as the real one of `windows.py`, so its sizes
    and tiles count doubles.
    """

    c_is_new: bool = False  # its pages have never been touched
    swapped: bool = False  # the caller's C is column-major, so this is C' = B' A'
    origin: tuple[int, int] = (0, 0)  # of c within the whole result
    first: int = 0  # the number of its first matrix in the caller's stack
    matrix_shape: tuple[int, int] | None = None  # of each result, if the caller gave a stack
    triangle: Uplo | None = None  # the only part of a square c that is read and written
    mirror: Matrix | None = None  # the same block of a symmetric result's transpose
    conjugates: tuple[bool, bool] = (False, False)  # of a and of b
    factors: tuple[complex, complex] = (1, 1)  # of alpha and of beta, which only the host applies

    @classmethod
    def of(
        cls,
        alpha: complex,
        a: Matrix,
        b: Matrix,
        beta: complex,
        c: Matrix,
        c_is_new: bool = False,
        *,
        triangle: Uplo | None = None,
        conjugates: tuple[bool, bool] = (False, False),
    ) -> Problem:
        if alpha != 0:
            is_gram = triangle is not None and is_transpose(a, b)
            a = apart_from(c, a)
            b = a.swapaxes(-1, -2) if is_gram else apart_from(c, b)
        if swapped := not runs_along_rows(first_matrix(c)):
            a, b, c = (array.swapaxes(-1, -2) for array in (b, a, c))
            triangle = triangle and Triangle(triangle).transposed().uplo
            conjugates = conjugates[::-1]
        (alpha, alpha_factor), (beta, beta_factor) = _split(alpha), _split(beta)
        factors = alpha_factor, beta_factor
        special: dict[str, Any] = {"triangle": triangle, "conjugates": conjugates}
        return cls(alpha, a, b, beta, c, c_is_new, swapped, factors=factors, **special)

    @property
    def is_complex(self) -> bool:
        return self.c.dtype.kind == "c"

    @property
    def scalars(self) -> tuple[complex, complex]:
        """These are alpha and beta as the caller gave them."""
        return self.alpha * self.factors[0], self.beta * self.factors[1]

    @property
    def is_gram(self) -> bool:
        """This says that the product is a triangle of a real matrix times its own transpose."""
        return self.triangle is not None and not self.is_complex and is_transpose(self.a, self.b)

    @property
    def doubles(self) -> tuple[int, int]:
        """These count the doubles that stand for one element along n, and along k."""
        return 1 + self.is_complex, 1 + (self.a.dtype.kind == "c")

    @property
    def sizes(self) -> tuple[int, int, int]:
        along_n, along_k = self.doubles
        return self.c.shape[-2], along_n * self.c.shape[-1], along_k * self.a.shape[-1]

    @property
    def flops(self) -> int:
        m, n, k = self.sizes
        return self.count * (m + 1 if self.triangle else 2 * m) * n * k

    @property
    def count(self) -> int:
        return len(self.c) if self.c.ndim > 2 else 1

    def mirrored(self) -> Problem:
        """Have each element of the triangle written to the other one too. Beta must be 0."""
        return replace(self, mirror=self.c.swapaxes(-1, -2))

    def matrices(self, start: int, count: int) -> Problem:
        """Return part of a stack. A single matrix loses the third axis."""
        if self.c.ndim == 2:
            return self
        cut = start if count == 1 else slice(start, start + count)
        a, b, c = self.a[cut], self.b[cut], self.c[cut]
        mirror = None if self.mirror is None else self.mirror[cut]
        return replace(self, a=a, b=b, c=c, mirror=mirror, first=self.first + start)

    def part(self, rows: slice, columns: slice) -> Problem:
        """Return a block. In a triangle, it must be a square on the diagonal, or lie beside it."""
        origin = (self.origin[0] + rows.start, self.origin[1] + columns.start)
        a, b, c = self.a[..., rows, :], self.b[..., columns], self.c[..., rows, columns]
        triangle = self.triangle if rows == columns else None
        mirror = None if self.mirror is None else self.mirror[..., rows, columns]
        return replace(self, a=a, b=b, c=c, origin=origin, triangle=triangle, mirror=mirror)

    def part_for(self, tile: Tile) -> Problem:
        rows, columns = tile.block
        matrices = self.matrices(tile.matrix, tile.matrices)
        return matrices.part(rows, in_units(columns, self.doubles[0]))

    def scale(self, cores: Collection[int]) -> None:
        """Apply beta to one matrix, which is all that there is to do when alpha or k is 0."""
        triangle = Triangle(self.triangle) if self.triangle and self.mirror is None else None
        scale(self.c, self.scalars[1], cores, triangle)

    @property
    def callers_block(self) -> Block:
        """This is where c lies in the array that the caller knows."""
        (top, left), (height, width) = self.origin, self.c.shape[-2:]
        rows, columns = slice(top, top + height), slice(left, left + width)
        return (columns, rows) if self.swapped else (rows, columns)


def _split(scalar: complex) -> tuple[float, complex]:
    """Return a real number that a device can apply, and the factor that is left for the host."""
    return (1.0, scalar) if scalar.imag else (scalar.real, 1)


@dataclass(frozen=True)
class DgemmCall:
    """A call holds the checked arguments of dgemm, zgemm or dsyrk. No element has been read yet."""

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


def imagined_problem(
    m: int, n: int, k: int, beta: float, trans_a: int, trans_b: int, order: str
) -> Problem:
    """Return a problem for planning: its arrays have real strides, but no memory behind them."""
    m, n, k = map(operator.index, (m, n, k))
    if min(m, n, k) < 0:
        raise ValueError(f"sizes cannot be negative: m={m}, n={n}, k={k}")
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")

    def imagined(rows: int, columns: int, transposed: bool) -> Matrix:
        steps = (columns, 1) if (order == "C") != transposed else (1, rows)
        return as_strided(np.empty(1), (rows, columns), [DOUBLE_BYTES * step for step in steps])

    a = imagined(m, k, is_transposed("trans_a", trans_a))
    b = imagined(k, n, is_transposed("trans_b", trans_b))
    return Problem.of(0.0, a, b, real_scalar("beta", beta), imagined(m, n, False))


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


def is_double(array: Matrix) -> bool:
    """Say whether the array is float64, in either byte order."""
    return array.dtype.type is np.float64


def overlaps_itself(array: Matrix) -> bool:
    """Say whether two indices may name one element, as after broadcasting."""
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < reach:
            return array.size > 0 and not _interleaves(array)
        reach += stride * (length - 1)
    return False


def _interleaves(array: Matrix) -> bool:
    """Say whether a matrix whose rows' spans overlap still keeps all its elements apart."""
    if array.ndim != 2 or min(array.shape) == 1 or 0 in array.strides:
        return False
    if min(map(abs, array.strides)) < array.itemsize:
        return False
    return not np.shares_memory(array[:1], array[1:])


def apart_from(output: Matrix, operand: Matrix) -> Matrix:
    """Return the operand, copied only if writing the output could change it."""
    return operand.copy(order="K") if may_overlap(output, operand) else operand


def real_matrix(name: str, value: ArrayLike) -> Matrix:
    return _matrix(name, value, np.float64)


def _matrix(name: str, value: ArrayLike, dtype: type) -> Matrix:
    """Return a matrix whose elements can be converted to this type as they are used."""
    matrix = np.asarray(value)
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
    if not isinstance(c, np.ndarray) or c.dtype.type is not dtype:
        found = c.dtype if isinstance(c, np.ndarray) else type(c).__name__
        raise TypeError(f"overwrite_c needs c to be a {dtype.__name__} array, not {found}")
    if not c.flags.writeable:
        raise ValueError("overwrite_c needs c to be writable, but it is read-only")
    if overlaps_itself(c):
        raise ValueError(
            f"overwrite_c cannot update c: with strides {c.strides} it overlaps itself"
        )
    return c
