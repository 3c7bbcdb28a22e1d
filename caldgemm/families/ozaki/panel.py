"""A panel's device memory has four regions, and a state that orders the lanes that share it."""

from itertools import accumulate

import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.errors import DeviceError
from caldgemm.families.ozaki.moduli import MODULI
from caldgemm.interfaces.kernel import Side

ELEMENT_BYTES = DOUBLE_BYTES + len(MODULI) + 1
ROW_BYTES = 64 + 2  # a row_t of ozaki_common.cl, and room for one more for every 32 rows


class PanelMemory(cl.Buffer):
    """This buffer holds a panel's FP64 copy, its current form, its levels and its rows' statistics.

    The form is what a step multiplies: the residues for some number of moduli, or the native
    kernel's layout. It is made from the copy when a step needs it.
    """

    def __init__(self, context: cl.Context, side: Side, extent: int, depth: int) -> None:
        elements = extent * depth
        sizes = [elements * DOUBLE_BYTES, elements * len(MODULI), elements, extent * ROW_BYTES]
        super().__init__(context, cl.mem_flags.READ_WRITE, sum(sizes))
        regions = map(self.get_sub_region, accumulate(sizes, initial=0), sizes)
        self.copy, self.form, self.levels, self.rows = regions
        self.reset(side, depth)

    def reset(self, side: Side, raw_depth: int) -> None:
        """Forget the last panel. Whoever packs the next has waited for its users."""
        self.side, self.raw_depth = side, raw_depth
        self.moduli: int | None = None  # of the form; 0 is the native layout, and None is no form
        self.conversion: list[cl.Event] = []  # the command that makes the form
        self.readers: dict[int, cl.Event] = {}  # each queue's last command that reads the form


def unfinished(*events: cl.Event) -> list[cl.Event]:
    """Return the events that are not complete. Raise for a failed one, on which PoCL would hang."""
    statuses = [event.command_execution_status for event in events]
    if (status := min(statuses, default=0)) < 0:
        raise DeviceError(f"a command ended with OpenCL status {status}")
    complete = cl.command_execution_status.COMPLETE
    return [event for event, status in zip(events, statuses, strict=True) if status != complete]
