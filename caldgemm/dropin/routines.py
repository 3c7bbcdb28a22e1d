"""This module turns a request for each routine of shim/routines.h into a job for the engine."""

from collections.abc import Callable
from typing import Any, NamedTuple

from caldgemm.arrays import Matrix
from caldgemm.dropin.request import CONJ_TRANS, LOWER, NO_TRANS, RIGHT, UNIT, Request
from caldgemm.execution.problem import Problem
from caldgemm.routines import cholesky, lu, triangular
from caldgemm.routines.call import Call


class Job(NamedTuple):
    pays: Callable[[Call], bool]  # whether the engine is expected to be faster; writes nothing
    run: Callable[[Call], int | None]  # returns LAPACK's info, if it can be other than 0
    product: Problem | None = None  # if the job is no more than this


def job_for(request: Request) -> Job | None:
    """Return the job, or None for a call that only the program's library can answer."""
    return _JOBS[request.routine.decode()](request)


def _gemm(request: Request) -> Job:
    x = request.arguments
    conjugates = x.trans_a == CONJ_TRANS, x.trans_b == CONJ_TRANS
    conjugates = conjugates if request.work.is_complex else (False, False)
    return _product(request, request.operand("a"), request.operand("b"), conjugates=conjugates)


def _syrk(request: Request) -> Job:
    a, triangle = request.operand("a"), "lower" if request.arguments.uplo == LOWER else "upper"
    return _product(request, a, a.T, triangle=triangle)


def _product(request: Request, a: Matrix, b: Matrix, **options: Any) -> Job:
    alpha, beta, c = request.scalar("alpha"), request.scalar("beta"), request.matrix("c")
    product = Problem.of(alpha, a, b, beta, c, **options)
    return Job(
        lambda call: call.pays_to_multiply(product), lambda call: call.multiply(product), product
    )


def _trsm(request: Request) -> Job:
    x, t, b = request.arguments, request.operand("a"), request.matrix("c")
    lower = _is_lower(request)
    if x.side == RIGHT:  # X T = B is T' X' = B'
        t, b, lower = t.T, b.T, not lower
    return _solve(b, lambda call: triangular.trsm(call, t, b, lower, x.diag == UNIT, x.alpha))


def _trtrs(request: Request) -> Job:
    t, b, unit = request.operand("a"), request.matrix("c"), request.arguments.diag == UNIT
    return _solve(b, lambda call: triangular.trtrs(call, t, b, _is_lower(request), unit))


def _potrf(request: Request) -> Job:
    a = _in_lower_triangle(request)
    return _factor(a, lambda call: cholesky.potrf(call, a))


def _potrs(request: Request) -> Job:
    factor, b = _in_lower_triangle(request), request.matrix("c")
    return _solve(b, lambda call: cholesky.potrs(call, factor, b))


def _posv(request: Request) -> Job:
    return _in_turn(_potrf(request), _potrs(request))


def _getrf(request: Request) -> Job:
    a = request.matrix("a")

    def run(call: Call) -> int:
        pivots, info = lu.getrf(call, a)
        request.integers("ipiv", len(pivots))[:] = pivots + 1
        return info

    return _factor(a, run)


def _getrs(request: Request) -> Job | None:
    a, b = request.matrix("a"), request.matrix("c")
    ipiv, transposed = request.integers("ipiv", len(a)), request.arguments.trans_a != NO_TRANS
    if b.size and not 1 <= ipiv.min() <= ipiv.max() <= len(a):
        return None
    return _solve(b, lambda call: lu.getrs(call, a, ipiv - 1, b, transposed))


def _gesv(request: Request) -> Job:
    a, b = request.matrix("a"), request.matrix("c")
    ipiv = request.integers("ipiv", len(a))
    return _in_turn(_getrf(request), _solve(b, lambda call: lu.getrs(call, a, ipiv - 1, b)))


def _in_turn(factor: Job, solve: Job) -> Job:
    return Job(
        lambda call: factor.pays(call) or solve.pays(call),
        lambda call: factor.run(call) or solve.run(call),
    )


def _factor(a: Matrix, run: Callable[[Call], int]) -> Job:
    return Job(lambda call: call.pays_to_factor(*a.shape), run)


def _solve(b: Matrix, run: Callable[[Call], int | None]) -> Job:
    return Job(lambda call: call.pays_to_solve(*b.shape), run)


def _is_lower(request: Request) -> bool:
    """Tell whether op(a) is lower triangular."""
    return bool((request.arguments.uplo == LOWER) == (request.arguments.trans_a == NO_TRANS))


def _in_lower_triangle(request: Request) -> Matrix:
    a = request.matrix("a")
    return a if request.arguments.uplo == LOWER else a.T


_JOBS: dict[str, Callable[[Request], Job | None]] = {
    "dgemm": _gemm,
    "zgemm": _gemm,
    "dsyrk": _syrk,
    "dtrsm": _trsm,
    "dtrtrs": _trtrs,
    "dpotrf": _potrf,
    "dpotrs": _potrs,
    "dposv": _posv,
    "dgetrf": _getrf,
    "dgetrs": _getrs,
    "dgesv": _gesv,
}
