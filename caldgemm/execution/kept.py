"""A kept array has a raw copy on each device that uses it, from which its panels are taken.

The copy holds the array's first rows as doubles, in the order in which the host stores them. So it
serves any window, transpose, tiling and kernel. Rows that did not fit are uploaded as usual.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, INT32_MAX, Matrix, cuts, first_matrix, runs_along_rows
from caldgemm.interfaces.device import Buffer, Link


class KeptArray:
    """This is an array for the time of one `kept` block, viewed as the rows that store it."""

    def __init__(self, rows: Matrix) -> None:
        self.rows = rows
        self.row_bytes: int = rows.shape[1] * DOUBLE_BYTES
        self.is_released = False
        self._address: int = rows.ctypes.data

    @classmethod
    def of(cls, array: Matrix) -> "KeptArray | None":
        """Return None unless the array holds real numbers in rows that lie evenly apart."""
        array = np.asarray(array)
        if array.dtype.kind not in "biuf" or array.ndim < 2 or not array.size:
            return None
        axes = sorted(range(array.ndim), key=lambda i: (array.shape[i] > 1, -array.strides[i]))
        stored = array.transpose(axes)
        rows = stored.reshape(-1, stored.shape[-1]) if _rows_are_even(stored) else None
        return None if rows is None else cls(rows)

    def holds(self, operand: Matrix) -> bool:
        matrix = first_matrix(operand)
        return self.locate(matrix if runs_along_rows(matrix) else matrix.T) is not None

    def locate(self, window: Matrix) -> tuple[int, int] | None:
        """Return the row and column at which a window starts, if it is a block of these rows."""
        (height, width), (rows, columns) = self.rows.shape, window.shape
        size = self.rows.itemsize
        pitch = self.rows.strides[0] if height > 1 else width * size
        top, rest = divmod(window.ctypes.data - self._address, pitch)
        left, misalignment = divmod(rest, size)
        is_block = (
            window.dtype == self.rows.dtype
            and not misalignment
            and (rows == 1 or window.strides[0] == pitch)
            and (columns == 1 or window.strides[1] == size)
        )
        is_inside = 0 <= top <= height - rows and left + columns <= width
        return (top, left) if is_block and is_inside else None


class Part(NamedTuple):
    """A part is some rows of a window, and where one buffer of a device's copy holds them."""

    rows: slice
    buffer: Buffer
    offset: int


@dataclass(eq=False)
class KeptCopy:
    """This is one device's copy of a kept array, in bands of rows that each fit one buffer."""

    array: KeptArray
    bands: list[tuple[slice, Buffer]]
    filled_rows: int = 0

    @classmethod
    def allocate(cls, link: Link, array: KeptArray, rows: int, band_rows: int) -> "KeptCopy":
        bands: list[tuple[slice, Buffer]] = []
        try:
            for band in cuts(rows, band_rows):
                bands.append((band, link.allocate((band.stop - band.start) * array.row_bytes)))
            link.commit([buffer for _, buffer in bands])
        except BaseException:
            bands.clear()  # the error's traceback keeps this frame, and a retry needs the memory
            raise
        return cls(array, bands)

    @property
    def rows(self) -> int:
        return int(self.bands[-1][0].stop)

    @property
    def pitch(self) -> int:
        return int(self.array.rows.shape[1])

    @property
    def size_bytes(self) -> int:
        return self.rows * self.array.row_bytes

    def parts_of(self, window: Matrix) -> Iterator[Part]:
        """Yield the parts of the window that have a place here. They start at its first row."""
        if (start := self.array.locate(window)) is None:
            return
        top, left = start
        for band, buffer in self.bands:
            first, end = max(top, band.start), min(top + len(window), band.stop)
            if first < end:
                offset = (first - band.start) * self.pitch + left
                yield Part(slice(first - top, end - top), buffer, offset)


def _rows_are_even(stored: Matrix) -> bool:
    *outer, (width, step) = zip(stored.shape, stored.strides, strict=True)
    reach, is_even = width * stored.itemsize, step == stored.itemsize
    for number, (length, stride) in enumerate(axis for axis in outer[::-1] if axis[0] > 1):
        if number:
            is_even &= stride == reach
        else:
            is_even &= reach <= stride <= INT32_MAX and not stride % stored.itemsize
        reach = length * stride
    return bool(is_even)
