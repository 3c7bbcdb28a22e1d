"""This module tracks whether OpenCL has started, and handles fork and exit accordingly."""

import atexit
import ctypes
import os
import signal
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from caldgemm.errors import CaldgemmWarning

T = TypeVar("T")

_POLL_SECONDS = 0.001


class ForkAware(Protocol):
    """A fork-aware object holds threads, locks or OpenCL objects."""

    def after_fork(self) -> None:
        """Reset in the child, where the parent's threads are gone and its drivers would hang."""

    def before_exit(self) -> None:
        """Stop, so that no thread is inside a driver when the interpreter goes."""


class Runtime:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # guards what is made once for the whole process
        self.opencl_started = False
        self.opencl_lost = False  # this process was forked from one that had started OpenCL
        self.exiting = False
        self._warned = False
        self._multiplying: set[int] = set()  # this set and the next hold thread ids
        self._forking: set[int] = set()
        self._registered: weakref.WeakSet[ForkAware] = weakref.WeakSet()

    def register(self, owner: ForkAware) -> None:
        self._registered.add(owner)

    def warn_if_lost(self) -> None:
        if self.opencl_lost and not self._warned:
            self._warned = True
            warnings.warn(
                "OpenCL does not survive fork, so this process multiplies on CPU BLAS; start "
                "workers with 'spawn' or 'forkserver' to give them the GPU",
                CaldgemmWarning,
                stacklevel=2,
            )

    def without_fork(self, function: Callable[..., T], *arguments: object) -> T:
        """Call BLAS. OpenBLAS stops its threads before a fork, and hangs if they are multiplying.

        There is no lock, counter or context manager here, since Ctrl-C could leave one held.
        """
        thread = threading.get_ident()
        try:
            self._multiplying.add(thread)
            while self._forking and self._forking != {thread}:
                self._multiplying.discard(thread)
                time.sleep(_POLL_SECONDS)
                self._multiplying.add(thread)
            return function(*arguments)
        finally:
            self._multiplying.discard(thread)

    def _before_fork(self) -> None:
        self._forking.add(thread := threading.get_ident())
        while self._multiplying - {thread}:
            time.sleep(_POLL_SECONDS)

    def _after_fork_in_parent(self) -> None:
        self._forking.discard(threading.get_ident())

    def _after_fork(self) -> None:
        self.lock = threading.RLock()
        self._multiplying.clear()
        self._forking.clear()
        self.opencl_lost, self._warned = self.opencl_started, False
        for owner in list(self._registered):
            owner.after_fork()

    def _before_exit(self) -> None:
        self.exiting = True
        # The waits are bounded, and cutting one short can abort the process.
        with on_ctrl_c(lambda: None):
            for owner in list(self._registered):
                owner.before_exit()


@contextmanager
def on_ctrl_c(instead: Callable[[], None]) -> Iterator[None]:
    """Call this where Ctrl-C would have raised KeyboardInterrupt in the block."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda number, frame: instead())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def leak(thing: object) -> None:
    """Keep the object for ever, since releasing an OpenCL object in a forked child can hang."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


RUNTIME = Runtime()
atexit.register(RUNTIME._before_exit)
os.register_at_fork(
    before=RUNTIME._before_fork,
    after_in_parent=RUNTIME._after_fork_in_parent,
    after_in_child=RUNTIME._after_fork,
)
