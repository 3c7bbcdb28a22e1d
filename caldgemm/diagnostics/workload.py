"""A product to benchmark: described, and with its data."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from caldgemm.arrays import Matrix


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


@dataclass(frozen=True)
class Operands:
    """c = alpha * a @ b + beta * c, with the transposes already applied to the views."""

    alpha: float
    a: Matrix
    b: Matrix
    beta: float
    c: Matrix

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.c.shape[0], self.c.shape[1], self.a.shape[1]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes)

    def corner(self, m: int, n: int, k: int) -> Operands:
        return replace(self, a=self.a[:m, :k], b=self.b[:k, :n], c=self.c[:m, :n])

    def transposed(self) -> Operands:
        return replace(self, a=self.b.T, b=self.a.T, c=self.c.T)
