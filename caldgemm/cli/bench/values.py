"""The kinds of value that flags take."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from caldgemm.arrays import INT32_MAX
from caldgemm.device_filter import parse_filter
from caldgemm.system.memory import parse_bytes


@dataclass(frozen=True)
class Kind:
    placeholder: str  # stands for the value in the help
    expected: str  # ends the sentence "-m needs ..."
    convert: Callable[[str], object]  # raises ValueError
    is_value: Callable[[str], bool] = lambda word: True  # whether the next word is this flag's
    bare: str | None = None  # what the flag means with no value; None if it needs one


def switch(on: object = True, off: object = False) -> Kind:
    def convert(word: str) -> object:
        return on if int(word) > 0 else off

    return Kind("", "0, 1 or no value", convert, lambda word: not word.startswith("-"), bare="1")


def choice(placeholder: str, meanings: Mapping[str, object]) -> Kind:
    def convert(word: str) -> object:
        if word not in meanings:
            raise ValueError(word)
        return meanings[word]

    return Kind(placeholder, "one of " + ", ".join(meanings), convert)


def _integer(least: int, most: float = math.inf, unset: tuple[int, ...] = ()) -> Kind:
    """Return a kind of integer. CALDGEMM asks for the default with the values in `unset`."""

    def convert(word: str) -> int | None:
        if int(word) in unset:
            return None
        if not least <= int(word) <= most:
            raise ValueError(word)
        return int(word)

    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    return Kind("N", f"an integer {bounds}", convert)


def _real(expected: str, accepts: Callable[[float], bool]) -> Kind:
    def convert(word: str) -> float:
        if not (math.isfinite(value := float(word)) and accepts(value)):
            raise ValueError(word)
        return value

    return Kind("X", expected, convert)


def _numbers(word: str, separators: str = ",;") -> tuple[int, ...]:
    numbers = tuple(map(int, re.split(f"[{separators}]", word.lower().rstrip(",;"))))
    if min(numbers) < 0:
        raise ValueError(word)
    return numbers


def _extents(*lengths: int) -> Callable[[str], object]:
    def convert(word: str) -> object:
        extents = _numbers(word, "x,")
        if len(extents) not in lengths or 0 in extents:
            raise ValueError(word)
        return extents if len(extents) > 1 else extents[0]

    return convert


def _bytes(word: str) -> int:
    if not (count := parse_bytes(word)):
        raise ValueError(word)
    return count


def _text(placeholder: str, expected: str, kind: Callable[[str], object] = str) -> Kind:
    def convert(word: str) -> object:
        if not word:
            raise ValueError(word)
        return kind(word)

    # A forgotten value must not turn the next flag into a file's name.
    return Kind(placeholder, expected, convert, lambda word: not word.startswith("-"))


def _filter(word: str) -> str:
    parse_filter(word)
    return word


def _is_integer(word: str) -> bool:
    return word.removeprefix("-").isdecimal()


SWITCH = switch()
# A size after -k was surely meant for the inner dimension.
SWITCH_NAMED_K = replace(
    SWITCH, expected="0, 1 or no value (the size k is -w)", convert=_integer(0, 1).convert
)
NOTHING = Kind("", "no value", lambda word: True, lambda word: False, bare="")
INTEGER = Kind("N", "an integer", int)
OPTIONAL_INTEGER = Kind("[N]", "an integer", int, SWITCH.is_value, bare="1")
SIGNED_OR_NOTHING = Kind("[N]", "an integer", int, _is_integer, bare="1")
COUNT = _integer(0)
POSITIVE = _integer(1)
AUTOMATIC = _integer(1, INT32_MAX, unset=(0, -1))
INDEX = _integer(0, unset=(-1,))
REAL = _real("a finite number", lambda value: True)
SHARE = _real("a number from 0 to 1", lambda value: 0 <= value <= 1)
SIGNED_SHARE = _real("a share such as 0.9, or -1", lambda value: value >= -1)
SECONDS = _real("a positive number of seconds", lambda value: value > 0)
LIST = Kind("LIST", "numbers such as 0,2,1", _numbers)
BYTES = Kind("BYTES", "a size such as 1000000, 512MiB or 4GB", _bytes)
WORK_GROUP = Kind("XxY", "a size such as 256 or 16x16", _extents(1, 2))
GRID = Kind("PxQ", "a grid such as 2x4", _extents(2))
FILE = _text("FILE", "a file's name", Path)
PLUGIN = _text("FILE", "a file's or an entry point's name")
AXIS = _text("FIELD=V1,V2", "a field and its values, such as bbuffers=2,4,8")
FILTER = Kind(
    "FILTER", "[platform:]type[:indices], such as gpu, nvidia:gpu:0,2, cpu or none", _filter
)
