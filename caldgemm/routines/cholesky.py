"""These routines factor and solve A = L L'. For A = U' U in the upper triangle, pass `a.T`."""

from functools import partial

from caldgemm.arrays import Matrix
from caldgemm.routines import lapack
from caldgemm.routines.call import Call
from caldgemm.routines.triangular import substitute, trsm


def potrf(call: Call, a: Matrix) -> int:
    """Replace the lower triangle by L, and return 0 or the order of the first indefinite minor."""

    def factor(panel: slice) -> int:
        diagonal, below = a[panel, panel], a[panel.stop :, panel]
        # A11 = L11 L11'
        if info := call.on_host(len(diagonal) ** 3 // 3, lapack.potrf, diagonal):
            return panel.start + info
        # L21 = A21 inverse(L11')
        substitute(call, diagonal, below.T, lower=True)
        return 0

    steps = call.steps(len(a))
    info = factor(steps[0].panel) if steps else 0
    for panel, _, ahead, rest in steps[:-1]:
        if info:
            break
        # A22 = A22 - L21 L21'
        near, far = a[ahead, panel], a[rest, panel]
        call.subtract(a[ahead, ahead], near, near.T, "lower")
        call.subtract(a[rest, ahead], far, near.T)
        info = call.subtract_during(partial(factor, ahead), a[rest, rest], far, far.T, "lower")
    return info


def potrs(call: Call, factor: Matrix, b: Matrix) -> None:
    """Set b = inverse(L L') b, where L is the lower triangle of `factor`."""
    trsm(call, factor, b, lower=True)
    trsm(call, factor.T, b, lower=False)
