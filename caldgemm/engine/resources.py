"""An engine's life cycle: admitting calls, closing, fork and exit."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from caldgemm.config import Config
from caldgemm.engine.device_set import Internals
from caldgemm.engine.scheduler import Scheduler
from caldgemm.engine.submissions import Submissions
from caldgemm.errors import CaldgemmError, ThreadStartError, drop_locals
from caldgemm.system.lifecycle import RUNTIME, leak
from caldgemm.system.threads import start

T = TypeVar("T")


class EngineResources:
    """An engine's threads and devices, held apart so that they end when it is dropped.

    Calls reach them only through `admit`. Closing refuses new calls, then waits for the admitted
    ones and for what they submitted, and only then frees anything.
    """

    def __init__(self, config: Config, internals: Internals) -> None:
        self._config, self._internals = config, internals
        self.closed = False
        self._start()
        RUNTIME.register(self)

    def check_open(self) -> None:
        if self.closed:
            raise CaldgemmError("this engine is closed")

    def admit(self, function: Callable[..., T], *arguments: object) -> T:
        """Run the function as a call that `close` waits for, or raise if it is too late."""
        # No lock, counter or context manager, since Ctrl-C could leave one held.
        call, calls, may_wait = object(), self._calls, True
        try:
            calls[call] = threading.get_ident()
            self.check_open()
            try:
                return function(*arguments)
            except BaseException as error:
                # Ctrl-C does not wait for the devices to drain. They free their memory when idle.
                may_wait = not isinstance(error, KeyboardInterrupt)
                drop_locals(error)
                raise
            finally:
                if may_wait and len(calls) == 1:
                    self.scheduler.device_set.give_back_memory()
        finally:
            calls.pop(call, None)

    def close(self) -> None:
        self.closed = True
        is_caller = threading.get_ident() in list(self._calls.values())
        if is_caller or self.submissions.threads.is_current:
            self.close_in_background()  # a callback or a signal handler cannot wait for its caller
            return
        try:
            self._drain()
        except KeyboardInterrupt:
            self.abort()
            raise

    def abort(self) -> None:
        """Close now: stop all writing, and let the devices drain in the background."""
        self.closed = True
        self._cancel()
        self.close_in_background()
        self.scheduler.await_writes()

    def close_in_background(self) -> None:
        if not RUNTIME.exiting:
            with suppress(ThreadStartError):
                start(threading.Thread(target=self._drain, name="caldgemm-close", daemon=True))

    def after_fork(self) -> None:
        leak((self.scheduler, self.submissions))
        inherited = self.submissions.pending
        self._start()
        for future in inherited:
            if not future.done():
                future.set_exception(CaldgemmError("this product belongs to the parent process"))

    def before_exit(self) -> Callable[[], None]:
        self._cancel()
        return self._drain_and_restart

    def _start(self) -> None:
        self.scheduler = Scheduler(self._config, self._internals)
        self.submissions = Submissions(self.scheduler)
        self._calls: dict[object, int] = {}  # the thread of each

    def _cancel(self) -> None:
        self.scheduler.abort()
        for future in list(self.submissions.pending):
            future.cancel()

    def _drain(self) -> None:
        calls, submitter, scheduler = self._calls, self.submissions.threads, self.scheduler
        RUNTIME.wait_until(lambda: not calls)
        submitter.close()
        scheduler.close()

    def _drain_and_restart(self) -> None:
        self._drain()
        self._start()  # for exit handlers that run after ours, on BLAS
