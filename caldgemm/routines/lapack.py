"""LAPACK in place on windows, without the GIL.

It takes the library that NumPy uses, as cpu/blas.py does, so that there is only one pool of
threads. A symbol that is found through a library's handle is never the drop-in's.
"""

import ctypes
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caldgemm.arrays import INT32_MAX, Matrix, is_window, row_pitch
from caldgemm.errors import CaldgemmError

# Row i was swapped with row pivots[i], counting from 0.
Pivots = NDArray[np.signedinteger[Any]]

# SciPy's is for a NumPy that was built without LAPACK.
_LINKED_MODULES = "numpy.linalg._umath_linalg", "scipy.linalg.cython_lapack"
_NAME_FORMS = {
    np.int64: ("scipy_{}_64_", "{}_64_", "{}_64", "{}_"),
    np.int32: ("scipy_{}_", "{}_"),
}


class _Library(NamedTuple):
    handle: ctypes.CDLL
    name_form: str
    integer: type[np.signedinteger[Any]]


@functools.cache
def library() -> _Library:
    for module in map(importlib.import_module, _LINKED_MODULES):
        handle = ctypes.CDLL(module.__file__)
        integer = np.int64 if getattr(module, "_ilp64", False) else np.int32
        for form in _NAME_FORMS[integer]:
            if all(hasattr(handle, form.format(name)) for name in ("dgetrf", "dlacn2", "dtrsm")):
                return _Library(handle, form, integer)
    raise CaldgemmError("neither NumPy nor SciPy is linked to a LAPACK that can be called")


def _symbol(name: str) -> Any:
    return getattr(library().handle, library().name_form.format(name))


def _call(name: str, *arguments: str | float | NDArray[Any]) -> None:
    """Call as Fortran does: everything by reference, and then the length of each string."""
    types: dict[type, Any] = {str: "S1", int: library().integer, float: np.float64}
    arrays = [np.asarray(argument, types.get(type(argument))) for argument in arguments]
    lengths = [ctypes.c_size_t(1) for argument in arguments if isinstance(argument, str)]
    _symbol(name)(*(ctypes.c_void_p(array.ctypes.data) for array in arrays), *lengths)


def _integers(count: int) -> Pivots:
    return np.zeros(count, library().integer)


def _is_fortran(matrix: Matrix) -> bool:
    return row_pitch(matrix.T) is not None


def _window(matrix: Matrix) -> tuple[Matrix, int]:
    """Return a column-major window with its leading dimension."""
    pitch = row_pitch(matrix.T)
    # LAPACK answers a bad argument by printing, and may stop the program.
    if pitch is None or max(pitch, *matrix.shape) > np.iinfo(library().integer).max:
        raise ValueError(f"LAPACK cannot take a {matrix.shape} matrix of strides {matrix.strides}")
    return matrix, pitch


def as_window(matrix: Matrix) -> Matrix:
    """Return a matrix as LAPACK can read it, in either order."""
    return matrix if is_window(matrix, INT32_MAX) else np.array(matrix, np.float64, order="K")


def getrf(a: Matrix) -> Pivots:
    """Factor a column-major a = P L U, and return the pivots."""
    pivots = _integers(min(a.shape))
    _call("dgetrf", *a.shape, *_window(a), pivots, _integers(1))
    return pivots - 1


def potrf(a: Matrix) -> int:
    """Factor a = L L' in its lower triangle, and return LAPACK's info."""
    triangle, stored = ("L", a) if _is_fortran(a) else ("U", a.T)
    _call("dpotrf", triangle, len(a), *_window(stored), info := _integers(1))
    return int(info[0])


def trsm(t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
    """Set b = inverse(t) b, for a triangular t."""
    side = "L"
    if not _is_fortran(b):  # X' T' = B'
        side, t, b, lower = "R", t.T, b.T, not lower
    trans = "N"
    if not _is_fortran(t):
        trans, t, lower = "T", t.T, not lower
    flags = side, "L" if lower else "U", trans, "U" if unit else "N"
    _call("dtrsm", *flags, *b.shape, 1.0, *_window(t), *_window(b))


def swapper(pivots: Pivots, rows: slice, backwards: bool) -> Callable[[Matrix], None]:
    """Return what swaps each of these rows of a column-major matrix with its pivot, in turn."""
    from_one = (pivots[: rows.stop] + 1).astype(library().integer)
    swaps = rows.start + 1, rows.stop, from_one, -1 if backwards else 1
    return lambda a: _call("dlaswp", a.shape[1], *_window(a), *swaps)


def estimate_norm(order: int, apply: Callable[[Matrix, bool], object]) -> float:
    """Estimate the 1-norm of M, given `apply(x, transposed)`, which sets x = M x or x = M' x."""
    x, work, estimate = np.zeros((order, 1)), np.zeros(order), np.zeros(1)
    signs, request, state = _integers(order), _integers(1), _integers(3)
    while True:
        _call("dlacn2", order, work, x, signs, estimate, request, state)
        if not request[0]:
            return float(estimate[0])
        apply(x, bool(request[0] == 2))
