"""Matrices spread over a grid, and gathered again."""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caldgemm.api import empty_for
from caldgemm.arrays import Matrix
from caldgemm.execution.arguments import real_matrix
from caldgemm.execution.problem import is_double
from caldgemm.mpi.grid import Grid, state_of
from caldgemm.mpi.layout import Axis, Indices, Pair, integer_pair
from caldgemm.mpi.network import Piece

# The size of a block affects only the balance between ranks, since a panel gathers many.
DEFAULT_BLOCK = 512
_DENSE_DESCRIPTOR = 1


class DistributedMatrix:
    """A float64 matrix in ScaLAPACK's 2-D block-cyclic layout. Making one is collective.

    ``matrix[i0:i1, j0:j1]`` is a window that shares its memory, and may begin inside a block.

    Parameters
    ----------
    grid : Grid
        The ranks that hold it.
    shape : (int, int)
        The whole matrix's rows and columns.
    block : int or (int, int), optional
        A block's edge, by default 512, or its rows and columns.
    source : (int, int), optional
        The grid row and column of the first block.
    local : ndarray, optional
        The float64 elements of this rank, with any strides, which are used in place. Without it the
        matrix is zero, column-major and pinned.

    Attributes
    ----------
    grid, shape, block, source, local
        As above, with `block` as a pair.

    Raises
    ------
    TypeError, ValueError
        On all ranks, if the layout is invalid or differs between them, or `local` does not fit it.
    """

    def __init__(
        self,
        grid: Grid,
        shape: Pair,
        block: int | Pair = DEFAULT_BLOCK,
        *,
        source: Pair = (0, 0),
        local: Matrix | None = None,
    ) -> None:
        agreement = state_of(grid).network.agreement
        self._grid = grid
        with agreement.together():
            self._axes = _checked_axes(grid, shape, block, source)
        agreement.require_same(shape=self.shape, block=self.block, source=self.source)
        with agreement.together():
            local_shape = self.rows.size, self.columns.size
            if local is None:
                local = empty_for(grid.config, local_shape, "F")
                local.fill(0.0)
            if _doubles(local).shape != local_shape:
                raise ValueError(
                    f"local is {local.shape}, but this rank's part of the matrix is {local_shape}"
                )
            self._local = local

    @classmethod
    def from_descriptor(
        cls, grid: Grid, descriptor: Sequence[int], memory: Matrix
    ) -> DistributedMatrix:
        """Wrap a ScaLAPACK array in place. This is collective.

        Parameters
        ----------
        grid : Grid
            A grid that matches the descriptor's context, which is ignored.
        descriptor : sequence of int
            The 9 integers of a dense descriptor.
        memory : ndarray
            The float64 memory of this rank, flat or column-major.

        Returns
        -------
        DistributedMatrix
            A matrix on that memory.

        Raises
        ------
        TypeError, ValueError
            On all ranks, if the descriptor is invalid, or `memory` does not fit it.
        """
        with state_of(grid).network.agreement.together():
            if len(descriptor) != 9 or descriptor[0] != _DENSE_DESCRIPTOR:
                raise ValueError(f"a dense descriptor is 9 integers, the first 1, not {descriptor}")
            m, n, block_rows, block_columns, *origin, leading = map(operator.index, descriptor[2:])
            shape, block, source = (m, n), (block_rows, block_columns), (origin[0], origin[1])
            axes = _checked_axes(grid, shape, block, source)
            rows, columns = (axes[side].held_by(grid.coordinates[side]).size for side in (0, 1))
            local = _column_major_window(_doubles(memory), rows, columns, leading)
        return cls(grid, shape, block, source=source, local=local)

    @property
    def grid(self) -> Grid:
        return self._grid

    @property
    def shape(self) -> Pair:
        return self._axes[0].length, self._axes[1].length

    @property
    def block(self) -> Pair:
        return self._axes[0].block, self._axes[1].block

    @property
    def source(self) -> Pair:
        return self._axes[0].source, self._axes[1].source

    @property
    def local(self) -> Matrix:
        return self._local

    @property
    def rows(self) -> Indices:
        """For each row of `local`, its row in the whole matrix."""
        return self._axes[0].held_by(self._grid.coordinates[0])

    @property
    def columns(self) -> Indices:
        """For each column of `local`, its column in the whole matrix."""
        return self._axes[1].held_by(self._grid.coordinates[1])

    def __getitem__(self, key: tuple[slice, slice]) -> DistributedMatrix:
        """Return a window that shares this matrix's memory. This sends no message."""
        if not isinstance(key, tuple) or [type(part) for part in key] != [slice, slice]:
            raise TypeError(f"a window takes two slices, as in a[64:, :64], not {key!r}")
        axes, local = [], []
        for axis, held, part in zip(self._axes, (self.rows, self.columns), key, strict=True):
            start, stop, step = part.indices(axis.length)
            if step != 1:
                raise ValueError(f"a window's step must be 1, not {step}")
            axes.append(axis.window(start, max(start, stop)))
            local.append(slice(*np.searchsorted(held, (start, stop))))
        window = copy.copy(self)
        window._axes, window._local = (axes[0], axes[1]), self._local[local[0], local[1]]
        return window

    def __repr__(self) -> str:
        return f"<DistributedMatrix {self.shape} in blocks of {self.block} on {self._grid}>"


