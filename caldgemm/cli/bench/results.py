"""Results as CALDGEMM's lines and as JSON. Scripts parse both, so neither may change."""

import json
import math
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from caldgemm import __version__
from caldgemm.arrays import Matrix, runs_along_rows
from caldgemm.backends.selection import chosen_devices
from caldgemm.cli.bench.checks import Finding
from caldgemm.cli.bench.settings import device_share
from caldgemm.cli.bench.stages import billions_per_second, stage_totals
from caldgemm.config import Config
from caldgemm.diagnostics.workload import Workload
from caldgemm.errors import CaldgemmError
from caldgemm.execution.problem import Operands
from caldgemm.execution.watch import Watch
from caldgemm.planning.plan import Plan
from caldgemm.report import Report, combine_reports

JSON_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The outcome of one call, which under -r or the torture test is several products."""

    workload: Workload
    reports: Sequence[Report]
    watch: Watch
    findings: Sequence[Finding]
    setup_seconds: float  # before the call
    joules: float | None

    @property
    def report(self) -> Report:
        return combine_reports(self.reports)

    @property
    def verified(self) -> bool | None:
        return all(finding.passed for finding in self.findings) if self.findings else None

    @property
    def caldgemm_flops(self) -> int:
        """CALDGEMM's count, with the multiplications by alpha and beta."""
        w = self.workload
        return w.m * w.n * (2 * w.k + 2) * len(self.reports)


def json_header(config: Config) -> dict[str, object]:
    """Return the keys that open every kind of line: what wrote it, and on which drivers."""
    drivers: list[str] = []
    with suppress(CaldgemmError):  # a sweep's point may have failed for want of its device
        drivers = [device.driver for device in chosen_devices(config)]
    driver = ", ".join(dict.fromkeys(drivers)) or None
    return {"version": JSON_VERSION, "release": __version__, "driver": driver}


def json_line(outcome: Outcome, config: Config, seed: int | None, with_stages: bool) -> str:
    report = outcome.report
    result = {**json_header(config), **asdict(outcome.workload), "seed": seed, **report.to_dict()}
    result |= {"setup_seconds": outcome.setup_seconds, "verified": outcome.verified}
    if outcome.joules:
        result["joules"] = outcome.joules
        result["gflops_per_watt"] = report.flops / outcome.joules / 1e9
    if with_stages:
        result["stages"] = {
            name.lower().replace(" ", "_"): {
                "seconds": total.seconds,
                "flops" if name == "Kernel" else "bytes": total.amount,
            }
            for name, total in stage_totals(outcome.watch.spans).items()
        }
    return json.dumps(result, allow_nan=False)


def running_on_lines(plan: Plan) -> Iterator[str]:
    if not plan.devices:
        yield f"Running on CPU only ({platform.node()})"
        return
    bbuffers = min(device.slots.b for device in plan.devices)
    yield f"Running on {len(plan.devices)} devices with {bbuffers} bbuffers ({platform.node()})"
    for number, worker in enumerate(plan.workers):
        if worker.device:
            yield f"Device {number}: {worker.name}, kernel {worker.device.kernel.name}"


def starting_line(product: Operands, column_major: bool) -> str:
    """Describe a row-major product. A column-major call is shown with its operands swapped."""
    p, (m, n, k) = product, product.sizes
    return (
        f"Starting DGEMM Run m={m} k={k} n={n} Alpha={p.alpha:f} Beta={p.beta:f} "
        f"LDA={_pitch(p.a):#x} LDB={_pitch(p.b):#x} LDC={_pitch(p.c):#x} "
        f"At={not runs_along_rows(p.a):d} Bt={not runs_along_rows(p.b):d} "
        f"ColMajor={column_major:d} (A={p.a.ctypes.data:#x}, B={p.b.ctypes.data:#x}, "
        f"C={p.c.ctypes.data:#x})"
    )


def ratio_line(plan: Plan, largest_tile: int | None) -> str:
    tiling, workers = plan.tiling, [worker for worker in plan.workers if worker.device]
    tiles = [tile for worker in workers for batch in worker.batches for tile in batch]
    gpu_m = sum({tile.row: tile.rows for tile in tiles}.values())
    gpu_n = sum({tile.column: tile.columns for tile in tiles}.values())
    kernels = [device.kernel for device in plan.devices]
    granule = math.lcm(*(math.lcm(k.row_multiple, k.column_multiple) for k in kernels))
    height = max(tiling.tile_rows, tiling.tile_columns)
    return (
        f"Ratio {device_share(plan):f} - gpu_m {gpu_m} gpu_n {gpu_n} - "
        f"Split {'m' if tiling.m > tiling.n else 'n'} Favor {'m' if gpu_m >= gpu_n else 'n'} - "
        f"Height {height} (/ {largest_tile or height}), "
        f"Min Tiling {granule} ({gpu_m % granule}, {gpu_n % granule})"
    )


def result_line(outcome: Outcome, product: Operands, side_queue: bool) -> str:
    m, n, k = product.sizes
    seconds = outcome.report.seconds
    return (
        f"{'Side queue:' if side_queue else 'Program:'} caldgemm Sizes - "
        f"A: {m}x{k} B: {k}x{n} C:{m}x{n} (Host: {platform.node()}) System Time {seconds:2.3f} "
        f"System Gflops {billions_per_second(outcome.caldgemm_flops, seconds):2.3f}"
    )


def shares_line(outcome: Outcome, extra_figures: bool) -> str:
    report = outcome.report
    shares, seconds, gflops = {}, {}, {}
    for kind in ("opencl", "blas"):
        workers = [worker for worker in report.workers if worker.kind == kind]
        shares[kind] = sum(worker.flops for worker in workers) / max(1, report.flops)
        seconds[kind] = max((worker.seconds for worker in workers), default=0.0)
        gflops[kind] = billions_per_second(shares[kind] * outcome.caldgemm_flops, seconds[kind])
    line = (
        f"GPU Time {seconds['opencl']:2.4f} ({gflops['opencl']:2.4f} Gflops)   "
        f"CPU Time {seconds['blas']:2.4f} ({gflops['blas']:2.4f} Gflops)"
    )
    if not extra_figures:
        return line
    balanced = gflops["opencl"] / (sum(gflops.values()) or 1.0)
    return (
        f"{line} --- GPU Ratio - Real: {shares['opencl']:2.3f} Corrected: {balanced:2.3f} "
        f"Guessed: {device_share(outcome.watch.plans[0]):2.3f} , "
        f"m*n: {outcome.workload.m * outcome.workload.n:.1E}, "
        f"CPU Wait Time: {max(0.0, seconds['opencl'] - seconds['blas']):2.3f}"
    )


def energy_line(outcome: Outcome, joules: float, sources: Sequence[str]) -> str:
    return (
        f"Energy {joules:2.3f} J, {outcome.report.flops / joules / 1e9:2.3f} Gflops per watt "
        f"({', '.join(sources)})"
    )


def torture_line(passed: bool, flops: int, seconds: float) -> str:
    gflops = billions_per_second(flops, seconds)
    return f"Torture Test PASSED ({gflops:2.3f} gflops)" if passed else "Torture Test FAILED"


def _pitch(matrix: Matrix) -> int:
    return max(matrix.strides) // matrix.itemsize
