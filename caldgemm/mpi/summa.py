"""SUMMA: each rank adds products of deep panels to its part of C while the next arrive."""

import operator
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import replace

import numpy as np
from mpi4py import MPI

from caldgemm.arrays import DOUBLE_BYTES, Matrix, ceil_div, cuts
from caldgemm.engine import DgemmFuture
from caldgemm.engine.call_log import CallLog
from caldgemm.execution.arguments import is_transposed, real_scalar
from caldgemm.execution.problem import overlaps_itself
from caldgemm.mpi.grid import Grid, RankState, state_of
from caldgemm.mpi.matrix import DistributedMatrix
from caldgemm.mpi.panels import Operand, gather_panels
from caldgemm.report import Report, combine_reports

# Every step takes C to the device and back. At this depth a fast GPU's kernel hides that.
GPU_DEPTH = 8192
CPU_DEPTH = 1024
# One pair of panels is multiplied while the other is gathered.
_PAIRS = 2
_PANELS_SHARE_OF_MEMORY = 0.25


def pdgemm(
    alpha: float,
    a: DistributedMatrix,
    b: DistributedMatrix,
    beta: float = 0.0,
    c: DistributedMatrix | None = None,
    trans_a: int = False,
    trans_b: int = False,
    *,
    depth: int | None = None,
) -> DistributedMatrix:
    """Set ``c = alpha * op(a) @ op(b) + beta * c`` over a grid. This is collective.

    An error on one rank raises on all. After a failure in the product, `c` holds partial sums.

    Parameters
    ----------
    alpha, beta, trans_a, trans_b
        As for `caldgemm.dgemm`.
    a, b : DistributedMatrix
        The operands. The three matrices share a grid, but need not share a block size.
    c : DistributedMatrix, optional
        The matrix to update in place. By default, a new one.
    depth : int, optional
        The most of k in one step. By default, what suits the devices and the memory.

    Returns
    -------
    DistributedMatrix
        The result.

    Raises
    ------
    TypeError, ValueError
        Before `c` is written, if an argument is invalid, or differs between ranks.
    DeviceError
        If a rank's device fails, and no worker can take over.
    """
    log = CallLog()
    grid = _grid_among(a, b, c)
    state = state_of(grid)
    grid._last_report, agreement = None, state.network.agreement
    with agreement.together():
        alpha, beta = real_scalar("alpha", alpha), real_scalar("beta", beta)
        # An operand's inner axis is the one that is k.
        a_inner = 0 if is_transposed("trans_a", trans_a) else 1
        b_inner = 1 if is_transposed("trans_b", trans_b) else 0
        _check_matrices(grid, a, a_inner, b, b_inner, c)
        if depth is not None and (depth := operator.index(depth)) < 1:
            raise ValueError(f"depth must be at least 1, not {depth}")
    agreement.require_same(
        alpha=alpha + 0.0,  # -0.0 is 0.0
        beta=beta + 0.0,
        trans_a=bool(trans_a),
        trans_b=bool(trans_b),
        depth=depth,
        a=a._axes,
        b=b._axes,
        c=c and c._axes,
    )
    if c is None:
        beta, c = 0.0, _result_for(a, a_inner, b, b_inner)

    k = a.shape[a_inner] if alpha != 0 and min(c.shape) else 0
    if k == 0:
        rows, columns = c.local.shape
        reports = _multiply(state, 0.0, np.empty((rows, 0)), np.empty((0, columns)), beta, c.local)
    elif grid.shape == (1, 1) and depth is None:
        left, right = a.local if a_inner else a.local.T, b.local.T if b_inner else b.local
        reports = _multiply(state, alpha, left, right, beta, c.local)
    else:
        depth = min(k, depth or choose_depth(c, k))
        with agreement.together(), log.setting_up():
            operands = (
                Operand(state.network, a, a_inner, c, line=0),
                Operand(state.network, b, b_inner, c, line=1),
            )
            sizes = [depth * operand.width for operand in operands]
            buffers = state.buffers(sizes * min(_PAIRS, ceil_div(k, depth)))
        with agreement.deferring_interrupts():
            reports = _run_steps(state, alpha, operands, beta, c.local, k, depth, buffers)
    own, steps = log.report(), combine_reports(reports)
    setup_seconds = own.setup_seconds + steps.setup_seconds
    grid._last_report = replace(steps, seconds=own.seconds, setup_seconds=setup_seconds)
    return c


