"""A process's first product, with an empty cache and with a full one, beside NumPy's.

The empty cache includes NVIDIA's own. The full one is what the largest product and its set-up left.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import rows
from benchmarks.harness.bench import Bench
from benchmarks.harness.processes import PROGRAMS, run_python
from benchmarks.harness.rows import Row, row

EDGES = 2048, 4096, 8192, 16384
MOST_RATIO, SLACK_SECONDS = 1.25, 0.1  # our time is at most that times NumPy's, plus this
LARGEST_WARM_TARGET = 8.0


def measure(bench: Bench) -> Iterator[Row]:
    """A process's first product, beside NumPy's."""
    with tempfile.TemporaryDirectory() as folder:
        # Storing a row starts the driver here, which would spare the later processes some work.
        measured = [_at(bench, edge, Path(folder)) for edge in reversed(EDGES)]
    yield from reversed(measured)


def _at(bench: Bench, edge: int, caches: Path) -> Row:
    def first_product(mode: str, cache_of: int) -> tuple[float, float]:
        cache = caches / str(cache_of)
        variables = {"CALDGEMM_CACHE_DIR": str(cache), "CUDA_CACHE_PATH": str(cache / "nvidia")}
        arguments = PROGRAMS / "first_product.py", mode, bench.edge(edge), bench.devices or ""
        seconds, share = json.loads(run_python(*arguments, variables=variables).stdout)
        return seconds, share

    is_largest = edge == EDGES[-1]
    (caches / str(edge)).mkdir(mode=0o700)
    numpy, _ = first_product("numpy", edge)
    cold, cold_share = first_product("fill-cache" if is_largest else "caldgemm", edge)
    warm, warm_share = first_product("caldgemm", EDGES[-1])
    limit, target = MOST_RATIO * numpy + SLACK_SECONDS, LARGEST_WARM_TARGET if is_largest else None
    return row(
        "First calls",
        {
            "n": bench.edge(edge),
            "NumPy, s": rows.number(numpy),
            "Cold cache, s": rows.number(cold).at_most(limit),
            "Cold, on devices": rows.number(cold_share, ".0%"),
            "Warm cache, s": rows.number(warm).at_most(limit),
            "Warm, on devices": rows.number(warm_share, ".0%"),
            "Warm, to NumPy": rows.ratio(numpy / warm).at_least(target),
        },
    )
