"""A sweep's CSV file, from which a killed sweep also resumes."""

import csv
import hashlib
import math
import os
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

import caldgemm
from caldgemm.config import with_environment
from caldgemm.errors import ConfigError
from caldgemm.system import topology
from caldgemm.system.cache import UnreadableRecordError
from caldgemm.system.files import append_to_file, replace_file
from caldgemm.tuning.axes import FIELDS, Point, checked_value, format_value, label
from caldgemm.tuning.race import unmeasured
from caldgemm.tuning.results import PointResult, Ranking, Status
from caldgemm.tuning.sweep_plots import SweepResult
from caldgemm.tuning.table import Table, as_cell, as_csv, read_table

T = TypeVar("T")

FORMAT_VERSION = 1
_FORMAT = "caldgemm sweep"
_REQUIRED = ("status", "flops", "steady_seconds", "format", "key")


def _count(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+)([.,]0{1,2})?", text)):
        raise ValueError("it should have all its digits; format the column as plain whole numbers")
    return int(match[1])


def _samples(text: str) -> tuple[float, ...]:
    samples = tuple(map(float, text.split()))
    if not all(0 < sample < math.inf for sample in samples):
        raise ValueError("times and joules must be positive and finite")
    return samples


_MEASURED: dict[str, Callable[[str], object]] = {
    "start_seconds": float,
    "first_seconds": float,
    "first_allocations": _count,
    "bytes_to_device": _count,
    "bytes_from_device": _count,
    "peak_device_bytes": _count,
    "peak_host_bytes": _count,
    # Release 0.1 wrote none of the columns below.
    "emulated_flops": _count,
    "shape": str,
    "ran_on": str,
}
_DERIVED = ("gflops", "seconds", "spread")
_ENERGY = ("gflops_per_watt", "joules", "steady_joules")


def figures(point: PointResult, result: SweepResult) -> dict[str, Any]:
    """Return a point's columns, after those of the swept fields."""
    names = (*_DERIVED, *_MEASURED, "flops", "steady_seconds")
    names += _ENERGY * (result.rank_by == "energy")
    outcome = {"status": point.status, "verdict": result.verdict(point)}
    return outcome | {name: getattr(point, name) for name in names} | {"cause": point.cause}


def fingerprint(point: Point, *circumstances: object) -> str:
    """Return a key that changes whenever an earlier measurement of the point would be stale."""
    settings = {
        name: format_value(name, v) for name, v in vars(with_environment(point.config)).items()
    }
    numbers = [float(value) for value in vars(point.workload).values()]
    machine = topology.processor_model(), len(topology.allowed_cores()), caldgemm.__version__
    described = label(point.values), numbers, settings, machine, circumstances
    digest = hashlib.sha256(repr(described).encode() + _code_of(point.config.plugin))
    return f"k{digest.hexdigest()[:16]}"  # the letter keeps a spreadsheet from seeing a number


def load_sweep(path: str | os.PathLike[str]) -> SweepResult:
    """Read a sweep's CSV file.

    Parameters
    ----------
    path : str or path
        A file that `sweep` or `dgemm_bench --csv` wrote. It may have been through a spreadsheet.

    Returns
    -------
    SweepResult
        The finished points.

    Raises
    ------
    CaldgemmError
        If the file is no sweep's, is damaged, or comes from a newer release.
    """
    table = _read_table(Path(path))
    points = _read_points(Path(path), table)
    return SweepResult(
        tuple(points.values()), "energy" if "steady_joules" in table.names else "speed"
    )


class SweepFile:
    """The file of the finished points. The rest go in a file of the same form beside it.

    Each turn appends one row. The file is written whole only at the start and the end.
    """

    def __init__(
        self, path: Path, points: Sequence[Point], keys: Sequence[str], rank_by: Ranking
    ) -> None:
        if path.exists() and not path.is_file():
            raise ConfigError(f"cannot keep a sweep in {path}: it is not a regular file")
        if not path.parent.is_dir():
            raise ConfigError(f"cannot keep a sweep in {path}: there is no folder {path.parent}")
        self._path = path.resolve()
        self._waiting_path = self._path.with_name(f"{self._path.name}.unfinished")
        self._keys, self._rank_by = keys, rank_by
        self._unmeasured = dict(zip(keys, map(unmeasured, points), strict=True))
        measured = figures(PointResult(values={}, flops=0), SweepResult((), rank_by))
        self._columns = [*points[0].values, *measured, "format", "key"]
        self._names = self._columns  # as in the file, where the user may have moved or added some
        self._written: tuple[int, int] | None = None  # the file's stamp after the last write

    def resume(self) -> list[PointResult]:
        """Return what is known of each point. Raise rather than replace another sweep's file."""
        known = self._unmeasured | self._read(self._waiting_path)[1] | self._read(self._path)[1]
        return list(known.values())

    def save(self, results: Sequence[PointResult]) -> None:
        """Write the results in the grid's order, and keep the user's own columns and rows."""
        table, _ = self._read(self._path)
        added = [name for name in self._columns if name not in table.names]
        self._names = table.names + added
        rows = [(table.named(row), row + [""] * len(added)) for row in table.rows.values()]
        earlier = {cells["key"]: row for cells, row in rows}
        is_over = all(result.status != "unfinished" for result in results)
        ranking = SweepResult(tuple(results) if is_over else (), self._rank_by)
        finished, waiting = [], []
        for key, result in zip(self._keys, results, strict=True):
            cells = self._cells(key, result, ranking)
            if result.status != "unfinished":
                old = earlier.get(key) or [""] * len(self._names)
                finished.append(list(map(cells.get, self._names, old)))
            elif result.steady_seconds:
                waiting.append([cells[name] for name in self._columns])
        remarks = [row for cells, row in rows if not _is_point(cells)]
        replace_file(self._path, as_csv([*table.titles, table.header + added, *finished, *remarks]))
        self._written = _stamp(self._path)
        if waiting:
            replace_file(self._waiting_path, as_csv([self._columns, *waiting]))
        else:
            self._waiting_path.unlink(missing_ok=True)

    def save_turn(self, results: Sequence[PointResult], index: int) -> None:
        """Add the result of the point that has just had a turn."""
        cells = self._cells(self._keys[index], results[index], SweepResult((), self._rank_by))
        if _stamp(self._path) != self._written:  # the user has saved it meanwhile
            self.save(results)
        elif results[index].status == "unfinished":
            header = [] if self._waiting_path.exists() else [self._columns]
            row = [cells[name] for name in self._columns]
            append_to_file(self._waiting_path, as_csv([*header, row]))
        else:
            append_to_file(self._path, as_csv([[cells.get(name, "") for name in self._names]]))
            self._written = _stamp(self._path)

    def _cells(self, key: str, result: PointResult, ranking: SweepResult) -> dict[str, str]:
        row = figures(result, ranking) | {"format": f"{_FORMAT} {FORMAT_VERSION}", "key": key}
        row |= {name: format_value(name, value) for name, value in result.values.items()}
        return {name: as_cell(value) for name, value in row.items()}

    def _read(self, path: Path) -> tuple[Table, dict[str, PointResult]]:
        if not path.exists() or not path.stat().st_size:
            return Table(self._columns), {}
        table = _read_table(path)
        return table, _read_points(path, table, self._unmeasured)


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_mtime_ns, status.st_size
    return None


