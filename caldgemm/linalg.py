"""These are scipy.linalg's solvers, with their large float64 updates on the engine.

Each takes a call only if it is valid and expected to be faster. SciPy gets every other call as it
was given, so the errors for bad arguments are SciPy's own.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, TypeVar, cast

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import LinAlgError, LinAlgWarning

from caldgemm.api import default_engine
from caldgemm.arrays import INT32_MAX, Matrix, Triangle, is_window, may_overlap, runs_along_rows
from caldgemm.engine import Engine
from caldgemm.engine.kept_blocks import KEPT_BLOCKS
from caldgemm.errors import PartialResultError
from caldgemm.execution.problem import is_double
from caldgemm.routines import lapack, lu_panel, passes
from caldgemm.routines.call import Call, run
from caldgemm.routines.cholesky import potrf, potrs
from caldgemm.routines.lu import getrf, getrs
from caldgemm.routines.triangular import trtrs
from caldgemm.system.lifecycle import RUNTIME

__all__ = ["cholesky", "lu_factor", "solve", "solve_triangular"]

T = TypeVar("T")

_TRANSPOSES = {0: False, 1: True, 2: True, "N": False, "T": True, "C": True}
_OVERWRITE = 1  # unlike True, this is no other flag
_GENERAL = "gen", "general"
_SYMMETRIC = "sym", "symmetric", "her", "hermitian"
_DEFINITE = "pos", "positive definite"
_NOT_OURS = np.empty((0, 0))


class _LostError(PartialResultError):
    pass


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Solve a @ x = b for a triangular a, as scipy.linalg.solve_triangular does."""

    def routine(call: Call) -> Matrix:
        t, sides = _system(a, b)
        if not (
            sides.size
            and isinstance(trans, int | str)
            and trans in _TRANSPOSES
            and call.pays_to_solve(*sides.shape)
            and _are_finite(call, check_finite, t, sides)
        ):
            options = trans, lower, unit_diagonal, _may_overwrite(b, overwrite_b), check_finite
            flops = len(t) * sides.size
            return cast(Matrix, _with_scipy(call, flops, "solve_triangular", a, b, *options))
        x = _working(call, sides, overwrite_b and not may_overlap(t, sides), "K")
        t = t if is_window(t, INT32_MAX) else _working(call, t, False, "K")
        t, is_lower = (t.T, not lower) if _TRANSPOSES[trans] else (t, bool(lower))
        with _naming_losses("b", sides, x):
            if info := trtrs(call, t, x, is_lower, bool(unit_diagonal)):
                raise LinAlgError(f"singular matrix: resolution failed at diagonal {info - 1}")
        return x.reshape(np.shape(b))

    return _run(engine, routine)


