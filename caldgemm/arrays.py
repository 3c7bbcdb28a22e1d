"""Reading a matrix's layout from its strides, and cutting it without a copy."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[Any]
Uplo = Literal["lower", "upper"]

DOUBLE_BYTES = 8
# BLAS takes 32-bit leading dimensions, and copy engines take 32-bit pitches.
INT32_MAX = 2**31 - 1
MAX_PITCH = INT32_MAX // DOUBLE_BYTES
_STRIP_ROWS = 128  # of a triangle, which then needs only a small mask
# Enough work for NumPy to prove that two blocks of one array are disjoint.
_OVERLAP_SEARCH_LIMIT = 100_000


class Triangle(NamedTuple):
    """The elements on a diagonal, and on one side of it."""

    uplo: Uplo
    diagonal: int = 0  # column minus row

    def transposed(self) -> "Triangle":
        return Triangle("upper" if self.uplo == "lower" else "lower", -self.diagonal)

    def from_corner(self, top: int, left: int) -> "Triangle":
        """Return the same elements, as a block that starts here sees them."""
        return Triangle(self.uplo, self.diagonal + top - left)

    def holds(self, row: Any, column: Any) -> Any:
        beyond = column - row - self.diagonal
        return beyond <= 0 if self.uplo == "lower" else beyond >= 0


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_part(length: int, most: int, multiple: int = 1) -> int:
    """Cut a length into the fewest parts of at most `most`, which are about equal."""
    return min(length, most, round_up(ceil_div(length, ceil_div(length, most)), multiple))


def cuts(length: int, step: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + step, length)) for first in range(start, length, step))


def runs_along_rows(matrix: Matrix) -> bool:
    """Tell whether neighbours in a row lie closer in memory than neighbours in a column."""
    down, across = map(abs, matrix.strides)
    if 1 in matrix.shape:
        return across == matrix.itemsize if matrix.shape[0] == 1 else down != matrix.itemsize
    return across <= down


def row_pitch(matrix: Matrix, dtype: type = np.float64) -> int | None:
    """Return the elements from row to row, if this is a row-major window of that native type."""
    rows, columns = map(int, matrix.shape)
    down, across = map(int, matrix.strides)
    if matrix.dtype != dtype or not matrix.flags.aligned:
        return None
    if columns > 1 and across != matrix.itemsize:
        return None
    if rows == 1:
        return columns
    pitch, misalignment = divmod(down, matrix.itemsize)
    return pitch if pitch >= columns and not misalignment else None


def is_window(matrix: Matrix, max_pitch: int, dtype: type = np.float64) -> bool:
    """Tell whether a pointer and a pitch of at most `max_pitch` elements describe the matrix."""
    pitch = row_pitch(matrix if runs_along_rows(matrix) else matrix.T, dtype)
    return pitch is not None and pitch <= max_pitch


def is_transpose(a: Matrix, b: Matrix) -> bool:
    """Tell whether b views a's own memory as its transpose, or a stack as its transposes."""
    turned = a.swapaxes(-1, -2)
    return (
        b.shape == turned.shape
        and b.dtype == a.dtype
        and all(
            n == 1 or x == y for n, x, y in zip(b.shape, b.strides, turned.strides, strict=True)
        )
        and b.ctypes.data == a.ctypes.data
    )


def joined(stack: Matrix) -> Matrix | None:
    """View a stack as one tall matrix, if each matrix's rows follow on from the last one's."""
    count, rows, columns = stack.shape
    if 1 in (count, rows) or stack.strides[0] == rows * stack.strides[1]:
        return stack.reshape(count * rows, columns)
    return None


def first_matrix(array: Matrix) -> Matrix:
    matrix: Matrix = array[0] if array.ndim > 2 else array
    return matrix


def as_stored(array: Matrix, row_major: bool) -> Matrix | None:
    """View a matrix, or a stack that can be joined, as the rows in which it is stored."""
    array = array if row_major else array.swapaxes(-1, -2)
    return joined(array) if array.ndim > 2 else array


def byte_span(array: Matrix) -> tuple[int, int]:
    return span_from(array.__array_interface__["data"][0], array.strides, array)


def span_from(address: int, strides: tuple[int, ...], array: Any) -> tuple[int, int]:
    """Return the lowest address of an array with this layout, and the one after its highest."""
    low = high = address
    for length, stride in zip(array.shape, strides, strict=True):
        if (reach := (length - 1) * stride) < 0:
            low += reach
        else:
            high += reach
    return low, high + array.itemsize


def may_overlap(one: Matrix, other: Matrix) -> bool:
    try:
        return bool(np.shares_memory(one, other, max_work=_OVERLAP_SEARCH_LIMIT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def array_at(address: int, dtype: type, owners: object = None, **layout: tuple[int, ...]) -> Matrix:
    """View memory as an array of this `shape` and `strides`, which keeps `owners` alive."""
    interface = {"version": 3, "typestr": np.dtype(dtype).str, "data": (address, False), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owners=owners))


def strips(c: Matrix, triangle: Triangle | None) -> Iterator[tuple[Any, Any]]:
    """Cover a triangle of c, or else all of it, with blocks that each come with their mask."""
    if triangle is None:
        yield ..., True
        return
    height, width = c.shape
    for rows in cuts(height, _STRIP_ROWS):
        first, end = (
            min(max(row + triangle.diagonal, 0), width) for row in (rows.start, rows.stop)
        )
        yield (rows, slice(0, first) if triangle.uplo == "lower" else slice(end, width)), True
        yield (rows, slice(first, end)), triangle.holds(*np.ogrid[rows, first:end])


def merge(c: Matrix, product: Matrix, beta: complex, triangle: Triangle | None = None) -> None:
    """Set c = beta * c + product, in all of c or in a triangle. With beta 0, c is never read."""
    for block, mask in strips(c, triangle):
        part = c[block]
        if beta == 0:
            np.copyto(part, product[block], casting="unsafe", where=mask)
            continue
        with np.errstate(all="ignore"):
            if beta != 1:
                np.multiply(part, beta, out=part, where=mask)
            np.add(part, product[block], out=part, where=mask)
