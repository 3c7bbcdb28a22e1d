"""Tiles on the CPU."""

import time
from itertools import product

import numpy as np

from caldgemm.arrays import Matrix, Triangle, cuts, merge
from caldgemm.cpu.blas import BLAS_THREADS, gemm, syrk
from caldgemm.errors import CaldgemmError
from caldgemm.execution.problem import Problem
from caldgemm.execution.tile_queue import TileQueue
from caldgemm.execution.watch import Span, Watch
from caldgemm.planning.blas_pieces import (
    matrices_per_piece,
    needs_scratch,
    piece_for,
    scratch_bytes,
)
from caldgemm.planning.dispatch import WorkerLoad
from caldgemm.planning.facts import Shape
from caldgemm.planning.tiling import Tile
from caldgemm.report import BLAS_NAME, WorkerReport
from caldgemm.system.lifecycle import RUNTIME


class BlasWorker:
    """A worker that multiplies its tiles in place, one piece at a time."""

    def __init__(
        self,
        problem: Problem,
        shape: Shape,
        queue: TileQueue,
        load: WorkerLoad,
        watch: Watch | None,
    ) -> None:
        self._problem, self._shape, self._watch = problem, shape, watch
        self._queue, self._load = queue, load
        self._piece = piece_for(shape, load.plan.threads)
        self._flops = 0
        self._touched = False  # whether the current tile of C may have changed

    def run(self) -> None:
        failure = None
        try:
            while batch := self._queue.await_claim(self._load, gave_up=lambda: False):
                for tile in batch:
                    self._compute(tile)
        except Exception as error:
            failure = error
        finally:
            self._queue.leave(self._load, failure)

    def report(self) -> WorkerReport:
        load = self._load
        return WorkerReport(
            name=BLAS_NAME,
            kind="blas",
            tiles=load.done_tiles,
            flops=self._flops,
            seconds=load.busy_seconds,
            stolen_tiles=load.stolen_tiles,
            threads=load.plan.threads,
            peak_host_bytes=scratch_bytes(self._shape, load.plan.threads),
        )

    def _compute(self, tile: Tile) -> None:
        if not self._queue.begin_write(tile):
            return
        start, self._touched, done = time.perf_counter(), False, False
        part = self._problem.part_for(tile)
        try:
            rows = cuts(tile.rows, self._piece.rows)
            columns = cuts(part.c.shape[-1], self._piece.columns // part.doubles[0])
            groups = cuts(tile.matrices, matrices_per_piece(self._shape))
            pieces = (
                self._multiply(part.matrices(group.start, group.stop - group.start).part(*block))
                for group, *block in product(groups, rows, columns)
                if not part.triangle or Triangle(part.triangle).holds(*(cut.start for cut in block))
            )
            done = BLAS_THREADS.call_with(self._load.plan.threads, all, pieces)
        finally:
            damaged = not done and self._touched and part.beta != 0
            self._flops += done * part.flops
            self._queue.end_write(self._load, tile, done, damaged)
        if done and self._watch is not None and self._watch.timed:
            end = time.perf_counter()
            self._watch.spans.append(Span(BLAS_NAME, "blas", start, end, tile, part.flops))

    def _multiply(self, piece: Problem) -> bool:
        """Compute a piece, unless the run is cancelled first, and say which."""
        in_scratch = needs_scratch(self._shape, self._piece)
        sums = np.empty(piece.c.shape, piece.c.dtype.type) if in_scratch else piece.c
        alpha, whole_beta = piece.scalars
        beta = 0.0 if in_scratch else whole_beta
        # NumPy computes a stack's matrices whole, and mirrors them itself.
        triangle = Triangle(piece.triangle) if piece.triangle and sums.ndim == 2 else None
        for depths in cuts(piece.a.shape[-1], self._piece.depth // piece.doubles[1]):
            if self._queue.cancelled:
                return False
            a, b = self._operands(piece, depths)
            # A signal handler can raise as BLAS returns, so the write is noted first.
            was_touched, self._touched = self._touched, self._touched or not in_scratch
            try:
                if triangle and self._shape.is_gram:
                    RUNTIME.without_fork(syrk, alpha, a, beta, sums, triangle.uplo)
                else:
                    RUNTIME.without_fork(gemm, alpha, a, b, beta, sums)
            except (MemoryError, ImportError, CaldgemmError):
                self._touched = was_touched  # BLAS could not start
                raise
            beta = 1.0
        if in_scratch:
            self._touched = True
            merge(piece.c, sums, whole_beta, triangle)
        if piece.mirror is not None and sums.ndim == 2:
            merge(piece.mirror, sums, 0.0, triangle)
        return True

    def _operands(self, piece: Problem, depths: slice) -> tuple[Matrix, Matrix]:
        """Return a slice of a and of b, as BLAS can read them."""
        a, b, shape = piece.a[..., depths], piece.b[..., depths, :], self._shape
        dtype, (conjugate_a, conjugate_b) = piece.c.dtype.type, piece.conjugates
        a = a if shape.a.window else _dense(a, dtype, conjugate_a)
        if piece.triangle and (shape.is_gram or piece.mirror is not None):
            return a, a.swapaxes(-1, -2)
        return a, b if shape.b.window else _dense(b, dtype, conjugate_b)


def _dense(matrix: Matrix, dtype: type, conjugate: bool) -> Matrix:
    is_broadcast = matrix.ndim > 2 and not matrix.strides[0]
    copy: Matrix = np.array(matrix[0] if is_broadcast else matrix, dtype=dtype, order="K")
    return np.conjugate(copy, out=copy) if conjugate else copy
