"""Filters, which name devices as `[platform:]type[:indices]`, with `;` between terms."""

import re
from dataclasses import dataclass

from caldgemm.errors import ConfigError

_TERM = re.compile(
    r"(?:(?P<platform>[^:]+):)?(?P<type>gpu|cpu|accelerator|all)(?::(?P<indices>\d+(?:,\d+)*))?"
)


@dataclass(frozen=True)
class Term:
    platform: str | None  # part of a platform's name, or its number
    type: str
    indices: tuple[int, ...] | None  # among the usable devices that the rest of the term matches
    text: str


def normalise(text: str) -> str:
    """Drop case and spaces, which filters and the names that they match ignore."""
    return "".join(text.lower().split())


def parse_filter(text: str) -> tuple[Term, ...]:
    """Return the terms of a filter. The filter `none` has no terms."""
    words = [word for word in normalise(text).split(";") if word]
    if words == ["none"]:
        return ()
    return tuple(_parse_term(word) for word in words or [""])


def _parse_term(word: str) -> Term:
    match = _TERM.fullmatch(word)
    if match is None:
        raise ConfigError(
            f"{word!r} is not a device filter: write [platform:]type[:indices], where type is "
            "gpu, cpu, accelerator or all, as in 'gpu' or 'nvidia:gpu:0,2'; or 'none' alone"
        )
    indices = tuple(map(int, match["indices"].split(","))) if match["indices"] else None
    return Term(match["platform"], match["type"], indices, word)
