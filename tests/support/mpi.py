"""Launching ranks, and running many cases in each launch, since a launch is slow."""

import importlib.metadata
import importlib.util
import shutil
import sys
import traceback
from pathlib import Path

from support import require, run_python

_OPEN_MPI_OPTIONS = (
    "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 "
    "--mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism none "
    "--mca oob_tcp_if_include lo"
)
# Ranks talk through shared memory alone, and a deadlock ends them all before the test times out.
_ENVIRONMENT = {"MPIEXEC_TIMEOUT": "100", "UCX_TLS": "self,sm", "OPENBLAS_NUM_THREADS": "1"}
# A launcher that surveys OpenCL itself passes on only the first entry of OCL_ICD_FILENAMES.
_ENVIRONMENT["HWLOC_COMPONENTS"] = "-opencl"


def launcher(ranks):
    require(importlib.util.find_spec("mpi4py"), "mpi4py")
    own = Path(sys.executable).with_name("mpiexec.hydra")
    if own.exists() and any(importlib.metadata.distributions(name="mpich")):
        return [str(own), "-launcher", "fork", "-hosts", "127.0.0.1", "-n", str(ranks)]
    if info := shutil.which("ompi_info"):
        system = shutil.which("mpiexec.openmpi") or Path(info).with_name("mpiexec")
        return [str(system), *_OPEN_MPI_OPTIONS.split(), "-n", str(ranks)]
    return require(False, "mpiexec", "openmpi-bin")


def run_ranks(ranks, code, env=None, check=True):
    return run_python(code, launcher=launcher(ranks), env=_ENVIRONMENT | (env or {}), check=check)


def run_cases(shape, *modules):
    """Run every `case_` function of these modules on a grid of ranks. Returns their names."""
    code = f"import support.mpi; support.mpi.run_cases_on_this_rank({shape}, {modules})"
    return run_ranks(shape[0] * shape[1], code).stdout.split()


def run_cases_on_this_rank(shape, modules):
    from mpi4py import MPI

    from caldgemm import Config
    from caldgemm.mpi import Grid

    try:
        grid = Grid(shape, config=Config(devices="none"))
        for module in map(importlib.import_module, modules):
            for name in [name for name in vars(module) if name.startswith("case_")]:
                getattr(module, name)(grid)
                if MPI.COMM_WORLD.rank == 0:
                    print(name, flush=True)
        grid.close()
    except BaseException:
        traceback.print_exc()
        MPI.COMM_WORLD.Abort(1)  # or the other ranks would wait for this one
