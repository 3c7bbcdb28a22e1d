"""The driver for a C that stays on a device, where one thread gives all the commands in order."""

from typing import Any

from caldgemm.arrays import Matrix
from caldgemm.interfaces.device import Event, Events, Link
from caldgemm.interfaces.emulation import AnyKernel, Update
from caldgemm.interfaces.kernel import Side
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.on_device.multiplier import Buffers, Multiplier, Operand, Record, Step, Sums


class DeviceBlas:
    """BLAS on one workspace. No command is waited for, except an emulated step's certificate."""

    def __init__(
        self, link: Link, kernel: AnyKernel, buffers: Buffers, record: Record = lambda *_: None
    ) -> None:
        self.link, self._record = link, record
        self.multiplier: Multiplier[Step] = Multiplier(link, kernel, buffers, record)
        self.tile: Any = None  # what a timeline calls the next commands
        self._uploads: dict[int, Event] = {}  # the last into each buffer, by its id
        self._version = 0

    def upload(self, source: Matrix, target: DeviceMatrix) -> Event:
        """Copy a window that needs no staging. The caller keeps the event until it is complete."""
        event = self._uploads[id(target.buffer)] = self.link.upload(source, target)
        self._record("upload", self.tile, event, source.nbytes)
        return event

    def accumulate(
        self,
        alpha: float,
        a: DeviceMatrix,
        b: DeviceMatrix,
        beta: float,
        c: Sums,
        update: Update | None = None,
    ) -> Step:
        """Set c = alpha a b + beta c in one step. Sums in different lanes proceed side by side."""
        left, right = self._operand("a", a), self._operand("b", b.T)
        step = Step(alpha, left, right, beta, c, 2 * c.size * len(b), self.tile, update)
        self.multiplier.pack(step)
        self.multiplier.launch()
        return step

    def forget_panels(self) -> None:
        """Have every operand packed anew, since it may have changed."""
        self._version += 1

    def _operand(self, side: Side, window: DeviceMatrix) -> Operand:
        key = self._version, id(window.buffer), window.offset, window.shape, window.strides
        operand = self.multiplier.operand(side, key, *window.shape)
        if operand.is_missing:
            operand.source, operand.ready = self._source(side, window)
        return operand

    def _source(self, side: Side, window: DeviceMatrix) -> tuple[DeviceMatrix, Events]:
        """Return what to pack, and the events that make it ready."""
        return window, [self._uploads[id(window.buffer)]]
