"""A child process for trials, so that one which hangs or crashes takes nothing else with it.

It is a fresh interpreter: fork would hang in OpenCL, and multiprocessing would run the user's main
script again. Calls and answers cross as pickles.
"""

import ctypes
import operator
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeVar, cast

from caldgemm.errors import BuildError, CaldgemmError, ConfigError, PluginError

Failure = Literal["failed", "wrong", "hung", "crashed"]
T = TypeVar("T")

START_SECONDS = 120.0  # enough for imports and drivers on a slow machine
_EXIT_SECONDS = 5.0
_LONGEST_WAIT_SECONDS = 1e6  # poll counts milliseconds in 32 bits
_SUMMARY_CHARACTERS = 600
_PR_SET_PDEATHSIG = 1
_STANDARD_ERROR = 2


class TrialError(CaldgemmError):
    def __init__(self, status: Failure, cause: str) -> None:
        super().__init__(cause)
        self.status = status
        self.summary = " ".join(cause.split())[:_SUMMARY_CHARACTERS]


class Progress(NamedTuple):
    """A running trial's message, which restarts the time limit at `seconds`."""

    message: Any
    seconds: float


class _FailedCall(NamedTuple):
    status: Failure
    cause: str
    is_harmless: bool  # nothing ran on a device, so the process can still be trusted


class _Running(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection
    output: IO[bytes]


class Child:
    """A process that starts when it is needed, and again after a failure."""

    def __init__(
        self,
        make_state: Callable[[], object] | None = None,
        environment: Mapping[str, str] | None = None,
        shows_output: bool = False,
    ) -> None:
        """Start nothing yet. In the child, `make_state` makes each function's first argument."""
        self._make_state, self._shows_output = make_state, shows_output
        self._environment = dict(environment or {})
        self._running: _Running | None = None

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        seconds: float,
        on_progress: Callable[[Any], object] = print,
    ) -> T:
        """Call the function in the child. Whatever goes wrong raises TrialError."""
        running = self._running = self._running or self._start()
        try:
            running.output.truncate(0)
            with suppress(OSError):  # if it has died, receiving says how
                running.connection.send((self._make_state, function, arguments))
            while isinstance(answer := _receive(running, seconds), Progress):
                on_progress(answer.message)
                seconds = answer.seconds
        except BaseException:
            self._kill()
            raise
        if not isinstance(answer, _FailedCall):
            return cast(T, answer)
        if not answer.is_harmless:
            self._kill()
        raise TrialError(answer.status, answer.cause)

    def close(self, seconds: float = _EXIT_SECONDS) -> int | None:
        """End the process, and return its exit status unless it had to be killed."""
        try:
            if self._running is not None:
                self._running.connection.close()
                with suppress(subprocess.TimeoutExpired):
                    return self._running.process.wait(seconds)
            return None
        finally:
            self._kill()

    def _start(self) -> _Running:
        ours, theirs = Pipe()
        output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with theirs:
            process = subprocess.Popen(
                command_for(_serve, str(theirs.fileno())),
                env=os.environ | self._environment,
                stdin=subprocess.PIPE,
                stdout=_STANDARD_ERROR if self._shows_output else output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, and must not look like a crash
            )
        return _Running(process, ours, output)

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


def command_for(function: Callable[..., object], *arguments: str) -> list[str]:
    """Return a command that calls the function, on our sys.path with the working folder last."""
    search_path = sorted(map(str, sys.path), key=operator.not_)
    if (package_parent := str(Path(__file__).parents[2])) not in search_path:
        search_path.insert(0, package_parent)
    name = function.__name__
    code = (
        f"import sys; sys.path[:] = {search_path!r}; "
        f"from {function.__module__} import {name}; {name}(*sys.argv[1:])"
    )
    return [sys.executable, "-c", code, *arguments]


def describe_exit(status: int) -> str:
    if status < 0:
        return f"the process crashed with signal {-status} ({signal.strsignal(-status)})"
    return f"the process exited with status {status} before it had finished"


def _receive(running: _Running, seconds: float) -> Any:
    process, connection, output = running
    with suppress(EOFError, OSError):
        if not connection.poll(min(max(seconds, 0.0), _LONGEST_WAIT_SECONDS)):
            raise TrialError("hung", f"no answer within {seconds:.3g} s")
        return connection.recv()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    output.seek(0)
    last_line = output.read().decode(errors="replace").strip().splitlines()[-1:]
    raise TrialError("crashed", ": ".join([describe_exit(process.returncode or 0), *last_line]))


# The rest runs in the child.

_parent: Connection


def send_progress(message: object, seconds: float) -> None:
    _parent.send(Progress(message, seconds))


def _serve(descriptor: str) -> None:
    global _parent
    _die_with_parent()
    os.set_inheritable(int(descriptor), False)
    _parent = Connection(int(descriptor))
    states: list[object] = []
    while True:
        try:
            make_state, function, arguments = _parent.recv()
        except EOFError:
            return
        try:
            if make_state and not states:
                states.append(make_state())
            answer = function(*states, *arguments)
        except TrialError as error:
            answer = _FailedCall(error.status, str(error), is_harmless=False)
        except Exception as error:
            kind = "" if isinstance(error, CaldgemmError) else f"{type(error).__name__}: "
            answer = _FailedCall("failed", f"{kind}{error}", _is_harmless(error))
        _parent.send(answer)


def _is_harmless(error: BaseException | None) -> bool:
    if isinstance(error, PluginError):  # also raised for a launch that went wrong
        return isinstance(error.__cause__, BuildError)
    if error is None or isinstance(error, ConfigError | BuildError):
        return error is not None
    return _is_harmless(error.__cause__)


def _die_with_parent() -> None:
    """End with the parent, even in the middle of a kernel that never returns."""

    def await_end_of_input() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=await_end_of_input, daemon=True).start()
    # That thread needs the GIL, which a plugin may be holding.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
