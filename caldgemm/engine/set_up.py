"""The steps of set-up, how long each takes, and the thread that takes those that no call awaits.

A call waits only if it expects to win the wait back. Otherwise it uses what is ready.
"""

import logging
import platform
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from caldgemm.config import Config, forces_planning, is_repeatable
from caldgemm.engine import calibration
from caldgemm.errors import ThreadStartError
from caldgemm.planning import unused_settings
from caldgemm.system.cache import Record, UnreadableRecordError
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.threads import start

_log = logging.getLogger(__name__)


class Step(NamedTuple):
    """A part of the set-up, and about how long it takes with an empty cache and with a full one."""

    name: str
    cold_seconds: float
    warm_seconds: float


DEVICES = Step("devices", 3.0, 1.0)  # the drivers, the native kernels and their rates
EMULATION = Step("emulation", 3.0, 0.3)  # the emulating kernels and their rates
SOLVERS = Step("solvers", 2.0, 0.1)  # the kernels that work in place
_REPEAT_SECONDS = 0.03  # for another engine, which finds the drivers started and the programs built

Jobs = Mapping[Step, Callable[[], object]]

_taken: set[Step] = set()  # in this process
_is_awaited = ContextVar("is_awaited", default=False)


@contextmanager
def awaiting_set_up() -> Iterator[None]:
    """Make the calls of this thread wait for whatever they can use, as a measurement must."""
    token = _is_awaited.set(True)
    try:
        yield
    finally:
        _is_awaited.reset(token)


def note_taken(step: Step) -> None:
    """Remember, for other engines and processes, that the step is quicker from now on."""
    if step not in _taken:
        _taken.add(step)
        _record(step).read_or_measure(bool, lambda: (True, {}))


def expected_seconds(step: Step) -> float:
    if step in _taken:
        return _REPEAT_SECONDS
    with suppress(UnreadableRecordError):
        if _record(step).read(bool):
            return step.warm_seconds
    return step.cold_seconds


class SetUp:
    """One engine's set-up beside its work."""

    def __init__(self, config: Config, always_waits: bool) -> None:
        # A program that embeds Python may tear the drivers down before it stops our threads.
        is_embedded = not sys.orig_argv
        self._always_waits = always_waits or is_embedded or _demands_devices(config)
        self._thread: threading.Thread | None = None
        self._working: set[int] = set()  # thread ids
        RUNTIME.register(self)

    @property
    def is_awaited(self) -> bool:
        """Whether a call that starts now must wait, whatever it could win."""
        return self._always_waits or _is_awaited.get()

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, jobs: Jobs) -> None:
        """Take these steps in the background. If others are under way, a later call asks again."""
        if not jobs or self.is_running or RUNTIME.exiting:
            return
        run = partial(self._run, dict(jobs))
        self._thread = threading.Thread(target=run, name="caldgemm-set-up", daemon=True)
        try:
            start(self._thread)
        except ThreadStartError:
            self._always_waits = True

    def after_fork(self) -> None:
        self._working.clear()

    def before_exit(self) -> Callable[[], None]:
        return partial(RUNTIME.wait_until, lambda: not self._working)

    def _run(self, jobs: dict[Step, Callable[[], object]]) -> None:
        try:
            self._working.add(threading.get_ident())
            for step in jobs:
                RUNTIME.end_if_exiting()
                jobs[step]()
        except SystemExit:
            pass
        except Exception as error:
            # The next call takes the step itself, and so can warn or raise as usual.
            self._always_waits = True
            _log.info("set-up in the background stopped, since %s", error)
        finally:
            jobs.clear()  # which may free a driver's objects, so the exit waits for that too
            self._working.discard(threading.get_ident())


def _demands_devices(config: Config) -> bool:
    """Tell whether the settings need a device, or could be refused only once it is open."""
    is_cramped = (config.device_memory or sys.maxsize) < calibration.LEAST_BUDGET_BYTES
    concerns_devices = bool(unused_settings.notes_on_blas(config))
    return forces_planning(config) or is_repeatable(config) or concerns_devices or is_cramped


def _record(step: Step) -> Record:
    return Record("set-up", 1, (step.name, platform.node()), calibration.KEPT_SECONDS)
