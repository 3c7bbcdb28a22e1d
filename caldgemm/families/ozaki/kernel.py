"""This is the host side of kernels/ozaki_*.cl."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pyopencl as cl

from caldgemm.arrays import round_up
from caldgemm.backends.opencl.programs import typed_kernel
from caldgemm.families.ozaki.certificate import Certificate, Verdicts
from caldgemm.families.ozaki.moduli import COUNTS, MODULI
from caldgemm.families.ozaki.panel import PanelMemory
from caldgemm.families.packing import DEPTH_CONTIGUOUS, Packer
from caldgemm.interfaces.kernel import Kernel, KernelFacts, Panel, Product, RawPanel, Side, Target

Events = Sequence[cl.Event]

ITEMS = 128  # in a work-group of the kernels that multiply no planes
SCRATCH_ELEMENT_BYTES = len(MODULI)
_INT, _FLOAT, _DOUBLE = np.int32, np.float32, np.float64


@dataclass(frozen=True)
class Block:
    """A block is the part of C that a work-group multiplies at a time."""

    rows: int
    columns: int
    group_items: int
    groups_per_unit: int = 2  # the work-groups that a compute unit holds at once
    persistent: bool = False  # whether only those are launched, to take many blocks each

    def count(self, a: Panel, b: Panel) -> int:
        return a.extent // self.rows * (b.extent // self.columns)

    def launch_range(self, groups: int) -> tuple[tuple[int], tuple[int]]:
        return (groups * self.group_items,), (self.group_items,)


class OzakiKernel:
    """This kernel emulates the steps that it can certify, and gives the others to `native`.

    It packs like any other kernel. A step then takes two calls: `certify`, and once the
    certificate's event is complete, `multiply_certified`. Steps may change the form of their
    panels, so all of them run on one queue.
    """

    def __init__(
        self,
        target: Target,
        native: Kernel,
        facts: KernelFacts,
        block: Block,
        programs: tuple[cl.Program, cl.Program],
    ) -> None:
        self.facts, self.block = facts, block
        self._native, self._last_moduli = native, COUNTS[0]
        self._context = target.context
        self._groups_at_once = target.device.max_compute_units * block.groups_per_unit
        panels, blocks = programs
        self._statistics = typed_kernel(panels, "statistics", [*[None] * 4, _INT, _INT])
        self._residues = typed_kernel(panels, "residues", [*[None] * 3, _INT, _INT])
        self._reconstruct = typed_kernel(
            panels, "reconstruct", [*[None] * 4, _INT, _INT, _DOUBLE, _DOUBLE]
        )
        self._products = typed_kernel(blocks, "products", [*[None] * 3, *[_INT] * 4, None])
        self._summarise = typed_kernel(blocks, "summarise", [None, _INT])
        self._screen = typed_kernel(blocks, "screen", [None, _INT, None, None, _INT, _INT, _FLOAT])
        self._certify = typed_kernel(
            blocks, "certify", [None, _INT, *[None] * 4, *[_INT] * 3, _FLOAT]
        )
        self._copy = Packer(target, DEPTH_CONTIGUOUS)
        self._verdicts = Verdicts(target)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self._job_counter = cl.Buffer(target.context, flags, hostbuf=np.zeros(1, np.uint32))

    def allocate_panel(self, side: Side, extent: int, depth: int) -> cl.Buffer:
        return PanelMemory(self._context, extent, depth)

    def pack(
        self, queue: cl.CommandQueue, side: Side, raw: RawPanel, panel: Panel, wait_for: Events
    ) -> cl.Event:
        """Make the copy, the statistics, the levels, and the form that the last step needed."""
        memory = _memory(panel)
        memory.side, memory.raw_depth = side, raw.depth
        self._copy(queue, raw, replace(panel, memory=memory.copy), wait_for)
        buffers = memory.copy, memory.form, memory.levels, memory.rows
        self._statistics(queue, (panel.extent * ITEMS,), (ITEMS,), *buffers, panel.depth, raw.depth)
        size = round_up(panel.extent, ITEMS)
        self._summarise(queue, (size,), (ITEMS,), memory.rows, panel.extent)
        return self._convert(queue, panel, self._last_moduli, ())

    def certify(self, queue: cl.CommandQueue, a: Panel, b: Panel, wait_for: Events) -> Certificate:
        """Start the verdict on the product of two panels, whose packing is in `wait_for`."""
        x, y = _memory(a), _memory(b)
        slot = self._verdicts.next_slot()
        common = self._verdicts.buffer, slot, x.rows, y.rows
        extents, two_over_depth = (a.extent, b.extent), 2 / x.raw_depth
        self._screen(
            queue, (ITEMS,), (ITEMS,), *common, *extents, two_over_depth, wait_for=wait_for
        )
        # No more groups than can run at once, since most often they find nothing to do.
        groups = min(self.block.count(a, b), self._groups_at_once)
        arguments = *common, x.levels, y.levels, *extents, a.depth, two_over_depth
        event = self._certify(queue, *self.block.launch_range(groups), *arguments)
        return self._verdicts.issue(slot, event)

    def multiply_certified(
        self,
        queue: cl.CommandQueue,
        product: Product,
        certificate: Certificate,
        scratch: cl.Buffer,
        wait_for: Events,
    ) -> cl.Event:
        """Run the step as its certificate says."""
        a, b, moduli = product.a, product.b, certificate.moduli
        self._last_moduli = moduli
        for panel in (a, b):
            if _memory(panel).moduli != moduli:
                self._convert(queue, panel, moduli, wait_for)
        if not moduli:
            return self._native.multiply(queue, replace(product, a=_form(a), b=_form(b)), wait_for)
        self.integer_products(queue, a, b, moduli, scratch, wait_for)
        buffers = product.c, scratch, _memory(a).rows, _memory(b).rows
        scalars = b.extent, COUNTS.index(moduli), product.alpha, product.beta
        return self._reconstruct(queue, (a.extent * b.extent // 4,), (ITEMS,), *buffers, *scalars)

    def integer_products(
        self,
        queue: cl.CommandQueue,
        a: Panel,
        b: Panel,
        moduli: int,
        scratch: cl.Buffer,
        wait_for: Events,
    ) -> cl.Event:
        """Multiply the residues of two converted panels, and leave residues in `scratch`."""
        groups = moduli * self.block.count(a, b)
        if self.block.persistent:
            groups = min(groups, self._groups_at_once)
        buffers, sizes = (scratch, _memory(a).form, _memory(b).form), (a.extent, b.extent, a.depth)
        arguments = *buffers, *sizes, moduli, self._job_counter
        return self._products(
            queue, *self.block.launch_range(groups), *arguments, wait_for=wait_for
        )

    def _convert(
        self, queue: cl.CommandQueue, panel: Panel, moduli: int, wait_for: Events
    ) -> cl.Event:
        """Give a packed panel the form for `moduli`."""
        memory = _memory(panel)
        memory.moduli = moduli
        if not moduli:
            copy = RawPanel(memory.copy, panel.extent, panel.depth, depth_contiguous=True)
            return self._native.pack(queue, memory.side, copy, _form(panel), wait_for)
        size = panel.extent * panel.depth // 16
        arguments = memory.copy, memory.rows, memory.form, panel.depth, COUNTS.index(moduli)
        return self._residues(queue, (size,), (ITEMS,), *arguments, wait_for=wait_for)


def _memory(panel: Panel) -> PanelMemory:
    return cast(PanelMemory, panel.memory)


def _form(panel: Panel) -> Panel:
    return replace(panel, memory=_memory(panel).form)
