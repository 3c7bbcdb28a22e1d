"""Pools of worker threads.

concurrent.futures would do, but for the end of the process: its pools finish every queued job
before the interpreter may exit, and refuse new ones from atexit handlers.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from caldgemm.errors import CaldgemmError, ThreadStartError, drop_locals
from caldgemm.system import topology
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock

T = TypeVar("T")

_SIGNAL_CHECK_SECONDS = 0.2


def start(thread: threading.Thread) -> None:
    """Start a thread, or raise ThreadStartError."""
    being_handled = sys.exc_info()[1]
    try:
        thread.start()
    except RuntimeError as error:
        # A signal handler's exception can make `start` release a lock that it does not hold.
        if error.__context__ not in (None, being_handled):
            raise error.__context__ from None
        raise ThreadStartError(str(error)) from None


class Latch:
    """A flag that is set once, for good. Ctrl-C inside an Event's wait can leave that locked."""

    def __init__(self) -> None:
        self.is_set = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        self.is_set = True
        self._wakeups.put(None)

    def wait(self) -> None:
        # A signal that lands on another thread is noticed only when this one wakes.
        while not self.is_set:
            with suppress(Empty):
                self._wakeups.get(timeout=_SIGNAL_CHECK_SECONDS)
                self._wakeups.put(None)  # for any other thread that waits


class Jobs:
    """Functions that were handed to a pool together."""

    def __init__(self, count: int, then: Callable[[BaseException | None], None] | None) -> None:
        self.error: BaseException | None = None
        self.ended = Latch()
        self._left = count
        self._then = then
        self._counting = threading.Lock()

    def wait(self) -> None:
        """Wait until all have ended, and raise the first error among them, once."""
        self.ended.wait()
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.error = None  # whose traceback leads back here

    def _count(self, error: BaseException | None) -> None:
        drop_locals(error)
        with self._counting:
            self.error = self.error or error
            self._left -= 1
            if self._left:
                return
        try:
            if self._then is not None:
                self._then(self.error)
        finally:
            self._then = None
            self.ended.set()


class ThreadPool:
    """Daemon threads that start when first needed. A pool of one runs its jobs in order."""

    def __init__(
        self,
        name: str,
        threads: int = 1,
        cores: Collection[int] = (),
        on_start: Callable[[], object] | None = None,
    ) -> None:
        self.size = threads
        # After this many seconds with no job, a thread calls the function once.
        self.when_idle: tuple[float, Callable[[], object]] | None = None
        self._name, self._cores, self._on_start = name, cores, on_start
        self._threads: list[threading.Thread] = []
        self._lock = SignalSafeLock()  # guards the list of threads, and closing
        # Whoever holds this keeps a pool of one from its next job, and may act in its place.
        self.turn: AbstractContextManager[object] = (
            SignalSafeLock() if threads == 1 else nullcontext()
        )
        self._closed = False
        self._ended: set[threading.Thread] = set()
        self._urgent: deque[tuple[Jobs, Callable[[], object]]] = deque()
        self._ordinary: deque[tuple[Jobs, Callable[[], object]]] = deque()
        self._wakeups: SimpleQueue[bool] = SimpleQueue()

    def start(
        self,
        functions: Sequence[Callable[[], object]],
        urgent: bool = False,
        then: Callable[[BaseException | None], None] | None = None,
    ) -> Jobs:
        """Queue the functions. `then` runs after the last, on its thread, with the first error."""
        jobs = Jobs(len(functions), then)
        with self._lock:
            self.start_threads()
            try:
                (self._urgent if urgent else self._ordinary).extend([(jobs, f) for f in functions])
            finally:
                self._wakeups.put(True)  # one is enough, as a thread works until nothing is left
        for _ in range(min(len(functions), self.size) - 1):
            self._wakeups.put(True)
        return jobs

    def call(self, function: Callable[[], T]) -> T:
        """Run on the pool and wait. Ctrl-C interrupts the waiting, as it could not a driver."""
        results: list[T] = []
        self.start([lambda: results.append(function())]).wait()
        return results[0]

    def afterwards(self, function: Callable[[], object]) -> None:
        """Run behind the jobs so far, but start no thread for it. A closed pool does nothing."""
        with self._lock:
            if self._closed:
                return
            if self._threads:
                self.start([function])
            else:
                function()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() in self._threads

    def close(self) -> None:
        """Refuse new jobs for good, and wait for the others. Any threads may do so, repeatedly."""
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._wakeups.put(False)
        others = set(self._threads) - {threading.current_thread()}
        # Before Python 3.13, Ctrl-C during `join` marks a running thread as ended.
        RUNTIME.wait_until(lambda: others <= self._ended)
        for thread in others & self._ended:
            thread.join()

    def start_threads(self) -> None:
        with self._lock:
            if self._closed:
                raise CaldgemmError("this engine is closed")
            while len(self._threads) < self.size:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                try:
                    self._threads.append(thread)
                    start(thread)
                except BaseException:
                    # After Ctrl-C the thread may be running or not. It ends when it finds itself
                    # unlisted, since a second thread would break the order of the jobs.
                    self._threads.remove(thread)
                    raise

    def _serve(self) -> None:
        with self._lock:
            if not self.is_current:
                return
        try:
            if self._cores:
                topology.bind_thread(self._cores)
            if self._on_start is not None:
                self._on_start()
            while self._next_wakeup():
                while self._run_one():
                    pass
        finally:
            self._ended.add(threading.current_thread())

    def _next_wakeup(self) -> bool:
        if self.when_idle is not None:
            seconds, function = self.when_idle
            try:
                return self._wakeups.get(timeout=seconds)
            except Empty:
                with self.turn:
                    function()
        return self._wakeups.get()

    def _run_one(self) -> bool:
        for waiting in (self._urgent, self._ordinary):
            try:
                jobs, function = waiting.popleft()
            except IndexError:
                continue
            with self.turn:
                jobs._count(_error_of(function))
            del jobs, function  # an error's traceback leads here too
            return True
        return False


def run_in_parallel(
    functions: Sequence[Callable[[], object]],
    threads: int,
    cores: Collection[int],
    meanwhile: Callable[[], object] = lambda: None,
) -> None:
    """Run the functions on a temporary pool, and `meanwhile` here. None outlasts the call."""
    cancelled, jobs = threading.Event(), None
    pool = ThreadPool("caldgemm-pass", max(1, min(threads, len(functions))), cores)

    def unless_cancelled(function: Callable[[], object]) -> Callable[[], object]:
        return lambda: cancelled.is_set() or function()

    try:
        with suppress(ThreadStartError):
            jobs = pool.start(list(map(unless_cancelled, functions))) if functions else None
        meanwhile()
        if jobs:
            jobs.wait()
        else:
            for function in functions:
                function()
    finally:
        cancelled.set()
        pool.close()


def _error_of(function: Callable[[], object]) -> BaseException | None:
    try:
        function()
    except BaseException as error:
        return error
    return None
