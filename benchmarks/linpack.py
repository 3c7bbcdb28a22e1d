"""The figures of `caldgemm linpack`, which times and verifies itself as HPL does."""

import json
import math
from collections.abc import Iterator

from benchmarks.harness import rows
from benchmarks.harness.bench import Bench
from benchmarks.harness.processes import run_python
from benchmarks.harness.rows import Row, row
from benchmarks.harness.timing import BenchmarkError
from caldgemm.arrays import DOUBLE_BYTES, round_up
from caldgemm.diagnostics.linpack import default_order

TABLE = "Linpack"
ORDER, TARGET, DEFAULT_ORDER_TARGET = 65536, 60.0, 75.0  # TFLOP/s
DEFAULTS, NATIVE, DEFAULT_ORDER = "defaults", "`--emulation off`", "the default order"


def on_the_card(bench: Bench) -> Iterator[Row]:
    """Linpack at 65536, natively too, and at its default order."""
    order = "-n", bench.edge(ORDER)
    yield _run(bench, DEFAULTS, *order, target=TARGET)
    yield _run(bench, NATIVE, *order, "--emulation", "off")
    options: list[object] = []
    if bench.scale != 1:
        with bench.engine() as engine:
            options = ["-n", bench.edge(default_order(engine))]
    yield _run(bench, DEFAULT_ORDER, *options, target=DEFAULT_ORDER_TARGET)


def beyond_the_card(bench: Bench) -> Iterator[Row]:
    """Linpack with a matrix that is larger than the card's memory."""
    card_bytes = bench.budget(bench.device.memory_bytes)
    order = round_up(math.isqrt(card_bytes // DOUBLE_BYTES) + 1, bench.edge(1024))
    options = [] if bench.scale == 1 else ["--device-memory", card_bytes]
    yield _run(bench, "larger than the card", "-n", order, *options)


def _run(bench: Bench, name: str, *options: object, target: float | None = None) -> Row:
    devices = ["--devices", bench.devices] if bench.devices else []
    found = json.loads(run_python("-m", "caldgemm", "linpack", "--json", *devices, *options).stdout)
    if not found["devices"]:
        raise BenchmarkError(f"Linpack at {found['n']} ran on the host's LAPACK")
    figures = {
        "Seconds": rows.number(found["seconds"]),
        "TFLOP/s": rows.number(found["gflops"] / 1e3).at_least(target),
        "Emulated": rows.number(found["emulated_share"], ".0%"),
        "Residual": rows.number(found["residual"], ".2g"),
    }
    return row(TABLE, {"Case": name, "n": found["n"], **figures}, details=found)
