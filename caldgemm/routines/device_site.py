"""The steps of a solver on a device."""

from collections import deque
from typing import cast

import numpy as np

from caldgemm.arrays import Matrix, Triangle, cuts
from caldgemm.execution.resident_run import ResidentRun
from caldgemm.execution.transfers import Upload
from caldgemm.interfaces.device import Buffer
from caldgemm.interfaces.emulation import EVERYWHERE
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.on_device import factoring
from caldgemm.planning.solvers import LEDGER_ROWS, SolverPlan, pitch_for
from caldgemm.routines.arguments import Argument
from caldgemm.routines.lapack import Pivots

_UPLOAD_COLUMNS = 1024  # the arithmetic starts when this many have arrived
_LOWER = Triangle("lower")


class DeviceSite:
    def __init__(self, run: ResidentRun, shape: tuple[int, int]) -> None:
        self.run, self.blas, plan = run, run.blas, cast(SolverPlan, run.plan)
        self.width, self.sides_width = plan.width, plan.sides_width
        self._strip_width = plan.strip_width
        self.writing = run.writing
        self.holds_all = not plan.strip_width
        ledger = DeviceMatrix.in_rows(run.buffers[0], (LEDGER_ROWS, max(shape)))
        self._pivots, self._diagonal, self.sums = ledger[0:1], ledger[1:2], ledger[2:4]
        self._constants = ledger[4:5]

    def load(
        self, a: Argument, columns: slice, lower: bool = False, sums: bool = False
    ) -> "DeviceBlock":
        """Start to bring a block column of A, from its diagonal down if `lower`."""
        return DeviceBlock(self, self.run.buffers[1], a, columns, lower, sums)

    def load_sides(self, b: Argument, columns: slice) -> "DeviceBlock":
        return DeviceBlock(self, self.run.buffers[1 + self.holds_all], b, columns, False, False)

    def set_pivots(self, pivots: Pivots) -> None:
        self.run.write(pivots[np.newaxis], self._pivots[:, : len(pivots)])

    def swap_rows(self, b: DeviceMatrix, rows: slice, backwards: bool = False) -> None:
        self.blas.launch(self.blas.kernels.swap_rows(b, self._pivots, rows, backwards))

    def scale(self, b: DeviceMatrix, alpha: float) -> None:
        self.blas.merge(b, self.constant(0.0, b.shape), alpha)

    def constant(self, value: float, shape: tuple[int, int]) -> DeviceMatrix:
        """Return a matrix of one value, which lasts until the next call."""
        self.run.write(np.full((1, 1), value), self._constants[:, :1])
        return DeviceMatrix(self._constants.buffer, shape, (0, 0), self._constants.offset)

    def sweep(self, t: Matrix | DeviceMatrix, b: DeviceMatrix, lower: bool, unit: bool) -> None:
        """Set b = inverse(t) b. A lower t in host memory may be tall, and so update b's rest."""
        if isinstance(t, DeviceMatrix):
            self.blas.trsm(t, b, lower, unit)
            return
        spans = list(cuts(t.shape[1], self._strip_width))[:: 1 if lower else -1]
        windows = [t[span.start :, span] if lower else t[: span.stop, span] for span in spans]
        for span, strip in zip(spans, self.run.strips(windows), strict=True):
            width = span.stop - span.start
            if lower:
                triangle, beside, others = strip[:width], strip[width:], b[span.stop :]
            else:
                triangle, beside, others = strip[span], strip[: span.start], b[: span.start]
            self.blas.trsm(triangle, b[span], lower, unit)
            self.blas.subtract(others, beside, b[span])

    def subtract_gram(self, c: DeviceMatrix, left: Matrix) -> None:
        """Subtract left left' from the lower triangle of its first columns."""
        spans = cuts(left.shape[1], self._strip_width)
        for strip in self.run.strips([left[:, span] for span in spans]):
            self.blas.subtract(c, strip, strip[: c.shape[1]].T, lower=True)

    def getrf(self, block: "DeviceBlock", top: int) -> tuple[Pivots, Matrix]:
        """Factor from row `top` down, and return those rows' pivots and U's diagonal."""
        factoring.getrf(self.blas, block, self._pivots, top)
        diagonal = self.diagonal(block.matrix[top:])
        pivots = self.run.read(self._pivots[:, top : top + len(diagonal)])[0]
        return pivots.astype(np.int64), diagonal

    def potrf(self, block: "DeviceBlock") -> int:
        self.blas.finish()
        earlier_flops = self.blas.flops
        factoring.potrf(self.blas, block)
        failed = np.flatnonzero(~(self.diagonal(block.matrix[:, : block.arrived]) > 0))
        if not failed.size:
            return 0
        info = int(failed[0]) + 1
        self.blas.flops = earlier_flops + info**3 // 3  # what came after that minor was in vain
        return info

    def diagonal(self, a: DeviceMatrix) -> Matrix:
        gathered = self._diagonal[:, : min(a.shape)]
        self.blas.merge(gathered, a.diagonal)
        diagonal: Matrix = self.run.read(gathered)[0]
        return diagonal


