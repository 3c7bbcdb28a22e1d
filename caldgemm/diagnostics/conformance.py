"""The cases that a kernel must pass, run on it directly with guard zones around its tile."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES, Matrix, round_up
from caldgemm.diagnostics.verification import check_elements
from caldgemm.errors import PluginError
from caldgemm.interfaces.kernel import Kernel, KernelFacts, Panel, Product, RawPanel, Side, Target

# A CALDGEMM library's specialised kernel runs at this depth, if min_k allows it.
_LINPACK_DEPTH = 1024
_SCALARS = tuple(itertools.product((1.0, -1.0, 0.5), (0.0, 1.0, -2.0)))
_BEYOND_FLOAT32 = 1 + 2.0**-40
_GRADING_BITS = (70, 450)  # between the largest element and the smallest
_LEAST_GUARD_ELEMENTS = 1 << 16
_USER_EVENT_SECONDS = 0.1


class NonconformanceError(PluginError):
    """A kernel runs, but breaks the contract."""


@dataclass(frozen=True)
class _Case:
    a: Matrix
    b: Matrix
    c: Matrix
    alpha: float = 2.0
    beta: float = -3.0
    depth_contiguous: tuple[bool, bool] = (True, False)  # how A and B are uploaded

    def __str__(self) -> str:
        (m, k), n = self.a.shape, self.b.shape[1]
        return f"m={m} n={n} k={k} alpha={self.alpha!r} beta={self.beta!r}"


class Conformance:
    """The checks of one kernel. Each raises NonconformanceError at its first wrong case."""

    def __init__(self, target: Target, kernel: Kernel) -> None:
        self._target, self._kernel, self._facts = target, kernel, kernel.facts
        self._queue = cl.CommandQueue(target.context, target.device)
        self._random = np.random.default_rng(0)

    def steps(self) -> dict[str, Callable[[], None]]:
        return {
            "edge shapes": partial(self._check_all, self._edge_shapes),
            "alpha and beta": partial(self._check_all, self._scalars),
            "FP64 precision": partial(self._check_all, self._precision),
            "graded data": partial(self._check_all, self._graded),
            "NaN and Inf": self._check_propagation,
            "event order": self._check_waiting,
        }

    def _edge_shapes(self) -> Iterator[_Case]:
        facts = self._facts
        multiples = facts.row_multiple, facts.column_multiple, facts.depth_multiple
        m, n, k = (round_up(4, multiple) for multiple in multiples)
        shapes = [(1, 1, 1), (m, n, k), (m - 1, n + 1, k + 1), (m + 1, n - 1, k - 1)]
        shapes += [(3 * m, 2 * n, 5 * k), (2 * m + 1, 1, 2 * k + 1)]
        shapes += [(1, 4 * n + 1, 67), (97, 131, 1)]
        for shape in shapes:
            for of_a, of_b in itertools.product((True, False), repeat=2):
                yield replace(self._whole_numbers(*shape), depth_contiguous=(of_a, of_b))

    def _scalars(self) -> Iterator[_Case]:
        for depth, (alpha, beta) in itertools.product(self._depths(), _SCALARS):
            case = replace(self._whole_numbers(19, 23, depth), alpha=alpha, beta=beta)
            yield replace(case, c=np.full_like(case.c, np.nan)) if beta == 0 else case

    def _precision(self) -> Iterator[_Case]:
        one, fine = np.ones((1, 1)), np.full((1, 1), _BEYOND_FLOAT32)
        yield _Case(fine, one, one, 1.0, 0.0)
        yield _Case(one, fine, one, 1.0, 0.0)
        yield _Case(one, one, fine, 1.0, 1.0)
        yield _Case(one, one, one, _BEYOND_FLOAT32, 0.0)
        yield _Case(one, one, one, 1.0, _BEYOND_FLOAT32)
        for depth, (alpha, beta) in itertools.product(self._depths(), _SCALARS):
            case = self._whole_numbers(67, 71, depth)
            a, b, c = (self._random.uniform(-1, 1, x.shape) for x in (case.a, case.b, case.c))
            yield _Case(a, b, c, alpha, beta)
        yield _Case(a * 1e200, b * 1e-200, c)  # outside float32's range

    def _graded(self) -> Iterator[_Case]:
        """Yield data of many magnitudes, which fixed point or a short exponent cannot hold."""
        for depth, bits in itertools.product((2, *self._depths()), _GRADING_BITS):
            case = self._whole_numbers(19, 23, depth)
            a, b = (self._random.uniform(0.5, 1, x.shape) for x in (case.a, case.b))
            rows, depths, columns = (
                2.0 ** -np.linspace(0, bits, size).round() for size in (len(a), *b.shape)
            )
            # Every term counts alike, however small its factor from A or from B.
            yield _Case(a * depths, b / depths[:, None], case.c, 1.0, 0.0)
            yield _Case(a * rows[:, None], b * columns, case.c, 1.0, 0.0)

    def _check_all(self, cases: Callable[[], Iterator[_Case]]) -> None:
        for case in cases():
            verdict = check_elements(case.alpha, case.a, case.b, case.beta, case.c, self._run(case))
            if not verdict.passed:
                raise NonconformanceError(
                    f"{case}: {verdict.wrong} of {verdict.checked} elements are wrong; "
                    f"C{list(verdict.where or ())} is {verdict.found!r}, not {verdict.expected!r}"
                )

    def _check_propagation(self) -> None:
        case = self._whole_numbers(5, 7, 3)
        case.a[-1, -1], case.b[0, -1], case.b[-1, 0] = np.inf, np.nan, 0.0
        with np.errstate(invalid="ignore"):
            terms = case.a[:, :, None] * case.b[None]
            expected = case.alpha * terms.sum(axis=1) + case.beta * case.c
        if not np.array_equal(self._run(case), expected, equal_nan=True):
            raise NonconformanceError(f"{case}: an Inf in A and a NaN in B spread wrongly")

    def _check_waiting(self) -> None:
        case = self._whole_numbers(5, 7, 3)
        for beta, depth_contiguous in ((0.0, True), (1.0, False)):
            raw = self._upload(case.a, depth_contiguous)
            a, b = self._pack("a", case.a, True), self._pack("b", case.b.T, True)
            c = self._buffer(np.zeros((a.extent, b.extent)))
            self._check_waits("pack", partial(self._kernel.pack, self._queue, "a", raw, a))
            product = Product(a, b, c, 1.0, beta)
            self._check_waits("multiply", partial(self._kernel.multiply, self._queue, product))

    def _check_waits(self, name: str, operation: Callable[[Sequence[cl.Event]], cl.Event]) -> None:
        operation(()).wait()  # so that compiling cannot pass for waiting
        user_event, complete = (
            cl.UserEvent(self._target.context),
            cl.command_execution_status.COMPLETE,
        )
        timer = threading.Timer(_USER_EVENT_SECONDS, user_event.set_status, [complete])
        timer.start()
        try:
            operation([user_event]).wait()
            if user_event.command_execution_status != complete:
                raise NonconformanceError(f"{name} ended before the events in its wait_for")
        finally:
            timer.join()

    def _run(self, case: _Case) -> Matrix:
        a = self._pack("a", case.a, case.depth_contiguous[0])
        b = self._pack("b", case.b.T, case.depth_contiguous[1])
        panels_before = [self._contents(panel.memory) for panel in (a, b)]

        size = a.extent * b.extent
        alignment = max(1, self._target.device.mem_base_addr_align // 64)  # from bits to doubles
        guard = round_up(max(2 * size, _LEAST_GUARD_ELEMENTS), alignment)
        before = self._random.uniform(1, 2, guard + size + guard)
        inside, window = slice(guard, guard + size), tuple(map(slice, case.c.shape))
        before[inside].reshape(a.extent, b.extent)[window] = case.c
        whole = self._buffer(before)
        c = whole.get_sub_region(guard * DOUBLE_BYTES, size * DOUBLE_BYTES)
        self._kernel.multiply(self._queue, Product(a, b, c, case.alpha, case.beta), ()).wait()

        after = np.frombuffer(self._contents(whole))
        changed = after != before
        changed[inside] = False
        if changed.any():
            raise NonconformanceError(
                f"{case}: the kernel wrote outside its tile of {size} elements, first at element "
                f"{changed.argmax() - guard}"
            )
        if [self._contents(panel.memory) for panel in (a, b)] != panels_before:
            raise NonconformanceError(f"{case}: the kernel wrote to a panel, which others share")
        return after[inside].reshape(a.extent, b.extent)[window]

    def _pack(self, side: Side, operand: Matrix, depth_contiguous: bool) -> Panel:
        """Pack into memory that, as in the engine, last held a larger panel: here one of NaN."""
        facts = self._facts
        multiple = facts.row_multiple if side == "a" else facts.column_multiple
        extent = round_up(operand.shape[0], multiple)
        depth = round_up(operand.shape[1], facts.depth_multiple)
        capacity = (
            _within(extent + multiple, facts.max_tile, multiple),
            _within(depth + facts.depth_multiple, facts.max_depth, facts.depth_multiple),
        )
        stale = np.full(capacity, np.nan)
        memory = self._kernel.allocate_panel(side, *capacity)
        panel = Panel(memory, extent, depth)
        for values, place in ((stale, Panel(memory, *capacity)), (operand, panel)):
            raw = self._upload(values, depth_contiguous)
            self._kernel.pack(self._queue, side, raw, place, ()).wait()
        return panel

    def _upload(self, operand: Matrix, depth_contiguous: bool) -> RawPanel:
        buffer = self._buffer(operand if depth_contiguous else operand.T)
        return RawPanel(buffer, operand.shape[0], operand.shape[1], depth_contiguous)

    def _buffer(self, values: Matrix) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self._target.context, flags, hostbuf=np.ascontiguousarray(values))

    def _contents(self, memory: cl.Buffer | cl.Image) -> bytes:
        if isinstance(memory, cl.Image):
            return b""  # a kernel that reads an image cannot write to it
        contents = np.empty(memory.size, np.uint8)
        cl.enqueue_copy(self._queue, contents, memory)
        return contents.tobytes()

    def _whole_numbers(self, m: int, n: int, k: int) -> _Case:
        m, n, k = allowed_sizes(self._facts, m, n, k)
        shapes = (m, k), (k, n), (m, n)
        a, b, c = (self._random.integers(1, 100, shape) * 1.0 for shape in shapes)
        return _Case(a, b, c)

    def _depths(self) -> tuple[int, int]:
        multiple = self._facts.depth_multiple
        return 9, max(1, _LINPACK_DEPTH // multiple) * multiple


def allowed_sizes(facts: KernelFacts, m: int, n: int, k: int) -> tuple[int, int, int]:
    """Return these sizes, cut down to what the kernel can take in one launch."""
    return (
        _within(m, facts.max_tile, facts.row_multiple),
        _within(n, facts.max_tile, facts.column_multiple),
        _within(k, facts.max_depth, facts.depth_multiple),
    )


def _within(size: int, limit: int | None, multiple: int) -> int:
    return size if limit is None else min(size, limit // multiple * multiple)
