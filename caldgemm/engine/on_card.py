"""Products of arrays that another library keeps on a card: by us if that pays, and else by it."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from caldgemm.arrays import MAX_PITCH, Matrix, Uplo, cuts, is_window
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.scheduler import Scheduler
from caldgemm.errors import DeviceError, PartialResultError
from caldgemm.execution.arguments import DgemmCall
from caldgemm.execution.problem import overlaps_itself
from caldgemm.execution.resident_run import ResidentRun
from caldgemm.interfaces.emulation import EVERYWHERE
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.libraries.base import Array, CardMatrix, Library
from caldgemm.on_device.window_blas import WindowBlas
from caldgemm.planning.on_card import CardProduct, CardWork
from caldgemm.planning.resident import Tiles
from caldgemm.report import WorkerReport

# The library updates C in bands of about this size, so that it needs little more memory.
_BAND_ELEMENTS, _LEAST_BAND_ROWS = 1 << 24, 512


class CardCall:
    """One call. It returns when our work is complete, so any stream may use the result at once."""

    def __init__(self, library: Library, scheduler: Scheduler, log: CallLog) -> None:
        self.library, self._scheduler, self._log = library, scheduler, log
        self._has_run = False

    def pays(self, work: CardWork, *arrays: Array) -> bool:
        """Say whether we would take this work on these arrays."""
        if not self._may_take(work, *arrays):
            return False
        with self._log.setting_up():
            if self._scheduler.plan_on_card(cast(int, self.library.card), work, self._log) is None:
                return False
        self.library.synchronize()  # before the library copies an operand for us
        return True

    def run(self, work: CardWork, job: Callable[..., object], *arrays: Array) -> bool:
        """Call `job(blas, *arrays)`, at most once. Return False unless it was done to its end."""
        matrices = [CardMatrix(self.library, one) for one in arrays]
        self._has_run = False

        def once(run: ResidentRun) -> None:
            if self._has_run:
                raise DeviceError("its work cannot be repeated")
            self.library.synchronize()
            with run.writing():  # Ctrl-C waits for this, since the library may reuse the memory
                self._has_run = True
                try:
                    job(run.blas, *(one.on(run.device) for one in matrices))
                    run.blas.finish()
                finally:
                    run.link.drain()

        return self._scheduler.work_on_card(cast(int, self.library.card), work, once, self._log)

    def in_library(self, flops: int) -> None:
        """Report work that the library takes. It is only enqueued, so it has no time."""
        self._log.workers.append(WorkerReport(name=self.library.name, kind="blas", flops=flops))

    def window(self, array: Array) -> Array:
        """Return the matrix as a pointer and a pitch describe it, copied if it must be."""
        return array if self._is_window(array) else self.library.copy(array)

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        library, shape = self.library, (len(a), b.shape[1])
        is_gram = shape[0] == shape[1] and library.layout(a) == library.layout(b.T)
        work = CardProduct(Tiles(*shape, len(b)), is_gram)
        # The run makes its own plan, so one is made beforehand only to spare a copy in vain.
        may_copy = out is not None or not (self._is_window(a) and self._is_window(b))
        is_ours = self.pays(work, a, b) if may_copy else self._may_take(work, a, b)
        if is_ours and (out is None or not overlaps_itself(self._layout(out))):
            c = library.empty(shape, a.dtype) if out is None else out
            a, b = library.apart_from(c, a, b)  # the library may have to start again from these
            if self._multiply(work, 1.0, a, b, 0.0, c, "lower" if is_gram else None, is_gram):
                return c
            out = c
        self.in_library(2 * shape[0] * shape[1] * len(b))
        return library.matmul(a, b, out)

    def gemm(self, call: DgemmCall) -> Array:
        """Compute dgemm, zgemm or dsyrk, whose checked matrices are `CardMatrix`es."""
        library, call = self.library, _on_arrays(self.library, call)
        alpha, a, b, beta, triangle = call.alpha, call.a, call.b, call.beta, call.triangle
        work = CardProduct(Tiles(len(a), b.shape[1], len(b) if alpha else 0), triangle is not None)
        if call.overwrite_c:
            is_ours = self.pays(work, a, b, call.c)
            a, b = library.apart_from(call.c, a, b)
            if is_ours and self._overwrite(work, alpha.real, a, b, beta.real, call.c, triangle):
                return call.c
        elif self.pays(work, a, b):
            c = _new_result(library, call)
            if self._multiply(work, alpha.real, a, b, beta.real, c, triangle):
                return c
            del c  # the library starts again, and may need the memory
        self.in_library(work.flops * (4 if call.dtype is np.complex128 else 1))
        if call.c is None and not triangle:
            return _scaled_product(alpha, a, b)
        c = call.c if call.overwrite_c else _new_result(library, call)
        return _update_in_bands(library, alpha, a, b, beta, c, triangle)

    def _overwrite(
        self,
        work: CardWork,
        alpha: float,
        a: Array,
        b: Array,
        beta: float,
        c: Array,
        triangle: Uplo | None,
    ) -> bool:
        """Multiply into the caller's c. Return False only if the library can still take over."""
        try:
            is_done = self._multiply(work, alpha, a, b, beta, c, triangle)
            if not is_done and beta and self._has_run:
                raise DeviceError("; ".join(self._log.warnings))
        except Exception as error:
            if not self._has_run:
                raise
            whole = slice(0, len(c)), slice(0, c.shape[1])
            message = f"c is partly updated, and cannot be recovered: {error}"
            raise PartialResultError(message, damaged=[whole]) from error
        return is_done

    def _multiply(
        self,
        work: CardWork,
        alpha: float,
        a: Array,
        b: Array,
        beta: float,
        c: Array,
        triangle: Uplo | None,
        mirrors: bool = False,
    ) -> bool:
        def job(blas: WindowBlas, a: DeviceMatrix, b: DeviceMatrix, c: DeviceMatrix) -> None:
            # The kernels know only lower triangles, and write rows the fastest.
            if triangle == "upper" or (not c.is_row_major and (mirrors or not triangle)):
                a, b, c = b.T, a.T, c.T
            blas.gemm(alpha, a, b, beta, c, lower=triangle is not None)
            if mirrors:
                blas.merge(c.T, c, diagonal=-1)

        try:
            return self.run(work, job, *map(self.window, (a, b)), c)
        finally:
            if self._has_run:
                self.library.note_write(c)

    def _may_take(self, work: CardWork, *arrays: Array) -> bool:
        library, card = self.library, self.library.card
        if card is None or not work.flops or self._scheduler.planner.is_small(work.flops, card):
            return False
        return all(
            one.ndim == 2
            and max(one.shape) < EVERYWHERE  # the kernels' limit on an index
            and one.dtype == library.xp.float64
            and library.is_plain(one)
            for one in arrays
        )

    def _is_window(self, array: Array) -> bool:
        return is_window(self._layout(array), MAX_PITCH)

    def _layout(self, array: Array) -> Matrix:
        return cast(Matrix, CardMatrix(self.library, array))


