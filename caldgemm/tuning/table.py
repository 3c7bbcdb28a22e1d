"""A CSV file as a spreadsheet saves it, with whatever its user has added."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

# A spreadsheet takes such text for a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r](?![\d.]+(e[+-]?\d+)?$)")


@dataclass
class Table:
    header: list[str]
    titles: list[list[str]] = field(default_factory=list)  # the rows above the header
    rows: dict[int, list[str]] = field(default_factory=dict)  # by a spreadsheet's row numbers
    has_decimal_commas: bool = False

    @property
    def names(self) -> list[str]:
        return _names(self.header)

    def named(self, row: Sequence[str]) -> dict[str, str]:
        """Return the text of a row's cells by their columns' names."""
        return {name: _text(cell.strip()) for name, cell in zip(self.names, row, strict=True)}


def read_table(path: Path, columns: Collection[str]) -> Table | None:
    """Return the table whose header is the first row to have one of `columns`, if any has."""
    text = path.read_bytes().decode("utf-8-sig", "surrogateescape")
    for delimiter in ",;\t":
        rows = _rows(text, delimiter, strict=False)
        top = next((i for i, row in enumerate(rows) if set(_names(row)) & set(columns)), None)
        if top is not None:
            rows = _rows(text, delimiter, strict=True)  # an open quote would hide later rows
            width = max(map(len, rows[top:]))
            header, *below = (row + [""] * (width - len(row)) for row in rows[top:])
            filled = {i: row for i, row in enumerate(below, top + 2) if "".join(row).strip()}
            return Table(header, rows[:top], filled, has_decimal_commas=delimiter != ",")
    return None


def as_csv(rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode("utf-8", "surrogateescape")


def as_cell(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(map(repr, value))
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) else text


def _text(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _rows(text: str, delimiter: str, strict: bool) -> list[list[str]]:
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=strict))


def _names(header: Sequence[str]) -> list[str]:
    return [cell.strip().lower().replace(" ", "_") for cell in header]
