"""Moving parts of matrices between ranks, in messages of bounded size."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np
from mpi4py import MPI

from caldgemm.arrays import Matrix, cuts
from caldgemm.mpi.agreement import Agreement
from caldgemm.mpi.layout import Indices, Pair
from caldgemm.system.threads import run_in_parallel

# Before MPI 4 a count is a C int, and some libraries also count the bytes in one.
BROADCAST_ELEMENTS = 1 << 27
MESSAGE_ELEMENTS = 1 << 23
# A copy that transposes has to stay in cache.
_COPY_EDGE = 512


@dataclass(frozen=True)
class Piece:
    """The elements of a matrix at the crossings of these rows and columns."""

    matrix: Matrix
    rows: Indices
    columns: Indices

    @classmethod
    def whole(cls, matrix: Matrix) -> Piece:
        return cls(matrix, *(np.arange(length) for length in matrix.shape))

    @property
    def size(self) -> int:
        return self.rows.size * self.columns.size

    def messages(self) -> Iterator[Piece]:
        """Cut the piece by shape alone, so that a sender and its receiver cut alike."""
        for columns in cuts(self.columns.size, MESSAGE_ELEMENTS):
            for rows in cuts(self.rows.size, MESSAGE_ELEMENTS // (columns.stop - columns.start)):
                yield Piece(self.matrix, self.rows[rows], self.columns[columns])

    def tiles(self, rows: slice) -> Iterator[tuple[Indices | slice, Indices | slice]]:
        """Yield subscripts that cover some of the piece's rows."""
        down = _as_slice(self.rows[rows])
        for columns in cuts(self.columns.size, _COPY_EDGE):
            across = _as_slice(self.columns[columns])
            if isinstance(down, slice) or isinstance(across, slice):
                yield down, across
            else:
                yield down[:, np.newaxis], across


class Network:
    """A grid's private communicators, which no caller's message can match."""

    def __init__(
        self, comm: MPI.Intracomm, places: list[Pair], copy_threads: int, cores: Collection[int]
    ) -> None:
        self.comm = comm.Dup()
        self.agreement = Agreement(self.comm)
        self.places = places  # each rank's row and column
        self.place = row, column = places[comm.rank]
        # lines[0] joins the ranks of this one's row, and lines[1] those of its column.
        self.lines = self.comm.Split(row, column), self.comm.Split(column, row)
        self._copy_threads, self._cores = copy_threads, cores
        self._send_buffer, self._receive_buffer = np.empty((2, MESSAGE_ELEMENTS))

    def broadcast(self, line: int, rows: Matrix, root: int) -> None:
        """Broadcast whole rows of a row-major array along one of `lines`."""
        flat = rows.reshape(-1)
        for part in cuts(flat.size, BROADCAST_ELEMENTS):
            self.lines[line].Bcast(flat[part], root)

    def exchange(
        self, outgoing: Piece | None, receiver: int, incoming: Piece | None, sender: int
    ) -> None:
        """Send one piece while another arrives."""
        if outgoing and incoming and receiver == sender == self.comm.rank:
            self.copy(incoming, outgoing)
            return
        messages = (piece.messages() if piece else () for piece in (outgoing, incoming))
        for leaving, arriving in zip_longest(*messages):
            if leaving:
                self.copy(_packed(self._send_buffer, leaving), leaving)
            self.comm.Sendrecv(
                self._send_buffer[: leaving.size if leaving else 0],
                dest=receiver if leaving else MPI.PROC_NULL,
                recvbuf=self._receive_buffer,
                source=sender if arriving else MPI.PROC_NULL,
            )
            if arriving:
                self.copy(arriving, _packed(self._receive_buffer, arriving))

    def copy(self, target: Piece, source: Piece) -> None:
        """Copy a piece. An error waits for the next `check`, so that messages keep flowing."""
        with self.agreement.deferring():
            bands = list(cuts(source.rows.size, _COPY_EDGE))
            if len(bands) > 1:
                jobs = [partial(_copy_band, target, source, band) for band in bands]
                run_in_parallel(jobs, self._copy_threads, self._cores)
            elif bands:
                _copy_band(target, source, bands[0])

    def close(self) -> None:
        if not MPI.Is_finalized():
            for comm in (*self.lines, self.comm):
                comm.Free()


def _copy_band(target: Piece, source: Piece, rows: slice) -> None:
    for into, out_of in zip(target.tiles(rows), source.tiles(rows), strict=True):
        target.matrix[into] = source.matrix[out_of]


def _packed(buffer: Matrix, message: Piece) -> Piece:
    return Piece.whole(buffer[: message.size].reshape(message.rows.size, message.columns.size))


def _as_slice(indices: Indices) -> Indices | slice:
    """Return consecutive indices as a slice, which NumPy copies several times faster."""
    first, stop = int(indices[0]), int(indices[-1]) + 1
    consecutive = stop - first == indices.size and (np.diff(indices) == 1).all()
    return slice(first, stop) if consecutive else indices
