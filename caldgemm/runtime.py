"""The life of the process: whether OpenCL has started, and what fork and exit must do about it."""

import atexit
import ctypes
import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from caldgemm.errors import CaldgemmWarning


class Resident(Protocol):
    """Something that holds threads, locks or OpenCL objects."""

    def after_fork(self) -> None:
        """In the child, where the parent's threads are gone and its drivers would hang."""

    def before_exit(self) -> None:
        """Stop, so that no thread is inside a driver when the interpreter goes."""


class Runtime:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # guards what is made once for the whole process
        self.opencl_started = False
        self.opencl_lost = False  # this process was forked from one that had started OpenCL
        self.exiting = False
        self._warned = False
        self._fork_gate = threading.Condition()
        self._deferring = self._forking = 0
        self._residents: weakref.WeakSet[Resident] = weakref.WeakSet()

    def register(self, resident: Resident) -> None:
        self._residents.add(resident)

    def warn_if_lost(self) -> None:
        if self.opencl_lost and not self._warned:
            self._warned = True
            warnings.warn(
                "OpenCL does not survive fork, so this process multiplies on CPU BLAS; start "
                "workers with 'spawn' or 'forkserver' to give them the GPU",
                CaldgemmWarning,
                stacklevel=2,
            )

    @contextmanager
    def fork_deferred(self) -> Iterator[None]:
        """OpenBLAS stops its threads before a fork, and hangs if they are multiplying."""
        with self._fork_gate:
            self._fork_gate.wait_for(lambda: not self._forking)
            self._deferring += 1
        try:
            yield
        finally:
            with self._fork_gate:
                self._deferring -= 1
                self._fork_gate.notify_all()

    def _before_fork(self) -> None:
        with self._fork_gate:
            self._forking += 1
            self._fork_gate.wait_for(lambda: not self._deferring)

    def _after_fork_in_parent(self) -> None:
        with self._fork_gate:
            self._forking -= 1
            self._fork_gate.notify_all()

    def _after_fork(self) -> None:
        self.lock, self._fork_gate = threading.RLock(), threading.Condition()
        self._deferring = self._forking = 0
        self.opencl_lost, self._warned = self.opencl_started, False
        for resident in list(self._residents):
            resident.after_fork()

    def _before_exit(self) -> None:
        self.exiting = True
        for resident in list(self._residents):
            resident.before_exit()


def abandon(thing: object) -> None:
    """Never finalise this: releasing an OpenCL object in a forked child can hang."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


RUNTIME = Runtime()
atexit.register(RUNTIME._before_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=RUNTIME._before_fork,
        after_in_parent=RUNTIME._after_fork_in_parent,
        after_in_child=RUNTIME._after_fork,
    )
