"""These routines factor and solve A = P L U, with partial pivoting, on column-major windows."""

from functools import partial

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.routines import lapack
from caldgemm.routines.call import Call
from caldgemm.routines.lapack import Pivots
from caldgemm.routines.triangular import substitute, trsm

# A swap waits for memory about as long as this many flops take.
_SWAP_FLOPS = 200


def getrf(call: Call, a: Matrix) -> tuple[Pivots, int]:
    """Replace a by L and U. Return the pivots, and 0 or the place of U's first zero, from 1."""
    order = min(a.shape)
    pivots, zeros = np.zeros(order, np.int64), []

    def factor(panel: slice) -> None:  # [A11; A21] = P [L11; L21] U11
        block = a[panel.start :, panel]
        if block.size:
            chosen, info = call.on_host(flops(*block.shape), lapack.getrf, block)
            pivots[panel] = panel.start + chosen
            zeros.extend([panel.start + info] if info else [])

    steps = call.steps(order, len(a))
    if steps:
        factor(steps[0].panel)
    for panel, _, ahead, _ in steps:
        below, rest = slice(panel.stop, None), slice(ahead.stop, None)
        # U12 = inverse(L11) P' A12
        _swap_rows(call, a[:, below], pivots, panel)
        substitute(call, a[panel, panel], a[panel, below], lower=True, unit=True)
        # A22 = A22 - L21 U12
        left = a[below, panel]
        call.subtract(a[below, ahead], left, a[panel, ahead])
        call.subtract_during(partial(factor, ahead), a[below, rest], left, a[panel, rest])
    # Each column of L takes all its later swaps at once, while it is in the cache.
    for panel, trailing, _, _ in steps[:-1]:
        _swap_rows(call, a[:, panel], pivots, trailing)
    return pivots, min(zeros, default=0)


def getrs(call: Call, lu: Matrix, pivots: Pivots, b: Matrix, transposed: bool = False) -> None:
    """Set b = inverse(A) b, or inverse(A') b, from what `getrf` left."""
    rows = slice(0, len(lu))
    if transposed:  # A' = U' L' P'
        trsm(call, lu.T, b, lower=True)
        trsm(call, lu.T, b, lower=False, unit=True)
        _swap_rows(call, b, pivots, rows, backwards=True)
    else:
        _swap_rows(call, b, pivots, rows)
        trsm(call, lu, b, lower=True, unit=True)
        trsm(call, lu, b, lower=False)


def flops(rows: int, columns: int) -> int:
    order = min(rows, columns)
    return max(rows, columns) * order**2 - order**3 // 3


def _swap_rows(call: Call, a: Matrix, pivots: Pivots, rows: slice, backwards: bool = False) -> None:
    if swaps := rows.stop - rows.start:
        for columns in call.column_pieces(a.shape[1], _SWAP_FLOPS * swaps):
            call.on_host(0, lapack.laswp, a[:, columns], pivots, rows, backwards)
