"""These routines factor and solve A = L L'. For A = U' U in the upper triangle, pass `a.T`."""

from functools import partial

from caldgemm.arrays import Matrix
from caldgemm.routines import lapack
from caldgemm.routines.call import Call
from caldgemm.routines.host import LEAF_FLOPS, Host
from caldgemm.routines.triangular import substitute, trsm


def potrf(call: Call | Host, a: Matrix) -> int:
    """Replace the lower triangle by L, and return 0 or the order of the first indefinite minor."""
    host, steps = call.host, call.steps(len(a))

    def factor(panel: slice) -> int:
        diagonal, below = a[panel, panel], a[panel.stop :, panel]
        # A11 = L11 L11'
        flops = len(diagonal) ** 3 // 3
        is_leaf = flops <= LEAF_FLOPS
        if info := host.run(flops, lapack.potrf, diagonal) if is_leaf else potrf(host, diagonal):
            return int(panel.start) + info
        # L21 = A21 inverse(L11')
        substitute(host, diagonal, below.T, lower=True)
        return 0

    def update(panel: slice, columns: slice) -> None:  # A22 = A22 - L21 L21'
        below, beside = slice(columns.stop, None), a[columns, panel]
        call.subtract(a[columns, columns], beside, beside.T, lower=True)
        call.subtract(a[below, columns], a[below, panel], beside.T)

    info = factor(steps[0].panel) if steps else 0
    for panel, ahead, rest in steps[:-1]:
        if info:
            break
        update(panel, ahead)
        info = call.look_ahead(partial(factor, ahead), partial(update, panel, rest))
    return info


def potrs(call: Call, factor: Matrix, b: Matrix) -> None:
    """Set b = inverse(L L') b, where L is the lower triangle of `factor`."""
    trsm(call, factor, b, lower=True)
    trsm(call, factor.T, b, lower=False)
