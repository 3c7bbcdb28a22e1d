"""The host side of kernels/ozaki_*.cl."""

from copy import copy
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, ceil_div, round_up
from caldgemm.backends.discovery import context_of
from caldgemm.families.ozaki.certificate import Certificate, Verdicts
from caldgemm.families.ozaki.moduli import COUNTS, USUAL_COUNT
from caldgemm.families.ozaki.panel import PanelMemory
from caldgemm.families.packing import DEPTH_CONTIGUOUS, Packer
from caldgemm.interfaces.context import Program, Queue
from caldgemm.interfaces.device import Buffer, Event, Events
from caldgemm.interfaces.emulation import EVERYWHERE, Residues, Update, UpdatingProduct
from caldgemm.interfaces.kernel import (
    BuiltinKernel,
    Kernel,
    KernelFacts,
    Panel,
    Product,
    RawPanel,
    Side,
    Target,
)
from caldgemm.interfaces.matrix import DeviceMatrix

ITEMS = 128  # in a work-group of the kernels that multiply no planes
_REJECTING_SHARE = 16  # after a rejection, one in this many work-groups certifies
_INT, _FLOAT, _DOUBLE = np.int32, np.float32, np.float64
_UPDATE = [None, *[np.int64] * 3, *[_INT] * 3, _DOUBLE]


@dataclass(frozen=True)
class Block:
    """The part of C that a work-group multiplies at a time."""

    rows: int
    columns: int
    group_items: int
    groups_per_unit: int = 2  # the work-groups that a compute unit holds at once
    persistent: bool = False  # whether only those are launched, to take many blocks each

    def count(self, a: Panel, b: Panel) -> int:
        return a.extent // self.rows * (b.extent // self.columns)

    def launch_range(self, groups: int) -> tuple[tuple[int], tuple[int]]:
        return (groups * self.group_items,), (self.group_items,)


