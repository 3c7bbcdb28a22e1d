"""A certificate is the device's verdict on one step, which reaches the host without blocking."""

from collections import deque
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from caldgemm.families.ozaki.moduli import COUNTS
from caldgemm.interfaces.kernel import Target

_REASONS = {
    "TOO_WIDE": "its entries vary too widely to prove the error bound",
    "OUT_OF_RANGE": "its exponents are out of range",
    "NOT_FINITE": "it holds Inf or NaN",
}
# An outcome in ozaki_certify.cl is an index of COUNTS, or one of these.
REJECTIONS = {name: outcome for outcome, name in enumerate(_REASONS, len(COUNTS))}
_VERDICT_BYTES = 8
_SLOTS = 4096


class Certificate:
    """This is the verdict on one step. Reading it before `event` is complete waits for that."""

    def __init__(self, event: cl.Event, word: NDArray[np.int32]) -> None:
        self.event = event
        self._word = word

    @property
    def moduli(self) -> int:
        """This is the fewest moduli that are proved accurate, or 0 if the step is rejected."""
        return COUNTS[self._outcome] if self._outcome < len(COUNTS) else 0

    @property
    def reason(self) -> str | None:
        """This phrase says why the step is rejected, for a report."""
        return None if self.moduli else list(_REASONS.values())[self._outcome - len(COUNTS)]

    @cached_property
    def _outcome(self) -> int:
        if self.event.command_execution_status != cl.command_execution_status.COMPLETE:
            self.event.wait()
        return int(self._word[0])


class Verdicts:
    """This ring of verdicts lies on the device, and has a word of pinned host memory for each.

    NVIDIA's driver would block on a read into pageable memory. The ring also keeps each read's
    event until it is complete, since pyopencl waits for a dropped one while holding the GIL.
    """

    def __init__(self, target: Target) -> None:
        context, flags = target.context, cl.mem_flags
        self.buffer = cl.Buffer(context, flags.READ_WRITE, _SLOTS * _VERDICT_BYTES)
        pinned = cl.Buffer(context, flags.READ_WRITE | flags.ALLOC_HOST_PTR, _SLOTS * 4)
        queue = cl.CommandQueue(context, target.device)
        enqueue_map: Any = cl.enqueue_map_buffer  # its stub forgets that it also returns an event
        access = cl.map_flags.READ | cl.map_flags.WRITE
        self._words = enqueue_map(queue, pinned, access, 0, (_SLOTS,), np.int32)[0]
        self._outstanding: deque[Certificate] = deque()
        self._slot = 0

    def next_slot(self) -> int:
        """Return the slot that the next `read` fetches. It blocks only if all are in use."""
        while self._outstanding:
            status = self._outstanding[0].event.command_execution_status
            if status > cl.command_execution_status.COMPLETE and len(self._outstanding) < _SLOTS:
                break
            oldest = self._outstanding.popleft()
            if status >= 0:
                _ = oldest.moduli  # it keeps its verdict from now on, and needs its slot no more
        return self._slot

    def read(self, queue: cl.CommandQueue) -> Certificate:
        slot, self._slot = self._slot, (self._slot + 1) % _SLOTS
        word, offset = self._words[slot : slot + 1], slot * _VERDICT_BYTES
        event = cl.enqueue_copy(queue, word, self.buffer, src_offset=offset, is_blocking=False)
        self._outstanding.append(Certificate(event, word))
        queue.flush()  # so that asking for the event's status is enough
        return self._outstanding[-1]
