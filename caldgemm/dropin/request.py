"""One call of the program's, as the shim lays it out. shim.h has the same fields."""

import ctypes
import enum
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caldgemm.arrays import Matrix, array_at

# CBLAS's codes.
ROW_MAJOR, NO_TRANS, CONJ_TRANS, LOWER, UNIT, RIGHT = 101, 111, 113, 122, 132, 142


class Outcome(enum.IntEnum):
    """The outcomes that the engine can give a call."""

    OFFLOADED = 0
    OFFLOADED_FROM_PYTHON = 1
    NO_GAIN = 2
    LEFT_BY_DEVICES = 3
    UNSUITABLE = 4
    FROM_AN_ENGINE = 5


def _fields(kind: Any, names: str) -> Iterator[tuple[str, Any]]:
    return ((name, kind) for name in names.split())


class _Arguments(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_int, "order trans_a trans_b uplo diag side"),
        *_fields(ctypes.c_ssize_t, "m n k nrhs lda ldb ldc"),
        *_fields(ctypes.c_double, "alpha beta"),
        *_fields(ctypes.POINTER(ctypes.c_double), "z_alpha z_beta"),
        *_fields(ctypes.c_void_p, "a b c ipiv info"),
        ("lwork", ctypes.c_ssize_t),
        ("failure", ctypes.c_int64),
    )


class _Work(ctypes.Structure):
    _fields_ = (
        ("flops", ctypes.c_double),
        ("size", ctypes.c_int64),
        ("is_complex", ctypes.c_bool),
        *_fields(ctypes.c_int64 * 2, "a b c"),
        ("least_lwork", ctypes.c_int64),
    )


class Request(ctypes.Structure):
    """Arguments that the shim has checked. Every array is a view of the program's memory."""

    _fields_ = (
        ("routine", ctypes.c_char_p),
        ("arguments", _Arguments),
        ("work", _Work),
        ("integer_bytes", ctypes.c_int),
        ("thread", ctypes.c_ulong),
        ("python_call", ctypes.c_void_p),
        ("outcome", ctypes.c_int),
        *_fields(ctypes.c_double, "device_share emulated_share"),
    )

    def scalar(self, name: str) -> Any:
        if self.work.is_complex:
            return complex(*getattr(self.arguments, f"z_{name}")[:2])
        return getattr(self.arguments, name)

    def matrix(self, name: str) -> Matrix:
        """Return a, b or c as it is stored."""
        dtype = np.complex128 if self.work.is_complex else np.float64
        shape = tuple(getattr(self.work, name))
        if 0 in shape:
            return np.empty(shape, dtype)
        step = np.dtype(dtype).itemsize
        strides = getattr(self.arguments, f"ld{name}") * step, step
        strides = strides if self.arguments.order == ROW_MAJOR else strides[::-1]
        return array_at(getattr(self.arguments, name), dtype, shape=shape, strides=strides)

    def operand(self, name: str) -> Matrix:
        """Return op(a) or op(b), though not conjugated."""
        matrix = self.matrix(name)
        return matrix if getattr(self.arguments, f"trans_{name}") == NO_TRANS else matrix.T

    def integers(self, name: str, count: int) -> NDArray[Any]:
        """Return ipiv or info."""
        dtype = np.int64 if self.integer_bytes == 8 else np.int32
        return array_at(getattr(self.arguments, name), dtype, shape=(count,))
