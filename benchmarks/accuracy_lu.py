"""An LU as a user would write it on `dgemm`, whose residual adds up the errors of its updates."""

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

import caldgemm
from caldgemm.arrays import Matrix

_RIGHT_SIDES = 32


def lu_residual(engine: caldgemm.Engine, order: int) -> float:
    """Solve HPL's problem, and return its residual's root mean square over many right sides."""
    rng = np.random.default_rng(order)
    a, b = rng.random((order, order)).T - 0.5, rng.random((order, _RIGHT_SIDES)) - 0.5
    lu = a.copy(order="F")
    pivots = _factor(engine, lu, leaf=order // 16)
    x = scipy.linalg.lu_solve((lu, pivots), b, check_finite=False)
    scale = np.linalg.norm(a, np.inf) * abs(x).max(axis=0) + abs(b).max(axis=0)
    residuals = abs(a @ x - b).max(axis=0) / (2.0**-53 * order * scale)
    return float(np.sqrt(np.mean(residuals**2)))


def _factor(engine: caldgemm.Engine, panel: Matrix, leaf: int) -> NDArray[np.int32]:
    """Factor a tall panel in place by halves, and return LAPACK's pivots."""
    if panel.shape[1] <= leaf:
        panel[:], pivots = scipy.linalg.lu_factor(panel, check_finite=False)
        return np.asarray(pivots)
    half = panel.shape[1] // 2
    left, right = panel[:, :half], panel[:, half:]
    first = _factor(engine, left, leaf)
    right[:] = scipy.linalg.lapack.dlaswp(right, first)
    right[:half] = scipy.linalg.blas.dtrsm(1.0, left[:half], right[:half], lower=True, diag=True)
    engine.dgemm(-1.0, left[half:], right[:half], 1.0, right[half:], overwrite_c=True)
    second = _factor(engine, right[half:], leaf)
    left[half:] = scipy.linalg.lapack.dlaswp(left[half:], second)
    return np.concatenate([first, second + half])
