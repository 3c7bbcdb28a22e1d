"""A plugin's compiler options, made safe for drivers, which split them at spaces."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

# Within one item, only a name that OpenCL's compilers know begins another option.
_NEXT_OPTION = re.compile(r"\s+(?=-(?:[DIUW]|cl-|[gw]\b))")
_INCLUDE_OR_DEFINE = ("-I", "-D")


@dataclass(frozen=True)
class CompilerOptions:
    folders: tuple[Path, ...]  # those of -I
    prelude: str  # the macros that the driver would split, as lines for the top of the source
    others: tuple[str, ...]

    @classmethod
    def of(cls, items: Sequence[str]) -> "CompilerOptions":
        folders, macros, others = [], [], []
        for option in _options_in([items] if isinstance(items, str) else items):
            flag, value = option[:2], option[2:].strip()
            if flag == "-I":
                folders.append(Path(_unquoted(value)))
            elif flag == "-D" and len(value.split()) > 1:
                name, _, body = value.partition("=")
                macros.append(f"#define {name} {_unquoted(body)}\n")
            else:
                others.append(option)
        return cls(tuple(folders), "".join(macros) + "#line 1\n" * bool(macros), tuple(others))

    @contextmanager
    def for_driver(self) -> Iterator[list[str]]:
        """Name the folders by descriptors for the block, since not even quotes protect a space."""
        with ExitStack() as opened:
            includes = []
            for folder in filter(Path.is_dir, self.folders):
                opened.callback(os.close, descriptor := os.open(folder, os.O_PATH))
                includes.append(f"-I/proc/self/fd/{descriptor}")
            yield [*includes, *self.others]


def _options_in(items: Sequence[str]) -> Iterator[str]:
    """Yield each option together with its value."""
    remaining = map(os.fspath, items)
    for item in map(str.strip, remaining):
        if item in _INCLUDE_OR_DEFINE:
            yield item + next(remaining, "")
        elif item.startswith("-I") and os.path.isdir(_unquoted(item[2:].strip())):  # noqa: PTH112
            yield item
        else:
            yield from _NEXT_OPTION.split(item)


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch('"[^"]*"', text) else text
