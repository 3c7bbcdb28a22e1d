"""These routines factor and solve A = P L U, with partial pivoting, on column-major windows."""

from functools import partial

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.routines import lapack, lu_panel
from caldgemm.routines.call import Call
from caldgemm.routines.host import Host
from caldgemm.routines.lapack import Pivots
from caldgemm.routines.triangular import substitute, trsm

# A swap waits for memory about as long as this many flops take.
_SWAP_FLOPS = 200


def getrf(call: Call, a: Matrix) -> tuple[Pivots, int]:
    """Replace a by L and U. Return the pivots, and 0 or the place of U's first zero, from 1."""
    host, order = call.host, min(a.shape)
    steps, pivots, zeros = call.steps(order), np.zeros(order, np.int64), []

    def factor(panel: slice) -> None:  # [A11; A21] = P [L11; L21] U11
        chosen, info = lu_panel.factor(host, a[panel.start :, panel])
        pivots[panel] = panel.start + chosen
        zeros.extend([panel.start + info] if info else [])

    def update(panel: slice, columns: slice) -> None:  # A22 = A22 - L21 U12
        call.subtract(a[panel.stop :, columns], a[panel.stop :, panel], a[panel, columns])

    if steps:
        factor(steps[0].panel)
    for panel, ahead, _ in steps:
        # U12 = inverse(L11) P' A12
        _swap_rows(host, a[:, panel.stop :], pivots, panel)
        substitute(host, a[panel, panel], a[panel, panel.stop :], lower=True, unit=True)
        if panel.stop < order:
            update(panel, ahead)
            call.look_ahead(partial(factor, ahead), partial(update, panel, slice(ahead.stop, None)))
    # Each column of L takes all its later swaps at once, while it is in the cache.
    for panel, _, _ in steps[:-1]:
        _swap_rows(host, a[:, panel], pivots, slice(panel.stop, order))
    return pivots, min(zeros, default=0)


def getrs(call: Call, lu: Matrix, pivots: Pivots, b: Matrix, transposed: bool = False) -> None:
    """Set b = inverse(A) b, or inverse(A') b, from what `getrf` left."""
    rows = slice(0, len(lu))
    if transposed:  # A' = U' L' P'
        trsm(call, lu.T, b, lower=True)
        trsm(call, lu.T, b, lower=False, unit=True)
        _swap_rows(call.host, b, pivots, rows, backwards=True)
    else:
        _swap_rows(call.host, b, pivots, rows)
        trsm(call, lu, b, lower=True, unit=True)
        trsm(call, lu, b, lower=False)


def _swap_rows(host: Host, a: Matrix, pivots: Pivots, rows: slice, backwards: bool = False) -> None:
    if a.size:
        swap = lapack.swapper(pivots, rows, backwards)
        cost = _SWAP_FLOPS * (rows.stop - rows.start)
        host.share(a.shape[1], 0, lambda columns: swap(a[:, columns]), cost)
