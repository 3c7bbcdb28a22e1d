"""A step takes one tile through one slice of k. These records follow it through a device."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from caldgemm.execution.transfers import Upload
from caldgemm.interfaces.device import Buffer, Event
from caldgemm.interfaces.emulation import Certificate
from caldgemm.interfaces.kernel import Panel, RawPanel, Side
from caldgemm.planning.tiling import Tile


@dataclass
class PanelSlot:
    memory: Buffer
    packed: list[Event] = field(default_factory=list)
    readers: dict[int, Event] = field(default_factory=dict)  # the last in each lane


class Operand(NamedTuple):
    side: Side
    slot: PanelSlot
    panel: Panel
    raw: RawPanel | None = None  # these two only if the panel is not on the device yet
    upload: Upload | None = None
    frees_raw: bool = False  # it is the last to read a raw slot


class Accumulator(NamedTuple):
    """An accumulator is the device buffer in which a tile's slices add up."""

    buffer: Buffer
    lane: int
    pitch: int
    merged_on_host: bool
    flops_by_reason: Counter[str | None]  # why they could not be emulated; None for those that were


@dataclass
class Step:
    tile: Tile
    slice_index: int
    is_last: bool  # of its tile
    accumulator: Accumulator
    operands: list[Operand] = field(default_factory=list)
    c_upload: Upload | None = None
    certificate: Certificate | None = None
    events: list[Event] = field(default_factory=list)

    @property
    def uploads(self) -> list[Upload]:
        return [up for up in (self.c_upload, *(one.upload for one in self.operands)) if up]
