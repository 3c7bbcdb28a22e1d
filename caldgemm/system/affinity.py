"""The process's cores, of which OpenMP may leave the main thread only one.

The drop-in BLAS runs this file by its path before NumPy counts the cores, so it imports neither
NumPy nor caldgemm.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_UNBOUND = "", "false", "none", "disabled"
_SET_BY_THREADPOOLCTL = "KMP_DUPLICATE_LIB_OK"  # lets two OpenMP runtimes clash unnoticed


def process_cores() -> set[int]:
    """Return the main thread's cores, and all that OpenMP binds the program's threads to."""
    cores = set(os.sched_getaffinity(os.getpid()))
    if any(os.getenv(name, "").lower() not in _UNBOUND for name in _BINDING_VARIABLES):
        cores.update(_gnu_places())
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):  # it has ended
                cores.update(os.sched_getaffinity(int(thread.name)))
    return cores


def threaded_libraries(**selection: str) -> list[Any]:
    """Return threadpoolctl's controllers of the loaded BLAS or OpenMP libraries."""
    was_set = _SET_BY_THREADPOOLCTL in os.environ
    try:
        from threadpoolctl import ThreadpoolController
    finally:
        if not was_set:
            os.environ.pop(_SET_BY_THREADPOOLCTL, None)
    return list(ThreadpoolController().select(**selection).lib_controllers)


def _gnu_places() -> Iterator[int]:
    """Yield the cores of GNU OpenMP's places. It binds as it loads, before it has any threads."""
    # LLVM's and Intel's runtimes would bind the thread that asked them.
    for library in threaded_libraries(prefix="libgomp"):
        openmp = library.dynlib
        with suppress(AttributeError):  # OpenMP 4.5 added these
            for place in range(openmp.omp_get_num_places()):
                cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, cores)
                yield from cores
