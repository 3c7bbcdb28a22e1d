"""A part's stored results: one JSON file, which says what they were measured on."""

import json
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from benchmarks.harness import peers
from benchmarks.harness.bench import Bench
from benchmarks.harness.rows import Cell, Row
from benchmarks.harness.timing import BenchmarkError
from caldgemm.diagnostics.self_test import versions
from caldgemm.system import memory, topology
from caldgemm.system.files import replace_file

VERSION = 1


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass
class Results:
    part: str
    scale: float
    started: str = field(default_factory=_now)
    seconds: float = 0.0
    is_complete: bool = False
    machine: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    @property
    def misses_a_target(self) -> bool:
        return any(cell.is_met is False for row in self.rows for cell in row.cells.values())

    def store(self, folder: Path) -> None:
        text = json.dumps({"version": VERSION} | asdict(self), indent=1, ensure_ascii=False)
        replace_file(folder / f"{self.part}.json", text.encode())

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("version")) != VERSION:
                raise BenchmarkError(f"{path} has version {version}, and this reads {VERSION}")
            for row in stored["rows"]:
                row["cells"] = {name: Cell(**cell) for name, cell in row["cells"].items()}
            return cls(**stored | {"rows": [Row(**row) for row in stored["rows"]]})
        except (ValueError, KeyError, TypeError) as error:
            raise BenchmarkError(f"{path} is damaged: {error!r}") from error


def describe_machine(bench: Bench) -> dict[str, str]:
    device, cores = bench.device, topology.thread_budget(topology.allowed_cores())
    hardware = {"device": device.name, "driver": device.driver, "backend": device.backend}
    host = {"cores": str(cores), "memory": f"{memory.total_bytes() / 2**30:.0f} GiB"}
    return hardware | host | versions() | peers.versions
