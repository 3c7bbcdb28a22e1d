"""The stream for each kind of line, and a terminal's progress line."""

import ctypes
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from caldgemm.errors import CaldgemmWarning
from caldgemm.system.files import naming

PROGRESS_DELAY_SECONDS = 1.0
_REDRAW_SECONDS = 0.25
_ERASE_LINE = "\r\x1b[K"


class Console:
    def __init__(
        self, program: str, json: bool, shows_progress: bool = True, debug: bool = False
    ) -> None:
        self._program, self._json = program, json
        self._shows_progress, self._debug = shows_progress, debug
        self._noticed: set[str] = set()
        self._lock = threading.Lock()
        self._drawn = False

    def json(self, line: str) -> None:
        self._write(line, sys.stdout)

    def answer(self, text: str) -> None:
        """Print what the user asked for by name, on stderr if --json needs stdout."""
        self._write(text, sys.stderr if self._json else sys.stdout)

    def result(self, text: str) -> None:
        """Print a result in words, unless --json reports it."""
        if not self._json:
            self._write(text, sys.stdout)

    def notice(self, *texts: str) -> None:
        """Print each text once, however many calls or channels bring it."""
        for text in texts:
            if text not in self._noticed:
                self._noticed.add(text)
                self._write(f"{self._program}: {text}", sys.stderr)

    @contextmanager
    def keeping_stdout_for_json(self) -> Iterator[None]:
        """With --json, send to stderr whatever a compiled plugin or a driver prints."""
        if not self._json or sys.stdout is not sys.__stdout__:
            yield
            return
        print(end="", flush=True)
        with os.fdopen(os.dup(1), "w") as results, redirect_stdout(results):
            os.dup2(2, 1)
            try:
                yield
            finally:
                ctypes.CDLL(None).fflush(None)
                os.dup2(results.fileno(), 1)

    @contextmanager
    def relaying_library(self) -> Iterator[None]:
        """Turn the library's warnings and its log into notices, since it prints nothing itself."""
        logger = logging.getLogger("caldgemm")
        level, handler = logger.level, _Relay(self.notice)
        logger.setLevel(logging.DEBUG if self._debug else logging.WARNING)
        logger.addHandler(handler)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", CaldgemmWarning)
                warnings.showwarning = lambda message, *_, **__: self.notice(str(message))
                yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)

    @contextmanager
    def progress(self, describe: Callable[[], str]) -> Iterator[None]:
        """Keep a line up to date while a long block runs, on a terminal only."""
        if not (self._shows_progress and sys.stderr.isatty()):
            yield
            return
        done, start = threading.Event(), time.perf_counter()

        def redraw() -> None:
            delay = PROGRESS_DELAY_SECONDS
            while not done.wait(delay):
                with self._lock:
                    line = f"{describe()} ({time.perf_counter() - start:.0f} s)"
                    print(_ERASE_LINE + line, end="", file=sys.stderr, flush=True)
                    self._drawn, delay = True, _REDRAW_SECONDS

        thread = threading.Thread(target=redraw, name="caldgemm-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._write("", sys.stderr)

    def _write(self, text: str, stream: TextIO) -> None:
        with self._lock:
            if self._drawn:
                print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
                self._drawn = False
            if text:
                with naming("<stderr>" if stream is sys.stderr else "<stdout>"):
                    print(text, file=stream, flush=True)


class _Relay(logging.Handler):
    def __init__(self, notice: Callable[[str], None]) -> None:
        super().__init__()
        self._notice = notice

    def emit(self, record: logging.LogRecord) -> None:
        self._notice(record.getMessage())
