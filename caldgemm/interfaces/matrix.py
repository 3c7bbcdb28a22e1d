"""The one type for a matrix on a device, or a window of one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from caldgemm.interfaces.kernel import RawPanel


@dataclass(slots=True, eq=False)
class DeviceMatrix:
    """A view of doubles in a back end's buffer. The offset and the strides count elements."""

    buffer: Any
    shape: tuple[int, int]
    strides: tuple[int, int]
    offset: int = 0

    @staticmethod
    def in_rows(buffer: Any, shape: tuple[int, ...], pitch: int = 0) -> DeviceMatrix:
        """View the start of a buffer row by row. Without a pitch, the rows are dense."""
        rows, columns = shape
        return DeviceMatrix(buffer, (rows, columns), (pitch or columns, 1))

    @staticmethod
    def of(raw: RawPanel | DeviceMatrix) -> DeviceMatrix:
        """View a raw panel as extent by depth."""
        if isinstance(raw, DeviceMatrix):
            return raw
        strides = (raw.depth, 1) if raw.depth_contiguous else (1, raw.extent)
        return DeviceMatrix(raw.buffer, (raw.extent, raw.depth), strides)

    def __getitem__(self, cut: slice | tuple[slice, slice]) -> DeviceMatrix:
        rows, columns = cut if isinstance(cut, tuple) else (cut, slice(None))
        (height, width), (down, across) = self.shape, self.strides
        (top, bottom, _), (left, right, _) = rows.indices(height), columns.indices(width)
        shape, offset = (bottom - top, right - left), self.offset + top * down + left * across
        return DeviceMatrix(self.buffer, shape, self.strides, offset)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    @property
    def T(self) -> DeviceMatrix:  # noqa: N802
        return DeviceMatrix(self.buffer, self.shape[::-1], self.strides[::-1], self.offset)

    @property
    def upside_down(self) -> DeviceMatrix:
        down, across = self.strides
        last = self.offset + (len(self) - 1) * down
        return DeviceMatrix(self.buffer, self.shape, (-down, across), last)

    @property
    def diagonal(self) -> DeviceMatrix:
        """The diagonal as one row."""
        return DeviceMatrix(self.buffer, (1, min(self.shape)), (0, sum(self.strides)), self.offset)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def is_row_major(self) -> bool:
        return self.strides[1] == 1 and self.strides[0] >= self.shape[1]

    @property
    def stored(self) -> DeviceMatrix:
        """The matrix or its transpose, whichever is row-major."""
        return self if self.is_row_major else self.T

    @property
    def pitch(self) -> int:
        """Elements from one stored row to the next."""
        return self.strides[0 if self.is_row_major else 1]
