"""What the engine needs of an array library."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from caldgemm.arrays import DOUBLE_BYTES, Matrix, span_from
from caldgemm.interfaces.device import Device
from caldgemm.interfaces.matrix import DeviceMatrix

Array = Any  # a library's own
_BUFFER_ALIGNMENT = 16  # the kernels move pairs of doubles


class Library(ABC):
    """An array library at one place, which is the host or a device. Each has one instance."""

    name: ClassVar[str]
    xp: ClassVar[Any]  # its module, for the functions that both libraries spell alike
    is_host = False
    card: int | None = None  # the place's number in CUDA

    @classmethod
    @abstractmethod
    def of(cls, array: Array) -> Library: ...

    @abstractmethod
    def holds(self, value: object) -> bool: ...

    @abstractmethod
    def convert(self, value: object, dtype: Any = None) -> Array:
        """Return an array of this place and of this type of the library's, copied if it must be."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> Matrix: ...

    @abstractmethod
    def numpy_type(self, array: Array) -> np.dtype[Any]: ...

    @abstractmethod
    def is_plain(self, array: Array) -> bool:
        """Say whether the array is no more than its memory, and that may be worked on now."""

    @abstractmethod
    def layout(self, array: Array) -> tuple[int, tuple[int, ...]]:
        """Return the first element's address, and the strides in bytes."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all the card's streams, since any of them may be producing an operand."""

    # LAPACK's routines, on stacks too. Pivots count from 0, and no argument is written.

    @abstractmethod
    def getrf(self, a: Array) -> tuple[Array, Array]: ...

    @abstractmethod
    def getrs(self, lu: Array, pivots: Array, b: Array, adjoint: bool) -> Array: ...

    @abstractmethod
    def potrf(self, a: Array) -> Array | None:
        """Return the lower factor, or None if the lower triangle is not positive definite."""

    @abstractmethod
    def trsm(self, t: Array, b: Array, lower: bool, unit: bool) -> Array: ...

    @abstractmethod
    def raising(self) -> AbstractContextManager[object]:
        """Have `xp.linalg` raise NumPy's LinAlgError for a singular matrix."""

    def current(self) -> AbstractContextManager[object]:
        """Make this the place where the library's functions run."""
        return nullcontext()

    def needs_gradient(self, value: object) -> bool:
        return False

    def tracked(
        self, forward: Callable[..., Array], matmul: Callable[..., Array], a: Array, b: Array
    ) -> Array:
        """Return `forward(a=a, b=b)`, a product whose derivatives `matmul` is to compute."""
        return forward(a=a, b=b)

    def note_write(self, array: Array) -> None:  # noqa: B027
        """Tell the library that we have written to an array."""

    def through_numpy(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        """On the host, call with NumPy's views of the arguments, and wrap the arrays returned."""
        raise NotImplementedError

    def refuse_gradients(self, function: str, arguments: Mapping[str, object]) -> None:
        for name, value in arguments.items():
            if any(map(self.needs_gradient, parts_of(value))):
                raise TypeError(
                    f"{function} computes no gradients, but {name} needs one; "
                    "detach it, or call under torch.no_grad()"
                )

    def suits_numpy(self, value: object) -> bool:
        """On the host, say whether NumPy could take an argument's place, with nothing lost."""
        return False

    def require_here(self, name: str, result: object) -> None:
        if not self.holds(result):
            raise ValueError(f"the result belongs to {self}, but {name} is not there")

    def operands(self, a: object, b: object) -> tuple[Array, Array]:
        """Bring a product's operands here, and to one type, as NumPy would."""
        left: Array = a if self.holds(a) else self.convert(a)
        right: Array = b if self.holds(b) else self.convert(b)
        if left.dtype == right.dtype:
            return left, right
        dtype = np.result_type(self.numpy_type(left), self.numpy_type(right))
        return self.cast(left, dtype), self.cast(right, dtype)

    def cast(self, array: Array, dtype: DTypeLike) -> Array:
        """Give an array one of NumPy's types."""
        if array.dtype == (own := getattr(self.xp, np.dtype(dtype).name)):
            return array
        return self.convert(self.produced(array), own)

    def produced(self, array: Array) -> Array:
        """Return the array once no stream can still be writing it."""
        if self.card is not None and self.is_plain(array):
            self.synchronize()
        return array

    @staticmethod
    def product_flops(a: Array, b: Array) -> int:
        """Count those of a product of matrices, and a lower bound for stacks."""
        left, right = a.shape, b.shape
        if len(left) < 2 or len(right) < 2 or left[-1] != right[-2]:
            return 0
        return int(2 * max(math.prod(left) * right[-1], math.prod(right) * left[-2]))

    def may_offload(self, a: Array, b: Array, out: Array) -> bool:
        """Say whether a product is valid, and of a kind that the engine takes at this place."""
        xp, arrays = self.xp, [a, b] if out is None else [a, b, out]
        types = (xp.float64, xp.complex128) if self.is_host else (xp.float64,)
        if not (self.product_flops(a, b) and a.dtype in types and all(map(self.is_plain, arrays))):
            return False
        if not self.is_host and (self.card is None or a.ndim + b.ndim > 4):
            return False
        if out is None:
            return True
        fits = out.shape == (len(a), b.shape[1]) and out.dtype == a.dtype
        return fits and not any(map(self.needs_gradient, arrays))

    def matmul(self, a: Array, b: Array, out: Array = None, **keywords: Any) -> Array:
        """Multiply in the library. PyTorch would resize an `out`, and not notice an overlap."""
        with self.current():
            if out is None:
                return self.xp.matmul(a, b, **keywords)
            left, right = tuple(a.shape), tuple(b.shape)
            stack = np.broadcast_shapes(left[:-2], right[:-2]) if left[:-2] or right[:-2] else ()
            shape = stack + left[-2:-1] + (right[-1:] if len(right) > 1 else ())
            if not keywords and tuple(out.shape) != shape:
                raise ValueError(f"out is {tuple(out.shape)}, but the product is {shape}")
            return self.xp.matmul(*self.apart_from(out, a, b), **keywords, out=out)

    def apart_from(self, result: Array, *operands: Array) -> list[Array]:
        """Return the operands, copied where writing the result could change them."""
        low, high = self.span(result)

        def may_overlap(operand: Array) -> bool:
            start, end = self.span(operand)
            return start < high and low < end

        return [self.copy(one) if may_overlap(one) else one for one in operands]

    def span(self, array: Array) -> tuple[int, int]:
        return span_from(*self.layout(array), array)

    def copy(self, array: Array, dtype: Any = None) -> Array:
        """Return a row-major copy."""
        result = self.empty(array.shape, dtype or array.dtype)
        result[...] = array
        return result


class CardMatrix:
    """A library's array on a card, with NumPy's names for its type and layout."""

    flags = SimpleNamespace(writeable=True, aligned=True)

    def __init__(self, library: Library, array: Array) -> None:
        self.library, self.array = library, array
        self.shape, self.dtype = tuple(array.shape), library.numpy_type(array)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.itemsize = self.dtype.itemsize

    @property
    def T(self) -> CardMatrix:  # noqa: N802
        return CardMatrix(self.library, self.array.T)

    @property
    def strides(self) -> tuple[int, ...]:
        return self.library.layout(self.array)[1]

    def on(self, device: Device) -> DeviceMatrix:
        """View a float64 matrix."""
        address, strides = self.library.layout(self.array)
        low, high = span_from(address, strides, self)
        (rows, columns), start = self.shape, low - low % _BUFFER_ALIGNMENT
        down, across, offset = (step // DOUBLE_BYTES for step in (*strides, address - start))
        # The stride of a single row or column can be anything.
        across = across if columns > 1 else 1
        down = down if rows > 1 else (columns if across == 1 else 1)
        buffer = device.borrow(start, high - start)
        return DeviceMatrix(buffer, (rows, columns), (down, across), offset)


def parts_of(value: object) -> tuple[object, ...]:
    """Take apart an argument such as `lu_and_piv`."""
    return tuple(value) if isinstance(value, tuple | list) and len(value) <= 2 else (value,)
