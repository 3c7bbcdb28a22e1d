"""The host's copies between a staging buffer and a plain array, wherever that starts in its page.

Rates are in GB/s. Exits with 1 if a copy is wrong, or if its slowest start misses the target.
The rate that calibration gives the planner has the same target.
"""

import argparse
import itertools
import mmap
import statistics
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np
from harness import against, fill_normal, print_header, print_row, seconds_of

from caldgemm.arrays import DOUBLE_BYTES, Matrix
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.cpu.copiers import Copiers
from caldgemm.cpu.views import Destination, Sink
from caldgemm.engine.calibration import measure_host
from caldgemm.system import topology

# Bytes from a page's edge. NumPy's large arrays start at 16, and staging buffers at 0.
OFFSETS = (-32, -16, -8, 0, 8, 16, 32, 64, 1024)
TARGET_TO_MEDIAN = 0.6
_EDGE = 4096  # rows are whole pages, so all of them start alike
_seeds = itertools.count()


def matrix_at(offset: int) -> Matrix:
    memory = np.empty(_EDGE**2 + mmap.PAGESIZE // DOUBLE_BYTES)
    start = (offset - memory.ctypes.data) % mmap.PAGESIZE // DOUBLE_BYTES
    return fill_normal(memory[start : start + _EDGE**2].reshape(_EDGE, _EDGE), seed=next(_seeds))


def copy_rate(copiers: Copiers, target: Sink, source: Matrix) -> float:
    seconds = seconds_of(partial(copiers.merge, target, source, 0.0), repeats=7)
    written = (target.c, target.mirror) if isinstance(target, Destination) else (target,)
    if not all(np.array_equal(one, source) for one in written if one is not None):
        sys.exit("a copy is wrong")
    return source.nbytes / seconds / 1e9


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    copies: dict[str, Callable[[int], tuple[Sink, Matrix]]] = {
        "to staging": lambda offset: (matrix_at(0), matrix_at(offset)),
        "from staging": lambda offset: (matrix_at(offset), matrix_at(0)),
        "from staging, mirrored": lambda offset: (
            Destination(matrix_at(offset), mirror=matrix_at(offset).T),
            matrix_at(0),
        ),
    }
    print_header(["Copy", *map(str, OFFSETS), "Slowest to median"])
    threads, medians, ratios = topology.thread_budget(topology.allowed_cores()), {}, []
    with closing(Copiers(threads)) as copiers:
        for name, arrays in copies.items():
            rates = [copy_rate(copiers, *arrays(offset)) for offset in OFFSETS]
            medians[name] = statistics.median(rates)
            ratios.append(min(rates) / medians[name])
            verdict = against(ratios[-1], TARGET_TO_MEDIAN)
            print_row([name, *(f"{rate:.1f}" for rate in rates), verdict])
    calibrated = measure_host(threads, BLAS_THREADS.current()).copy_total / 1e9
    ratios.append(calibrated / medians["to staging"])
    verdict = against(ratios[-1], TARGET_TO_MEDIAN)
    print(f"\nCalibration finds {calibrated:.1f}; to the median to staging: {verdict}")
    return int(min(ratios) < TARGET_TO_MEDIAN)


if __name__ == "__main__":
    sys.exit(main())
