"""Keeping the program's signal handlers from the libraries that replace them."""

import ctypes
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ACTION_BYTES = 256  # room for any system's struct sigaction
_HANDLER = struct.Struct("P")  # its first member


@contextmanager
def keeping_handlers() -> Iterator[None]:
    """Put back each handler that the block's new libraries replace, which Python cannot see."""
    libc = ctypes.CDLL(None)

    def action(number: int) -> bytes:
        buffer = ctypes.create_string_buffer(_ACTION_BYTES)
        libc.sigaction(number, None, buffer)
        return buffer.raw

    before = [(n, action(n), signal.getsignal(n)) for n in signal.valid_signals()]
    programs_code = _code_without_llvm()
    try:
        yield
    finally:
        for number, saved, in_python in before:
            old, new = (_HANDLER.unpack_from(one)[0] for one in (saved, action(number)))
            # The program's other threads may have chosen a handler meanwhile.
            is_programs = any(new in span for span in programs_code)
            if new != old and not is_programs and signal.getsignal(number) is in_python:
                libc.sigaction(number, saved, None)


def _code_without_llvm() -> list[range]:
    """Return the addresses of the code that is loaded, less that which a driver may share."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    spans = (line.split()[0].split("-") for line in lines if "LLVM" not in line)
    return [range(int(low, 16), int(high, 16)) for low, high in spans]
