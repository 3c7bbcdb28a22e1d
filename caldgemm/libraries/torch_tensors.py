"""The Library protocol on PyTorch, which the caller has imported already."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from caldgemm.arrays import Matrix
from caldgemm.libraries.base import Array, Library, parts_of


class Adapter(Library):
    name, xp = "PyTorch", torch

    def __init__(self, device: Any) -> None:
        self._device, self.is_host = device, device.type == "cpu"
        self.card = device.index if device.type == "cuda" and not torch.version.hip else None

    def __str__(self) -> str:
        return f"PyTorch on {self._device}"

    @classmethod
    def of(cls, array: Array) -> Adapter:
        return _at(array.device)

    def holds(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and bool(value.device == self._device)

    def convert(self, value: object, dtype: Any = None) -> Array:
        if not isinstance(tensor := value, torch.Tensor):
            # A tensor cannot be read-only, byte-swapped or reversed.
            array = np.asarray(value)
            fits = array.flags.writeable and array.dtype.isnative and array.flags.forc
            tensor = torch.from_numpy(array if fits else array.astype(array.dtype.type, "C"))
        return tensor.to(self._device, dtype)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def to_numpy(self, array: Array) -> Matrix:
        return np.asarray(array.numpy(force=True))

    def numpy_type(self, array: Array) -> np.dtype[Any]:
        return _numpy_type(array.dtype)

    def is_plain(self, array: Array) -> bool:
        if type(array) not in (torch.Tensor, torch.nn.Parameter) or array.is_neg():
            return False
        if array.layout != torch.strided or torch._C._are_functorch_transforms_active():
            return False
        is_capturing = array.is_cuda and torch.cuda.is_current_stream_capturing()
        return bool(array.data_ptr()) and not is_capturing  # a gradient of zeros has no memory

    def suits_numpy(self, value: object) -> bool:
        if not isinstance(value, torch.Tensor):
            return True
        has_type = str(value.dtype) == f"torch.{self.numpy_type(value)}"
        return has_type and self.is_plain(value) and not self.needs_gradient(value)

    def layout(self, array: Array) -> tuple[int, tuple[int, ...]]:
        return array.data_ptr(), tuple(step * array.element_size() for step in array.stride())

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def getrf(self, a: Array) -> tuple[Array, Array]:
        lu, pivots, _ = torch.linalg.lu_factor_ex(a)
        return lu, pivots - 1

    def getrs(self, lu: Array, pivots: Array, b: Array, adjoint: bool) -> Array:
        return torch.linalg.lu_solve(lu, pivots + 1, b, adjoint=adjoint)

    def potrf(self, a: Array) -> Array | None:
        factor, info = torch.linalg.cholesky_ex(a)
        return None if info.any() else factor

    def trsm(self, t: Array, b: Array, lower: bool, unit: bool) -> Array:
        return torch.linalg.solve_triangular(t, b, upper=not lower, unitriangular=unit)

    @contextmanager
    def raising(self) -> Iterator[None]:
        try:
            yield
        except torch.linalg.LinAlgError as error:
            raise np.linalg.LinAlgError(str(error)) from None

    def needs_gradient(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and (
            (value.requires_grad and torch.is_grad_enabled())
            or torch.autograd.forward_ad.unpack_dual(value).tangent is not None
        )

    def tracked(
        self, forward: Callable[..., Array], matmul: Callable[..., Array], a: Array, b: Array
    ) -> Array:
        return _Product.apply(a, b, forward, matmul)

    def note_write(self, array: Array) -> None:
        if not array.is_inference():  # so that autograd notices if it had saved the old values
            torch.autograd.graph.increment_version(array)

    def through_numpy(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        tensors: dict[int, Array] = {}  # by the id of their views

        def view(value: Any, is_written: bool) -> Any:
            if isinstance(value, torch.Tensor):
                array = value.detach().numpy(force=not is_written)  # which resolves a conjugate
                tensors[id(array)] = value
                if is_written:
                    self.note_write(value)
                return array
            parts = parts_of(value)
            has_tensors = any(isinstance(part, torch.Tensor) for part in parts)
            return tuple(view(part, False) for part in parts) if has_tensors else value

        def wrap(result: Any) -> Any:
            if isinstance(result, tuple):
                return getattr(result, "_make", tuple)(map(wrap, result))
            if id(result) in tensors:
                return tensors[id(result)]
            is_new = isinstance(result, np.ndarray | np.number) and id(result) not in given
            return torch.from_numpy(np.asarray(result)) if is_new else result

        given = {id(part) for value in arguments.values() for part in parts_of(value)}
        views = {
            name: view(value, name == "out" or bool(arguments.get(f"overwrite_{name}")))
            for name, value in arguments.items()
        }
        return wrap(function(**views))


_at = functools.cache(Adapter)


@functools.cache
def _numpy_type(dtype: Any) -> np.dtype[Any]:
    """Return NumPy's type of that name. The narrowest of its kind stands for one that it lacks."""
    name = str(dtype).removeprefix("torch.")
    known = name in np.sctypeDict and np.dtype(name).kind in "biufc"
    return np.dtype(name if known else "complex64" if dtype.is_complex else "float16")


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """c = a b. Its derivatives are products that are tracked in turn, so they have their own."""

    @staticmethod
    def forward(context: Any, a: Array, b: Array, forward: Any, matmul: Any) -> Array:
        # Each gradient needs only the other operand.
        a_needs, b_needs, *_ = context.needs_input_grad
        context.save_for_backward(a if b_needs else None, b if a_needs else None)
        context.save_for_forward(a, b)
        context.matmul, context.shapes = matmul, (a.shape, b.shape)
        return forward(a=a, b=b)

    @staticmethod
    def backward(context: Any, gradient: Array) -> tuple[Array, Array, None, None]:
        (a, b), (a_shape, b_shape), matmul = context.saved_tensors, context.shapes, context.matmul
        of_a = None if b is None else matmul(gradient, b.mH).sum_to_size(a_shape)
        of_b = None if a is None else matmul(a.mH, gradient).sum_to_size(b_shape)
        return of_a, of_b, None, None

    @staticmethod
    def jvp(context: Any, a_tangent: Array, b_tangent: Array, *_: None) -> Array:
        a, b = context.saved_tensors
        return context.matmul(a_tangent, b) + context.matmul(a, b_tangent)
