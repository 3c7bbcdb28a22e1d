"""The two back ends on one card, in TFLOP/s from plain arrays."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import solvers
from benchmarks.harness import rows
from benchmarks.harness.bench import Bench
from benchmarks.harness.operands import Arena, ProductReferee, cube, multiply
from benchmarks.harness.rows import Row, row
from benchmarks.harness.timing import BenchmarkError, Referee
from caldgemm import DeviceError, Engine
from caldgemm.backends.selection import chosen_devices
from caldgemm.config import BACKENDS

PRODUCT = cube(16384)
SOLVE_ORDER, SOLVE_TARGET = 32768, 0.5


def measure(bench: Bench) -> Iterator[Row]:
    """A product and a solve on OpenCL, beside CUDA."""
    operands = Arena(bench, [PRODUCT], pinned=False).operands(PRODUCT)
    job, referee = partial(multiply, operands), ProductReferee(operands)
    yield _compare(bench, f"{PRODUCT.m}³", job, referee, operands.flops, None)
    case = solvers.Case("solve", bench.edge(SOLVE_ORDER))
    name = f"`solve` at {SOLVE_ORDER}"
    yield _compare(bench, name, case.with_caldgemm, case, case.flops, SOLVE_TARGET)


def _compare(
    bench: Bench,
    name: str,
    job: Callable[[Engine], object],
    referee: Referee,
    flops: float,
    target: float | None,
) -> Row:
    engines = {one: bench.on_engine(job, backend=one) for one in _working_backends(bench)}
    timings = bench.race(engines, referee, solvers.PACE)
    for backend, engine in engines.items():
        if not any(one.backend == backend and one.flops for one in engine.report.workers):
            raise BenchmarkError(f"{name} did not run on {backend}: {engine.report}")
    opencl, cuda = timings.get("opencl"), timings.get("cuda")
    rates = {"OpenCL": rows.teraflops(flops, opencl), "CUDA": rows.teraflops(flops, cuda)}
    gain = rows.speed_up(opencl, cuda).at_least(target)
    return row("Back ends", {"Case": name, **rates, "OpenCL to CUDA": gain})


def _working_backends(bench: Bench) -> Iterator[str]:
    for backend in BACKENDS:
        try:
            if chosen_devices(bench.config(backend=backend)):
                yield backend
        except DeviceError:
            continue
