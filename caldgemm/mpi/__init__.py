"""PDGEMM on matrices in ScaLAPACK's layout. Importing the package starts MPI."""

try:
    import mpi4py.MPI  # noqa: F401
except (ImportError, RuntimeError) as error:  # the latter when it finds no MPI library
    raise ImportError(
        "caldgemm.mpi needs mpi4py and an MPI library: pip install 'caldgemm[mpi]', "
        f"and `pip install mpich` if the system has no MPI ({error})"
    ) from error

from caldgemm.mpi.grid import Grid
from caldgemm.mpi.matrix import DistributedMatrix, gather, scatter
from caldgemm.mpi.summa import pdgemm

__all__ = ["DistributedMatrix", "Grid", "gather", "pdgemm", "scatter"]
