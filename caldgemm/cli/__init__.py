"""The commands `caldgemm` and `dgemm_bench`. Each module has `main(arguments)`."""

import importlib
import os
import sys
from collections.abc import Sequence

from caldgemm import CaldgemmError, __version__
from caldgemm.engine.set_up import awaiting_set_up

_COMMANDS = {
    "check": "test and time every kernel on this machine, for a bug report",
    "devices": "list the devices, and why any is skipped",
    "jupyter": "register a Jupyter kernel that runs as under `caldgemm run`",
    "linpack": "solve and check HPL's problem, for this machine's Linpack figure",
    "plugin": "check and time a kernel plugin",
    "run": "run a program with its large BLAS and LAPACK calls on the engine",
    "tune": "search for this machine's best settings and store them",
}
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in _COMMANDS:
        return _run(f"caldgemm {command}", f"{command}_command", rest)
    if command == "--version":
        print(f"caldgemm {__version__}")
    elif command in ("-h", "--help"):
        print("usage: caldgemm COMMAND [--help]\n")
        print("\n".join(f"  {name:9}{summary}" for name, summary in _COMMANDS.items()))
    else:
        print(f"caldgemm: no command {command!r}; try {', '.join(_COMMANDS)}", file=sys.stderr)
        return 2
    return 0


def bench_main(arguments: Sequence[str] | None = None) -> int:
    return _run("dgemm_bench", "bench", sys.argv[1:] if arguments is None else arguments)


def _run(name: str, module: str, arguments: Sequence[str]) -> int:
    try:
        with awaiting_set_up():  # a command reports on the devices, never on a stand-in
            return int(importlib.import_module(f"{__name__}.{module}").main(list(arguments)))
    except BrokenPipeError:  # the reader has closed the pipe; the flush at exit must not raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (CaldgemmError, OSError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
