"""Measure the manual's figures, on random data and with every sample verified.

Each part stores its rows as they come, in OUT/PART.json. `report` needs no device: it turns all
that is stored into OUT/tables.md and the charts. With no command, the default parts run, and then
`report`. The exit status is 1 if a command fails, and else 3 if a figure misses its target.
"""

import argparse
import inspect
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks import (
    accuracy,
    backends,
    charts,
    cost_model,
    device_arrays,
    drop_in,
    first_calls,
    kernels,
    linpack,
    many_products,
    pdgemm_model,
    products,
    soak,
    solvers,
    tuning,
)
from benchmarks.harness import tables
from benchmarks.harness.bench import Bench
from benchmarks.harness.processes import ROOT, environment
from benchmarks.harness.results import Results, describe_machine
from benchmarks.harness.rows import Row
from benchmarks.harness.timing import BenchmarkError
from caldgemm import CaldgemmError
from caldgemm.backends.discovery import may_have_gpu
from caldgemm.engine.set_up import awaiting_set_up

Part = Callable[[Bench], Iterator[Row]]

DEFAULT_PARTS: dict[str, Part] = {
    "plain-products": products.plain,
    "pinned-products": products.pinned,
    "solvers": solvers.measure,
    "backends": backends.measure,
    "linpack": linpack.on_the_card,
    "device-arrays": device_arrays.measure,
    "first-calls": first_calls.measure,
    "cost-model": cost_model.measure,
    "unchanged-calls": drop_in.single_calls,
    "whole-programs": drop_in.whole_programs,
    "joblib-workers": drop_in.joblib_workers,
    "accuracy": accuracy.measure,
    "tuning": tuning.measure,
}
OTHER_PARTS: dict[str, Part] = {
    "kernels": kernels.measure,
    "many-products": many_products.measure,
    "large-linpack": linpack.beyond_the_card,
    "soak": soak.measure,
    "pdgemm-model": pdgemm_model.model,
}
PARTS = DEFAULT_PARTS | OTHER_PARTS
FAILED, MISSED = 1, 3

_MEASURE_NOTHING = {"report", "pdgemm-model"}
_RESULTS = ROOT / "benchmarks" / "results"
_SOAK_SECONDS = 120.0


def main(arguments: Sequence[str]) -> int:
    commands, bench = _parse(arguments)
    if len(commands) > 1:
        return _run_apart(commands, bench)
    try:
        return report(bench.out) if commands == ["report"] else run_part(commands[0], bench)
    except (BenchmarkError, CaldgemmError, MemoryError, OSError) as error:
        print(f"{commands[0]}: {error}", file=sys.stderr)
        return FAILED


def run_part(name: str, bench: Bench) -> int:
    bench.out.mkdir(parents=True, exist_ok=True)
    results, start = Results(name, bench.scale), time.monotonic()
    with awaiting_set_up():
        for row in PARTS[name](bench):
            results.rows.append(row if bench.scale == 1 else row.without_targets())
            results.machine = {} if name in _MEASURE_NOTHING else describe_machine(bench)
            results.seconds = time.monotonic() - start
            results.store(bench.out)
            progress = tables.line(cell.text for cell in row.cells.values())
            print(f"{name}, {results.seconds:.0f} s: {progress}", file=sys.stderr)
    results.is_complete = True
    results.store(bench.out)
    print(tables.document([results]), flush=True)
    return MISSED if results.misses_a_target else 0


def report(folder: Path) -> int:
    paths = (folder / f"{name}.json" for name in PARTS)
    if not (stored := [Results.load(path) for path in paths if path.exists()]):
        raise BenchmarkError(f"there are no results in {folder}")
    (page := folder / "tables.md").write_text(tables.document(stored), encoding="utf-8")
    print(page)
    for path in charts.draw(stored, folder):
        print(path)
    return 0


def _run_apart(commands: Sequence[str], bench: Bench) -> int:
    """Give each command a process, so that it starts with all the memory and ends no other."""
    statuses = {}
    for name in commands:
        options = [f"--out={bench.out}"]
        if name not in _MEASURE_NOTHING:
            options += [f"--scale={bench.scale}"]
            options += [f"--devices={bench.devices}"] if bench.devices else []
            options += [f"--seconds={bench.seconds}"] if name == "soak" else []
        command = [sys.executable, "-m", "benchmarks", name, *options]
        statuses[name] = subprocess.run(command, env=environment()).returncode
    failed = [name for name, status in statuses.items() if status not in (0, MISSED)]
    missed = [name for name, status in statuses.items() if status == MISSED]
    for label, names in ("Failed", failed), ("Missed a target", missed):
        if names:
            print(f"{label}: {', '.join(names)}", file=sys.stderr)
    return FAILED if failed else MISSED if missed else 0


def _parse(arguments: Sequence[str]) -> tuple[list[str], Bench]:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    commands = options.commands or [*DEFAULT_PARTS, "report"]
    if unknown := [name for name in commands if name not in (*PARTS, "report")]:
        parser.error(f"there is no command {', '.join(unknown)}; --help lists them")
    if options.seconds and "soak" not in commands:
        parser.error("--seconds has no effect without soak")
    if set(commands) <= _MEASURE_NOTHING:
        if options.devices or options.scale:
            parser.error(f"--devices and --scale have no effect on {' or '.join(commands)}")
    elif not options.devices and not may_have_gpu():
        parser.error("there is no GPU; try --devices cpu --scale 0.01")
    scale = options.scale or 1.0
    out = options.out or (_RESULTS if scale == 1 else _RESULTS / f"scale-{scale:g}")
    return commands, Bench(scale, options.devices, out, options.seconds or _SOAK_SECONDS)


def _parser() -> argparse.ArgumentParser:
    def listing(parts: dict[str, Part]) -> str:
        return "\n".join(f"  {name:17}{inspect.getdoc(part)}" for name, part in parts.items())

    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"default parts:\n{listing(DEFAULT_PARTS)}\n\nother parts:\n{listing(OTHER_PARTS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("commands", nargs="*", metavar="COMMAND", help="a part, or report")
    parser.add_argument(
        "--scale", type=_positive, help="a factor on every edge; targets apply at 1, the default"
    )
    parser.add_argument(
        "--devices",
        metavar="FILTER",
        help="such as cpu or gpu:0; these then take every call (default: caldgemm chooses)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        help="the results' folder (default: benchmarks/results, or scale-SCALE inside it)",
    )
    parser.add_argument(
        "--seconds", type=_positive, help=f"of the soak's products (default: {_SOAK_SECONDS:g})"
    )
    return parser


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text}")
    return value


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