def cholesky(
    a: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Return the Cholesky factor of a positive definite a, as scipy.linalg.cholesky does."""

    def routine(call: Call) -> Matrix:
        matrix = _square(a)
        if not (call.pays_to_factor(*matrix.shape) and _are_finite(call, check_finite, matrix)):
            options = lower, _may_overwrite(a, overwrite_a), check_finite
            return cast(Matrix, _with_scipy(call, len(matrix) ** 3 // 3, "cholesky", a, *options))
        result = _working(call, matrix, overwrite_a, "K", Triangle("lower" if lower else "upper"))
        factor = result if lower else result.T
        with _naming_losses("a", matrix, result):
            if info := potrf(call, factor):
                raise LinAlgError(f"{info}-th leading minor of the array is not positive definite")
        if result is matrix:
            passes.clear_upper(factor, call.cores)
        return result

    return _run(engine, routine)


def lu_factor(
    a: ArrayLike,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    engine: Engine | None = None,
) -> tuple[Matrix, NDArray[np.int32]]:
    """Return the LU factors of a and its pivots, as scipy.linalg.lu_factor does."""

    def routine(call: Call) -> tuple[tuple[Matrix, NDArray[np.int32]], int]:
        matrix = _matrix(a)
        if not (call.pays_to_factor(*matrix.shape) and _are_finite(call, check_finite, matrix)):
            options = _may_overwrite(a, overwrite_a), check_finite
            return _with_scipy(call, lu_panel.flops(*matrix.shape), "lu_factor", a, *options), 0
        factors = _working(call, matrix, overwrite_a, "F")
        with _naming_losses("a", matrix, factors):
            pivots, info = getrf(call, factors)
        return (factors, pivots.astype(np.int32)), info

    result, info = _run(engine, routine)
    if info:
        message = f"Diagonal number {info} is exactly zero. Singular matrix."
        warnings.warn(message, LinAlgWarning, stacklevel=2)
    return result


def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Solve a @ x = b for a square a, as scipy.linalg.solve does."""

    def routine(call: Call) -> tuple[Matrix, float]:
        matrix, sides = _system(a, b)
        if not (
            sides.size
            and assume_a in (None, *_GENERAL, *_SYMMETRIC, *_DEFINITE)
            and (call.pays_to_factor(*matrix.shape) or call.pays_to_solve(*sides.shape))
            and (assume_a is not None or _is_dense(matrix))
            and _are_finite(call, check_finite, matrix, sides)
        ):
            flops = lu_panel.flops(*matrix.shape) // (2 if assume_a in _DEFINITE else 1)
            flops += 2 * len(matrix) * sides.size
            overwrites = _may_overwrite(a, overwrite_a), _may_overwrite(b, overwrite_b)
            options = lower, *overwrites, check_finite
            # Before version 1.15, SciPy's default was "gen" and it refused None.
            named = {} if assume_a is None else {"assume_a": assume_a}
            x = _with_scipy(call, flops, "solve", a, b, *options, transposed=transposed, **named)
            return x, 1.0
        is_apart = not may_overlap(matrix, sides)
        x = _working(call, sides, overwrite_b and is_apart, "F")
        is_general = assume_a in (None, *_GENERAL)
        # A symmetric matrix is its own transpose, so either order of storage serves.
        flips = not is_general and runs_along_rows(matrix)
        factors = _working(call, matrix.T if flips else matrix, overwrite_a and is_apart, "F")
        if not is_general:
            passes.mirror_lower(factors if bool(lower) != flips else factors.T, call.cores)
        norm = passes.one_norm(factors.T if transposed else factors, call.cores)
        with _naming_losses("a", matrix, factors):
            divide = _factored(call, factors, assume_a in _DEFINITE, bool(transposed))
            inverse_norm = lapack.estimate_norm(len(factors), divide)
            with _naming_losses("b", sides, x):
                divide(x, False)
        condition = norm * inverse_norm
        return x.reshape(np.shape(b)), 1 / condition if condition > 0 else 0.0

    x, rcond = _run(engine, routine)
    if rcond < np.finfo(np.float64).eps:
        message = f"An ill-conditioned matrix detected: slice 0 has rcond = {rcond}."
        warnings.warn(message, LinAlgWarning, stacklevel=2)
    return x


def _factored(
    call: Call, a: Matrix, is_definite: bool, transposed: bool
) -> Callable[[Matrix, bool], None]:
    """Factor a in place, and return what divides by the system's matrix or by its transpose."""
    pivots, info = (None, potrf(call, a)) if is_definite else getrf(call, a)
    if info:
        raise LinAlgError("A singular matrix detected: slice(s) [0] are singular.")
    if pivots is None:
        return lambda x, _: potrs(call, a, x)
    return lambda x, by_transpose: getrs(call, a, pivots, x, by_transpose != transposed)


def _run(engine: Engine | None, routine: Callable[[Call], T]) -> T:
    if not isinstance(engine, Engine | None):
        raise TypeError(f"engine must be a caldgemm.Engine, not {engine!r}")
    return run(engine or default_engine(), routine)


def _with_scipy(call: Call, flops: int, name: str, *arguments: object, **named: object) -> Any:
    function = partial(getattr(scipy.linalg, name), *arguments, **named)
    try:
        return call.host.counted(flops, partial(RUNTIME.without_fork, function))
    finally:
        for array in arguments if any(one is _OVERWRITE for one in arguments) else ():
            KEPT_BLOCKS.note_write(array)


def _may_overwrite(a: ArrayLike, overwrite: bool) -> object:
    """Return the flag for SciPy, which would write to a read-only array too."""
    return _OVERWRITE if overwrite and np.asarray(a).flags.writeable else False


def _matrix(a: ArrayLike) -> Matrix:
    """Return a float64 matrix, or an empty one for anything else."""
    array = _NOT_OURS if np.ma.isMaskedArray(a) else np.asarray(a)
    return array if array.ndim == 2 and is_double(array) else _NOT_OURS


def _square(a: ArrayLike) -> Matrix:
    matrix = _matrix(a)
    return matrix if matrix.shape[0] == matrix.shape[1] else _NOT_OURS


def _system(a: ArrayLike, b: ArrayLike) -> tuple[Matrix, Matrix]:
    """Return a square float64 matrix and its right-hand sides as columns, or two empty ones."""
    matrix, sides = _square(a), _NOT_OURS if np.ma.isMaskedArray(b) else np.asarray(b)
    sides = sides[:, np.newaxis] if sides.ndim == 1 else sides
    fits = sides.ndim == 2 and len(sides) == len(matrix) and np.can_cast(sides.dtype, np.float64)
    return (matrix, sides) if fits else (_NOT_OURS, _NOT_OURS)


def _is_dense(matrix: Matrix) -> bool:
    """Say whether the matrix is neither triangular nor tridiagonal, which need no factoring."""
    if matrix[-1, 0] and matrix[0, -1]:
        return True
    widths = scipy.linalg.bandwidth(np.asarray(matrix, np.float64))
    return bool(min(widths) > 0 and max(widths) > 1)


def _are_finite(call: Call, check_finite: bool, *matrices: Matrix) -> bool:
    return not check_finite or all(passes.is_finite(matrix, call.cores) for matrix in matrices)


def _working(
    call: Call,
    matrix: Matrix,
    overwrite: bool,
    order: Literal["F", "K"],
    triangle: Triangle | None = None,
) -> Matrix:
    """Return the matrix itself if it may and can be overwritten, or else a copy of what is read."""
    fits = is_window(matrix, INT32_MAX) and (order == "K" or not runs_along_rows(matrix))
    if overwrite and fits and matrix.flags.writeable:
        return matrix
    copy = np.zeros(matrix.shape, order="C" if order == "K" and runs_along_rows(matrix) else "F")
    passes.copy(copy, matrix, call.cores, triangle)
    return copy


@contextmanager
def _naming_losses(name: str, given: Matrix, working: Matrix) -> Iterator[None]:
    """Restate a failed update's error, whose blocks of C mean nothing to the caller."""
    try:
        yield
    except LinAlgError:
        raise
    except Exception as error:
        cause = (error.__cause__ if isinstance(error, PartialResultError) else None) or error
        if not may_overlap(given, working):
            if isinstance(error, _LostError):
                raise
            raise cause from cause.__cause__
        name += " and b" if isinstance(error, _LostError) else ""
        whole = slice(0, given.shape[0]), slice(0, given.shape[1])
        message = f"{name} is partly overwritten, and cannot be recovered: {cause!r}"
        raise _LostError(message, damaged=[whole]) from cause
    finally:
        KEPT_BLOCKS.note_write(working)
