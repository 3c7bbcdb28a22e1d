"""The block-cyclic layout, one dimension at a time."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
Pair = tuple[int, int]


@dataclass(frozen=True)
class Axis:
    """A matrix's rows or columns, dealt in blocks to the grid's rows or columns."""

    length: int
    block: int
    processes: int
    source: int = 0  # gets the first block
    skip: int = 0  # a window may begin this far into its first block

    @cached_property
    def owners(self) -> Indices:
        """The process that holds each index."""
        blocks = np.arange(self.skip, self.skip + self.length, dtype=np.intp) // self.block
        return (blocks + self.source) % self.processes

    def held_by(self, process: int) -> Indices:
        """Return the indices that a process holds, in the order in which it stores them."""
        return np.flatnonzero(self.owners == process)

    def window(self, start: int, stop: int) -> Axis:
        blocks, skip = divmod(self.skip + start, self.block)
        source = (self.source + blocks) % self.processes
        return Axis(stop - start, self.block, self.processes, source, skip)


def squarest_grid(size: int) -> Pair:
    """Return the squarest grid, which has the least to broadcast for a square matrix."""
    rows = max(rows for rows in range(1, math.isqrt(size) + 1) if size % rows == 0)
    return rows, size // rows


def integer_pair(name: str, value: Any, least: int) -> Pair:
    try:
        first, second = map(operator.index, value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a pair of integers, not {value!r}") from None
    if min(first, second) < least:
        raise ValueError(f"{name} must be at least {least}, but is {(first, second)}")
    return first, second
