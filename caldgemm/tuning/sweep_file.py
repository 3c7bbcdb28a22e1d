"""This module reads and writes a sweep's CSV file, from which a killed sweep also resumes."""

import csv
import hashlib
import math
import os
import pickle
import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

import caldgemm
from caldgemm.config import with_environment
from caldgemm.errors import ConfigError
from caldgemm.system import topology
from caldgemm.system.cache import UnreadableRecordError, replacing
from caldgemm.tuning.axes import Point, format_value, label, parse_value
from caldgemm.tuning.race import unmeasured
from caldgemm.tuning.results import PointResult, Ranking, Status
from caldgemm.tuning.sweep_plots import SweepResult

FORMAT_VERSION = 1
_FORMAT = "caldgemm sweep"
_MEASURED = {
    "start_seconds": float,
    "first_seconds": float,
    "first_allocations": int,
    "bytes_to_device": int,
    "bytes_from_device": int,
    "peak_device_bytes": int,
    "peak_host_bytes": int,
    "emulated_flops": int,  # release 0.1 wrote no such column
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
    machine = _processor(), len(topology.allowed_cores()), caldgemm.__version__
    described = label(point.values), numbers, settings, machine, circumstances
    return hashlib.sha256(repr(described).encode() + _code_of(point.config.plugin)).hexdigest()[:16]


def load_sweep(path: str | os.PathLike[str]) -> SweepResult:
    """Return the finished points in a sweep's CSV file."""
    header, points = _read(Path(path))
    return SweepResult(tuple(points.values()), "energy" if "joules" in header else "speed")


class SweepFile:
    """A sweep file holds the finished points. The rest go in a file of the same form beside it."""

    def __init__(
        self, path: Path, points: Sequence[Point], keys: Sequence[str], rank_by: Ranking
    ) -> None:
        if path.exists() and not path.is_file():
            raise ConfigError(f"cannot keep a sweep in {path}: it is not a regular file")
        if not path.parent.is_dir():
            raise ConfigError(f"cannot keep a sweep in {path}: there is no folder {path.parent}")
        self._path = path.resolve()
        self._waiting_path = self._path.with_name(f"{self._path.name}.unfinished")
        self._points, self._keys, self._rank_by = points, keys, rank_by
        self._header = _header(list(points[0].values), rank_by)

    def resume(self) -> list[PointResult]:
        """Return what is known of each point. Raise rather than replace another sweep's file."""
        known: dict[str, PointResult] = {}
        for path in (self._waiting_path, self._path):
            if not path.exists() or not path.stat().st_size:
                continue
            header, rows = _read(path)
            if header != self._header or rows.keys() - set(self._keys):
                raise ConfigError(
                    f"{path} holds another sweep: the fields, values, settings, repeats, plugin "
                    "code, devices or release differ. Delete it, or name another file"
                )
            known |= rows
        return [
            replace(known.get(key) or unmeasured(point), values=point.values)
            for point, key in zip(self._points, self._keys, strict=True)
        ]

    def save(self, results: Sequence[PointResult]) -> None:
        whole = SweepResult(tuple(results), self._rank_by)
        is_over = all(result.status != "unfinished" for result in results)
        finished, waiting = [], []
        for result, key in zip(results, self._keys, strict=True):
            row = figures(result, whole) | {"format": f"{_FORMAT} {FORMAT_VERSION}", "key": key}
            row |= {name: format_value(name, value) for name, value in result.values.items()}
            if not is_over:
                row["verdict"] = ""
            if result.status != "unfinished":
                finished.append(row)
            elif result.steady_seconds:
                waiting.append(row)
        self._write(self._path, finished)
        if waiting:
            self._write(self._waiting_path, waiting)
        else:
            self._waiting_path.unlink(missing_ok=True)

    def _write(self, path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
        with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(self._header)
            writer.writerows([_cell(row[name]) for name in self._header] for row in rows)


def _header(swept: Sequence[str], rank_by: Ranking) -> list[str]:
    columns = figures(PointResult(values={}, flops=0), SweepResult((), rank_by))
    return [*swept, *columns, "format", "key"]


def _cell(value: object) -> object:
    return " ".join(map(repr, value)) if isinstance(value, tuple) else value


def _read(path: Path) -> tuple[list[str], dict[str, PointResult]]:
    """Return the header, and the points by their keys."""
    foreign = UnreadableRecordError(f"{path} is not a sweep's file, so it is left alone")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file)
            header = next(reader, [])
            if not {"status", "format", "key"} <= set(header):
                raise foreign
            rows = [dict(zip(header, row, strict=True)) for row in reader if row]
        for row in rows:
            name, _, version = row["format"].rpartition(" ")
            if name != _FORMAT:
                raise foreign
            if int(version) > FORMAT_VERSION:
                raise UnreadableRecordError(
                    f"{path} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}"
                )
        swept = header[: header.index("status")]
        points = {row["key"]: _parse(row, swept) for row in rows}
        if len(points) < len(rows):
            raise ValueError("a point has two rows")
    except UnicodeDecodeError:
        raise foreign from None
    except (csv.Error, ValueError, KeyError) as error:
        raise UnreadableRecordError(f"{path} is damaged ({error}), and is left alone") from error
    return header, points


def _parse(row: Mapping[str, str], swept: Sequence[str]) -> PointResult:
    seconds = tuple(map(float, row["steady_seconds"].split()))
    joules = tuple(map(float, row.get("steady_joules", "").split()))
    if row["status"] not in get_args(Status) or (row["status"] == "ok" and not seconds):
        raise ValueError(f"a row has the status {row['status']!r} and {len(seconds)} times")
    if not all(0 < sample < math.inf for sample in seconds + joules):
        raise ValueError("times and joules must be positive and finite")
    return PointResult(
        values={name: parse_value(name, row[name]) for name in swept},
        flops=int(row["flops"]),
        status=cast(Status, row["status"]),
        cause=row["cause"],
        steady_seconds=seconds,
        steady_joules=joules,
        **{name: kind(row[name]) for name, kind in _MEASURED.items() if row.get(name)},
    )


def _code_of(plugin: object) -> bytes:
    if not isinstance(plugin, str | os.PathLike):
        return pickle.dumps(plugin, protocol=4)
    with suppress(OSError):  # an entry point's name is no file
        return Path(plugin).read_bytes()
    return b""


def _processor() -> str:
    """Return the CPU's model, not the host's name, so a job can resume on a similar node."""
    with suppress(OSError):
        if model := re.search(r"model name.*", Path("/proc/cpuinfo").read_text()):
            return model[0]
    return platform.node()
