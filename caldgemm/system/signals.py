"""Keeping the program's signal handlers from the libraries that replace them."""

import ctypes
import signal
from collections.abc import Iterator
from contextlib import contextmanager

_ACTION_BYTES = 256  # room for any system's struct sigaction
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


@contextmanager
def keeping_handlers() -> Iterator[None]:
    """Put back each handler that C code replaces in the block. Python's `signal` cannot see it."""
    libc = ctypes.CDLL(None)

    def action(number: int) -> bytes:
        buffer = ctypes.create_string_buffer(_ACTION_BYTES)
        libc.sigaction(number, None, buffer)
        return buffer.raw

    before = [(n, action(n), signal.getsignal(n)) for n in signal.valid_signals()]
    try:
        yield
    finally:
        for number, saved, in_python in before:
            is_replaced = action(number)[:_POINTER_BYTES] != saved[:_POINTER_BYTES]
            # The program's main thread may have chosen another handler meanwhile.
            if is_replaced and signal.getsignal(number) is in_python:
                libc.sigaction(number, saved, None)