class DeviceBlock:
    """A block column on its way through the device. See `factoring.BlockColumn`."""

    def __init__(
        self,
        site: DeviceSite,
        buffer: Buffer,
        argument: Argument,
        columns: slice,
        lower: bool,
        sums: bool,
    ) -> None:
        self._site, self._run, self._argument = site, site.run, argument
        self._place = slice(columns.start if lower else 0, argument.shape[0]), columns
        self._lower, self._has_sums = lower, sums
        height, width = (cut.stop - cut.start for cut in self._place)
        self.matrix = DeviceMatrix.in_rows(buffer, (height, width), pitch_for(width))
        self.arrived = self._sent_rows = self._sent_columns = 0
        # Were it to overwrite the source early, a failed device would lose both.
        self._sends_early = argument.target is not None and not argument.is_in_place
        if sums:
            self._run.write(np.zeros(site.sums.shape), site.sums)
        self._uploads = deque(self._start(argument.source))
        if self._sends_early and not columns.start:
            self._run.page_in(cast(Matrix, argument.target))

    def need(self, columns: int) -> slice:
        first = self.arrived
        while self.arrived < columns:
            self.arrived, upload = self._uploads.popleft()
            upload.wait(self._run.link)
        if self._has_sums and first < self.arrived:
            self._add_magnitudes(slice(first, self.arrived))
        return slice(first, self.arrived)

    def finish(self, rows: int = 0, columns: int = 0) -> None:
        is_much = rows > self._sent_rows or columns >= self._sent_columns + _UPLOAD_COLUMNS
        if self._sends_early and is_much:
            self._send(rows or len(self.matrix), columns or self.matrix.shape[1])
            self._sent_rows, self._sent_columns = rows, columns

    def is_indefinite(self, columns: int) -> bool:
        return not (self._site.diagonal(self.matrix[:, :columns]) > 0).all()

    def magnitudes(self) -> tuple[Matrix, Matrix]:
        """Return the sums of the columns and of the rows as they came. A diagonal counts once."""
        (height, width), (down, across) = self.matrix.shape, self._run.read(self._site.sums)
        return down[:width], across[:height]

    def store(self, columns: int | None = None) -> None:
        """Put what is left of these columns, or of all, into the target, and wait for it."""
        self._run.blas.finish()  # so that no failed command is found after the first write
        self._argument.begin_write()
        self._send(len(self.matrix), self.matrix.shape[1] if columns is None else columns)
        self._run.flush()

    def _start(self, source: Matrix | None) -> list[tuple[int, Upload]]:
        matrix, (_, columns) = self.matrix, self._place
        if source is None:
            self._site.blas.merge(matrix, self._site.constant(0.0, matrix.shape))
            ones = matrix[columns].diagonal
            self._site.blas.merge(ones, self._site.constant(1.0, ones.shape))
            self.arrived = matrix.shape[1]
            return []
        uploads = []
        for cut in cuts(matrix.shape[1], _UPLOAD_COLUMNS):
            part = slice(cut.start if self._lower else 0, len(matrix)), cut
            uploads.append((cut.stop, self._run.upload(source[self._place][part], matrix[part])))
        return uploads

    def _add_magnitudes(self, columns: slice) -> None:
        blas, sums, part = self._site.blas, self._site.sums, self.matrix[:, columns]
        highest = -columns.start if self._lower else EVERYWHERE
        blas.launch(blas.kernels.add_magnitudes(sums[0:1, columns], part, -EVERYWHERE, highest))
        blas.launch(blas.kernels.add_magnitudes(sums[1:2], part.T, 1 - highest, EVERYWHERE))

    def _send(self, rows: int, columns: int) -> None:
        if rows > self._sent_rows and columns > self._sent_columns:
            part = slice(self._sent_rows, rows), slice(self._sent_columns, columns)
            triangle = _LOWER.from_corner(part[0].start, part[1].start) if self._lower else None
            target = cast(Matrix, self._argument.target)[self._place]
            self._run.download(target[part], self.matrix[part], triangle)