def _on_arrays(library: Library, call: DgemmCall) -> DgemmCall:
    """Return the call with the library's own arrays, and with A and B ready to multiply."""
    a, b = (library.cast(cast(CardMatrix, one).array, call.dtype) for one in (call.a, call.b))
    a, b = (x.conj() if conj else x for x, conj in zip((a, b), call.conjugates, strict=True))
    if call.c is None:
        return DgemmCall(call.alpha, a, b, 0.0, None, False, call.dtype, call.triangle)
    c = cast(CardMatrix, call.c).array
    return DgemmCall(call.alpha, a, b, call.beta, c, call.overwrite_c, call.dtype, call.triangle)


def _new_result(library: Library, call: DgemmCall) -> Array:
    if call.c is not None:
        return library.copy(call.c, call.a.dtype)
    c = library.empty((len(call.a), call.b.shape[1]), call.a.dtype)
    c = library.xp.zeros_like(c) if call.triangle else c
    return c.T if call.triangle == "upper" else c  # so that the kernels write rows


def _scaled_product(alpha: complex, a: Array, b: Array) -> Array:
    product = a @ b if alpha else a[:, :0] @ b[:0]
    if alpha not in (0, 1):
        product *= alpha
    return product


def _update_in_bands(
    library: Library,
    alpha: complex,
    a: Array,
    b: Array,
    beta: complex,
    c: Array,
    triangle: Uplo | None,
) -> Array:
    xp, (height, width) = library.xp, c.shape
    for rows in cuts(height, max(_LEAST_BAND_ROWS, _BAND_ELEMENTS // max(1, width))):
        band = _scaled_product(alpha, a[rows], b)
        if beta:
            band += c[rows] if beta == 1 else beta * c[rows]
        if triangle:
            keep = xp.tril if triangle == "lower" else xp.triu
            band = xp.where(keep(xp.ones_like(band, dtype=bool), rows.start), band, c[rows])
        c[rows] = band
    return c


def checked(
    library: Library, check: Callable[..., DgemmCall], arguments: dict[str, Any]
) -> DgemmCall:
    """Check a BLAS call's arguments, and bring those on the host to the card."""
    if arguments["overwrite_c"] and arguments["c"] is not None:
        library.require_here("c", arguments["c"])
    matrices = {
        name: CardMatrix(library, library.convert(arguments[name]))
        for name in "abc"
        if arguments.get(name) is not None
    }
    scalars = {
        name: library.produced(value).item()
        for name in ("alpha", "beta")
        if library.holds(value := arguments[name]) and not value.ndim
    }
    return check(**arguments | matrices | scalars)
