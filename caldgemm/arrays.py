"""These functions read a matrix's layout from its strides, and cut it without copying."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[Any]

DOUBLE_BYTES = 8
# BLAS takes 32-bit leading dimensions, and copy engines take 32-bit pitches.
INT32_MAX = 2**31 - 1
# This much work lets NumPy prove that two blocks of one array are disjoint.
_OVERLAP_SEARCH_LIMIT = 100_000


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def cuts(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def runs_along_rows(matrix: Matrix) -> bool:
    """Tell whether neighbours in a row lie closer in memory than neighbours in a column."""
    down, across = (abs(stride) for stride in matrix.strides)
    if 1 in matrix.shape:
        return across == DOUBLE_BYTES if matrix.shape[0] == 1 else down != DOUBLE_BYTES
    return across <= down


def row_pitch(matrix: Matrix) -> int | None:
    """Return the elements from row to row, if this is a row-major window of native doubles."""
    rows, columns = map(int, matrix.shape)
    down, across = map(int, matrix.strides)
    if matrix.dtype != np.float64 or not matrix.flags.aligned:
        return None
    if columns > 1 and across != DOUBLE_BYTES:
        return None
    if rows == 1:
        return columns
    return down // DOUBLE_BYTES if down >= columns * DOUBLE_BYTES else None


def is_window(matrix: Matrix, max_pitch: int) -> bool:
    """Tell whether a pointer and a pitch of at most `max_pitch` elements describe the matrix."""
    pitch = row_pitch(matrix if runs_along_rows(matrix) else matrix.T)
    return pitch is not None and pitch <= max_pitch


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
    """Return the array's lowest address, and the one after its highest."""
    low = high = array.__array_interface__["data"][0]
    for length, stride in zip(array.shape, array.strides, strict=True):
        low += min(0, (length - 1) * stride)
        high += max(0, (length - 1) * stride)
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


def merge(c: Matrix, product: Matrix, beta: float) -> None:
    """Set c = beta * c + product. With beta 0, c is never read."""
    if beta == 0:
        np.copyto(c, product, casting="unsafe")
        return
    with np.errstate(all="ignore"):
        if beta != 1:
            np.multiply(c, beta, out=c)
        np.add(c, product, out=c)
