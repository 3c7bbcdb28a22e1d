"""Validation turns a caller's arguments into one canonical product, or raises before any write."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from caldgemm.arrays import DOUBLE_BYTES, Matrix, first_matrix, may_overlap, runs_along_rows
from caldgemm.cpu.elementwise import copy_into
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
    """

    c_is_new: bool = False  # its pages have never been touched
    swapped: bool = False  # the caller's C is column-major, so this is C' = B' A'
    origin: tuple[int, int] = (0, 0)  # of c within the whole result
    first: int = 0  # the number of its first matrix in the caller's stack
    matrix_shape: tuple[int, int] | None = None  # of each result, if the caller gave a stack

    @classmethod
    def of(
        cls, alpha: float, a: Matrix, b: Matrix, beta: float, c: Matrix, c_is_new: bool = False
    ) -> Problem:
        if alpha != 0:
            a, b = apart_from(c, a), apart_from(c, b)
        if runs_along_rows(first_matrix(c)):
            return cls(alpha, a, b, beta, c, c_is_new)
        a, b, c = (array.swapaxes(-1, -2) for array in (b, a, c))
        return cls(alpha, a, b, beta, c, c_is_new, swapped=True)

    @property
    def count(self) -> int:
        return len(self.c) if self.c.ndim > 2 else 1

    def matrices(self, start: int, count: int) -> Problem:
        """Return part of a stack. A single matrix loses the third axis."""
        if self.c.ndim == 2:
            return self
        cut = start if count == 1 else slice(start, start + count)
        return replace(self, a=self.a[cut], b=self.b[cut], c=self.c[cut], first=self.first + start)

    def part(self, rows: slice, columns: slice) -> Problem:
        origin = (self.origin[0] + rows.start, self.origin[1] + columns.start)
        a, b, c = self.a[..., rows, :], self.b[..., columns], self.c[..., rows, columns]
        return replace(self, a=a, b=b, c=c, origin=origin)

    def part_for(self, tile: Tile) -> Problem:
        return self.matrices(tile.matrix, tile.matrices).part(*tile.block)

    @property
    def callers_block(self) -> Block:
        """This is where c lies in the array that the caller knows."""
        (top, left), (height, width) = self.origin, self.c.shape[-2:]
        rows, columns = slice(top, top + height), slice(left, left + width)
        return (columns, rows) if self.swapped else (rows, columns)


@dataclass(frozen=True)
class DgemmCall:
    """A call holds dgemm's checked arguments. No element has been read yet."""

    alpha: float
    a: Matrix
    b: Matrix
    beta: float
    c: Matrix | None
    overwrite_c: bool

    def start(self, cores: Collection[int]) -> tuple[Problem, Matrix]:
        """Return the product to compute, and the array that holds the result when it is done."""
        if self.c is None:
            result = np.empty((self.a.shape[0], self.b.shape[1]))
        elif self.overwrite_c:
            result = self.c
        else:
            result = np.empty_like(self.c, dtype=np.float64, subok=False)
            if self.beta != 0:
                copy_into(result, self.c, cores)
        beta = 0.0 if self.c is None else self.beta
        is_new = beta == 0 and result is not self.c
        return Problem.of(self.alpha, self.a, self.b, beta, np.asarray(result), is_new), result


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
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"op(a) is {a.shape} and op(b) is {b.shape}: their inner sizes differ")
    if c is not None:
        c = _updatable(c) if overwrite_c else real_matrix("c", c)
        if c.shape != (a.shape[0], b.shape[1]):
            raise ValueError(f"c is {c.shape}, but the product is {(a.shape[0], b.shape[1])}")
    return DgemmCall(alpha, a, b, beta, c, bool(overwrite_c))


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


def is_transposed(name: str, value: int) -> bool:
    # As in SciPy, 2 asks for the conjugate transpose, which for real matrices is the transpose.
    if value not in (0, 1, 2):
        raise ValueError(f"{name} must be True or False, not {value!r}")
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
    matrix = np.asarray(value)
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {matrix.dtype}")
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be a matrix, but its shape is {matrix.shape}")
    return matrix


def _updatable(c: ArrayLike) -> Matrix:
    if not isinstance(c, np.ndarray) or not is_double(c):
        found = c.dtype if isinstance(c, np.ndarray) else type(c).__name__
        raise TypeError(f"overwrite_c needs c to be a float64 array, not {found}")
    if not c.flags.writeable:
        raise ValueError("overwrite_c needs c to be writable, but it is read-only")
    if overlaps_itself(c):
        raise ValueError(
            f"overwrite_c cannot update c: with strides {c.strides} it overlaps itself"
        )
    return c
