"""What a matrix's strides allow, and how to cut it without copying."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[Any]

DOUBLE_BYTES = 8
# BLAS takes 32-bit leading dimensions, and copy engines take 32-bit pitches.
INT32_MAX = 2**31 - 1


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def cuts(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def runs_along_rows(matrix: Matrix) -> bool:
    """Whether neighbours in a row lie closer in memory than neighbours in a column."""
    down, across = (abs(stride) for stride in matrix.strides)
    if 1 in matrix.shape:
        return across == DOUBLE_BYTES if matrix.shape[0] == 1 else down != DOUBLE_BYTES
    return across <= down


def row_pitch(matrix: Matrix) -> int | None:
    """Elements from row to row, if this is a window of a row-major array of native doubles."""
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
    """Whether a pointer and a pitch of at most `max_pitch` elements describe the matrix."""
    pitch = row_pitch(matrix if runs_along_rows(matrix) else matrix.T)
    return pitch is not None and pitch <= max_pitch


def byte_span(array: Matrix) -> tuple[int, int]:
    """The array's lowest address, and the one after its highest."""
    low = high = array.__array_interface__["data"][0]
    for length, stride in zip(array.shape, array.strides, strict=True):
        low += min(0, (length - 1) * stride)
        high += max(0, (length - 1) * stride)
    return low, high + array.itemsize


def merge(c: Matrix, product: Matrix, beta: float) -> None:
    """c = beta * c + product. With beta 0, c is never read."""
    if beta == 0:
        np.copyto(c, product, casting="unsafe")
        return
    with np.errstate(all="ignore"):
        if beta != 1:
            np.multiply(c, beta, out=c)
        np.add(c, product, out=c)
