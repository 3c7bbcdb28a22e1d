"""The lock for code that a signal handler's exception can interrupt."""

import _thread


class SignalSafeLock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that is never left held by a `with` block that Ctrl-C interrupts.

    Python 3.14 runs signal handlers between a built-in `__enter__` and its block, and then skips
    `__exit__` (CPython issue 148874). Every version runs them before an `__exit__` in Python. So
    this lock is entered in Python and left in C.
    """

    @property
    def is_mine(self) -> bool:
        return bool(self._is_owned())  # type: ignore[attr-defined]

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            try:  # noqa: SIM105  (suppress would give a second signal time to strike)
                self.release()
            except RuntimeError:
                pass  # the signal came during the wait
            raise
