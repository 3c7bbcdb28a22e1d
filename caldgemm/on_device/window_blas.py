"""BLAS on any windows of a device's matrices."""

from collections import deque
from collections.abc import Callable

from caldgemm.arrays import cuts, round_up
from caldgemm.interfaces.device import Event, Events, Link
from caldgemm.interfaces.emulation import EVERYWHERE, AnyKernel, Update
from caldgemm.interfaces.kernel import Side
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.on_device.blas import DeviceBlas
from caldgemm.on_device.in_place import SUBSTITUTED_ORDER, InPlaceKernels, Launch
from caldgemm.on_device.multiplier import Buffers, Record
from caldgemm.planning.model import LOOK_AHEAD_SECONDS
from caldgemm.planning.resident import ResidentPlan, product_flops

_LAUNCH_SECONDS = 50e-6
_ALIGNMENT = 512  # of a cut, so that no kernel has to pad the first part


def first_half(length: int, leaf: int) -> int:
    """Return where a recursion cuts a length that is more than one leaf."""
    multiple = max(leaf, min(_ALIGNMENT, 1 << (length // 8).bit_length() >> 1))
    return round_up(length // 2, multiple)


class WindowBlas(DeviceBlas):
    """All its commands run in one lane. `on_progress` gets finished flops, and may raise."""

    def __init__(
        self,
        link: Link,
        kernel: AnyKernel,
        buffers: Buffers,
        record: Record,
        kernels: InPlaceKernels,
        plan: ResidentPlan,
        on_progress: Callable[[int], None],
    ) -> None:
        super().__init__(link, kernel, buffers, record)
        self.kernels, self._plan, self._on_progress = kernels, plan, on_progress
        self._buffers = buffers
        self.last: Events = ()  # the command that every earlier one has ended before
        self.flops = self.emulated_flops = self.steps = 0
        self.rejections: set[str] = set()
        self._enqueued: deque[tuple[Event, int]] = deque()
        self._enqueued_flops = 0

    def launch(self, launch: Launch, flops: int = 0) -> None:
        function, groups, items, arguments = launch
        event = self.link.launch(function, (groups * items,), (items,), arguments)
        self._record("multiply", self.tile, event, flops)
        self.last = [event]
        self._enqueued.append((event, flops))
        self._enqueued_flops += flops
        self._retire(LOOK_AHEAD_SECONDS)

    def finish(self) -> None:
        self._retire(0.0)

    def release(self) -> None:
        self.multiplier.release()
        self._buffers, self._on_progress = {}, lambda flops: None

    def merge(
        self, c: DeviceMatrix, a: DeviceMatrix, beta: float = 0.0, diagonal: int = EVERYWHERE
    ) -> None:
        """Set c = a + beta c."""
        self.launch(self.kernels.merge(c, a, beta, diagonal))

    def subtract(
        self, c: DeviceMatrix, a: DeviceMatrix, b: DeviceMatrix, lower: bool = False
    ) -> None:
        self.gemm(-1.0, a, b, 1.0, c, lower)

    def gemm(
        self,
        alpha: float,
        a: DeviceMatrix,
        b: DeviceMatrix,
        beta: float,
        c: DeviceMatrix,
        lower: bool = False,
    ) -> None:
        """Set c = alpha a b + beta c, or only the `lower` triangle of a c that is not wide."""
        (m, n), k = c.shape, len(b)
        if not (m and n and k):
            return
        if (tiles := self._plan.tiles_for(m, n, k, lower)) is None:
            launch = self.kernels.multiply(alpha, a, b, beta, c, 0 if lower else EVERYWHERE)
            self.launch(launch, product_flops(m, n, k, lower))
            return
        self.forget_panels()
        # Updating c for every slice costs less than packing B again for each tile.
        for depths in cuts(k, tiles.depth):
            for number, columns in enumerate(cuts(n, tiles.columns)):
                down = list(cuts(m, tiles.rows, start=columns.start if lower else 0))
                for rows in down[:: -1 if number % 2 else 1]:  # A's last panel serves again
                    diagonal = rows.start - columns.start if lower else EVERYWHERE
                    update = Update(c[rows, columns], 1.0 if depths.start else beta, diagonal)
                    self._step(alpha, a[rows, depths], b[depths, columns], update)

    def trsm(self, t: DeviceMatrix, b: DeviceMatrix, lower: bool, unit: bool) -> None:
        """Set b = inverse(t) b. No block is ever inverted, so the error bounds are LAPACK's."""
        if (order := len(t)) <= SUBSTITUTED_ORDER:
            self.launch(self.kernels.substitute(t, b, lower, unit), order * b.size)
            return
        middle = first_half(order, SUBSTITUTED_ORDER)
        one, two = (slice(0, middle), slice(middle, order))[:: 1 if lower else -1]
        self.trsm(t[one, one], b[one], lower, unit)  # X1 = inverse(T11) B1
        self.subtract(b[two], t[two, one], b[one])  # B2 = B2 - T21 X1
        self.trsm(t[two, two], b[two], lower, unit)

    def _step(self, alpha: float, a: DeviceMatrix, b: DeviceMatrix, update: Update) -> None:
        c, beta, diagonal = update
        sums = self.multiplier.sums(self._buffers["c"][0], c.shape)
        step = self.accumulate(alpha, a, b, 0.0, sums, update)
        beyond = max(0, c.shape[1] - 1 - diagonal)  # the edge of the corner above the diagonal
        cut_off = max(0, beyond - len(c))
        flops = step.flops - len(b) * (beyond * (beyond + 1) - cut_off * (cut_off + 1))
        self.steps += 1
        self.emulated_flops += flops * step.is_emulated
        if step.certificate and step.certificate.reason:
            self.rejections.add(step.certificate.reason)
        self._enqueued += [(event, 0) for event in step.events]
        self._enqueued.append((step.events[-1], flops))
        self._enqueued_flops += flops
        if step.is_emulated:
            self.last = step.events[-1:]
            self._retire(LOOK_AHEAD_SECONDS)
        else:
            self.merge(c, sums, beta, diagonal)

    def _source(self, side: Side, window: DeviceMatrix) -> tuple[DeviceMatrix, Events]:
        if self.multiplier.packs_windows:
            return window, self.last
        stored = window.stored
        dense = DeviceMatrix.in_rows(self._buffers["raw"][side == "b"], stored.shape)
        return dense if stored is window else dense.T, [self.link.copy(stored, dense, self.last)]

    def _retire(self, most_seconds: float) -> None:
        """Wait for the oldest commands, until those that are left take no longer than this."""
        enqueued, rate, flops, events = self._enqueued, self._plan.native_flops, 0, []
        while self._enqueued_flops / rate + len(enqueued) * _LAUNCH_SECONDS > most_seconds:
            event, its_flops = enqueued.popleft()
            events.append(event)
            self._enqueued_flops -= its_flops
            flops += its_flops
        if events:
            self.link.wait(events)
        self.flops += flops
        self._on_progress(flops)
