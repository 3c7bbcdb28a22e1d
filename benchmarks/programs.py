"""Python programs in processes of their own, alone or under `caldgemm run`."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def caldgemm_run(options: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "caldgemm", "run", "--stats", *options, "--"]


def run_python(launcher: Sequence[str], *arguments: object) -> subprocess.CompletedProcess[str]:
    """Run a program on this checkout, and exit if it fails."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(f"the program failed with status {process.returncode}:\n{process.stderr}")
    return process
