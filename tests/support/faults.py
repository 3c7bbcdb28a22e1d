"""Interrupting a call, and failing or counting the commands that its devices get."""

import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial

from caldgemm import DeviceError
from caldgemm.execution.watch import Watch, watching
from caldgemm.families.ozaki import variants

COMMANDS = ("allocate", "commit", "upload", "pack", "multiply", "download", "mapped", "wait")
COMMANDS += ("certify", "multiply_certified", "copy", "launch")


def link_types():
    from caldgemm.backends.opencl.link import OpenCLLink

    yield OpenCLLink
    with suppress(ImportError):
        from caldgemm.backends.cuda.link import CudaLink

        yield CudaLink


def wrap_command(monkeypatch, name, wrap):
    """Replace a command of every back end's link with what `wrap` makes of it."""
    for link in link_types():
        monkeypatch.setattr(link, name, wrap(getattr(link, name)))


class Saboteur:
    """Fails the n-th command to any device. A failed `wait` stands for an event in error."""

    def __init__(self, monkeypatch, commands=COMMANDS, error=DeviceError):
        self.failed, self._error = None, error
        self._left, self._interrupt, self._lock = -1, None, threading.Lock()
        for name in commands:
            wrap_command(monkeypatch, name, partial(self._wrap, name))
        monkeypatch.setattr(variants, "self_check", partial(self._sparing, variants.self_check))

    def arm(self, position, interrupt=None):
        """With `interrupt`, the command calls that and then succeeds."""
        self.failed, self._left, self._interrupt = None, position, interrupt

    def _sparing(self, self_check, *arguments):
        """A fault in a self-check only drops that variant, which other tests cover."""
        left, self._left = self._left, -1
        try:
            return self_check(*arguments)
        finally:
            self._left = left

    def _wrap(self, name, command):
        def sabotaged(*arguments, **options):
            with self._lock:
                self._left -= 1
                is_due = self._left == -1
            try:
                if not is_due:
                    return command(*arguments, **options)
                self.failed = name
                if self._interrupt:
                    self._interrupt()
                    return command(*arguments, **options)
                if name == "wait":
                    command(*arguments)
                raise self._error("injected")
            finally:
                del arguments  # or a traceback would keep their buffers

        return sabotaged


def counted_commands(monkeypatch):
    """Return a counter of the commands that are enqueued from now on."""
    counts, lock = Counter(), threading.Lock()

    def counting(name, command):
        def counted(*arguments, **options):
            with lock:
                counts[name] += 1
            return command(*arguments, **options)

        return counted

    for name in ("upload", "pack", "multiply", "download", "copy"):
        wrap_command(monkeypatch, name, partial(counting, name))
    return counts


@contextmanager
def interrupting(error):
    """Yield a function that has a signal handler raise on the main thread once, and awaits that."""
    first, raised = threading.Lock(), threading.Event()

    def handle(number, frame):
        raised.set()
        raise error

    def interrupt(*_):
        if first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        while not raised.is_set():
            time.sleep(0.001)

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGUSR1, before)


@contextmanager
def interrupted_after_a_tile(error):
    with interrupting(error) as interrupt, watching(Watch(progress=interrupt)):
        yield
