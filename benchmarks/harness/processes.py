"""The timing of a fresh Python process, alone or under `caldgemm run`."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.timing import BenchmarkError

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "benchmarks" / "programs"


class Process(NamedTuple):
    seconds: float  # from start to exit
    stdout: str
    stderr: str


def environment() -> dict[str, str]:
    """Return one in which Python finds this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path}


def run_python(
    *arguments: object, launcher: Sequence[str] = (), variables: Mapping[str, str] | None = None
) -> Process:
    command, start = [*launcher, sys.executable, *map(str, arguments)], time.perf_counter()
    child = subprocess.run(
        command, env={**environment(), **(variables or {})}, capture_output=True, text=True
    )
    if child.returncode:
        output = child.stdout + child.stderr
        raise BenchmarkError(f"{' '.join(command)} ended with status {child.returncode}:\n{output}")
    return Process(time.perf_counter() - start, child.stdout, child.stderr)
