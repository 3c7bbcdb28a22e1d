"""CPU BLAS, called in place on windows without the GIL, and the limit on its threads."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from caldgemm.arrays import Matrix, Triangle, Uplo, merge, row_pitch, runs_along_rows
from caldgemm.system import topology
from caldgemm.system.affinity import threaded_libraries
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock

T = TypeVar("T")

# A routine's names in NumPy 2's wheels, in NumPy 1's, in MKL, and everywhere else.
_SYMBOLS = "scipy_cblas_{}64_", "cblas_{}64_", "cblas_{}_64", "cblas_{}"
_ROW_MAJOR, _NO_TRANS, _TRANS = 101, 111, 112
_UPLO = {"upper": 121, "lower": 122}


def gemm(alpha: complex, a: Matrix, b: Matrix, beta: complex, c: Matrix) -> None:
    """Set c = alpha * a @ b + beta * c, for windows of one type whose sizes fit 32 bits.

    NumPy multiplies stacks of such windows.
    """
    is_plain, is_stack = alpha == 1 and beta == 0, c.ndim > 2
    if is_plain and (is_stack or not (np.may_share_memory(c, a) or np.may_share_memory(c, b))):
        with np.errstate(all="ignore"):
            np.matmul(a, b, out=c)
        return
    if is_stack or (routine := _numpy_routine("zgemm" if c.dtype.kind == "c" else "dgemm")) is None:
        with np.errstate(all="ignore"):
            merge(c, alpha * (a @ b), beta)
        return
    if not runs_along_rows(c):
        a, b, c = b.T, a.T, c.T
    routine(
        *(_ROW_MAJOR, _flag(a), _flag(b), *map(_size, (*c.shape, a.shape[1]))),
        *(_scalar(alpha, c), *_window(a), *_window(b), _scalar(beta, c), *_window(c)),
    )


def syrk(alpha: float, a: Matrix, beta: float, c: Matrix, uplo: Uplo) -> None:
    """Set one triangle of c = alpha * a @ a.T + beta * c, for real windows as `gemm` takes them."""
    triangle = Triangle(uplo)
    if (routine := _numpy_routine("dsyrk")) is None:
        with np.errstate(all="ignore"):
            merge(c, alpha * (a @ a.T), beta, triangle)
        return
    stored = triangle if runs_along_rows(c) else triangle.transposed()
    routine(
        *(_ROW_MAJOR, _UPLO[stored.uplo], _flag(a), *map(_size, a.shape)),
        *(_scalar(alpha, c), *_window(a), _scalar(beta, c), *_window(c)),
    )


def _flag(matrix: Matrix) -> int:
    return _NO_TRANS if runs_along_rows(matrix) else _TRANS


def _window(matrix: Matrix) -> tuple[ctypes.c_void_p, ctypes.c_ssize_t]:
    pitch = row_pitch(matrix if runs_along_rows(matrix) else matrix.T, matrix.dtype.type)
    return ctypes.c_void_p(matrix.ctypes.data), _size(pitch)


def _scalar(value: complex, c: Matrix) -> object:
    """Return a scalar of c's type. CBLAS takes a complex one by its address."""
    if c.dtype.kind == "c":
        return (ctypes.c_double * 2)(value.real, value.imag)
    return ctypes.c_double(value.real)


def _size(value: int | None) -> ctypes.c_ssize_t:
    """Return a size at a register's width, which a BLAS with either kind of integer can read."""
    # BLAS answers a bad argument by printing and doing nothing.
    if value is None or not 0 < value < 2**31:
        raise ValueError(f"BLAS cannot take the size or pitch {value}")
    return ctypes.c_ssize_t(value)


@functools.cache
def _numpy_routine(name: str) -> Callable[..., object] | None:
    """Return a routine of NumPy's BLAS. SciPy's would load a second BLAS, with its own threads."""
    package = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
    library = ctypes.CDLL(sys.modules[f"{package}._multiarray_umath"].__file__)
    symbols = (symbol.format(name) for symbol in _SYMBOLS)
    return next((library[symbol] for symbol in symbols if hasattr(library, symbol)), None)


