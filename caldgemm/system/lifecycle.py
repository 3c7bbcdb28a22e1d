"""Whether the drivers have started, and what fork and exit must then do."""

import atexit
import ctypes
import logging
import math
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
from caldgemm.system.locks import SignalSafeLock

_log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.001
_EXIT_SECONDS = 10.0


class ForkAware(Protocol):
    """A holder of threads, locks or a driver's objects."""

    def after_fork(self) -> None:
        """Reset in the child, where the parent's threads are gone and its drivers would hang."""

    def before_exit(self) -> Callable[[], None] | None:
        """Stop, and return any function that waits until no thread is inside a driver."""


class Runtime:
    def __init__(self) -> None:
        self.lock = SignalSafeLock()  # guards what is made once for the whole process
        self.compiling = SignalSafeLock()  # apart from that, since it is held for seconds
        self.drivers_started = False
        self.drivers_lost = False  # this process was forked from one that had started them
        self.exiting = False
        self._exit_deadline = math.inf
        self._warned = False
        self._blocking_fork: set[int] = set()  # this set and the next hold thread ids
        self._forking: set[int] = set()
        self._registered = weakref.WeakValueDictionary[int, ForkAware]()

    def register(self, owner: ForkAware) -> None:
        self._registered[id(owner)] = owner

    def wait_until(self, is_over: Callable[[], bool]) -> None:
        """Poll, so that Ctrl-C leaves nothing held. At exit, all waits share one deadline."""
        pause = _POLL_SECONDS / 32
        while not is_over() and time.monotonic() < self._exit_deadline:
            time.sleep(pause := min(2 * pause, _POLL_SECONDS))

    def end_if_exiting(self) -> None:
        """On one of our threads, give up before a long step that the exit would have to await."""
        if self.exiting and threading.current_thread().name.startswith("caldgemm-"):
            raise SystemExit

    def warn_if_lost(self) -> None:
        if self.drivers_lost and not self._warned:
            self._warned = True
            warnings.warn(
                "a GPU's driver does not survive fork, so this process multiplies on CPU BLAS; "
                "start workers with 'spawn' or 'forkserver' to give them the GPU",
                CaldgemmWarning,
                stacklevel=2,
            )

    def without_fork(self, function: Callable[..., T], *arguments: object) -> T:
        """Call BLAS, or code that loads modules, and make other threads' forks wait for it.

        OpenBLAS stops its threads before a fork, and hangs if they are multiplying. A child hangs
        on a module that was half imported. The function must not wait for another thread's call.
        There is no lock, counter or context manager here, since Ctrl-C could leave one held.
        """
        thread = threading.get_ident()
        if thread in self._blocking_fork:
            return function(*arguments)
        try:
            self._blocking_fork.add(thread)
            while self._forking and self._forking != {thread}:
                self._blocking_fork.discard(thread)
                time.sleep(_POLL_SECONDS)
                self._blocking_fork.add(thread)
            return function(*arguments)
        finally:
            self._blocking_fork.discard(thread)

    def _before_fork(self) -> None:
        self._forking.add(thread := threading.get_ident())
        self.wait_until(lambda: self._blocking_fork <= {thread})

    def _after_fork_in_parent(self) -> None:
        self._forking.discard(threading.get_ident())

    def _after_fork(self) -> None:
        self.lock, self.compiling = SignalSafeLock(), SignalSafeLock()
        self._blocking_fork.clear()
        self._forking.clear()
        self.drivers_lost, self._warned = self.drivers_started, False
        for owner in self._owners():
            owner.after_fork()

    def _before_exit(self) -> None:
        self._exit_deadline, self.exiting = time.monotonic() + _EXIT_SECONDS, True
        # The waits are bounded, and cutting one short can abort the process.
        with on_ctrl_c(lambda: None):
            # All stop first, so that the others drain while a hung device uses up the time.
            for wait in filter(None, [owner.before_exit() for owner in self._owners()]):
                wait()
        if time.monotonic() >= self._exit_deadline:
            _log.warning("exiting although a device or a call is still busy")
        self._exit_deadline = math.inf  # for exit handlers that run after ours

    def _owners(self) -> list[ForkAware]:
        # Unlike iterating, this is safe while other threads register.
        return [owner for ref in self._registered.valuerefs() if (owner := ref()) is not None]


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
    """Keep the object for ever, since releasing a driver's object in a forked child can hang."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


RUNTIME = Runtime()
atexit.register(RUNTIME._before_exit)
os.register_at_fork(
    before=RUNTIME._before_fork,
    after_in_parent=RUNTIME._after_fork_in_parent,
    after_in_child=RUNTIME._after_fork,
)
