"""A process that runs trials, so that one which hangs or crashes takes nothing else with it."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, Generic, NamedTuple, TypeVar

from caldgemm.children import command_for, describe_exit
from caldgemm.errors import BuildError, CaldgemmError, ConfigError, PluginError
from caldgemm.tuning.results import Failure

State = TypeVar("State")
T = TypeVar("T")

_EXIT_SECONDS = 5.0
_LONGEST_WAIT_SECONDS = 1e6  # poll counts milliseconds in 32 bits
_CAUSE_CHARACTERS = 600
_PR_SET_PDEATHSIG = 1


class TrialError(CaldgemmError):
    def __init__(self, status: Failure, cause: str) -> None:
        super().__init__(" ".join(cause.split())[:_CAUSE_CHARACTERS])
        self.status = status


class _Refusal(NamedTuple):
    status: Failure
    cause: str
    is_harmless: bool  # nothing ran on a device, so the process can still be trusted


class _Running(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection
    output: IO[bytes]


class Child(Generic[State]):
    """Keeps one State in another process, which starts when needed and again after a failure."""

    def __init__(self, make_state: Callable[[], State]) -> None:
        self._make_state = make_state
        self._running: _Running | None = None

    def call(self, function: Callable[..., T], *arguments: Any, seconds: float) -> T:
        """function(state, *arguments) over there. Whatever goes wrong raises TrialError."""
        process, connection, output = self._running = self._running or _start()
        try:
            output.truncate(0)
            connection.send((self._make_state, function, arguments))
            if not connection.poll(min(max(seconds, 0.0), _LONGEST_WAIT_SECONDS)):
                raise TrialError("hung", f"no answer within {seconds:.3g} s")
            answer: T | _Refusal = connection.recv()
        except (EOFError, OSError):
            cause = _cause_of_death(process, output)
            self._kill()
            raise TrialError("crashed", cause) from None
        except BaseException:
            self._kill()
            raise
        if not isinstance(answer, _Refusal):
            return answer
        if not answer.is_harmless:
            self._kill()
        raise TrialError(answer.status, answer.cause)

    def close(self) -> None:
        try:
            if self._running is not None:
                self._running.connection.close()
                with suppress(subprocess.TimeoutExpired):
                    self._running.process.wait(_EXIT_SECONDS)
        finally:
            self._kill()

    def _kill(self) -> None:
        if self._running is None:
            return
        (process, connection, output), self._running = self._running, None
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck inside a driver may outlive even that.
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_EXIT_SECONDS)
        connection.close()
        output.close()


def _start() -> _Running:
    ours, theirs = Pipe()
    output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
    with theirs:
        process = subprocess.Popen(
            command_for(_serve, str(theirs.fileno())),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the parent, and must not look like a crash
        )
    return _Running(process, ours, output)


def _cause_of_death(process: subprocess.Popen[bytes], output: IO[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    output.seek(0)
    last_words = output.read().decode(errors="replace").strip().splitlines()[-1:]
    return ": ".join([describe_exit(process.returncode or 0), *last_words])


def _serve(descriptor: str) -> None:
    """The child's whole life."""
    _die_with_parent()
    os.set_inheritable(int(descriptor), False)
    connection, state = Connection(int(descriptor)), None
    while True:
        try:
            make_state, function, arguments = connection.recv()
        except EOFError:
            return
        try:
            state = state or make_state()
            answer = function(state, *arguments)
        except TrialError as error:
            answer = _Refusal(error.status, str(error), is_harmless=False)
        except Exception as error:
            cause = str(error) if isinstance(error, CaldgemmError) else repr(error)
            answer = _Refusal("failed", cause, _is_harmless(error))
        connection.send(answer)


def _is_harmless(error: BaseException | None) -> bool:
    if isinstance(error, PluginError):  # also raised for a launch that went wrong
        return isinstance(error.__cause__, BuildError)
    if error is None or isinstance(error, ConfigError | BuildError):
        return error is not None
    return _is_harmless(error.__cause__)


def _die_with_parent() -> None:
    """Even in the middle of a kernel that never returns."""

    def await_end_of_input() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=await_end_of_input, daemon=True).start()
    if sys.platform == "linux":  # that thread needs the GIL, which a plugin may be holding
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
