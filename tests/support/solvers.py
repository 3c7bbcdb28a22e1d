"""Matrices, references and measures for the solvers' tests."""

from functools import partial

import numpy as np
import scipy.linalg

from caldgemm import linalg


def random(rows, columns):
    return np.random.default_rng([rows, columns]).standard_normal((rows, columns))


def definite(order):
    root = random(order, 2 * order)
    return root @ root.T / order


def device_flops(engine):
    return sum(worker.flops for worker in engine.last_report.workers if worker.kind != "blas")


def reference(name):
    return getattr(np.linalg if name == "slogdet" else scipy.linalg, name)


def arrays_of(result):
    return [np.asarray(part) for part in (result if isinstance(result, tuple) else [result])]


def backward_errors(general, positive, engine=None):
    """Return each function's normwise backward error in eps: ours on an engine, or LAPACK's."""

    def call(name, *arguments):
        return (partial(getattr(linalg, name), engine=engine) if engine else reference(name))(
            *arguments
        )

    def error(left, right, product, scale=None):
        # Split so that the large part of the product is exact, and the rest rounds negligibly.
        high, high_right = _leading_bits(left), _leading_bits(right.T).T
        residual = (
            (high @ high_right - product) + high @ (right - high_right) + (left - high) @ right
        )
        scale = scale or norm(left) * norm(right)
        return norm(residual) / scale / np.finfo(np.float64).eps

    norm, order = np.linalg.norm, len(general)
    b, identity, rows = random(order, 16), np.eye(order), np.arange(order)
    packed, pivots = factors = call("lu_factor", general)
    for row, pivot in enumerate(pivots):
        rows[[row, pivot]] = rows[[pivot, row]]
    upper = call("cholesky", positive)
    return {
        "lu_factor": error(
            np.tril(packed, -1) + identity, np.triu(packed), general[rows], norm(general)
        ),
        "lu_solve": error(general, call("lu_solve", factors, b), b),
        "solve": error(general, call("solve", general, b), b),
        "inv": error(call("inv", general), general, identity),
        "cholesky": error(upper.T, upper, positive, norm(positive)),
        "cho_solve": error(positive, call("cho_solve", (upper, False), b), b),
        "solve_triangular": error(upper, call("solve_triangular", upper, b), b),
        "solve definite": error(positive, call("solve", positive, b), b),
        "inv definite": error(call("inv", positive), positive, identity),
    }


def _leading_bits(a):
    """Round each row to 20 bits of its largest element, so that 8192 products add up exactly."""
    unit = np.ldexp(1.0, np.frexp(np.abs(a).max(axis=1, keepdims=True))[1] - 20)
    return np.round(a / unit) * unit
