"""The one place that packs panels and launches products, for both drivers.

A step takes one tile through one slice of k. If the kernel emulates, packing a step also starts
its certificate, and a driver may pack further steps before it launches that one.
"""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, cast

from caldgemm.arrays import DOUBLE_BYTES, round_up
from caldgemm.interfaces.device import Buffer, Event, Events, Link
from caldgemm.interfaces.emulation import (
    AnyKernel,
    Certificate,
    EmulatingKernel,
    Update,
    UpdatingProduct,
)
from caldgemm.interfaces.kernel import (
    BuiltinKernel,
    Kernel,
    Panel,
    PanelGroup,
    Product,
    RawPanel,
    Side,
)
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.planning.panel_cache import PanelCache

Kind = Literal["a", "b", "c", "raw", "scratch", "matrix"]
Buffers = Mapping[Kind, Sequence[Buffer]]
# Given a command's stage, its step's tile, its event, and its flops or bytes.
Record = Callable[[Literal["upload", "pack", "multiply", "emulate"], Any, Event, int], None]


@dataclass(slots=True, eq=False)
class _Slot:
    memory: Buffer
    packed: Events = ()
    readers: dict[int, Event] = field(default_factory=dict)  # the last in each lane


@dataclass(slots=True, eq=False)
class Operand:
    side: Side
    slot: _Slot
    panel: Panel
    is_missing: bool  # if so, the driver gives it the next two before its step is packed
    source: DeviceMatrix | None = None  # extent by depth; dense, unless `packs_windows`
    ready: Events = ()


@dataclass(slots=True, eq=False)
class Sums(DeviceMatrix):
    """A tile in which slices add up, padded as its kernel needs, and the lane that writes it."""

    lane: int = 0


@dataclass(slots=True, eq=False)
class Step:
    """c = alpha a b + beta c, for one pair of panels."""

    alpha: float
    a: Operand
    b: Operand
    beta: float
    c: Sums
    flops: int
    tile: Any = None  # what a timeline calls it
    update: Update | None = None  # what an emulated step does in place of writing c
    c_ready: Events = ()
    certificate: Certificate | None = None
    events: list[Event] = field(default_factory=list)  # of its commands; the product's is last

    @property
    def is_emulated(self) -> bool:
        return self.certificate is not None and self.certificate.reason is None


S = TypeVar("S", bound=Step)


class Multiplier(Generic[S]):
    """One kernel's panel cache, and the steps that are packed and not yet launched."""

    def __init__(
        self,
        link: Link,
        kernel: AnyKernel,
        buffers: Buffers,
        record: Record,
        on_launch: Callable[[S], None] | None = None,
        waits_on_host: bool = False,
    ) -> None:
        self._link, self._kernel, self._facts = link, kernel, kernel.facts
        self._record, self._on_launch, self._waits_on_host = record, on_launch, waits_on_host
        self._slots = {"a": list(map(_Slot, buffers["a"])), "b": list(map(_Slot, buffers["b"]))}
        self._scratch = list(buffers["scratch"])
        self._last_product: Events = ()
        self.caches = {side: PanelCache(len(slots)) for side, slots in self._slots.items()}
        self.packs_windows = isinstance(kernel, BuiltinKernel)
        self.unlaunched: deque[S] = deque()
        self.host_waits = 0

    def sums(self, buffer: Buffer, shape: tuple[int, int], lane: int = 0) -> Sums:
        return Sums(buffer, shape, (round_up(shape[1], self._facts.column_multiple), 1), 0, lane)

    def operand(
        self, side: Side, key: Hashable, extent: int, depth: int, group: int = 0
    ) -> Operand:
        """Give a slot to a panel, or to a group of that many, unless this key still has one."""
        facts = self._facts
        multiple = facts.row_multiple if side == "a" else facts.column_multiple
        number, is_missing = self.caches[side].place(key)
        slot = self._slots[side][number]
        padded = slot.memory, round_up(extent, multiple), round_up(depth, facts.depth_multiple)
        panel = PanelGroup(*padded, group, extent) if group else Panel(*padded)
        return Operand(side, slot, panel, is_missing)

    def pack(self, step: S) -> None:
        for operand in (step.a, step.b):
            if operand.source is not None:
                self._pack_panel(step, operand, operand.source)
        if self._scratch:
            kernel = cast(EmulatingKernel, self._kernel)
            step.certificate = self._link.certify(kernel, step.a.panel, step.b.panel)
            step.events += step.certificate.conversions
        self.unlaunched.append(step)

    def launch(self) -> None:
        """Launch the oldest packed step, once its certificate is in."""
        link, step = self._link, self.unlaunched[0]
        a, b, lane = step.a, step.b, step.c.lane
        product = Product(a.panel, b.panel, step.c.buffer, step.alpha, step.beta)
        needed = self._last_product if self._waits_on_host else ()
        if (certificate := step.certificate) is None:
            needed = self.after([*needed, *step.c_ready, *a.slot.packed, *b.slot.packed])
            event = link.multiply(cast(Kernel, self._kernel), lane, product, needed)
        else:
            link.wait([certificate.event])  # the uploads and the packing came before it
            kernel, scratch = cast(EmulatingKernel, self._kernel), self._scratch[0]
            if step.update is not None:
                product = UpdatingProduct(**vars(product), update=step.update)
            needed = self.after([*needed, *certificate.conversions])
            event = link.multiply_certified(kernel, product, certificate, scratch, needed)
        self._record("emulate" if step.is_emulated else "multiply", step.tile, event, step.flops)
        a.slot.readers[lane] = b.slot.readers[lane] = event
        self._last_product = [event]
        step.events.append(event)
        if self._on_launch is not None:
            self._on_launch(step)
        self.unlaunched.popleft()

    def after(self, events: Events) -> Events:
        """Return the events for a command to wait for. Without simple queuing, wait here."""
        if not (self._waits_on_host and events):
            return events
        self.host_waits += 1
        self._link.wait(events)
        return ()

    def release(self) -> None:
        """Let go of the device's memory, since a traceback may keep a driver for long."""
        self._on_launch = None
        for holder in (self._slots, self._scratch, self.unlaunched):
            holder.clear()

    def _pack_panel(self, step: S, operand: Operand, source: DeviceMatrix) -> None:
        slot, panel = operand.slot, operand.panel
        while any(slot in (earlier.a.slot, earlier.b.slot) for earlier in self.unlaunched):
            self.launch()  # the slot's last panel must have all its readers first
        after = self.after([*operand.ready, *slot.readers.values()])
        raw: Any = source
        if not self.packs_windows:
            raw = RawPanel(source.buffer, *source.shape, depth_contiguous=source.is_row_major)
        event = self._link.pack(self._kernel, operand.side, raw, panel, after)
        slot.packed, slot.readers = [event], {}
        step.events.append(event)
        count = panel.count if isinstance(panel, PanelGroup) else 1
        self._record("pack", step.tile, event, count * source.size * DOUBLE_BYTES)
