"""Unchanged programs under `caldgemm run`, against the same programs alone."""

import json
import math
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import rows
from benchmarks.harness.bench import Bench
from benchmarks.harness.processes import PROGRAMS, ROOT, Process, run_python
from benchmarks.harness.rows import Row, row
from benchmarks.harness.timing import BenchmarkError

CALLS_ORDER, EACH_TARGET, MEDIAN_TARGET = 12000, 8.0, 15.0  # for the solvers
MOST_START_MILLISECONDS = 20.0
PROGRAM_TARGETS = {"linear_system": 4.0, "gaussian_process": 4.0, "covariance": None}
SECONDS_ALONE = 20.0
WORKERS, WORKERS_ORDER, MOST_SPREAD = 4, 16384, 2.0

_REPEATS = 3
_SET_UP_SECONDS = 3.0  # for what the first calls have left to the background
_CALL_TOLERANCE, _PROGRAM_TOLERANCE = 1e-7, 1e-6  # condition numbers reach 10⁷ and 10⁸
_TRIAL_SIZE, _RESIZINGS, _SECONDS_TOLERANCE = 10000, 2, 0.2
_GROWTH = 2.4  # a script's time grows as this power of its size: between its copies and its flops
# Python's start is timed from inside, since the launcher's own comes only once.
_STARTS = """
import subprocess, sys, timeit
print(min(timeit.repeat(lambda: subprocess.run([sys.executable, "-c", ""]), number=1, repeat=10)))
"""


def single_calls(bench: Bench) -> Iterator[Row]:
    """NumPy's and SciPy's calls in an unchanged program, once warm."""
    program, table = (PROGRAMS / "unchanged_calls.py", bench.edge(CALLS_ORDER)), "Unchanged calls"
    process = _offloaded(bench, *program, _REPEATS, bench.scale * _SET_UP_SECONDS)
    ours = json.loads(process.stdout)
    pattern = r"(\d+) (?:\w+ calls?, offloaded before|dgemm calls?, off)"
    _require_offloaded(process, pattern, _REPEATS * len(ours))
    gains = []
    for case, [(alone, expected)] in json.loads(run_python(*program, 0, 0).stdout).items():
        for _, found in ours[case]:
            error = np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)
            if not error <= _CALL_TOLERANCE:
                raise BenchmarkError(f"{case} differs from the program's own by {error:.1e}")
        warm = statistics.median(seconds for seconds, _ in ours[case][1:])
        gain = rows.ratio(alone / warm)
        if case != "numpy.matmul":
            gains.append(alone / warm)
            gain = gain.at_least(EACH_TARGET)
        times = {"Alone, s": rows.number(alone), "Offloaded, s": rows.number(warm)}
        yield row(table, {"Call": f"`{case}`", "n": program[1], **times, "Ratio": gain})
    median = rows.ratio(statistics.median(gains)).at_least(MEDIAN_TARGET)
    yield row(table, {"Call": "the solvers' median", "Ratio": median}, details=process.stderr)

    delay = float(_offloaded(bench, "-c", _STARTS).stdout) - float(run_python("-c", _STARTS).stdout)
    later = rows.number(1e3 * delay, ".1f").at_most(MOST_START_MILLISECONDS)
    yield row("Python's start", {"Under": "`caldgemm run`", "Later by, ms": later})


def whole_programs(bench: Bench) -> Iterator[Row]:
    """The examples from start to exit, at sizes that take about 20 s alone."""
    for name, target in PROGRAM_TARGETS.items():
        script = ROOT / "examples" / f"{name}.py"
        size, alone = _sized_alone(bench, script)
        _offloaded(bench, script, size, waits=True)  # which fills the cache
        ours = _offloaded(bench, script, size)
        _require_offloaded(ours, r"devices did (\d+)%", 1)
        require_same_results(ours.stdout, alone.stdout)
        in_calls = sum(map(float, re.findall(r"\(\S+ flops in (\S+) s", ours.stderr)))
        figures = {
            "Alone, s": rows.number(alone.seconds),
            "Under `caldgemm run`, s": rows.number(ours.seconds),
            "Of that, offloaded": rows.number(in_calls),
            "Ratio": rows.ratio(alone.seconds / ours.seconds).at_least(target),
        }
        yield row("Whole programs", {"Program": name, "Size": size, **figures}, details=ours.stderr)


def joblib_workers(bench: Bench) -> Iterator[Row]:
    """Four of joblib's workers that share one card, with no option."""
    n = bench.edge(WORKERS_ORDER)
    process = _offloaded(bench, PROGRAMS / "joblib_workers.py", n, WORKERS, 1 + _REPEATS)
    if "warning" in process.stderr.lower():
        raise BenchmarkError(f"a worker warned:\n{process.stderr}")
    pattern = r"offloaded (\d+) of \d+ (?:dgemm|dgesv) calls"
    _require_offloaded(process, pattern, 2 * _REPEATS * WORKERS)
    means = [statistics.mean(seconds[1:]) for seconds in json.loads(process.stdout)]
    figures = {
        "Fastest, s a round": rows.number(min(means)),
        "Slowest, s a round": rows.number(max(means)),
        "Ratio": rows.ratio(max(means) / min(means)).at_most(MOST_SPREAD),
    }
    yield row("joblib's workers", {"Workers": WORKERS, "n": n, **figures}, details=process.stderr)


def require_same_results(offloaded: str, alone: str) -> None:
    """Compare the numbers that end the lines of an example's two outputs."""
    found, expected = ([float(x.split()[-1]) for x in o.splitlines()] for o in (offloaded, alone))
    pairs = zip(found, expected, strict=True)
    if not expected or not all(math.isclose(*pair, rel_tol=_PROGRAM_TOLERANCE) for pair in pairs):
        raise BenchmarkError(f"the program printed {found}, but alone it printed {expected}")


def _sized_alone(bench: Bench, script: Path) -> tuple[int, Process]:
    """Return a size at which the script takes about 20 s alone, and that run."""
    alone = run_python(script, size := bench.edge(_TRIAL_SIZE))
    for _ in range(_RESIZINGS * (bench.scale == 1)):
        if not math.isclose(alone.seconds, SECONDS_ALONE, rel_tol=_SECONDS_TOLERANCE):
            size = int(round(size * (SECONDS_ALONE / alone.seconds) ** (1 / _GROWTH), -2))
            alone = run_python(script, size)
    return size, alone


def _offloaded(bench: Bench, *arguments: object, waits: bool = False) -> Process:
    options = ["--devices", bench.devices, "--min-size", "2"] if bench.devices else []
    options += ["--no-blas"] if waits or bench.devices else []
    launcher = [sys.executable, "-m", "caldgemm", "run", "--stats", *options, "--"]
    return run_python(*arguments, launcher=launcher)


def _require_offloaded(process: Process, pattern: str, least: int) -> None:
    """Add up what the pattern finds in the statistics."""
    if sum(map(int, re.findall(pattern, process.stderr))) < least:
        raise BenchmarkError(f"the devices did not take all that was timed:\n{process.stderr}")
