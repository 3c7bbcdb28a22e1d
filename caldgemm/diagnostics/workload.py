"""The description of a product to benchmark."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A workload is C (m by n) = alpha * op(A) * op(B) + beta * C, with dgemm_bench's defaults."""

    m: int = 4096
    n: int = 4096
    k: int = 1024
    alpha: float = -1.0
    beta: float = 1.0
    trans_a: bool = False
    trans_b: bool = False
    pinned: bool = False  # the matrices come from caldgemm.empty
