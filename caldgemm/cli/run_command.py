"""`caldgemm run`: execute a program, with its large BLAS and LAPACK calls on the engine."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from caldgemm.cli.options import add_emulation_and_memory
from caldgemm.config import EMULATION_WORDS, Config, with_environment
from caldgemm.dropin.launch import preloading_environment
from caldgemm.errors import ConfigError

# A shell's exit statuses.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def main(arguments: Sequence[str]) -> int:
    """Replace this process with the program. Return only if the program cannot start."""
    parser = _parser()
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        parser.error("name a program to run, as in: caldgemm run -- python script.py")
    environment = program_environment(parser, options)
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"caldgemm run: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN


def program_environment(
    parser: argparse.ArgumentParser, options: argparse.Namespace
) -> dict[str, str]:
    """Check the options of `add_options`, build the shim, and return what preloads it."""
    try:
        use_blas, emulation = False if options.no_blas else None, EMULATION_WORDS[options.emulation]
        config = Config(
            devices=options.devices,
            use_blas=use_blas,
            emulation=emulation,
            device_memory=options.device_memory,
        )
        config = with_environment(config)
    except ConfigError as error:
        parser.error(str(error))
    return preloading_environment(config, options.min_size, options.stats)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="caldgemm run",
        usage="%(prog)s [options] -- PROGRAM [ARGUMENT ...]",
        description="Run a program with its large BLAS and LAPACK calls on the engine.",
        allow_abbrev=False,
    )
    add_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--min-size",
        type=_size,
        metavar="N",
        help="offload calls whose sizes are all at least N (default: those that should gain)",
    )
    parser.add_argument(
        "--devices", metavar="FILTER", help="such as gpu, nvidia:gpu:0,2 or cpu (default: all GPUs)"
    )
    parser.add_argument(
        "--no-blas", action="store_true", help="run all of each offloaded call on devices"
    )
    add_emulation_and_memory(
        parser, "the most that a process uses on each device, as in 8GiB (default: a fair share)"
    )
    parser.add_argument(
        "--stats", action="store_true", help="print what was offloaded, what was not, and why"
    )


def _size(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be an integer of at least 0, not {text!r}")
    return int(text)
