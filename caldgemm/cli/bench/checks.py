"""The checks of -e, -7 and the torture test, with CALDGEMM's verdict lines."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from caldgemm.arrays import Matrix, cuts, runs_along_rows
from caldgemm.cli.bench.options import Options
from caldgemm.cpu.elementwise import copy_into, for_row_chunks
from caldgemm.diagnostics.verification import QuickCheck, Verdict, check_elements
from caldgemm.execution.problem import Operands

TORTURE_TOLERANCE = 1e-9
_DEPTHS_AT_ONCE = 256


@dataclass(frozen=True)
class Finding:
    passed: bool
    text: str  # to print, if anything


class Checker:
    def __init__(self, options: Options, first_c: Matrix) -> None:
        self._options = options
        self._first_c = first_c
        self._history: list[Operands] = []  # what has been added to the first C

    def restart(self) -> None:
        """Note that C holds its first values again."""
        self._history.clear()

    @contextmanager
    def checking(self, product: Operands, findings: list[Finding]) -> Iterator[None]:
        """Check the product that the block computes."""
        options, p = self._options, product
        # A kernel that does nothing would pass the torture test's own check.
        proves_torture = bool(options.torture) and not self._history
        old_c = quick = None
        if options.verify and p.beta != 0:
            old_c = np.empty_like(p.c)
            copy_into(old_c, p.c)
        if options.quick_verify or proves_torture:
            quick = QuickCheck(p.alpha, p.a, p.b, p.beta, p.c)
        yield
        self._history.append(p)
        if options.verify:
            findings.append(
                self._of_elements(check_elements(p.alpha, p.a, p.b, p.beta, old_c, p.c))
            )
        if quick is not None:
            findings.append(self._of_rows(quick.check(p.c), p))

    def _of_elements(self, verdict: Verdict) -> Finding:
        options = self._options
        if verdict.passed:
            return Finding(
                True, "PASSED" if options.side_queue else "Passed!" * (not options.quiet)
            )
        return Finding(
            False,
            f"{verdict.wrong} out of {verdict.checked} elements were incorrect (worst at "
            f"{verdict.where}: {verdict.found:.17g} instead of {verdict.expected:.17g})\n"
            + ("FAILED" if options.side_queue else f"FAILED (Host {platform.node()})"),
        )

    def _of_rows(self, verdict: Verdict, product: Operands) -> Finding:
        if verdict.where is None:
            return Finding(True, "Verification succeeded" * self._options.quick_verify)
        i = verdict.where[0]
        found = product.c[i]
        with np.errstate(all="ignore"):
            expected = self._replay_row(i)[: len(found)]
            j = int(np.argmax(np.abs(found - expected)))  # NaN counts as the largest
        return Finding(
            False, f"Verification failed at i = {i}, j = {j} ({found[j]:e} {expected[j]:e})"
        )

    def _replay_row(self, i: int) -> Matrix:
        """Return what a row of C should hold, since the quick check keeps no copy of the old C."""
        row = np.array(self._first_c[i], np.float64)
        whole = self._history[0]  # later products are corners of the first
        sums = np.zeros_like(row)
        for depths in cuts(len(whole.b), _DEPTHS_AT_ONCE):
            sums += np.asarray(whole.a[i, depths], np.float64) @ whole.b[depths]
        for product in self._history:
            m, n, _ = product.sizes
            if i < m:
                row[:n] = product.alpha * sums[:n] + (product.beta * row[:n] if product.beta else 0)
        return row


def check_zero(c: Matrix) -> Finding:
    """Check that a round of the torture test has brought C back to zero."""
    stored = c if runs_along_rows(c) else c.T
    counts: list[int] = []

    def count_wrong(rows: slice) -> None:
        counts.append(int(np.count_nonzero(~(np.abs(stored[rows]) <= TORTURE_TOLERANCE))))

    for_row_chunks(stored, count_wrong)
    if wrong := sum(counts):
        return Finding(False, f"{wrong} out of {c.size} elements did not return to zero")
    return Finding(True, "")
