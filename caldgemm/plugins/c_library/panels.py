"""A library's packed panels, which may be images, or be filled by its transposition kernel."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES, round_up
from caldgemm.backends.discovery import context_of
from caldgemm.backends.opencl.programs import typed_kernel
from caldgemm.errors import PluginError
from caldgemm.families.packing import DEPTH_CONTIGUOUS, EXTENT_CONTIGUOUS, Layout, Packer
from caldgemm.interfaces.kernel import Panel, RawPanel, Side, Target

# A transposition kernel's work-item moves 4 by 4 doubles, in groups of 16 by 16.
_TRANSPOSITION_ITEM, _TRANSPOSITION_GROUP = 4, 16
TRANSPOSITION_MULTIPLE = _TRANSPOSITION_ITEM * _TRANSPOSITION_GROUP
_TEXEL_DOUBLES = 2
_TEXEL_GROUP = 8


class Panels(Protocol):
    """A kernel's operations on panels."""

    def allocate_panel(self, side: Side, extent: int, depth: int) -> cl.Buffer | cl.Image: ...

    def pack(
        self,
        queue: cl.CommandQueue,
        side: Side,
        raw: RawPanel,
        panel: Panel,
        wait_for: Sequence[cl.Event],
    ) -> cl.Event: ...


def image_limits(device: cl.Device, depth_contiguous: bool) -> tuple[int, int]:
    """Return the largest extent and depth that an image holds."""
    if not device.image_support:
        raise PluginError(f"the plugin sets texture_buffers, and {device.name} has no images")
    width, height = device.image2d_max_width * _TEXEL_DOUBLES, device.image2d_max_height
    return (height, width) if depth_contiguous else (width, height)


class ImagePanels:
    """Images with two doubles to a texel. A small panel starts at (0, 0)."""

    def __init__(self, target: Target, layout: Layout) -> None:
        self._context, self._layout = target.context, layout
        program = context_of(target).build_file("pack_image.cl", {})
        self._kernel = typed_kernel(program, "pack_image", (None, None, *[np.uint32] * 5))

    def allocate_panel(self, side: Side, extent: int, depth: int) -> cl.Buffer | cl.Image:
        width, height = _stored_shape(extent, depth, self._layout)
        texels = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT32)
        shape = width // _TEXEL_DOUBLES, height
        return cl.create_image(self._context, cl.mem_flags.READ_WRITE, texels, shape)

    def pack(
        self,
        queue: cl.CommandQueue,
        side: Side,
        raw: RawPanel,
        panel: Panel,
        wait_for: Sequence[cl.Event],
    ) -> cl.Event:
        width, height = _stored_shape(panel.extent, panel.depth, self._layout)
        texels = width // _TEXEL_DOUBLES, height
        return self._kernel(
            queue,
            tuple(round_up(count, _TEXEL_GROUP) for count in texels),
            (_TEXEL_GROUP, _TEXEL_GROUP),
            *(raw.buffer, panel.memory),
            *_stored_shape(raw.extent, raw.depth, self._layout),
            *(*texels, _layout_of(raw) != self._layout),
            wait_for=wait_for,
        )


class TransposedPanels:
    """Panels that the plugin's own kernel transposes, or copies into images, under -Ot.

    That kernel cannot pad, so each panel has a buffer of its size beside it for that step.
    """

    def __init__(
        self, target: Target, layout: Layout, plain: Panels, launch: Callable[..., cl.Event]
    ) -> None:
        self._context, self._layout, self._plain = target.context, layout, plain
        self._launch = launch
        self._padders = {one: Packer(target, one) for one in (DEPTH_CONTIGUOUS, EXTENT_CONTIGUOUS)}

    def allocate_panel(self, side: Side, extent: int, depth: int) -> cl.Buffer | cl.Image:
        memory = self._plain.allocate_panel(side, extent, depth)
        size_bytes = extent * depth * DOUBLE_BYTES
        vars(memory)["padded"] = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size_bytes)
        return memory

    def pack(
        self,
        queue: cl.CommandQueue,
        side: Side,
        raw: RawPanel,
        panel: Panel,
        wait_for: Sequence[cl.Event],
    ) -> cl.Event:
        layout, source = _layout_of(raw), raw.buffer
        transpose = layout != self._layout
        if not transpose and isinstance(panel.memory, cl.Buffer):
            return self._plain.pack(queue, side, raw, panel, wait_for)
        if (raw.extent, raw.depth) != (panel.extent, panel.depth):
            source = vars(panel.memory)["padded"]
            padded = Panel(source, panel.extent, panel.depth)
            wait_for = [self._padders[layout](queue, raw, padded, wait_for)]
        width, height = _stored_shape(panel.extent, panel.depth, layout)
        return self._launch(
            queue,
            (width // _TRANSPOSITION_ITEM, height // _TRANSPOSITION_ITEM),
            (_TRANSPOSITION_GROUP, _TRANSPOSITION_GROUP),
            *(source, panel.memory, width, height, int(transpose)),
            wait_for=wait_for,
        )


def _layout_of(raw: RawPanel) -> Layout:
    return DEPTH_CONTIGUOUS if raw.depth_contiguous else EXTENT_CONTIGUOUS


def _stored_shape(extent: int, depth: int, layout: Layout) -> tuple[int, int]:
    """Return the length of a row in memory, and the number of rows."""
    return (depth, extent) if layout == DEPTH_CONTIGUOUS else (extent, depth)