def _read_table(path: Path) -> Table:
    try:
        table = read_table(path, ("steady_seconds", "key"))
    except csv.Error as error:
        raise UnreadableRecordError(
            f"{path} is not a sweep's file, or has a quote out of place ({error}); it is left alone"
        ) from error
    names = table.names if table else []
    missing = [name for name in _REQUIRED if name not in names]
    if table is None or missing:
        raise UnreadableRecordError(
            f"{path} is not a sweep's file, so it is left alone: as CSV in UTF-8, it has no column "
            f"{', '.join(missing)}"
        )
    for name in (*_REQUIRED, *_MEASURED, *_DERIVED, *_ENERGY, *FIELDS, "verdict", "cause"):
        if names.count(name) > 1:
            raise UnreadableRecordError(f"{path} has two columns named {name}; rename one")
    return table


def _is_point(cells: Mapping[str, str]) -> bool:
    """Tell a point's row, even one that is cut short, from a row that the user added."""
    return bool(cells["key"] or cells["format"]) or cells["status"] in get_args(Status)


def _read_points(
    path: Path, table: Table, expected: Mapping[str, PointResult] | None = None
) -> dict[str, PointResult]:
    """Return the points by their keys. If `expected` is given, all must be among those."""
    points: dict[str, PointResult] = {}
    for number, row in table.rows.items():
        if not _is_point(cells := table.named(row)):
            continue
        read = partial(_read_cell, cells, table.has_decimal_commas)
        try:
            if (version := read("format", _version)) > FORMAT_VERSION:
                raise UnreadableRecordError(
                    f"{path} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}"
                )
            if (key := cells["key"]) in points and points[key].status != "unfinished":
                raise ValueError("its point has two rows; delete one")
            if expected is not None and key not in expected:
                raise ConfigError(
                    f"{path} holds another sweep in row {number}: the fields, values, settings, "
                    "repeats, plugin code, devices or release differ. Name another file"
                )
            point = _described(cells, read) if expected is None else expected[key]
            points[key] = _with_figures(point, cells, read)
        except ConfigError:
            raise
        except ValueError as error:
            raise UnreadableRecordError(
                f"{path} is damaged, and is left alone: in row {number}, {error}"
            ) from error
    return points


def _described(cells: Mapping[str, str], read: Callable[..., Any]) -> PointResult:
    values = {name: read(name, partial(checked_value, name)) for name in cells if name in FIELDS}
    if not values:
        raise ValueError("no column names a swept field")
    return PointResult(values=values, flops=read("flops", _count))


def _with_figures(
    point: PointResult, cells: Mapping[str, str], read: Callable[..., Any]
) -> PointResult:
    kinds = _MEASURED | {"steady_seconds": _samples, "steady_joules": _samples}
    found = {name: read(name, kind) for name, kind in kinds.items() if cells.get(name)}
    point = replace(point, status=read("status", _status), cause=cells.get("cause", ""), **found)
    if point.status == "ok" and not point.steady_seconds:
        raise ValueError("the column steady_seconds is empty")
    return point


def _read_cell(
    cells: Mapping[str, str], has_decimal_commas: bool, name: str, parse: Callable[[str], T]
) -> T:
    text = cells[name]
    if has_decimal_commas and parse is not _count and re.fullmatch(r"[\d,eE+ -]+", text):
        text = text.replace(",", ".")
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"the column {name} has {cells[name]!r}: {error}") from error


def _version(text: str) -> int:
    if not (match := re.fullmatch(rf"{_FORMAT} (\d+)", text, re.IGNORECASE)):
        raise ValueError(f"it should be '{_FORMAT} {FORMAT_VERSION}', unless cells have shifted")
    return int(match[1])


def _status(text: str) -> str:
    if text.lower() not in get_args(Status):
        raise ValueError(f"it should be one of {', '.join(get_args(Status))}")
    return text.lower()


def _code_of(plugin: object) -> bytes:
    if not isinstance(plugin, str | os.PathLike):
        return pickle.dumps(plugin, protocol=4)
    with suppress(OSError):  # an entry point's name is no file
        return Path(plugin).read_bytes()
    return b""
