"""`caldgemm plugin check PATH`: build, verify and time a plugin for its author."""

import argparse
import math
from collections.abc import Sequence

from caldgemm.cli.options import positive_integer
from caldgemm.diagnostics.plugin_check import check_plugin
from caldgemm.errors import PluginError

_LONGEST_TIMEOUT_SECONDS = 1e6


def main(arguments: Sequence[str]) -> int:
    options = vars(_parser().parse_args(arguments))
    del options["command"]
    try:
        check_plugin(lambda line: print(line, flush=True), **options)
    except PluginError as error:
        print(f"FAILED in {error}")
        return 1
    print("PASSED")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="caldgemm plugin", description="Work on kernel plugins.")
    check = parser.add_subparsers(dest="command", required=True).add_parser(
        "check",
        help="build, verify and time a plugin",
        description="Build a plugin in a child process, verify it, and time it beside the built-in "
        "kernel. The exit status is 0 only for a right plugin.",
    )
    check.add_argument("plugin", metavar="PATH", help="a .so or .py file, or an entry point's name")
    check.add_argument("--devices", metavar="FILTER", help="default: the GPUs, or else the CPU")
    check.add_argument(
        "-Ot",
        "--transpose",
        dest="plugin_transpose",
        action="store_true",
        help="use, and so check, the plugin's transposition kernel",
    )
    check.add_argument(
        "--size",
        type=positive_integer,
        metavar="N",
        help="to time at; default: 4096, or 512 on a CPU",
    )
    check.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="of each step; default: 60",
    )
    return parser


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text!r}")
    return min(seconds, _LONGEST_TIMEOUT_SECONDS)
