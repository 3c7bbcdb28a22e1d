"""The four regions of a panel's device memory."""

from functools import partial
from itertools import accumulate

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.interfaces.context import Context
from caldgemm.interfaces.emulation import RegionedMemory, Residues
from caldgemm.interfaces.kernel import Side

ELEMENT_BYTES = DOUBLE_BYTES + 1  # without the form
ROW_BYTES = 64 + 2  # a row_t of ozaki_common.cl, and room for one more for every 32 rows


class PanelMemory(RegionedMemory):
    """A panel's FP64 copy, its current form, its levels and its rows' statistics.

    The form is what a step multiplies: the residues for some number of moduli, or the native
    kernel's layout. It is made from the copy when a step needs it.
    """

    side: Side
    raw_depth: int  # without padding
    moduli: int | None  # of the form, if there is one; 0 is the native layout

    def __init__(self, context: Context, residues: Residues, extent: int, depth: int) -> None:
        elements, form_bytes = extent * depth, residues.element_bytes(depth)
        sizes = [elements * DOUBLE_BYTES, elements * form_bytes, elements, extent * ROW_BYTES]
        super().__init__(context.allocate(sum(sizes)))
        regions = map(partial(context.region, self.buffer), accumulate(sizes, initial=0), sizes)
        self.copy, self.form, self.levels, self.rows = regions
