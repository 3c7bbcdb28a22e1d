"""The Library protocol on CuPy, which the caller has imported already."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import cupy
import cupyx
import cupyx.scipy.linalg
import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.libraries.base import Array, Library


class Adapter(Library):
    name, xp = "CuPy", cupy

    def __init__(self, number: int) -> None:
        self._number = number
        self.card = None if cupy.cuda.runtime.is_hip else number

    def __str__(self) -> str:
        return f"CuPy on device {self._number}"

    @classmethod
    def of(cls, array: Array) -> Adapter:
        return _at(array.data.device_id)

    def holds(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray)

    def convert(self, value: Any, dtype: Any = None) -> Array:
        with self.current():
            return cupy.asarray(value if self.holds(value) else np.asarray(value), dtype)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return cupy.empty(shape, dtype)

    def to_numpy(self, array: Array) -> Matrix:
        return np.asarray(array.get())

    def numpy_type(self, array: Array) -> np.dtype[Any]:
        dtype: np.dtype[Any] = array.dtype
        return dtype

    def is_plain(self, array: Array) -> bool:
        is_aligned = not any(step % array.itemsize for step in (array.data.ptr, *array.strides))
        is_capturing = cupy.cuda.get_current_stream(self._number).is_capturing()
        return type(array) is cupy.ndarray and is_aligned and not is_capturing

    def layout(self, array: Array) -> tuple[int, tuple[int, ...]]:
        return array.data.ptr, array.strides

    def synchronize(self) -> None:
        self.current().synchronize()

    def current(self) -> Any:
        return cupy.cuda.Device(self._number)

    def getrf(self, a: Array) -> tuple[Array, Array]:
        lu = cupy.empty_like(a.swapaxes(-1, -2), order="C").swapaxes(-1, -2)
        pivots = cupy.empty((*a.shape[:-2], min(a.shape[-2:])), cupy.int32)
        lu[...] = a
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # the caller finds a zero pivot
            for index in np.ndindex(a.shape[:-2]):  # a column-major matrix is factored in place
                _, pivots[index] = cupyx.scipy.linalg.lu_factor(lu[index], True, False)
        return lu, pivots

    def getrs(self, lu: Array, pivots: Array, b: Array, adjoint: bool) -> Array:
        def solve(index: tuple[int, ...]) -> Array:
            factors = lu[index], pivots[index]
            return cupyx.scipy.linalg.lu_solve(factors, b[index], 2 * adjoint, check_finite=False)

        return _stacked(solve, b)

    def potrf(self, a: Array) -> Array | None:
        try:
            with self.raising():
                return cupy.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return None

    def trsm(self, t: Array, b: Array, lower: bool, unit: bool) -> Array:
        return cupyx.scipy.linalg.solve_triangular(t, b, lower=lower, unit_diagonal=unit)

    def raising(self) -> AbstractContextManager[object]:
        state: AbstractContextManager[object] = cupyx.errstate(linalg="raise")
        return state


_at = functools.cache(Adapter)


def _stacked(solve: Callable[[tuple[int, ...]], Array], like: Array) -> Array:
    if like.ndim == 2:
        return solve(())
    return cupy.stack(list(map(solve, np.ndindex(like.shape[:-2])))).reshape(like.shape)