def _limits_each_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"


def _limit_of_this_thread(library: Any) -> int:
    cores = os.sched_getaffinity(0)
    count = int(library.num_threads)
    # LLVM's and Intel's OpenMP give all the process's cores to a thread that first calls them.
    if not os.sched_getaffinity(0) <= cores:
        topology.bind_thread(cores)
    return count


def _limit_this_thread(library: Any, threads: int) -> int:
    """Set the calling thread's own limit, and return the value that restores it."""
    if library.internal_api == "mkl":  # 0 stands for the process's limit
        return int(library.dynlib.MKL_Set_Num_Threads_Local(threads))
    before = int(library.num_threads)
    library.set_num_threads(threads)
    return before


class _ThreadLimit:
    """BLAS's limit on its threads.

    MKL and OpenMP keep one for each calling thread. Any other is process-wide, so the first of
    overlapping calls sets it and the last restores it. A fork waits for both: setting the limit
    restarts the threads that OpenBLAS stops for a fork, and the child would wait for them for ever.
    """

    def __init__(self) -> None:
        self._lock = SignalSafeLock()
        self._users: set[object] = set()
        self._originals: list[int] | None = None  # while a process-wide limit of ours is in force
        self._known_libraries: list[Any] | None = None
        RUNTIME.register(self)

    def current(self) -> int:
        """Return the program's own limit, whatever another thread's call has set for the moment."""
        with self._lock:
            own = map(_limit_of_this_thread, self._libraries(per_thread=True))
            return max([*own, *(self._originals or self._counts())], default=1)

    def call_with(self, threads: int, function: Callable[..., T], *arguments: object) -> T:
        """Call a function that multiplies on this very thread, under a limit."""
        # No context manager and no counter, since Ctrl-C could leave either half done.
        user = object()
        own: list[tuple[Any, int]] = []
        try:
            RUNTIME.without_fork(self._enter, user, threads)
            for library in self._libraries(per_thread=True):
                if (count := _limit_of_this_thread(library)) != threads:
                    own.append((library, count))  # in case Ctrl-C loses the next line's result
                    own[-1] = library, _limit_this_thread(library, threads)
            return function(*arguments)
        finally:
            try:
                RUNTIME.without_fork(self._leave, user, own)
            finally:  # changes nothing, unless Ctrl-C cut the first one short
                RUNTIME.without_fork(self._leave, user, own)

    def _enter(self, user: object, threads: int) -> None:
        with self._lock:
            self._users.add(user)
            counts = self._counts() if len(self._users) == 1 else []
            if counts and threads != max(counts):
                self._originals = self._originals or counts
                self._set([threads] * len(counts))

    def _leave(self, user: object, own: list[tuple[Any, int]]) -> None:
        for library, before in reversed(own):
            _limit_this_thread(library, before)
        with self._lock:
            self._users.discard(user)
            self._restore()

    def _libraries(self, per_thread: bool = False) -> list[Any]:
        if self._known_libraries is None:
            self._known_libraries = threaded_libraries(user_api="blas")
        return [one for one in self._known_libraries if _limits_each_thread(one) == per_thread]

    def _counts(self) -> list[int]:
        return [int(library.num_threads) for library in self._libraries()]

    def _set(self, counts: list[int]) -> None:
        for library, count in zip(self._libraries(), counts, strict=True):
            # Since threadpoolctl 3.8, OpenBLAS's public setter ignores all threads but the first to
            # call it, and takes a lock that Ctrl-C can leave held on Python 3.14.
            getattr(library, "_real_set_num_threads", library.set_num_threads)(count)

    def _restore(self) -> None:
        if not self._users and self._originals is not None:
            self._set(self._originals)
            self._originals = None

    def after_fork(self) -> None:
        self._lock = SignalSafeLock()
        self._users.clear()
        self._restore()

    def before_exit(self) -> None:
        pass


BLAS_THREADS = _ThreadLimit()
