"""This module finds the process's cores, of which OpenMP may leave the main thread only one.

The drop-in BLAS runs this file by its path before NumPy counts the cores, so it imports neither
NumPy nor caldgemm.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_UNBOUND = "", "false", "none", "disabled"


def process_cores() -> set[int]:
    """Return the main thread's cores, and all that OpenMP binds the program's threads to."""
    cores = set(os.sched_getaffinity(os.getpid()))
    if any(os.getenv(name, "").lower() not in _UNBOUND for name in _BINDING_VARIABLES):
        cores.update(_gnu_places())
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):  # it has ended
                cores.update(os.sched_getaffinity(int(thread.name)))
    return cores


def _gnu_places() -> Iterator[int]:
    """Yield the cores of GNU OpenMP's places. It binds as it loads, before it has any threads."""
    from threadpoolctl import ThreadpoolController

    # LLVM's and Intel's runtimes would bind the thread that asked them.
    for library in ThreadpoolController().select(prefix="libgomp").lib_controllers:
        openmp = library.dynlib
        with suppress(AttributeError):  # OpenMP 4.5 added these
            for place in range(openmp.omp_get_num_places()):
                cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, cores)
                yield from cores
