"""The canonical product, to which every routine reduces its work."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from caldgemm.arrays import (
    Matrix,
    Triangle,
    Uplo,
    first_matrix,
    is_transpose,
    may_overlap,
    runs_along_rows,
)
from caldgemm.cpu.elementwise import scale
from caldgemm.cpu.views import in_units
from caldgemm.errors import Block
from caldgemm.planning.tiling import Tile


@dataclass(frozen=True)
class Operands:
    """c = alpha * a @ b + beta * c, with the transposes applied to the views."""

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
    """Views of the caller's arrays, such that c runs along its rows and overlaps no input.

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
        """Alpha and beta, as the caller gave them."""
        return self.alpha * self.factors[0], self.beta * self.factors[1]

    @property
    def is_gram(self) -> bool:
        """Whether the product is a triangle of a real matrix times its own transpose."""
        return self.triangle is not None and not self.is_complex and is_transpose(self.a, self.b)

    @property
    def doubles(self) -> tuple[int, int]:
        """Doubles per element along (n, k): 2 if complex, else 1."""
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
        """Where c lies in the array that the caller knows."""
        (top, left), (height, width) = self.origin, self.c.shape[-2:]
        rows, columns = slice(top, top + height), slice(left, left + width)
        return (columns, rows) if self.swapped else (rows, columns)


def _split(scalar: complex) -> tuple[float, complex]:
    """Return a real number that a device can apply, and the factor that is left for the host."""
    return (1.0, scalar) if scalar.imag else (scalar.real, 1)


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
    if min(map(abs, array.strides)) < array.itemsize or not isinstance(array, np.ndarray):
        return False
    return not np.shares_memory(array[:1], array[1:])


def apart_from(output: Matrix, operand: Matrix) -> Matrix:
    """Return the operand, copied only if writing the output could change it."""
    return operand.copy(order="K") if may_overlap(output, operand) else operand
