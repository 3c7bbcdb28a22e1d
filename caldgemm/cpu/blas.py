"""This module calls CPU BLAS in place on windows, without the GIL, and limits its threads."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from caldgemm.arrays import Matrix, row_pitch, runs_along_rows
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock


def gemm(alpha: float, a: Matrix, b: Matrix, beta: float, c: Matrix) -> None:
    """Set c = alpha * a @ b + beta * c, for windows whose sizes and pitches fit 32 bits."""
    if alpha == 1 and beta == 0 and not np.may_share_memory(c, a) and not np.may_share_memory(c, b):
        # This uses NumPy's BLAS: SciPy's has other threads, which compete while NumPy's spin.
        with np.errstate(all="ignore"):
            np.matmul(a, b, out=c)
        return
    if not runs_along_rows(c):
        a, b, c = b.T, a.T, c.T
    # BLAS is column-major, so it is given C' = B' A'.
    (rows, columns), depth = c.shape, a.shape[1]
    (a_flag, a_pitch), (b_flag, b_pitch) = _orientation(a), _orientation(b)
    sizes = map(_by_reference, (columns, rows, depth))
    _scipy_dgemm()(
        b_flag,
        a_flag,
        *sizes,
        ctypes.byref(ctypes.c_double(alpha)),
        b.ctypes.data,
        _by_reference(b_pitch),
        a.ctypes.data,
        _by_reference(a_pitch),
        ctypes.byref(ctypes.c_double(beta)),
        c.ctypes.data,
        _by_reference(row_pitch(c)),
    )


def _orientation(matrix: Matrix) -> tuple[bytes, int | None]:
    return (b"N", row_pitch(matrix)) if runs_along_rows(matrix) else (b"T", row_pitch(matrix.T))


def _by_reference(value: int | None) -> Any:
    # ctypes would wrap silently, and BLAS answers a bad argument by printing and doing nothing.
    if value is None or not 0 < value < 2**31:
        raise ValueError(f"BLAS cannot take the size or pitch {value}")
    return ctypes.byref(ctypes.c_int(value))


@functools.cache
def _scipy_dgemm() -> Callable[..., None]:
    """Return SciPy's C dgemm, since its Python wrapper holds the GIL and copies windows."""
    from scipy.linalg import cython_blas

    capsule = vars(cython_blas)["__pyx_capi__"]["dgemm"]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(address)


class _ThreadLimit:
    """This is BLAS's process-wide limit. The first overlapping call sets it, the last restores."""

    def __init__(self) -> None:
        self._lock = SignalSafeLock()
        self._users: set[object] = set()
        self._originals: list[int] | None = None  # while a limit of ours is in force
        self._known_libraries: list[Any] | None = None
        RUNTIME.register(self)

    def current(self) -> int:
        """Return the program's own limit, whatever a running call has set for the moment."""
        with self._lock:
            return max(self._originals or self._counts(), default=1)

    def call_with(self, threads: int, function: Callable[[], object]) -> None:
        # This uses no context manager and no counter, since Ctrl-C could leave either half done.
        user = object()
        try:
            with self._lock:
                self._users.add(user)
                counts = self._counts() if len(self._users) == 1 else []
                if counts and threads != max(counts):
                    self._originals = self._originals or counts
                    self._set([threads] * len(counts))
            function()
        finally:
            try:
                self._leave(user)
            finally:
                self._leave(user)  # does nothing, unless Ctrl-C cut the first one short

    def _leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            self._restore()

    def _libraries(self) -> list[Any]:
        if self._known_libraries is None:
            from threadpoolctl import ThreadpoolController

            _scipy_dgemm()  # the controller sees only the libraries that are loaded
            self._known_libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        return self._known_libraries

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
