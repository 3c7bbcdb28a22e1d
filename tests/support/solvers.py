"""Matrices for the solvers' tests."""

import numpy as np


def random(rows, columns):
    return np.random.default_rng([rows, columns]).standard_normal((rows, columns))


def definite(order):
    root = random(order, 2 * order)
    return root @ root.T / order


def device_flops(engine):
    return sum(worker.flops for worker in engine.last_report.workers if worker.kind != "blas")
