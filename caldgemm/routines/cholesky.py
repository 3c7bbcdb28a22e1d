"""These routines factor and solve A = L L'. For A = U' U in the upper triangle, pass `a.T`."""

from functools import partial

from caldgemm.arrays import Matrix
from caldgemm.routines import lapack
from caldgemm.routines.call import Call
from caldgemm.routines.host import Host
from caldgemm.routines.triangular import substitute, trsm


def potrf(call: Call, a: Matrix) -> int:
    """Replace the lower triangle by L, and return 0 or the order of the first indefinite minor."""

    def factor(panel: slice, previous: slice, worker: Call | Host) -> int:
        # A11 - L10 L10' = L11 L11'
        diagonal, left = a[panel, panel], a[panel, previous]
        worker.subtract(diagonal, left, left.T, lower=True)
        info = call.host.run(len(diagonal) ** 3 // 3, partial(lapack.potrf, diagonal))
        return info and panel.start + info

    def update(panel: slice, ahead: slice, rest: slice) -> None:
        # A22 = A22 - L21 L21', but for the next diagonal block
        call.subtract(a[rest, ahead], a[rest, panel], a[ahead, panel].T)
        call.subtract(a[rest, rest], a[rest, panel], a[rest, panel].T, lower=True)

    steps = call.steps(len(a))
    info = factor(steps[0].panel, slice(0), call.host) if steps else 0
    for panel, ahead, rest in steps[:-1]:
        if info:
            break
        # L21 = A21 inverse(L11')
        substitute(call.host, a[panel, panel], a[panel.stop :, panel].T, lower=True)
        if ahead.stop == len(a):  # the devices have nothing else to do
            return factor(ahead, panel, call)
        next_panel = partial(factor, ahead, panel, call.host)
        info = call.look_ahead(next_panel, partial(update, panel, ahead, rest))
    return info


def potrs(call: Call, factor: Matrix, b: Matrix) -> None:
    """Set b = inverse(L L') b, where L is the lower triangle of `factor`."""
    trsm(call, factor, b, lower=True)
    trsm(call, factor.T, b, lower=False)
