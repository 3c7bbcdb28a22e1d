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
    """Compute `numpy.matmul`, with large float64 and complex128 products on the GPUs.

    A matrix times its own transposed view takes half the arithmetic, and is exactly symmetric.

    Parameters
    ----------
    a, b : array_like
        Matrices or stacks of them, in any layout. NumPy gets vectors, lists, subclasses other than
        `numpy.memmap`, and products whose result has any other type. CuPy's arrays and PyTorch's
        tensors give a result of their own kind in their own place, and gradients flow through it.
    out : ndarray, optional
        The array for the result. It may overlap `a` or `b`.
    **keywords
        NumPy's other keywords. With any of them, NumPy computes the product.

    Returns
    -------
    ndarray or scalar
        What `numpy.matmul` returns.

    Raises
    ------
    TypeError, ValueError
        For the arguments that NumPy refuses.
    DeviceError
        If a device fails and no worker can take over; `PartialResultError` if part was written.

    Examples
    --------
    >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> caldgemm.matmul(a.T, a)
    array([[10., 14.],
           [14., 20.]])
    """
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
    """Compute ``alpha * op(a) @ op(b) + beta * c`` in float64, as `scipy.linalg.blas.dgemm` does.

    Parameters
    ----------
    alpha : float
        The product's factor. If it is 0, no element of `a` or `b` is read.
    a, b : array_like
        Matrices of any real dtype and layout. op(a) is m by k, and op(b) is k by n. CuPy's arrays
        and PyTorch's tensors give a result of their own kind in their own place.
    beta : float, optional
        The factor of `c`. If it is 0, no element of `c` is read.
    c : array_like, optional
        An m by n matrix, by default zero.
    trans_a, trans_b : bool, optional
        Whether op transposes that operand.
    overwrite_c : bool, optional
        Whether to update `c` itself, which must then be a writable float64 array. It may have any
        strides, and may overlap `a` or `b`.

    Returns
    -------
    ndarray
        The m by n result: `c` with `overwrite_c`, and otherwise a new array.

    Raises
    ------
    TypeError
        If an argument is not real, or `c` cannot be updated because of its type.
    ValueError
        If an operand is no matrix, the shapes disagree, or the `c` to update is read-only or
        overlaps itself.
    DeviceError
        If a device fails and no worker can take over; `PartialResultError` if part was written.

    Examples
    --------
    >>> a, c = np.array([[1.0, 2.0], [3.0, 4.0]]), np.ones((2, 2))
    >>> caldgemm.dgemm(-1.0, a, a, beta=10.0, c=c, overwrite_c=True) is c
    True
    >>> c
    array([[  3.,   0.],
           [ -5., -12.]])
    """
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
    """Compute ``alpha * op(a) @ op(b) + beta * c`` in complex128, as `scipy.linalg.blas.zgemm`.

    Parameters
    ----------
    alpha, a, b, beta, c, overwrite_c
        As for `dgemm`, but real or complex. A `c` to update must be complex128.
    trans_a, trans_b : {0, 1, 2}, optional
        Whether op leaves that operand alone, transposes it, or conjugates and transposes it.

    Returns
    -------
    ndarray
        The m by n result: `c` with `overwrite_c`, and otherwise a new array.

    Raises
    ------
    TypeError, ValueError, DeviceError
        As for `dgemm`.

    Examples
    --------
    >>> a = np.array([[1j], [2.0]])
    >>> caldgemm.zgemm(1.0, a, a, trans_a=2)
    array([[5.+0.j]])
    """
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
    """Compute one triangle of ``alpha * op(a) @ op(a).T + beta * c``, as SciPy's `dsyrk` does.

    Parameters
    ----------
    alpha, a, beta, c, overwrite_c
        As for `dgemm`. op(a) is n by k, and `c` is n by n.
    trans : bool, optional
        Whether op transposes `a`.
    lower : bool, optional
        Whether to compute the lower triangle, rather than the upper.

    Returns
    -------
    ndarray
        The n by n result. Its other triangle is as in `c`, or zero without one.

    Raises
    ------
    TypeError, ValueError, DeviceError
        As for `dgemm`.

    Examples
    --------
    >>> caldgemm.dsyrk(1.0, [[1, 2], [3, 4]], lower=True)
    array([[ 5.,  0.],
           [11., 25.]])
    """
    return default_engine().dsyrk(alpha, a, beta, c, trans, lower, overwrite_c)


def empty(shape: int | Sequence[int], order: Literal["C", "F"] = "C") -> Matrix:
    """Allocate a float64 array in pinned memory, which the GPUs copy without staging.

    Parameters
    ----------
    shape : int or sequence of int
        The array's sizes.
    order : {"C", "F"}, optional
        Whether it is row-major or column-major.

    Returns
    -------
    ndarray
        An uninitialised array, which outlives every engine. It is plain if there is no GPU.

    Raises
    ------
    TypeError
        If a size is no integer.
    ValueError
        If a size is negative, or `order` is neither "C" nor "F".

    Examples
    --------
    >>> out = caldgemm.empty((2, 2))
    >>> caldgemm.matmul(np.eye(2), np.ones((2, 2)), out=out)
    array([[1., 1.],
           [1., 1.]])
    """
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
    """Pin existing arrays in place for a `with` block, so that the GPUs copy them directly.

    It has an effect only on NVIDIA cards, and never on memory-mapped files. Results never differ.

    Parameters
    ----------
    *arrays : ndarray
        The arrays to pin for the default devices. Blocks may nest and overlap.

    Raises
    ------
    TypeError
        If one is not a NumPy array.

    Examples
    --------
    >>> a, b = np.ones((2, 100, 100))
    >>> with caldgemm.pinned(a, b):
    ...     print(caldgemm.matmul(a, b)[0, 0])
    100.0
    """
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
    """Keep arrays on the GPUs for a `with` block, so that its products upload them once.

    The copy serves an array, its transpose and its slices. The array is read-only for the block.
    Do not change it through another view: only a sample of its elements is checked at each use.

    Parameters
    ----------
    *arrays : ndarray
        Real arrays with contiguous, evenly spaced rows or columns. They may fill three quarters of
        `Config.device_memory`, and the rest is uploaded as usual. Blocks may nest and overlap.

    Raises
    ------
    TypeError
        If one is not a NumPy array.

    Examples
    --------
    >>> a, x = np.ones((100, 100)), np.ones((100, 8))
    >>> with caldgemm.kept(a):
    ...     for _ in range(3):
    ...         x = caldgemm.matmul(a, x)
    >>> print(x[0, 0])
    1000000.0
    """
    return default_engine().kept(*arrays)


def devices() -> list[DeviceInfo]:
    """List the machine's devices, with the reason for any that is skipped.

    Returns
    -------
    list
        A record for each device, with `name`, `type`, `platform`, `driver`, `backend`, `fp64`,
        `memory_bytes` and `kernel`. Its `filter` names it alone in `Config.devices`, or is None if
        it is unusable. `skipped` says why a filter of its type passes it over, or is None.

    Examples
    --------
    >>> usable = [device for device in caldgemm.devices() if not device.skipped]
    >>> all(device.fp64 for device in usable)
    True
    """
    return RUNTIME.without_fork(describe_devices)
