"""These routines solve triangular systems. A transpose, or the right side, is a view's `.T`."""

from functools import partial

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.cpu.elementwise import scale
from caldgemm.routines import lapack
from caldgemm.routines.call import Call


def trsm(
    call: Call, t: Matrix, b: Matrix, lower: bool, unit: bool = False, alpha: float = 1.0
) -> None:
    """Set b = alpha inverse(t) b. Only one triangle of t is read."""
    scale(b.T, alpha, call.cores)
    if alpha == 0 or not b.size:
        return

    def solve(panel: slice) -> None:  # X1 = inverse(T11) B1
        substitute(call, t[panel, panel], b[panel], lower, unit)

    steps = call.steps(len(t), backwards=not lower)
    solve(steps[0].panel)
    for panel, _, ahead, rest in steps[:-1]:
        # B2 = B2 - T21 X1
        call.subtract(b[ahead], t[ahead, panel], b[panel])
        call.subtract_during(partial(solve, ahead), b[rest], t[rest, panel], b[panel])


def trtrs(call: Call, t: Matrix, b: Matrix, lower: bool, unit: bool = False) -> int:
    """Solve as `trsm` does and return 0, or else the place of a zero on the diagonal, from 1."""
    if not unit and (zeros := np.flatnonzero(t.diagonal() == 0)).size:
        return int(zeros[0]) + 1
    trsm(call, t, b, lower, unit)
    return 0


def substitute(call: Call, t: Matrix, b: Matrix, lower: bool, unit: bool = False) -> None:
    """Set b = inverse(t) b on the host, for one diagonal block."""
    for columns in call.column_pieces(b.shape[1], t.size):
        piece = b[:, columns]
        call.on_host(len(t) * piece.size, lapack.trsm, t, piece, lower, unit)
