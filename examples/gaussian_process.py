"""Gaussian-process regression, timed with caldgemm.linalg and with scipy.linalg.

python examples/gaussian_process.py 16000
"""

import argparse
import time

import numpy as np
import scipy.linalg
from sample_data import uniform
from scipy.spatial.distance import cdist

import caldgemm.linalg

NOISE = 0.1


def kernel(points, others):
    return np.exp(-8 * cdist(points, others, "sqeuclidean"))


def truth(points):
    return np.sin(6 * points).sum(axis=1)


def predict(linalg, covariance, cross_covariance, observed):
    """Return the posterior's mean and standard deviation."""
    factor = linalg.cholesky(covariance, lower=True)
    whitened = linalg.solve_triangular(factor, cross_covariance, lower=True)
    mean = linalg.solve_triangular(factor, observed, lower=True) @ whitened
    return mean, np.sqrt(1 - np.einsum("ij,ij->j", whitened, whitened))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("observations", type=int)
count = parser.parse_args().observations

seen, unseen = uniform(count, 3), uniform(count // 2, 3, seed=1)
observed = truth(seen) + NOISE * np.random.default_rng(2).standard_normal(count)
covariance, cross_covariance = kernel(seen, seen), kernel(seen, unseen)
covariance[np.diag_indices(count)] += NOISE**2

for linalg in caldgemm.linalg, scipy.linalg:
    start = time.perf_counter()
    mean, deviation = predict(linalg, covariance, cross_covariance, observed)
    seconds = time.perf_counter() - start
    error = np.sqrt(np.mean((mean - truth(unseen)) ** 2))
    print(f"{linalg.__name__}: error {error:.6f}, expected {deviation.mean():.6f}, {seconds:.2f} s")