class OzakiKernel(BuiltinKernel):
    """A kernel that emulates the steps that it can certify, and gives the others to `native`.

    It packs like any other kernel. A step then takes two calls: `certify`, and once the
    certificate's event is complete, `multiply_certified`. That may change the form of a
    panel that other steps share, so all of them multiply on one queue.
    """

    def __init__(
        self,
        target: Target,
        native: Kernel,
        facts: KernelFacts,
        residues: Residues,
        block: Block,
        programs: tuple[Program, Program],
    ) -> None:
        self.facts, self.residues, self.block = facts, residues, block
        self._native, self._last_moduli = native, USUAL_COUNT
        self._context = context = context_of(target)
        self._groups_at_once = context.device.compute_units * block.groups_per_unit
        (panels, blocks), function = programs, context.function
        self._statistics = function(panels, "statistics", [*[None] * 4, _INT, _INT])
        self._residues = function(panels, "residues", [*[None] * 3, _INT, _INT])
        self._strassen_sums = function(panels, "strassen_sums", [*[None] * 3, *[_INT] * 4])
        self._reconstruct, self._strassen_reconstruct = (
            function(panels, name, [*_UPDATE, *[None] * 3, *[_INT] * integers, _DOUBLE])
            for name, integers in (("reconstruct", 2), ("strassen_reconstruct", 3))
        )
        self._products = function(blocks, "products", [*[None] * 3, *[_INT] * 6, None])
        self._summarise = function(blocks, "summarise", [None, _INT])
        self._screen = function(blocks, "screen", [None, _INT, None, None, _INT, _INT, _FLOAT])
        self._certify = function(blocks, "certify", [None, _INT, *[None] * 4, *[_INT] * 3, _FLOAT])
        self._copy = Packer(target, DEPTH_CONTIGUOUS)
        self._verdicts = Verdicts(context)
        self._job_counter = context.allocate(DOUBLE_BYTES)
        context.zero(context.queue(), self._job_counter, DOUBLE_BYTES).wait()

    def allocate_panel(self, side: Side, extent: int, depth: int) -> Buffer:
        return PanelMemory(self._context, self.residues, extent, depth)

    def pack(
        self, queue: Queue, side: Side, raw: RawPanel, panel: Panel, wait_for: Events
    ) -> Event:
        """Make the copy, the statistics and the levels."""
        memory = _memory(panel)
        memory.side, memory.raw_depth = side, DeviceMatrix.of(raw).shape[1]
        memory.moduli = None
        self._copy(queue, raw, replace(panel, memory=memory.copy), wait_for)
        buffers = memory.copy, memory.form, memory.levels, memory.rows
        depths = panel.depth, memory.raw_depth
        self._statistics(queue, (panel.extent * ITEMS,), (ITEMS,), *buffers, *depths)
        size = round_up(panel.extent, ITEMS)
        return self._summarise(queue, (size,), (ITEMS,), memory.rows, panel.extent)

    def certify(self, queue: Queue, a: Panel, b: Panel) -> Certificate:
        """Start the verdict on the product of two panels, on the queue that packs them.

        While the host reads it, new panels get the form that the last step needed.
        """
        x, y = _memory(a), _memory(b)
        slot = self._verdicts.next_slot()
        common = self._verdicts.buffer, slot, x.rows, y.rows
        extents, two_over_depth = (a.extent, b.extent), 2 / x.raw_depth
        self._screen(queue, (ITEMS,), (ITEMS,), *common, *extents, two_over_depth)
        # No more groups than can run at once, since most often they find nothing to do.
        groups = min(self.block.count(a, b), self._groups_at_once)
        if not self._last_moduli:  # one failing block rejects, so leave the units to `native`
            groups = ceil_div(groups, _REJECTING_SHARE)
        arguments = *common, x.levels, y.levels, *extents, a.depth, two_over_depth
        event = self._certify(queue, *self.block.launch_range(groups), *arguments)
        new = (panel for panel in (a, b) if _memory(panel).moduli is None)
        conversions = [self._convert(queue, panel, self._last_moduli, ()) for panel in new]
        return self._verdicts.issue(slot, event, conversions)

    def multiply_certified(
        self,
        queue: Queue,
        product: Product,
        certificate: Certificate,
        scratch: Buffer,
        wait_for: Events,
    ) -> Event:
        """Run the step as its certificate says. Its conversions must be in `wait_for`."""
        a, b, moduli = product.a, product.b, certificate.moduli
        self._last_moduli = moduli
        for panel in (a, b):
            if _memory(panel).moduli != moduli:
                self._convert(queue, panel, moduli, wait_for)
        if not moduli:
            return self._native.multiply(queue, replace(product, a=_form(a), b=_form(b)), wait_for)
        if isinstance(product, UpdatingProduct):
            c, beta, diagonal = product.update
        else:
            tile = DeviceMatrix.in_rows(product.c, (a.extent, b.extent))
            c, beta, diagonal = Update(tile, product.beta)
        self.integer_products(queue, a, b, moduli, scratch, wait_for, diagonal)
        update = c.buffer, c.offset, *c.strides, *c.shape, diagonal, beta
        buffers = *update, scratch, _memory(a).rows, _memory(b).rows
        scalars = b.extent, COUNTS.index(moduli), product.alpha
        launch = queue, (a.extent * b.extent // 4,), (ITEMS,)
        if self.residues.uses_strassen(a.depth):
            return self._strassen_reconstruct(*launch, *buffers, a.extent, *scalars)
        return self._reconstruct(*launch, *buffers, *scalars)

    def always_with_strassen(self) -> "OzakiKernel":
        """Return this kernel with Strassen's algorithm at every depth, to check that quickly."""
        kernel = copy(self)
        kernel.residues = replace(self.residues, strassen_depth=0)
        return kernel

    def integer_products(
        self,
        queue: Queue,
        a: Panel,
        b: Panel,
        moduli: int,
        scratch: Buffer,
        wait_for: Events,
        diagonal: int,
    ) -> Event:
        """Multiply the residues of two converted panels, and leave residues in `scratch`."""
        parts, planes = 1, 1
        if self.residues.uses_strassen(a.depth):  # whose products mix both sides of a diagonal
            parts, planes, diagonal = 2, 7, EVERYWHERE
        groups = moduli * planes * self.block.count(a, b) // parts**2
        if self.block.persistent:
            groups = min(groups, self._groups_at_once)
        buffers = scratch, _memory(a).form, _memory(b).form
        sizes = (length // parts for length in (a.extent, b.extent, a.depth))
        arguments = *buffers, *sizes, diagonal, moduli, planes, self._job_counter
        return self._products(
            queue, *self.block.launch_range(groups), *arguments, wait_for=wait_for
        )

    def _convert(self, queue: Queue, panel: Panel, moduli: int, wait_for: Events) -> Event:
        """Give a packed panel the form for `moduli`."""
        memory = _memory(panel)
        memory.moduli = moduli
        if not moduli:
            raw = RawPanel(memory.copy, panel.extent, panel.depth, depth_contiguous=True)
            return self._native.pack(queue, memory.side, raw, _form(panel), wait_for)
        launch = queue, (panel.extent * panel.depth // 16,), (ITEMS,)
        buffers, choice = (memory.copy, memory.rows, memory.form), COUNTS.index(moduli)
        if self.residues.uses_strassen(panel.depth):
            scalars = panel.extent, panel.depth, choice, memory.side == "a"
            return self._strassen_sums(*launch, *buffers, *scalars, wait_for=wait_for)
        return self._residues(*launch, *buffers, panel.depth, choice, wait_for=wait_for)


def _memory(panel: Panel) -> PanelMemory:
    return cast(PanelMemory, panel.memory)


def _form(panel: Panel) -> Panel:
    return replace(panel, memory=_memory(panel).form)
