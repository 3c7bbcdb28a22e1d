"""LU and Cholesky of one block column, as recursions over its columns.

Halving the whole width is what makes most products deep enough to emulate. It needs the left
columns first, so the others can still be on their way, and it finishes parts that can then leave.
"""

from typing import NamedTuple, Protocol

from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.on_device.in_place import CHOLESKY_ORDER, Leaf
from caldgemm.on_device.window_blas import WindowBlas, first_half
from caldgemm.planning.solvers import LEAF_COLUMNS

# A failed Cholesky is noticed before an update of this many columns, which hides the wait.
_CHECKED_COLUMNS = 2048


class BlockColumn(Protocol):
    matrix: DeviceMatrix
    arrived: int  # columns

    def need(self, columns: int) -> slice:
        """Wait until this many columns are there, and return those that are new."""

    def finish(self, rows: int = 0, columns: int = 0) -> None:
        """Say that so many rows, or columns, are final after the commands so far."""

    def is_indefinite(self, columns: int) -> bool: ...


class WholeMatrix:
    """A block column that is all there, and stays. A failed Cholesky runs on to its end."""

    def __init__(self, matrix: DeviceMatrix) -> None:
        self.matrix, self.arrived = matrix, matrix.shape[1]

    def need(self, columns: int) -> slice:
        return slice(0, 0)

    def finish(self, rows: int = 0, columns: int = 0) -> None:
        pass

    def is_indefinite(self, columns: int) -> bool:
        return False


def getrf(blas: WindowBlas, block: BlockColumn, pivots: DeviceMatrix, top: int) -> None:
    """Factor the rows from `top` on as P L U. Each leaf's swaps go at once to all that is there."""
    if top < len(block.matrix):
        _LU(blas, block, pivots, top).factor(0, block.matrix.shape[1])


class _LU(NamedTuple):
    blas: WindowBlas
    block: BlockColumn
    pivots: DeviceMatrix
    top: int

    def factor(self, first: int, end: int, leaf: Leaf | None = None) -> None:
        blas, block, pivots, top = self
        height, width = (a := block.matrix[top:]).shape
        if end - first <= LEAF_COLUMNS:  # a tall matrix has narrower leaves
            leaf = leaf or blas.kernels.leaf_for(height - first)
        steps, least = min(end, height) - first, leaf.width if leaf else LEAF_COLUMNS
        if leaf and end - first <= least:
            self.swap(block.need(end), 0, first)
            flops = lu_flops(height - first, end - first)
            for launch in blas.kernels.factor(leaf, a[first:, first:end], top + first, pivots):
                blas.launch(launch, flops)
                flops = 0
            self.swap(slice(0, block.arrived), first, first + steps)
            return
        middle = first + first_half(max(steps, least + 1), least)
        self.factor(first, middle, leaf)
        below = min(middle, height)
        left, right = slice(first, below), slice(middle, end)
        self.swap(block.need(end), 0, below)
        blas.trsm(a[left, left], a[left, right], lower=True, unit=True)  # U12 = inverse(L11) A12
        if end == width:
            block.finish(rows=top + below)
        if middle < height:
            blas.subtract(a[middle:, right], a[middle:, left], a[left, right])  # A22 -= L21 U12
            self.factor(middle, end, leaf)

    def swap(self, columns: slice, first: int, end: int) -> None:
        blas, block, pivots, top = self
        if first < end and columns.start < columns.stop:
            rows = slice(top + first, top + end)
            blas.launch(blas.kernels.swap_rows(block.matrix[:, columns], pivots, rows, False))


def potrf(blas: WindowBlas, block: BlockColumn, first: int = 0, end: int | None = None) -> bool:
    """Factor columns of the lower triangle as L L', or return False soon after a bad pivot."""
    a = block.matrix
    end = a.shape[1] if end is None else end
    if end - first <= CHOLESKY_ORDER:
        block.need(end)
        diagonal, below = a[first:end, first:end], a[end:, first:end]
        blas.launch(blas.kernels.cholesky(diagonal), (end - first) ** 3 // 3)
        if below.size:  # L21 = A21 inverse(L11')
            blas.trsm(diagonal, below.T, lower=True, unit=False)
        block.finish(columns=end)
        return True
    middle = first + first_half(end - first, CHOLESKY_ORDER)
    if not potrf(blas, block, first, middle):
        return False
    if end - middle >= _CHECKED_COLUMNS and block.is_indefinite(middle):
        return False
    block.need(end)
    left = a[middle:, first:middle]
    blas.subtract(a[middle:, middle:end], left, left[: end - middle].T, lower=True)
    return potrf(blas, block, middle, end)


def lu_flops(rows: int, columns: int) -> int:
    order = min(rows, columns)
    return max(rows, columns) * order**2 - order**3 // 3