def choose_depth(c: DistributedMatrix, k: int) -> int:
    """Return a depth for equal steps that suits the devices, if the panels fit (collective)."""
    state = state_of(c.grid)
    room_bytes = int(_PANELS_SHARE_OF_MEMORY * state.memory_bytes)
    fitting = room_bytes // (_PAIRS * DOUBLE_BYTES * max(1, sum(c.local.shape)))
    deepest: int = state.network.comm.allreduce(max(1, fitting), MPI.MIN)
    steps = max(1, k // (GPU_DEPTH if state.any_gpu else CPU_DEPTH), ceil_div(k, deepest))
    return max(1, ceil_div(k, steps))


def _run_steps(
    state: RankState,
    alpha: float,
    operands: tuple[Operand, Operand],
    beta: float,
    c: Matrix,
    k: int,
    depth: int,
    buffers: Sequence[Matrix],
) -> list[Report]:
    agreement = state.network.agreement
    products: list[DgemmFuture] = []
    try:
        for step, span in enumerate(cuts(k, depth)):
            if step >= _PAIRS:
                with agreement.together():
                    products[step - _PAIRS].result()  # its buffers are about to be refilled
            first = 2 * (step % _PAIRS)
            left, right = gather_panels(*operands, span, buffers[first], buffers[first + 1])
            agreement.check()  # no rank multiplies a panel that another failed to fill
            with agreement.deferring():
                scale = 1.0 if step else beta
                products.append(state.engine.submit(alpha, left, right, scale, c, overwrite_c=True))
        with agreement.together():
            for product in products:
                product.result()
    finally:
        # Nothing writes to C once the call is over.
        wait([product for product in reversed(products) if not product.cancel()])
    return [product.report for product in products if product.report]


def _multiply(
    state: RankState, alpha: float, a: Matrix, b: Matrix, beta: float, c: Matrix
) -> list[Report]:
    """Compute a product that needs nothing from another rank."""
    with state.network.agreement.together():
        state.engine.dgemm(alpha, a, b, beta, c, overwrite_c=True)
    return [report] if (report := state.engine.last_report) else []


def _grid_among(*matrices: object) -> Grid:
    """Return any argument's grid, through which the ranks can agree that the others are wrong."""
    for matrix in matrices:
        if isinstance(matrix, DistributedMatrix):
            return matrix.grid
    raise TypeError("pdgemm multiplies DistributedMatrix objects; scatter makes one from an array")


def _check_matrices(
    grid: Grid,
    a: DistributedMatrix,
    a_inner: int,
    b: DistributedMatrix,
    b_inner: int,
    c: DistributedMatrix | None,
) -> None:
    for name, matrix in ({"a": a, "b": b} | ({} if c is None else {"c": c})).items():
        if not isinstance(matrix, DistributedMatrix):
            raise TypeError(f"{name} must be a DistributedMatrix, not {type(matrix).__name__}")
        if matrix.grid is not grid:
            raise ValueError(f"{name} lies on another Grid than a")
    left, right = (a.shape[1 - a_inner], a.shape[a_inner]), (b.shape[b_inner], b.shape[1 - b_inner])
    if left[1] != right[0]:
        raise ValueError(f"op(a) is {left} and op(b) is {right}: their inner sizes differ")
    if c is None:
        return
    if c.shape != (left[0], right[1]):
        raise ValueError(f"c is {c.shape}, but the product is {(left[0], right[1])}")
    if not c.local.flags.writeable:
        raise ValueError("c is updated in place, but its local array is read-only")
    if overlaps_itself(c.local):
        raise ValueError(f"with strides {c.local.strides}, c's local array overlaps itself")


def _result_for(
    a: DistributedMatrix, a_inner: int, b: DistributedMatrix, b_inner: int
) -> DistributedMatrix:
    """Make a C laid out like op(a)'s rows and op(b)'s columns, so neither is redistributed."""
    rows, columns = a._axes[1 - a_inner], b._axes[1 - b_inner]
    source = rows.source if a_inner else 0, 0 if b_inner else columns.source
    shape, block = (rows.length, columns.length), (rows.block, columns.block)
    return DistributedMatrix(a.grid, shape, block, source=source)
