"""The time and rate of each stage for -v, under CALDGEMM's names."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from caldgemm.execution.watch import Span, busy_seconds

_STAGES = {
    "Kernel": ("multiply", "emulate"),
    "Divide": ("stage", "pack"),
    "Merge": ("merge",),
    "Copy To": ("upload",),
    "Copy From": ("download",),
}


@dataclass(frozen=True)
class Total:
    seconds: float
    amount: float  # flops for the kernel, and otherwise bytes

    @property
    def rate(self) -> float:
        return billions_per_second(self.amount, self.seconds)


def billions_per_second(amount: float, seconds: float) -> float:
    return amount / seconds / 1e9 if seconds > 0 else 0.0


def stage_totals(spans: Sequence[Span]) -> dict[str, Total]:
    totals = {}
    for name, stages in _STAGES.items():
        own = [span for span in spans if span.stage in stages]
        totals[name] = Total(busy_seconds(own), sum(span.amount for span in own))
    return totals


def stage_table(spans: Sequence[Span], k: int) -> str:
    totals = _as_caldgemm_counts(stage_totals(spans), k)
    cells = [
        f"{total.seconds:2.4f} ({total.rate:2.4f} {'Gflops' if name == 'Kernel' else 'GB/s'})"
        for name, total in totals.items()
    ]
    rows = (("Times:", *totals), ("", *cells))
    return "\n".join(f"{row[0]:8}" + " ".join(f"{c:27}" for c in row[1:]).rstrip() for row in rows)


def stage_line(spans: Sequence[Span], k: int, tile: int) -> str:
    kernel, divide, merge, up, down = _as_caldgemm_counts(stage_totals(spans), k).values()
    seen_by_host = billions_per_second(kernel.amount, _kernel_seconds_with_launches(spans))
    return (
        f"TIMES:\tw\t{k}\th\t{tile}\tkernel\t{seen_by_host:2.4f} / {kernel.rate:2.4f}"
        f"\tdivide\t{divide.rate:2.4f}\tmerge\t{merge.rate:2.4f}"
        f"\tcopyto\t{up.rate:2.4f}\tcopyfr\t{down.rate:2.4f}"
    )


def _as_caldgemm_counts(totals: dict[str, Total], k: int) -> dict[str, Total]:
    """Count a kernel's flops as CALDGEMM does, at 2k - 1 for each element."""
    kernel = totals["Kernel"]
    return totals | {"Kernel": Total(kernel.seconds, kernel.amount * (1 - 0.5 / max(1, k)))}


def _kernel_seconds_with_launches(spans: Iterable[Span]) -> float:
    """Return the kernels' time, each counted from the end of its worker's previous operation."""
    kernels = []
    previous_end: dict[str, float] = {}
    for span in sorted(spans, key=lambda span: span.end):
        if span.stage in _STAGES["Kernel"]:
            start = min(span.start, previous_end.get(span.worker, math.inf))
            kernels.append(span._replace(start=start))
        previous_end[span.worker] = span.end
    return busy_seconds(kernels)
