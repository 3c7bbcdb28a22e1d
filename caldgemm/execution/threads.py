"""Worker threads.

concurrent.futures would do, but for the end of the process: its pools finish every queued job
before the interpreter may exit, and refuse new ones from atexit handlers.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from queue import SimpleQueue
from typing import TypeVar

from caldgemm import host

T = TypeVar("T")

_SIGNAL_CHECK_SECONDS = 0.2


class Jobs:
    """Functions that were handed to a pool together."""

    def __init__(self, count: int, then: Callable[[BaseException | None], None] | None) -> None:
        self.error: BaseException | None = None
        self._left = count
        self._then = then
        self._counting = threading.Lock()
        self._done = threading.Event()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def settle(self) -> None:
        # A signal that lands on another thread is noticed only when this one wakes.
        while not self._done.wait(_SIGNAL_CHECK_SECONDS):
            pass

    def wait(self) -> None:
        """Returns when all have ended, and raises the first error among them."""
        self.settle()
        if self.error is not None:
            raise self.error

    def _run(self, function: Callable[[], object]) -> None:
        try:
            function()
        except BaseException as error:
            self.error = self.error or error
        with self._counting:
            self._left -= 1
            if self._left:
                return
        try:
            if self._then is not None:
                self._then(self.error)
        finally:
            self._then = None
            self._done.set()


class Pool:
    """Daemon threads, started when first needed. One thread runs its jobs in order."""

    def __init__(
        self,
        name: str,
        threads: int = 1,
        cores: Collection[int] = (),
        on_start: Callable[[], object] | None = None,
    ) -> None:
        self.size = threads
        self._name, self._cores, self._on_start = name, cores, on_start
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()
        self._urgent: deque[tuple[Jobs, Callable[[], object]]] = deque()
        self._ordinary: deque[tuple[Jobs, Callable[[], object]]] = deque()
        self._tickets: SimpleQueue[bool] = SimpleQueue()

    def start(
        self,
        functions: Sequence[Callable[[], object]],
        urgent: bool = False,
        then: Callable[[BaseException | None], None] | None = None,
    ) -> Jobs:
        """`then` runs after the last function, on its thread, with the first error."""
        self._start_threads()
        jobs = Jobs(len(functions), then)
        (self._urgent if urgent else self._ordinary).extend((jobs, f) for f in functions)
        # Ctrl-C here may cost a ticket, so a thread always works until nothing is left.
        for _ in range(min(len(functions), self.size)):
            self._tickets.put(True)
        return jobs

    def call(self, function: Callable[[], T]) -> T:
        """Run on the pool and wait. Ctrl-C interrupts the waiting, as it could not a driver."""
        results: list[T] = []
        self.start([lambda: results.append(function())]).wait()
        return results[0]

    def close(self, timeout: float | None = None) -> None:
        """The threads end once the jobs are done."""
        with self._starting:
            threads, self._threads = self._threads, []
        for _ in threads:
            self._tickets.put(False)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(timeout)

    def _start_threads(self) -> None:
        with self._starting:
            while len(self._threads) < self.size:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)

    def _serve(self) -> None:
        if self._cores:
            host.bind_thread(self._cores)
        if self._on_start is not None:
            self._on_start()
        while self._tickets.get():
            while self._run_one():
                pass

    def _run_one(self) -> bool:
        for waiting in (self._urgent, self._ordinary):
            try:
                jobs, function = waiting.popleft()
            except IndexError:
                continue
            jobs._run(function)
            return True
        return False


def run_in_parallel(functions: Sequence[Callable[[], object]], threads: int) -> None:
    """For one-off passes over large arrays. Nothing is still running when this returns."""
    abandoned = threading.Event()
    pool = Pool("caldgemm-pass", max(1, min(threads, len(functions))))

    def unless_abandoned(function: Callable[[], object]) -> Callable[[], object]:
        return lambda: abandoned.is_set() or function()

    try:
        if functions:
            pool.start([unless_abandoned(function) for function in functions]).wait()
    finally:
        abandoned.set()
        pool.close()
