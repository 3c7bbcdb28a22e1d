"""A fuller plugin: it has CLBlast's DGEMM enqueue the work. It needs libclblast.so.1.

`enqueue_dgemm` is a binding of its own, for any pyopencl buffers.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, c_double, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np
import pyopencl as cl

from caldgemm import ConfigError, PluginError
from caldgemm.plugins import Kernel, KernelFacts, PlainPanels, Product, Target

LIBRARY = "libclblast.so.1"
_COLUMN_MAJOR, _PLAIN, _TRANSPOSED = 102, 111, 112


@functools.cache
def load_dgemm() -> Any:
    """CLBlastDgemm, of CLBlast's C interface."""
    try:
        dgemm = ctypes.CDLL(LIBRARY).CLBlastDgemm
    except OSError as error:
        raise PluginError(f"CLBlast does not load ({error}); Debian's is libclblast1") from None
    matrix: list[Any] = [c_void_p, c_size_t, c_size_t]  # buffer, offset, leading dimension
    types: list[Any] = [
        *(c_int, c_int, c_int, c_size_t, c_size_t, c_size_t),
        *(c_double, *matrix, *matrix, c_double, *matrix),
        *(POINTER(c_void_p), POINTER(c_void_p)),
    ]
    dgemm.argtypes = types
    return dgemm


def enqueue_dgemm(
    queue: cl.CommandQueue,
    m: int,
    n: int,
    k: int,
    alpha: float,
    a: cl.MemoryObject,
    b: cl.MemoryObject,
    beta: float,
    c: cl.MemoryObject,
    trans_a: bool = False,
    trans_b: bool = False,
) -> cl.Event:
    """c = alpha * op(a) @ op(b) + beta * c, for dense row-major matrices on the device."""
    event = c_void_p()
    # CLBlast's kernel writes column-major, so ask it for the transpose of c.
    status = load_dgemm()(
        _COLUMN_MAJOR,
        *(_TRANSPOSED if transposed else _PLAIN for transposed in (trans_b, trans_a)),
        *(n, m, k, alpha),
        *(b.int_ptr, 0, k if trans_b else n),
        *(a.int_ptr, 0, m if trans_a else k),
        *(beta, c.int_ptr, 0, n),
        *(ctypes.byref(c_void_p(queue.int_ptr)), ctypes.byref(event)),
    )
    if status or not event.value:
        raise PluginError(f"CLBlastDgemm failed with status {status}")
    return cl.Event.from_int_ptr(event.value, retain=False)


class ClblastKernel(PlainPanels):
    # In this layout, and at sizes that are whole blocks of its kernel, CLBlast's usual
    # configurations copy no operand.
    facts = KernelFacts(name="CLBlast", row_multiple=128, column_multiple=128, depth_multiple=32)

    def __init__(self, target: Target) -> None:
        super().__init__(target, transpose_a=True)

    def multiply(
        self, queue: cl.CommandQueue, product: Product, wait_for: Sequence[cl.Event]
    ) -> cl.Event:
        # CLBlast takes no events, but the queue is in order, so the command before it waits.
        m, n, k, c = product.rows, product.columns, product.depth, product.c
        if product.beta == 0:
            cl.enqueue_fill_buffer(queue, c, np.zeros(1), 0, m * n * 8, wait_for)
        elif wait_for:
            cl.enqueue_barrier(queue, wait_for)
        a, b = product.a.memory, product.b.memory
        return enqueue_dgemm(queue, m, n, k, product.alpha, a, b, product.beta, c, trans_a=True)


def build(target: Target) -> Kernel:
    if target.work_group is not None or target.plugin_transpose:
        raise ConfigError("CLBlast takes neither work_group nor plugin_transpose")
    load_dgemm()
    return ClblastKernel(target)
