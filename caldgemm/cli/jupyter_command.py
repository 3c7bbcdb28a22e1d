"""`caldgemm jupyter`: register a Jupyter kernel that starts through `caldgemm run`."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from caldgemm.cli import run_command
from caldgemm.errors import CaldgemmError
from caldgemm.system.files import replace_file

# A kernel starts in its notebook's folder, whose modules `-m caldgemm` would let hide Python's own.
_CALDGEMM = (
    "import sys; sys.path = [*filter(None, sys.path)]; "
    "from caldgemm.cli import main; sys.exit(main())"
)
# ipykernel puts a pipe in place of stderr, which nothing reads when the statistics are printed.
_KERNEL_WITH_STATS = (
    "import atexit, os, sys; sys.path = [*filter(None, sys.path)]; "
    "atexit.register(os.dup2, os.dup(2), 2); "
    "from ipykernel.kernelapp import launch_new_instance; launch_new_instance()"
)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="caldgemm jupyter",
        description="Register a Jupyter kernel of this Python that runs as under `caldgemm run`.",
        allow_abbrev=False,
    )
    _add_own_options(parser)
    run_command.add_options(parser)
    options = parser.parse_args(arguments)
    run_command.program_environment(parser, options)  # a notebook would only say "kernel died"
    try:
        from ipykernel.kernelspec import get_kernel_dict
        from jupyter_core.paths import ENV_JUPYTER_PATH, jupyter_data_dir
    except ImportError as error:
        raise CaldgemmError(f"install ipykernel for {sys.executable} first ({error})") from None

    _, run_options = _add_own_options(argparse.ArgumentParser()).parse_known_args(arguments)
    launcher = ["-c", _KERNEL_WITH_STATS] if options.stats else ["-m", "ipykernel_launcher"]
    # As in ipykernel's own spec: its debugger cannot stop in frozen modules, and warns of them.
    kernel = [sys.executable, "-Xfrozen_modules=off", *launcher, "-f", "{connection_file}"]
    argv = [sys.executable, "-c", _CALDGEMM, "run", *run_options, "--", *kernel]
    folder = ENV_JUPYTER_PATH[0] if options.sys_prefix else jupyter_data_dir()
    path = Path(folder, "kernels", options.name, "kernel.json")
    spec = get_kernel_dict() | {"display_name": f"Python ({options.name})"}
    spec |= _earlier_spec(path) | {"argv": argv}
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, json.dumps(spec, indent=1).encode())
    print(f'Registered the kernel "{spec["display_name"]}" in {path.parent}')
    return 0


def _add_own_options(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "--name", type=_name, default="caldgemm", help="the kernel's name (default: %(default)s)"
    )
    parser.add_argument(
        "--sys-prefix",
        action="store_true",
        help="register it in this Python's environment, and not for the user",
    )
    return parser


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", text):
        raise argparse.ArgumentTypeError(
            f"must be a letter or digit, then any of those and of '.', '_' and '-', not {text!r}"
        )
    return text.lower()  # as Jupyter lists it


def _earlier_spec(path: Path) -> dict[str, Any]:
    """Return what this command registered before, with the user's changes to it."""
    try:
        spec = dict(json.loads(path.read_bytes()))
        if _CALDGEMM in spec["argv"]:
            return spec
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError):
        pass
    raise CaldgemmError(f"{path} belongs to another kernel; choose another --name")
