"""Gaussian-process regression. This is plain SciPy.

caldgemm run --stats -- python examples/gaussian_process.py 16000
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from sample_data import PARTS, uniform
from scipy.linalg import cholesky, solve_triangular
from scipy.spatial.distance import cdist

NOISE = 0.1


def kernel(points, others):
    """Return the covariances, which all cores compute."""
    matrix = np.empty((len(points), len(others)))

    def fill(rows, their_points):
        cdist(their_points, others, "sqeuclidean", out=rows)
        rows *= -8
        np.exp(rows, out=rows)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, np.array_split(matrix, PARTS), np.array_split(points, PARTS)))
    return matrix


def truth(points):
    return np.sin(6 * points).sum(axis=1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("observations", type=int)
count = parser.parse_args().observations

seen, unseen = uniform(count, 3), uniform(count // 2, 3, seed=1)
observed = truth(seen) + NOISE * np.random.default_rng(2).standard_normal(count)
covariance = kernel(seen, seen)
covariance[np.diag_indices(count)] += NOISE**2

factor = cholesky(covariance, lower=True)
whitened = solve_triangular(factor, kernel(unseen, seen).T, lower=True)
mean = solve_triangular(factor, observed, lower=True, check_finite=False) @ whitened
deviation = np.sqrt(1 - np.einsum("ij,ij->j", whitened, whitened))

print("root-mean-square error of the mean:", np.sqrt(np.mean((mean - truth(unseen)) ** 2)))
print("mean standard deviation:", deviation.mean())
