"""The quick check by a random vector, for matrices that no rank could hold."""

import numpy as np
from mpi4py import MPI

from caldgemm.mpi.grid import member_of
from caldgemm.mpi.matrix import DistributedMatrix
from caldgemm.verification import _DEVIATIONS, EPSILON, Verdict, _excess, _project
from caldgemm.views import Matrix


class DistributedCheck:
    """Collective. As `QuickCheck`, and like it made before the product. Only vectors travel."""

    def __init__(
        self,
        alpha: float,
        a: DistributedMatrix,
        b: DistributedMatrix,
        beta: float,
        c: DistributedMatrix,
        trans_a: bool = False,
        trans_b: bool = False,
    ) -> None:
        self._network = network = member_of(c.grid).network
        self._c = c
        (m, n), k = c.shape, a.shape[not trans_a]
        random = np.random.default_rng(network.comm.bcast(np.random.SeedSequence().entropy))
        self._x = x = random.uniform(0.5, 1.0, n) * random.choice((-1.0, 1.0), n)
        self._roundings = k + n + 2
        self._sums = np.zeros((2, m))  # what C x should become, and the variance of its terms
        if alpha != 0:
            b_x, b_squares = self._project(b, x, x**2, trans_b)
            self._sums += self._project(a, b_x, b_squares + b_x**2, trans_a) * _powers(alpha)
        if beta != 0:
            self._sums += self._project(c, x, x**2) * _powers(beta)

    def check(self) -> Verdict:
        """Rank 0's verdict, on every rank: a sum over ranks may round differently on each."""
        expected, variance = self._sums
        found, squares = self._project(self._c, self._x, self._x**2)
        bound = _DEVIATIONS * EPSILON * np.sqrt(self._roundings * (variance + squares))
        excess = _excess(found, expected, bound)
        wrong, worst = int(np.count_nonzero(excess > 1)), float(excess.max(initial=0.0))
        where = (int(np.argmax(excess)), -1) if wrong else None
        verdict: Verdict = self._network.comm.bcast(Verdict(wrong, len(excess), worst, where))
        return verdict

    def _project(
        self, matrix: DistributedMatrix, vector: Matrix, weights: Matrix, transposed: bool = False
    ) -> Matrix:
        """op(matrix) @ vector and op(matrix)² @ weights, as the rows of one array."""
        local, rows, columns = matrix.local, matrix.rows, matrix.columns
        if transposed:
            local, rows, columns = local.T, columns, rows
        with self._network.agreement.together():
            sums = np.zeros((2, matrix.shape[transposed]))
            sums[:, rows] = _project(local, vector[columns], weights[columns])
        self._network.comm.Allreduce(MPI.IN_PLACE, sums)
        return sums


def _powers(factor: float) -> Matrix:
    return np.array([[factor], [factor * factor]])
