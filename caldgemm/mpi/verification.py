"""The quick check by a random vector, for matrices that no rank could hold."""

import secrets

import numpy as np
from mpi4py import MPI

from caldgemm.arrays import Matrix
from caldgemm.diagnostics.verification import ProjectionCheck, Verdict, project_rows
from caldgemm.mpi.grid import state_of
from caldgemm.mpi.matrix import DistributedMatrix

# An operand is a matrix, and whether it is transposed.
_Operand = tuple[DistributedMatrix, bool]


class DistributedCheck:
    """A collective `QuickCheck`, also made before the product. Only vectors are sent."""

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
        self._network = state_of(c.grid).network
        self._c: _Operand = c, False
        sizes = *c.shape, a.shape[not trans_a]
        seed = self._network.comm.bcast(secrets.randbits(64))
        self._check = ProjectionCheck(
            self._project, sizes, alpha, (a, trans_a), (b, trans_b), beta, self._c, seed
        )

    def check(self) -> Verdict:
        """Return rank 0's verdict everywhere: a sum over ranks may round differently on each."""
        verdict: Verdict = self._network.comm.bcast(self._check.check(self._c))
        return verdict

    def _project(self, operand: _Operand, vector: Matrix, weights: Matrix) -> Matrix:
        matrix, transposed = operand
        local, rows, columns = matrix.local, matrix.rows, matrix.columns
        if transposed:
            local, rows, columns = local.T, columns, rows
        with self._network.agreement.together():
            sums = np.zeros((2, matrix.shape[transposed]))
            sums[:, rows] = project_rows(local, vector[columns], weights[columns])
        # The ranks' norms add as squares, which stay in range once divided by the largest.
        largest = np.maximum(sums[1], np.finfo(np.float64).smallest_normal)
        self._network.comm.Allreduce(MPI.IN_PLACE, largest, MPI.MAX)
        with np.errstate(all="ignore"):
            sums[1] = (sums[1] / largest) ** 2
            self._network.comm.Allreduce(MPI.IN_PLACE, sums)
            sums[1] = largest * np.sqrt(sums[1])
        return sums
