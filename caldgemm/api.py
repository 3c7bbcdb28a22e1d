"""The public functions. Those that multiply share one engine, made at first use."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from caldgemm.arrays import Matrix
from caldgemm.backends.selection import chosen_devices
from caldgemm.config import Config
from caldgemm.engine import Engine
from caldgemm.engine.engine import ImplicitEngine
from caldgemm.engine.inventory import DeviceInfo, describe_devices
from caldgemm.system.lifecycle import RUNTIME

_engine: Engine | None = None


def default_engine() -> Engine:
    global _engine
    if _engine is None:
        with RUNTIME.lock:
            _engine = _engine or ImplicitEngine()
    return _engine


def matmul(a: ArrayLike, b: ArrayLike, out: Matrix | None = None, **keywords: Any) -> Any:
    """Compute numpy.matmul, with large float64 and complex128 products on the GPUs."""
    engine = _engine or default_engine()
    # Passing on even no keywords would slow a small product.
    return engine.matmul(a, b, out, **keywords) if keywords else engine.matmul(a, b, out)


def dgemm(
    alpha: float,
    a: ArrayLike,
    b: ArrayLike,
    beta: float = 0.0,
    c: ArrayLike | None = None,
    trans_a: int = False,
    trans_b: int = False,
    overwrite_c: int = False,
) -> Matrix:
    """Return alpha * op(a) @ op(b) + beta * c. With `overwrite_c`, c itself is updated."""
    return default_engine().dgemm(alpha, a, b, beta, c, trans_a, trans_b, overwrite_c)


def zgemm(
    alpha: complex,
    a: ArrayLike,
    b: ArrayLike,
    beta: complex = 0.0,
    c: ArrayLike | None = None,
    trans_a: int = 0,
    trans_b: int = 0,
    overwrite_c: int = False,
) -> Matrix:
    """Do as `dgemm` does, in complex128. A `trans` of 2 asks for the conjugate transpose."""
    return default_engine().zgemm(alpha, a, b, beta, c, trans_a, trans_b, overwrite_c)


def dsyrk(
    alpha: float,
    a: ArrayLike,
    beta: float = 0.0,
    c: ArrayLike | None = None,
    trans: int = False,
    lower: int = False,
    overwrite_c: int = False,
) -> Matrix:
    """Return alpha * op(a) @ op(a).T + beta * c in one triangle. The other is as in c."""
    return default_engine().dsyrk(alpha, a, beta, c, trans, lower, overwrite_c)


def empty(shape: int | Sequence[int], order: Literal["C", "F"] = "C") -> Matrix:
    """Return an uninitialised float64 array in pinned memory, or plain if there is no GPU."""
    return empty_for(Config(), shape, order)


def empty_for(config: Config, shape: int | Sequence[int], order: Literal["C", "F"] = "C") -> Matrix:
    """Do as `empty` does, with the devices and the placement of these settings."""
    sizes = tuple(map(operator.index, np.atleast_1d(np.asarray(shape, dtype=object))))
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    if any(size < 0 for size in sizes):
        raise ValueError(f"sizes cannot be negative: {sizes}")
    if not (devices := RUNTIME.without_fork(chosen_devices, config)):
        return np.empty(sizes, order=order)
    interleave = config.placement is not None and config.placement.interleave
    memory = devices[0].pinned_doubles(math.prod(sizes), interleave=interleave)
    return memory.reshape(sizes, order=order)


@contextmanager
def pinned(*arrays: Matrix) -> Iterator[None]:
    """Pin existing arrays in place for the block, where the driver can. Results never differ."""
    for array in arrays:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"only NumPy arrays can be pinned, not {type(array).__name__}")
    devices = RUNTIME.without_fork(chosen_devices, Config())
    pins = list(next(filter(None, (device.pin(arrays, devices) for device in devices)), ()))
    try:
        yield
    finally:
        pins.clear()


def kept(*arrays: Matrix) -> AbstractContextManager[None]:
    """Keep these arrays on the GPUs for the block, in which they are read-only."""
    return default_engine().kept(*arrays)


def devices() -> list[DeviceInfo]:
    """List every device, with the reason for any that is skipped."""
    return RUNTIME.without_fork(describe_devices)