def scatter(
    grid: Grid,
    array: ArrayLike | None,
    block: int | Pair = DEFAULT_BLOCK,
    *,
    source: Pair = (0, 0),
    root: int = 0,
) -> DistributedMatrix:
    """Distribute the root's array. This is collective.

    Parameters
    ----------
    grid, block, source
        As for `DistributedMatrix`.
    array : array_like or None
        A real matrix on the root. What the other ranks pass is ignored.
    root : int, optional
        The rank that has it.

    Returns
    -------
    DistributedMatrix
        A copy of the array.

    Raises
    ------
    TypeError, ValueError
        On all ranks, if the root has no real matrix, or the other arguments are invalid or differ.
    """
    network, root = state_of(grid).network, _checked_root(grid, root)
    is_root = network.comm.rank == root
    with network.agreement.together():
        if is_root and array is None:
            raise TypeError("the root must pass the array to scatter, not None")
        whole = real_matrix("array", array) if is_root and array is not None else None
    shape = network.comm.bcast(None if whole is None else whole.shape, root)
    matrix = DistributedMatrix(grid, shape, block, source=source)
    _transfer(matrix, whole, root, to_root=False)
    return matrix


def gather(matrix: DistributedMatrix, *, root: int = 0) -> Matrix | None:
    """Collect a matrix on the root. This is collective.

    Parameters
    ----------
    matrix : DistributedMatrix
        A matrix or a window.
    root : int, optional
        The rank that gets it.

    Returns
    -------
    ndarray or None
        The whole matrix, column-major, on the root, and None on the other ranks.

    Raises
    ------
    TypeError, ValueError
        If an argument is invalid, or differs between ranks.
    """
    if not isinstance(matrix, DistributedMatrix):
        raise TypeError(f"only a DistributedMatrix can be gathered, not {type(matrix).__name__}")
    network, root = state_of(matrix.grid).network, _checked_root(matrix.grid, root)
    network.agreement.require_same(layout=matrix._axes)
    with network.agreement.together():
        whole = np.empty(matrix.shape, order="F") if network.comm.rank == root else None
    _transfer(matrix, whole, root, to_root=True)
    return whole


def _transfer(matrix: DistributedMatrix, whole: Matrix | None, root: int, to_root: bool) -> None:
    """Copy between the root's whole array and every rank's part, column by column."""
    network, (rows, columns) = state_of(matrix.grid).network, matrix._axes
    with network.agreement.deferring_interrupts():
        for rank, (row, column) in enumerate(network.places):
            own = Piece.whole(matrix.local.T) if rank == network.comm.rank else None
            share = None
            if whole is not None:
                share = Piece(whole.T, columns.held_by(column), rows.held_by(row))
            if to_root:
                network.exchange(own, root, share, rank)
            else:
                network.exchange(share, rank, own, root)
        network.agreement.check()


def _checked_root(grid: Grid, root: int) -> int:
    network = state_of(grid).network
    with network.agreement.together():
        if not 0 <= (root := operator.index(root)) < network.comm.size:
            raise ValueError(f"root must be a rank below {network.comm.size}, not {root}")
    network.agreement.require_same(root=root)
    return root


def _checked_axes(grid: Grid, shape: Any, block: Any, source: Any) -> tuple[Axis, Axis]:
    shape = integer_pair("shape", shape, least=0)
    block = integer_pair("block", block if np.iterable(block) else (block, block), least=1)
    source = integer_pair("source", source, least=0)
    if source[0] >= grid.shape[0] or source[1] >= grid.shape[1]:
        raise ValueError(f"source {source} lies outside the {grid.shape[0]}x{grid.shape[1]} grid")
    rows, columns = map(Axis, shape, block, grid.shape, source)
    return rows, columns


def _doubles(array: object) -> Matrix:
    if not isinstance(array, np.ndarray) or not is_double(array):
        found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise TypeError(f"a rank's elements must be a float64 array, not {found}")
    return array


def _column_major_window(memory: Matrix, rows: int, columns: int, leading: int) -> Matrix:
    if not memory.flags.f_contiguous:
        raise ValueError(
            "the memory behind a descriptor must be flat or column-major, without gaps"
        )
    if leading < max(1, rows):
        raise ValueError(f"the leading dimension is {leading}, but this rank holds {rows} rows")
    if memory.ndim > 1 and rows and memory.shape[0] != leading:
        raise ValueError(f"the leading dimension is {leading}, but the memory is {memory.shape}")
    needed = leading * (columns - 1) + rows if rows and columns else 0
    if memory.size < needed:
        raise ValueError(f"the descriptor needs {needed} elements, but there are {memory.size}")
    strides = memory.itemsize, leading * memory.itemsize
    return np.lib.stride_tricks.as_strided(memory, (rows, columns), strides)
