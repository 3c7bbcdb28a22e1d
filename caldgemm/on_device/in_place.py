"""The host side of kernels/in_place.cl and kernels/lu_leaf.cl."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from caldgemm.arrays import ceil_div
from caldgemm.interfaces.context import Context, Function
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.planning.solvers import LEAF_COLUMNS
from caldgemm.system.lifecycle import RUNTIME

SUBSTITUTED_ORDER, CHOLESKY_ORDER = 128, 64  # the most that one launch takes

_ITEMS = 128
# The part of a matrix that a work-group takes, as in_place.cl fixes it.
_MERGED_ROWS, _PRODUCT_EDGE, _SUBSTITUTED_COLUMNS, _SWEPT_COLUMNS = 8, 64, 32, 16
_INSTRUCTIONS = {(8, 0): "M8N8K4", (9, 0): "M16N8K8", (10, 0): "M16N8K8"}
_WINDOW: list[Any] = [None, np.int64, np.int64, np.int64]
_INT, _DOUBLE = [np.int32], [np.float64]
_ARGUMENT_TYPES: dict[str, list[Any]] = {
    "merge": 2 * _WINDOW + 3 * _INT + _DOUBLE,
    "add_magnitudes": 2 * _WINDOW + 4 * _INT,
    "multiply": 3 * _WINDOW + 4 * _INT + 2 * _DOUBLE,
    "substitute": 2 * _WINDOW + 3 * _INT,
    "cholesky": _WINDOW + _INT,
    "swap_rows": 2 * _WINDOW + 4 * _INT,
}
_LEAF_TYPES = [None, np.int64, np.int64, *2 * _INT, None, None, *2 * _INT]
_LEAF_ITEMS = 512  # of a group that holds its rows in registers
_LEAF_ROWS = 1, 2, 4  # in an item; more of them make the leaf narrower
_BOARD_GROUPS, _BOARD_ENTRY_BYTES = 512, 16
_TAGS = 1 << 31


class Launch(NamedTuple):
    function: Function
    groups: int
    items: int
    arguments: tuple[Any, ...]


class Leaf(NamedTuple):
    function: Function
    width: int
    group_rows: int  # that a group holds, or 0 if each column takes a launch
    most_groups: int


class InPlaceKernels:
    """Launches on windows, for one queue. Each method is the kernel of the same name."""

    def __init__(self, context: Context) -> None:
        self._context = context
        instruction = _INSTRUCTIONS.get(context.device.capability or (0, 0), "PLAIN")
        program = context.build_file("in_place.cl", {"INSTRUCTION": instruction})
        self._functions = {
            name: context.function(program, name, types) for name, types in _ARGUMENT_TYPES.items()
        }
        self._leaves: dict[int, Leaf | None] = {}
        board_bytes = 2 * LEAF_COLUMNS * _BOARD_GROUPS * _BOARD_ENTRY_BYTES
        self._board, self._tags = context.allocate(board_bytes), count(LEAF_COLUMNS, LEAF_COLUMNS)
        context.zero(context.queue(), self._board, board_bytes).wait()

    def merge(self, c: DeviceMatrix, a: DeviceMatrix, beta: float, diagonal: int) -> Launch:
        rows, columns = c.shape
        groups = ceil_div(rows, _MERGED_ROWS) * ceil_div(columns, _ITEMS)
        return self._launch("merge", groups, *_window(c), *_window(a), *c.shape, diagonal, beta)

    def add_magnitudes(
        self, sums: DeviceMatrix, a: DeviceMatrix, lowest: int, highest: int
    ) -> Launch:
        groups, windows = ceil_div(a.shape[1], _SWEPT_COLUMNS), (*_window(sums), *_window(a))
        return self._launch("add_magnitudes", groups, *windows, *a.shape, lowest, highest)

    def multiply(
        self,
        alpha: float,
        a: DeviceMatrix,
        b: DeviceMatrix,
        beta: float,
        c: DeviceMatrix,
        diagonal: int,
    ) -> Launch:
        rows, columns = c.shape
        groups = ceil_div(rows, _PRODUCT_EDGE) * ceil_div(columns, _PRODUCT_EDGE)
        windows = *_window(c), *_window(a), *_window(b.T)
        return self._launch("multiply", groups, *windows, *c.shape, len(b), diagonal, alpha, beta)

    def substitute(self, t: DeviceMatrix, b: DeviceMatrix, lower: bool, unit: bool) -> Launch:
        order, columns = b.shape
        if not lower:  # an upper triangle is a lower one, counted from the far corner
            t, b = t.upside_down.T.upside_down.T, b.upside_down
        arguments = *_window(b), *_window(t), order, columns, int(unit)
        return self._launch("substitute", ceil_div(columns, _SUBSTITUTED_COLUMNS), *arguments)

    def cholesky(self, a: DeviceMatrix) -> Launch:
        return self._launch("cholesky", 1, *_window(a), len(a))

    def swap_rows(
        self, a: DeviceMatrix, pivots: DeviceMatrix, rows: slice, backwards: bool
    ) -> Launch:
        scalars = a.shape[1], rows.start, rows.stop, int(backwards)
        groups = ceil_div(a.shape[1], _SWEPT_COLUMNS)
        return self._launch("swap_rows", groups, *_window(a), *_window(pivots), *scalars)

    def factor(
        self, leaf: Leaf, a: DeviceMatrix, top: int, pivots: DeviceMatrix
    ) -> Iterator[Launch]:
        """Factor a leaf that starts at row `top`. The pivots lie at the start of their buffer."""
        height, steps = len(a), min(a.shape)
        common = a.buffer, a.offset, a.strides[0], height, top, pivots.buffer, self._board, steps
        if leaf.group_rows:
            groups, tag = ceil_div(height, leaf.group_rows), next(self._tags) % _TAGS
            yield Launch(leaf.function, groups, _LEAF_ITEMS, (*common, tag))
        else:
            groups = min(ceil_div(height, _ITEMS), leaf.most_groups)
            for step in range(steps + 1):
                yield Launch(leaf.function, groups, _ITEMS, (*common, step))

    def leaf_for(self, height: int) -> Leaf:
        """Return the widest leaf whose rows fit the registers, or else the one for any height."""
        for rows in (*_LEAF_ROWS, 0):
            if rows not in self._leaves:
                self._leaves[rows] = RUNTIME.without_fork(self._build_leaf, rows)
            leaf = self._leaves[rows]
            if leaf and (not rows or height <= leaf.group_rows * leaf.most_groups):
                return leaf
        raise AssertionError("the last one takes any height")

    def _launch(self, name: str, groups: int, *arguments: object) -> Launch:
        return Launch(self._functions[name], groups, _ITEMS, arguments)

    def _build_leaf(self, rows: int) -> Leaf | None:
        context, width = self._context, LEAF_COLUMNS // (rows or 1)
        if rows and not context.runs_groups_together:
            return None
        items = _LEAF_ITEMS if rows else _ITEMS
        defines = {"WIDTH": width, "ITEMS": items, "MOST_GROUPS": _BOARD_GROUPS, "ROWS": rows}
        program = context.build_file("lu_leaf.cl", defines)
        if not rows:
            return Leaf(context.function(program, "factor", _LEAF_TYPES), width, 0, _BOARD_GROUPS)
        function, groups = context.cooperative(program, "factor", _LEAF_TYPES, items)
        return Leaf(function, width, rows * items, min(groups, _BOARD_GROUPS))


def _window(matrix: DeviceMatrix) -> tuple[Any, int, int, int]:
    return matrix.buffer, matrix.offset, *matrix.strides
