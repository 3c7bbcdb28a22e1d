"""The engine's job for each routine of shim/routines.h."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.dropin.request import CONJ_TRANS, LOWER, NO_TRANS, RIGHT, UNIT, Request
from caldgemm.errors import PartialResultError
from caldgemm.execution.problem import Problem
from caldgemm.routines import passes
from caldgemm.routines.arguments import Argument
from caldgemm.routines.call import Call
from caldgemm.routines.factors import LU, Cholesky, Factors, Triangular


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
    return _solve(Triangular(t, lower, x.diag == UNIT, x.alpha), b)


def _trtrs(request: Request) -> Job | None:
    t, unit = request.operand("a"), request.arguments.diag == UNIT
    job = _solve(Triangular(t, _is_lower(request), unit), request.matrix("c"))
    return job if unit else _unless_singular(t, job)


def _posv(request: Request) -> Job:
    return _solve(Cholesky(_in_place("a", _in_lower_triangle(request))), request.matrix("c"))


def _potrs(request: Request) -> Job:
    return _solve(Cholesky.given(_in_lower_triangle(request)), request.matrix("c"))


def _potri(request: Request) -> Job | None:
    factor = _in_lower_triangle(request)
    job = Job(
        lambda call: call.pays_to_solve(Triangular(factor, lower=True), len(factor)),
        lambda call: call.invert_definite(factor, factor),
    )
    return _unless_singular(factor, job)


def _gesv(request: Request) -> Job:
    lu = LU(_in_place("a", request.matrix("a")))
    job = _solve(lu, request.matrix("c"))

    def run(call: Call) -> int | None:
        info = job.run(call)
        request.integers("ipiv", len(lu.pivots))[:] = lu.pivots + 1
        return info

    return job._replace(run=run)


def _getrs(request: Request) -> Job | None:
    transposed = request.arguments.trans_a != NO_TRANS
    return _solve(lu, request.matrix("c"), transposed) if (lu := _given_lu(request)) else None


def _getri(request: Request) -> Job | None:
    a = request.matrix("a")
    if (lu := _given_lu(request)) is None:
        return None

    def run(call: Call) -> None:
        inverse = np.empty(a.shape, order="F")  # since the factors are read until the end
        call.solve(lu, Argument("inverse", None, inverse.T), transposed=True)  # X A = I
        try:
            passes.copy(a, inverse, call.cores)
        except Exception as error:
            raise PartialResultError(f"a is partly overwritten: {error!r}") from error

    return _unless_singular(a, Job(lambda call: call.pays_to_solve(lu, len(a)), run))


def _solve(factors: Factors, b: Matrix, transposed: bool = False) -> Job:
    def run(call: Call) -> int:
        call.solve(factors, _in_place("b", b) if b.size else None, transposed)
        return factors.info

    return Job(lambda call: call.pays_to_solve(factors, b.shape[1]), run)


def _unless_singular(triangle: Matrix, job: Job) -> Job | None:
    """Leave a zero on this diagonal to the program's library, which reports it at once."""
    return job if triangle.diagonal().all() else None


def _in_place(name: str, matrix: Matrix) -> Argument:
    return Argument(name, matrix, matrix)


def _given_lu(request: Request) -> LU | None:
    """Return the program's factors, or None if a pivot is not one of their rows."""
    a = request.matrix("a")
    pivots = request.integers("ipiv", len(a)) - 1
    return LU.given(a, pivots) if ((pivots >= 0) & (pivots < len(a))).all() else None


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
    "dpotrf": _posv,  # with no right-hand sides
    "dpotrs": _potrs,
    "dpotri": _potri,
    "dposv": _posv,
    "dgetrf": _gesv,  # likewise
    "dgetrs": _getrs,
    "dgetri": _getri,
    "dgesv": _gesv,
}
