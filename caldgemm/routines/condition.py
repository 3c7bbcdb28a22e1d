"""Whether a system is too ill-conditioned to trust, which one solve most often rules out."""

import math
from collections.abc import Callable

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.routines import lapack

LEAST_RCOND = float(np.finfo(np.float64).eps)  # SciPy warns below this
# A normal vector's part along any one direction is below a tenth with a probability under 0.08. For
# all these vectors at once, that is 3e-18.
PROBES, _LEAST_PART = 16, 0.1


def reciprocal_condition(
    order: int, norm: float, divide: Callable[[Matrix, bool], object]
) -> float:
    """Return LAPACK's estimate in the 1-norm, or a lower bound if that is above `LEAST_RCOND`.

    `divide(x, transposed)` sets x = inverse(A) x, or does so with A's transpose.
    """
    if not math.isfinite(norm):
        return 0.0
    divide(probes := np.random.default_rng(0).standard_normal((order, PROBES)), False)
    with np.errstate(all="ignore"):  # scaled first, so that no square underflows
        stretch = float(np.linalg.norm(norm * probes, axis=0).max())
    condition = math.sqrt(order) * stretch / _LEAST_PART
    if not 0 < condition * LEAST_RCOND < 1:
        condition = norm * lapack.estimate_norm(order, divide)
    return 1 / condition if condition > 0 else 0.0


def warning_for(rcond: float) -> str | None:
    is_ill = rcond < LEAST_RCOND
    return f"An ill-conditioned matrix detected: slice 0 has rcond = {rcond}." if is_ill else None
