"""Running a plugin in a child process, where it may crash or hang."""

import faulthandler
import json
import os
import pkgutil
import select
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, TextIO

from caldgemm.children import command_for, describe_exit
from caldgemm.errors import CaldgemmError, PluginError

_START_SECONDS = 120.0  # for imports and drivers, which are not the plugin's time
_ORPHAN_GRACE_SECONDS = 10.0
_STANDARD_ERROR = 2


class Progress:
    """The child's line to its parent."""

    def __init__(self, pipe: TextIO, step_seconds: float) -> None:
        self._pipe, self._step_seconds = pipe, step_seconds

    def begin(self, step: str) -> None:
        """Start a step's clock."""
        # Should the parent be killed, this ends a child that hangs.
        faulthandler.dump_traceback_later(self._step_seconds + _ORPHAN_GRACE_SECONDS, exit=True)
        self.send("step", step)

    def say(self, line: str) -> None:
        self.send("line", line)

    def send(self, kind: str, text: str) -> None:
        print(json.dumps([kind, text]), file=self._pipe, flush=True)


def run_in_child(job: str, step_seconds: float, **options: Any) -> Iterator[str]:
    """Call the `module:function` that `job` names with a Progress, and yield what it says.

    Any end other than its return raises a PluginError that opens with the step's name.
    """
    reader, writer = os.pipe()
    request = json.dumps([job, step_seconds, options])
    with os.fdopen(reader, "rb", buffering=0) as pipe, tempfile.TemporaryDirectory() as scratch:
        try:
            child = subprocess.Popen(
                command_for(_serve, str(writer), request),
                env=_environment(scratch),
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=[writer],
            )
        finally:
            os.close(writer)
        step, limit, returned = "start", _START_SECONDS, False
        try:
            while select.select([pipe], [], [], limit)[0]:
                if not (message := pipe.readline()):
                    status = child.wait(limit)
                    if status or not returned:
                        raise PluginError(f"{step}: {describe_exit(status)}")
                    return
                kind, text = json.loads(message)
                if kind == "step":
                    step, limit = text, step_seconds
                elif kind == "line":
                    yield text
                elif kind == "error":
                    raise PluginError(f"{step}: {text}")
                returned = kind == "returned"
            raise subprocess.TimeoutExpired(step, limit)
        except subprocess.TimeoutExpired:
            raise PluginError(
                f"{step}: timed out after {limit:g} s, so it hangs or is slow"
            ) from None
        finally:
            child.kill()
            child.wait()


def _environment(scratch: str) -> dict[str, str]:
    return os.environ | {
        "PYTHONDONTWRITEBYTECODE": "1",
        "TMPDIR": scratch,  # a killed child cannot clean up
        "CUDA_CACHE_DISABLE": "1",  # NVIDIA's cache does not notice a changed header
    }


def _serve(descriptor: str, request: str) -> None:
    job, step_seconds, options = json.loads(request)
    os.set_inheritable(int(descriptor), False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is the parent's to report
    with os.fdopen(int(descriptor), "w") as pipe:
        progress = Progress(pipe, step_seconds)
        try:
            pkgutil.resolve_name(job)(progress, **options)
        except Exception as error:
            known = isinstance(error, CaldgemmError)
            progress.send("error", str(error) if known else f"{type(error).__name__}: {error}")
        else:
            progress.send("returned", "")
