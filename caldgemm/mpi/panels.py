"""Gathering the panels of one SUMMA step.

A rank needs the rows of op(A) and the columns of op(B) that meet its part of C, over a range of k.
Both panels have a row for each k, so one routine serves both operands. Each k has a *holder* in
every line of the grid, which fills that row and broadcasts it to the line.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.execution.problem import apart_from
from caldgemm.mpi.layout import Axis, Indices
from caldgemm.mpi.matrix import DistributedMatrix
from caldgemm.mpi.network import Network, Piece


class Operand:
    """A matrix whose axis `inner` is k, and whose other must line up with axis `line` of C."""

    def __init__(
        self,
        network: Network,
        matrix: DistributedMatrix,
        inner: int,
        c: DistributedMatrix,
        line: int,
    ) -> None:
        self._network, self._inner, self._line = network, inner, line
        local = apart_from(c.local, matrix.local)
        self.local = local.T if inner else local  # a row for each k
        self._k_axis = matrix._axes[inner]
        self._own_ks = self._k_axis.held_by(network.place[inner])
        stored, wanted = matrix._axes[1 - inner], c._axes[line]
        self._aligned = line != inner and np.array_equal(stored.owners, wanted.owners)
        self.width = c.local.shape[line]
        if not self._aligned:
            self._columns_for = _by_owner(stored.held_by(network.place[1 - inner]), wanted)
            self._columns_from = _by_owner(wanted.held_by(network.place[line]), stored)

    def holders(self, ks: Indices) -> Indices:
        """Return each k's holder: its owner if aligned with C, else the line in equal parts."""
        if self._aligned:
            return self._k_axis.owners[ks]
        return np.arange(ks.size) * self._network.lines[self._line].size // ks.size

    def gather(self, ks: Indices, holders: Indices, buffer: Matrix) -> Matrix:
        """Return the panel whose rows are these ks, within the buffer. This is collective."""
        network = self._network
        panel = buffer[: ks.size * self.width].reshape(ks.size, self.width)
        if self._aligned:
            rows = np.flatnonzero(holders == network.place[1 - self._line])
            columns = np.arange(self.width)
            network.copy(Piece(panel, rows, columns), self._own(ks[rows], columns))
        else:
            self._redistribute(ks, holders, panel)
        for run in _runs(holders):
            network.broadcast(self._line, panel[run], int(holders[run.start]))
        return panel

    def _redistribute(self, ks: Indices, holders: Indices, panel: Matrix) -> None:
        """Bring each holder its rows. In round r, every rank sends to the one r further on."""
        network, inner, line = self._network, self._inner, self._line
        rank, size = network.comm.rank, network.comm.size
        owners = self._k_axis.owners[ks]
        owned, held = owners == network.place[inner], holders == network.place[1 - line]
        for distance in range(size):
            receiver, sender = (rank + distance) % size, (rank - distance) % size
            there, thence = network.places[receiver], network.places[sender]
            outgoing = self._own(
                ks[owned & (holders == there[1 - line])], self._columns_for[there[line]]
            )
            rows = np.flatnonzero(held & (owners == thence[inner]))
            incoming = Piece(panel, rows, self._columns_from[thence[1 - inner]])
            network.exchange(outgoing, receiver, incoming, sender)

    def _own(self, ks: Indices, columns: Indices) -> Piece:
        return Piece(self.local, np.searchsorted(self._own_ks, ks), columns)


def gather_panels(
    a: Operand, b: Operand, span: slice, a_buffer: Matrix, b_buffer: Matrix
) -> tuple[Matrix, Matrix]:
    """Return this rank's factors for a range of k. This is collective.

    A sum may take its terms in any order. Sorted by holder, the ks form a few long runs, however
    small the blocks, and each run is broadcast straight into its place.
    """
    ks = np.arange(span.start, span.stop)
    a_holders, b_holders = a.holders(ks), b.holders(ks)
    order = np.lexsort((b_holders, a_holders))
    left = a.gather(ks[order], a_holders[order], a_buffer)
    return left.T, b.gather(ks[order], b_holders[order], b_buffer)


def _by_owner(indices: Indices, axis: Axis) -> list[Indices]:
    """Return, for each of the axis's processes, the positions of its indices among these."""
    owners = axis.owners[indices]
    return [np.flatnonzero(owners == process) for process in range(axis.processes)]


def _runs(values: Indices) -> Iterator[slice]:
    changes = np.flatnonzero(np.diff(values)) + 1
    return (slice(start, stop) for start, stop in pairwise([0, *changes.tolist(), values.size]))
