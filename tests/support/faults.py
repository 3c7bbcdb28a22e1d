"""These helpers interrupt a call, and fail or count the commands that its devices get."""

import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager

from caldgemm import DeviceError
from caldgemm.backends.opencl.link import OpenCLLink
from caldgemm.execution.watch import Watch, watching

COMMANDS = ("allocate", "commit", "upload", "pack", "multiply", "download", "mapped", "wait")
COMMANDS += ("certify", "multiply_certified", "copy")


class Saboteur:
    """Fails the n-th command to any device. A failed `wait` stands for an event in error."""

    def __init__(self, monkeypatch, commands=COMMANDS, error=DeviceError):
        self.failed, self._error = None, error
        self._left, self._lock = -1, threading.Lock()
        for name in commands:
            monkeypatch.setattr(OpenCLLink, name, self._wrap(name, getattr(OpenCLLink, name)))

    def arm(self, position):
        self.failed, self._left = None, position

    def _wrap(self, name, command):
        def sabotaged(*arguments, **options):
            with self._lock:
                self._left -= 1
                is_due = self._left == -1
            if not is_due:
                return command(*arguments, **options)
            self.failed = name
            if name == "wait":
                command(*arguments)
            raise self._error("injected")

        return sabotaged


def counted_commands(monkeypatch, names=("upload", "pack", "multiply", "download", "copy")):
    """Return a counter of the commands that are enqueued from now on."""
    counts, lock = Counter(), threading.Lock()

    def counting(name, command):
        def counted(*arguments, **options):
            with lock:
                counts[name] += 1
            return command(*arguments, **options)

        return counted

    for name in names:
        monkeypatch.setattr(OpenCLLink, name, counting(name, getattr(OpenCLLink, name)))
    return counts


@contextmanager
def interrupted_after_a_tile(error):
    """Have a signal handler raise on the main thread. Workers that finish a tile wait for that."""
    first, raised = threading.Lock(), threading.Event()

    def handle(number, frame):
        raised.set()
        raise error

    def progress(flops):
        if first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        while not raised.is_set():
            time.sleep(0.001)

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        with watching(Watch(progress=progress)):
            yield
    finally:
        signal.signal(signal.SIGUSR1, before)
