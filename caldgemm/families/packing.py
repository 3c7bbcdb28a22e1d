"""The host side of kernels/pack.cl, which turns raw panels into packed ones."""

from dataclasses import dataclass

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, ceil_div
from caldgemm.backends.discovery import context_of
from caldgemm.interfaces.context import Queue
from caldgemm.interfaces.device import Buffer, Event, Events
from caldgemm.interfaces.kernel import Panel, PanelGroup, RawPanel, Side, Target
from caldgemm.interfaces.matrix import DeviceMatrix

PATCH = 32
_MAX_GRID_ROWS = 65535  # CUDA's limit on the work-groups along a grid's second dimension
_ARGUMENT_TYPES = (None, None, *[np.uint32] * 5, np.uint64, np.uint32)


@dataclass(frozen=True)
class Layout:
    """One of pack.cl's element orders for a packed panel."""

    name: str
    strip: int = 1


DEPTH_CONTIGUOUS = Layout("DEPTH_CONTIGUOUS")
EXTENT_CONTIGUOUS = Layout("EXTENT_CONTIGUOUS")


class Packer:
    """A writer of panels in one layout, which transposes and pads as needed."""

    def __init__(self, target: Target, layout: Layout) -> None:
        self._rounding = target.range_rounding
        self._context = context = context_of(target)
        self._group_rows = next(
            (rows for rows in (8, 4, 2) if PATCH * rows <= context.device.max_group_items), 1
        )
        defines = {"LAYOUT": layout.name, "STRIP": layout.strip, "GROUP_ROWS": self._group_rows}
        switches, names = {
            "on": ({}, ("pack_guarded", "pack_exact_fit")),
            "force": ({"GUARDED_ONLY": 1}, ("pack_guarded",)),
            "off": ({"EXACT_RANGE": 1}, ("pack_unrounded",)),
        }[self._rounding]
        program = context.build_file("pack.cl", defines | switches)
        self._kernels = {name: context.function(program, name, _ARGUMENT_TYPES) for name in names}
        self._max_items = min(256, context.max_work_items(self._kernels[names[0]]))

    def __call__(
        self, queue: Queue, raw: RawPanel | DeviceMatrix, panel: Panel, wait_for: Events
    ) -> Event:
        source = DeviceMatrix.of(raw)
        name, size, group = self.launch_geometry(source, panel)
        count = panel.count if isinstance(panel, PanelGroup) else 1
        if self._rounding == "off" and _is_padded(source, panel):
            panel_bytes = count * panel.extent * panel.depth * DOUBLE_BYTES
            self._context.zero(queue, panel.memory, panel_bytes, wait_for)
        buffers, sizes = (source.buffer, panel.memory), (*source.shape, panel.extent, panel.depth)
        place = source.is_row_major, source.offset, source.pitch
        ranges = (*size, count), (*group, 1)
        return self._kernels[name](queue, *ranges, *buffers, *sizes, *place, wait_for=wait_for)

    def launch_geometry(
        self, source: DeviceMatrix, panel: Panel
    ) -> tuple[str, tuple[int, int], tuple[int, int]]:
        """Return the kernel's name, the global size and the local size for this panel."""
        if self._rounding == "off":
            height, width = source.stored.shape
            along = _largest_divisor(width, min(PATCH, self._max_items))
            across = _largest_divisor(height, self._max_items // along)
            return "pack_unrounded", (width, min(height, _MAX_GRID_ROWS * across)), (along, across)
        fits = not (_is_padded(source, panel) or panel.extent % PATCH or panel.depth % PATCH)
        name = "pack_exact_fit" if fits and self._rounding == "on" else "pack_guarded"
        patches = ceil_div(panel.extent, PATCH) * ceil_div(panel.depth, PATCH)
        return name, (patches * PATCH, self._group_rows), (PATCH, self._group_rows)


class PackedBuffers:
    """A kernel's `allocate_panel` and `pack`, for buffers that pack.cl fills."""

    def __init__(self, target: Target, a_layout: Layout, b_layout: Layout) -> None:
        self._context = context_of(target)
        self._packers = {"a": Packer(target, a_layout), "b": Packer(target, b_layout)}

    def allocate_panel(self, side: Side, extent: int, depth: int) -> Buffer:
        return self._context.allocate(extent * depth * DOUBLE_BYTES)

    def pack(
        self,
        queue: Queue,
        side: Side,
        raw: RawPanel,
        panel: Panel,
        wait_for: Events,
    ) -> Event:
        return self._packers[side](queue, raw, panel, wait_for)


def _is_padded(source: DeviceMatrix, panel: Panel) -> bool:
    return source.shape != (panel.extent, panel.depth)


def _largest_divisor(value: int, limit: int) -> int:
    return next(divisor for divisor in range(limit, 0, -1) if value % divisor == 0)
