"""Parsing by CALDGEMM's rules: from left to right, and the last setting wins.

argparse cannot do this: `-1` and `--` are flags, and a value may begin with a dash.
"""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields
from difflib import SequenceMatcher
from typing import Any

from caldgemm.cli.bench.flags import FLAGS, MISSPELLINGS, Flag
from caldgemm.cli.bench.options import DEFAULT_TILE, Options
from caldgemm.config import Config
from caldgemm.errors import ConfigError

_BY_NAME = {name: flag for flag in FLAGS for name in flag.names}
_CONFIG_FIELDS = {field.name for field in fields(Config)}
_DEVICE_FLAG = re.compile(r"(-[A-Z]+)([0-9]{1,2})")
_TORTURE_EDGE = 86016


@dataclass(frozen=True)
class _Square:
    """-4 or -6, which counts in the -h before it, or else in one that comes later."""

    flag: str
    value: int
    in_tiles: bool
    tile: int | None

    def edge(self, final_tile: int | None) -> int:
        tile = self.tile or final_tile or DEFAULT_TILE
        tiles = self.value if self.in_tiles else self.value // tile
        if not tiles:
            raise ConfigError(f"{self.flag} {self.value} is less than one tile of {tile}; set -h")
        return tiles * tile


def parse(arguments: Sequence[str]) -> Options:
    options = Options()
    squares: dict[str, _Square] = {}
    words = deque(arguments)
    previous = None
    while words and not options.help:
        name, attached = _split(words.popleft())
        if name in MISSPELLINGS:
            options.remarks.append(f"{name} is read as {MISSPELLINGS[name]}")
            name = MISSPELLINGS[name]
        flag, device = _find(name, previous)
        value = _value(flag, name, attached, words)
        previous = name
        if flag.target is None:
            options.remarks.append(f"{name} ({flag.meaning}) has no effect")
        elif flag.target.startswith("square"):
            square = _Square(
                name, value, flag.target == "square_tiles", options.settings.get("tile")
            )
            squares = {"m": square, "n": square}
            options.given |= {"m": name, "n": name}
        else:
            if flag.target == "torture":
                squares = {}
            squares.pop(flag.target, None)
            options.given.pop(flag.target, None)  # so that it moves to the end
            options.given[flag.target] = name
            _set(options, flag.target, value, device)
    for target, square in squares.items():
        setattr(options, target, square.edge(options.settings.get("tile")))
    return options


def _split(word: str) -> tuple[str, str | None]:
    name, equals, value = word.partition("=")
    return (name, value) if equals and name.startswith("--") else (word, None)


def _find(name: str, previous: str | None) -> tuple[Flag, int | None]:
    """Return the flag, and the number of the device that its name carries."""
    if name in _BY_NAME and "<" not in name:
        return _BY_NAME[name], None
    if (match := _DEVICE_FLAG.fullmatch(name)) and (flag := _BY_NAME.get(f"{match[1]}<d>")):
        return flag, int(match[2])
    if not name.startswith("-") and not name.isalpha():
        place = f"after {previous}" if previous else "first"
        raise ConfigError(f"{name!r} comes {place}, but is neither a flag nor a flag's value")
    raise ConfigError(f"there is no flag {name!r}; did you mean {_nearest(name)}? See --help")


def _nearest(word: str) -> str:
    if (match := re.fullmatch(r"(-\D+?)=?(-?[\d.,]+)", word)) and match[1] in _BY_NAME:
        return f"{match[1]} {match[2]}"

    if word == "--k":
        return "-w"

    def likeness(name: str) -> tuple[float, ...]:
        return (
            SequenceMatcher(None, word.lstrip("-").lower(), name.lstrip("-").lower()).ratio()
            + 0.1 * word.startswith(name),
            SequenceMatcher(None, word, name).ratio(),
        )

    useful = (name.replace("<d>", "0") for name, flag in _BY_NAME.items() if flag.target)
    return max(useful, key=likeness)


def _value(flag: Flag, name: str, word: str | None, words: deque[str]) -> Any:
    kind = flag.kind
    if word is None:
        word = words.popleft() if words and kind.is_value(words[0]) else kind.bare
    if word is None:
        advice = "; help is --help" if name == "-h" else f", not {words[0]!r}" if words else ""
        raise ConfigError(f"{name} ({flag.meaning}) needs {kind.expected}{advice}")
    try:
        return kind.convert(word)
    except (ValueError, OverflowError):
        raise ConfigError(f"{name} needs {kind.expected}, not {word!r}") from None


def _set(options: Options, target: str, value: Any, device: int | None) -> None:
    if device is not None:
        options.cores.setdefault(target, {})[device] = value
    elif target in _CONFIG_FIELDS:
        options.settings[target] = value
    elif target == "sweep":
        options.sweep.append(value)
    else:
        setattr(options, target, value)
    if target == "torture":  # it stands for these flags, so later ones override them
        options.m = options.n = _TORTURE_EDGE
        options.repeats = value
        options.cpu = options.gpu = None
        options.settings["overlap"] = options.interleave = options.threaded = True
