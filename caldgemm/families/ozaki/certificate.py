"""The device's verdicts on steps."""

from functools import cached_property
from itertools import cycle
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from caldgemm.families.ozaki.moduli import COUNTS
from caldgemm.interfaces.context import Context
from caldgemm.interfaces.device import Event, Events

_REASONS = {
    "TOO_WIDE": "its entries vary too widely to prove the error bound",
    "OUT_OF_RANGE": "its exponents are out of range",
    "NOT_FINITE": "it holds Inf or NaN",
}
# An outcome in ozaki_certify.cl is an index of COUNTS, or one of these.
REJECTIONS = {name: outcome for outcome, name in enumerate(_REASONS, len(COUNTS))}
_VERDICT_WORDS = 3  # a verdict_t
_SLOTS = 1024  # more than the steps that are ever in flight


class _Verdict(NamedTuple):
    outcome: int  # the first choice that passes the test, or a rejection
    ample: int  # the first choice that makes the step exact, or else the last choice


class Certificate:
    """The verdict on one step. Reading it waits for `event`, and then for a copy."""

    def __init__(self, event: Event, conversions: Events, slot: int, verdicts: "Verdicts") -> None:
        self.event, self.conversions, self.slot = event, conversions, slot
        self._verdicts = verdicts

    @property
    def moduli(self) -> int:
        """The number of moduli to multiply with, or 0 if the step is rejected.

        It is one more than the test passes with, unless the step is exact or none is left, since a
        DGEMM's usual error is far below its bound. The proof counts on that spare modulus.
        """
        outcome, ample = self._verdict
        return COUNTS[min(outcome + 1, ample)] if outcome < len(COUNTS) else 0

    @property
    def reason(self) -> str | None:
        """Why the step is rejected, as a phrase for a report."""
        outcome = self._verdict.outcome
        return None if self.moduli else list(_REASONS.values())[outcome - len(COUNTS)]

    @cached_property
    def _verdict(self) -> _Verdict:
        return self._verdicts.take(self)


class Verdicts:
    """A ring of verdicts on the device. One copy fetches all that are finished.

    A copy that was enqueued ahead would hold up the downloads, which share its copy engine.
    """

    def __init__(self, context: Context) -> None:
        self._words = np.empty((_SLOTS, _VERDICT_WORDS), np.int32)
        self.buffer = context.allocate(self._words.nbytes)
        self._context, self._queue = context, context.queue()
        self._unfetched: WeakValueDictionary[int, Certificate] = WeakValueDictionary()  # by slot
        self._fetched: WeakKeyDictionary[Certificate, _Verdict] = WeakKeyDictionary()
        self._slots = cycle(range(_SLOTS))

    def next_slot(self) -> int:
        slot = next(self._slots)
        if (previous := self._unfetched.get(slot)) is not None:
            self._fetch(previous)
        return slot

    def issue(self, slot: int, event: Event, conversions: Events) -> Certificate:
        """Return the certificate that the command behind `event` writes to this slot."""
        certificate = self._unfetched[slot] = Certificate(event, conversions, slot, self)
        return certificate

    def take(self, certificate: Certificate) -> _Verdict:
        if certificate not in self._fetched:
            self._fetch(certificate)
        return self._fetched.pop(certificate)

    def _fetch(self, wanted: Certificate) -> None:
        wanted.event.wait()
        finished = [one for one in self._unfetched.values() if self._context.is_complete(one.event)]
        self._context.read(self._queue, self._words, self.buffer)
        for one in {wanted, *finished}:
            outcome, _, ample = self._words[one.slot].tolist()
            self._fetched[one] = _Verdict(outcome, ample)
            del self._unfetched[one.slot]
