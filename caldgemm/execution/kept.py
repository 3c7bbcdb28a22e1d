"""Kept arrays, each with a raw copy on every device that uses it, from which panels are taken.

The copy holds the array's first rows as doubles, in the order in which the host stores them. So it
serves any window, transpose, tiling and kernel. Rows that did not fit are uploaded as usual.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, Matrix, cuts, first_matrix, runs_along_rows
from caldgemm.interfaces.device import Link
from caldgemm.interfaces.matrix import DeviceMatrix

_SAMPLE_SIZES = range(1 << 8, 1 << 14)


class KeptArray:
    """An array for the time of one `kept` block, viewed as the rows that store it."""

    def __init__(self, rows: Matrix, keeper: object) -> None:
        self.rows, self.keeper = rows, keeper
        self.row_bytes: int = rows.shape[1] * DOUBLE_BYTES
        self.is_released = False
        self.version = 0  # rises with each change that is noticed
        self._address: int = rows.ctypes.data
        self._sample = b""

    def look_for_changes(self) -> None:
        """Compare a sample with the last one. A read-only flag binds no other view, and no file."""
        sample = self.rows[_sampled_places(*self.rows.shape)].tobytes()
        self.version += sample != self._sample
        self._sample = sample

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


@dataclass(eq=False)
class KeptCopy:
    """One device's copy of a kept array, in bands of rows that each fit one buffer."""

    array: KeptArray
    bands: list[DeviceMatrix]
    filled_rows: int = 0
    version: int = 0  # of the array, when those were filled

    @classmethod
    def allocate(cls, link: Link, array: KeptArray, rows: int, band_rows: int) -> "KeptCopy":
        bands: list[DeviceMatrix] = []
        for band in cuts(rows, band_rows):
            shape = array.rows[band].shape
            bands.append(DeviceMatrix.in_rows(link.allocate(shape[0] * array.row_bytes), shape))
        link.commit([band.buffer for band in bands])
        return cls(array, bands)

    @property
    def rows(self) -> int:
        return sum(map(len, self.bands))

    @property
    def size_bytes(self) -> int:
        return self.rows * self.array.row_bytes

    def parts_of(self, window: Matrix) -> Iterator[DeviceMatrix]:
        """Yield the window's first rows, band by band, as far as they have a place here."""
        if (start := self.array.locate(window)) is None:
            return
        (top, left), (height, width) = start, window.shape
        for band in self.bands:
            if -height < top < len(band):
                yield band[max(top, 0) : top + height, left : left + width]
            top -= len(band)


@functools.lru_cache(maxsize=64)
def _sampled_places(height: int, width: int) -> tuple[Matrix, Matrix]:
    """Return scattered places, with one in every row and every column as far as the size allows."""
    count = min(max(height, width, _SAMPLE_SIZES.start), _SAMPLE_SIZES.stop)
    places = np.arange(count)
    return places * height // count, np.random.default_rng(0).permutation(places * width // count)
