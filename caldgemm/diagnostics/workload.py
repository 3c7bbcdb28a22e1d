"""A product to benchmark: described, and with its data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Workload:
    """C (m by n) = alpha * op(A) * op(B) + beta * C. The defaults are dgemm_bench's."""

    m: int = 4096
    n: int = 4096
    k: int = 1024
    alpha: float = -1.0
    beta: float = 1.0
    trans_a: bool = False
    trans_b: bool = False
    pinned: bool = False  # the matrices come from caldgemm.empty
