"""These routines solve triangular systems. A transpose, or the right side, is a view's `.T`.

No block is ever inverted, so the error bounds are LAPACK's.
"""

from functools import partial

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.cpu.elementwise import scale
from caldgemm.routines import lapack
from caldgemm.routines.call import Call
from caldgemm.routines.host import Host


def trsm(
    call: Call, t: Matrix, b: Matrix, lower: bool, unit: bool = False, alpha: float = 1.0
) -> None:
    """Set b = alpha inverse(t) b. Only one triangle of t is read."""
    scale(b.T, alpha, call.cores)
    if alpha == 0 or not b.size:
        return

    def solve(panel: slice) -> None:  # X1 = inverse(T11) B1
        substitute(call.host, t[panel, panel], b[panel], lower, unit)

    def update(panel: slice, rows: slice) -> None:  # B2 = B2 - T21 X1
        call.subtract(b[rows], t[rows, panel], b[panel])

    steps = call.steps(len(t), backwards=not lower)
    solve(steps[0].panel)
    for panel, ahead, rest in steps[:-1]:
        update(panel, ahead)
        call.look_ahead(partial(solve, ahead), partial(update, panel, rest))


def trtrs(call: Call, t: Matrix, b: Matrix, lower: bool, unit: bool = False) -> int:
    """Solve as `trsm` does and return 0, or else the place of a zero on the diagonal, from 1."""
    if not unit and (zeros := np.flatnonzero(t.diagonal() == 0)).size:
        return int(zeros[0]) + 1
    trsm(call, t, b, lower, unit)
    return 0


def substitute(host: Host, t: Matrix, b: Matrix, lower: bool, unit: bool = False) -> None:
    """Set b = inverse(t) b, for one diagonal block."""
    host.share(b.shape[1], t.size, lambda columns: lapack.trsm(t, b[:, columns], lower, unit))
