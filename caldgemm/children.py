"""Starting this package in a fresh interpreter, and saying how that ended.

Fork would hang in OpenCL, and multiprocessing would run the user's main script again.
"""

import operator
import signal
import sys
from collections.abc import Callable
from pathlib import Path


def command_for(function: Callable[..., object], *arguments: str) -> list[str]:
    """The child imports as this process does, except that the working folder comes last."""
    search_path = sorted(map(str, sys.path), key=operator.not_)
    if (home := str(Path(__file__).parents[1])) not in search_path:
        search_path.insert(0, home)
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
