"""The description of a product to benchmark."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A product to measure, C = alpha * op(A) * op(B) + beta * C, with dgemm_bench's defaults.

    Parameters
    ----------
    m, n, k : int, optional
        op(A) is m by k, and op(B) is k by n.
    alpha, beta : float, optional
        The factors, which must be finite. Alpha cannot be 0.
    trans_a, trans_b : bool, optional
        Whether op transposes that operand.
    pinned : bool, optional
        Whether the matrices come from `caldgemm.empty`.

    Examples
    --------
    >>> workload = caldgemm.tuning.Workload(m=512, n=512)
    >>> workload.k, workload.alpha, workload.beta
    (1024, -1.0, 1.0)
    """

    m: int = 4096
    n: int = 4096
    k: int = 1024
    alpha: float = -1.0
    beta: float = 1.0
    trans_a: bool = False
    trans_b: bool = False
    pinned: bool = False
