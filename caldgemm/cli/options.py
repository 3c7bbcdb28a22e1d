"""The options and kinds of value that several commands share."""

import argparse
from contextlib import suppress

from caldgemm.config import EMULATION_WORDS
from caldgemm.system.memory import parse_bytes


def add_emulation_and_memory(parser: argparse.ArgumentParser, memory_help: str) -> None:
    parser.add_argument(
        "--emulation",
        choices=EMULATION_WORDS,
        default="auto",
        metavar="auto|on|off",
        help="certified INT8 emulation: where it is faster, wherever it is certified, or never",
    )
    parser.add_argument("--device-memory", type=_byte_count, metavar="BYTES", help=memory_help)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _byte_count(text: str) -> int:
    with suppress(ValueError, OverflowError):
        if count := parse_bytes(text):
            return count
    raise argparse.ArgumentTypeError(f"must be a size such as 512MiB or 4GB, not {text!r}")
