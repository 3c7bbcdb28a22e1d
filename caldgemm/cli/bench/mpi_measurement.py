"""A product generated, timed and verified on the ranks. Importing it starts MPI."""

import secrets
from dataclasses import asdict, replace
from time import perf_counter
from typing import Any

import numpy as np
from mpi4py import MPI

from caldgemm.api import empty_for
from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.cli.bench.results import json_header
from caldgemm.diagnostics.verification import UNVERIFIED_PLUGIN, fill_random
from caldgemm.diagnostics.workload import Workload
from caldgemm.execution.watch import Watch, watching
from caldgemm.mpi import DistributedMatrix, Grid, pdgemm
from caldgemm.mpi.grid import state_of
from caldgemm.mpi.layout import Axis
from caldgemm.mpi.matrix import DEFAULT_BLOCK
from caldgemm.mpi.summa import choose_depth
from caldgemm.mpi.verification import DistributedCheck
from caldgemm.report import Report, combine_reports
from caldgemm.system.memory import require_memory


def measure(
    grid: Grid, work: Workload, block: int | None, repeats: int, seed: int | None
) -> dict[str, Any]:
    world = MPI.COMM_WORLD
    seed = world.bcast(secrets.randbits(32) if seed is None else seed)
    shapes = (
        (work.k, work.m) if work.trans_a else (work.m, work.k),
        (work.n, work.k) if work.trans_b else (work.k, work.n),
        (work.m, work.n),
    )
    _check_memory(grid, sum(rows * columns for rows, columns in shapes))
    a, b, c = (
        _generate(grid, shape, block or _default_block(work, grid), work.pinned, (seed, number))
        for number, shape in enumerate(shapes)
    )
    depth = None if world.size == 1 else choose_depth(c, work.k)

    def multiply(ks: slice) -> Report:
        left, right = a[ks, :] if work.trans_a else a[:, ks], b[:, ks] if work.trans_b else b[ks, :]
        world.Barrier()
        start = perf_counter()
        pdgemm(work.alpha, left, right, work.beta, c, work.trans_a, work.trans_b, depth=depth)
        seconds = world.allreduce(perf_counter() - start, MPI.MAX)
        return _combined(world.allgather(grid.last_report), seconds)

    # Two steps build every kernel and buffer that the rest will use.
    with watching(Watch(is_warm_up=grid.config.gpu_ratio is not None)):
        warm_up = multiply(slice(depth and 2 * depth))
    runs, verdicts = [], []
    for _ in range(repeats):
        check = DistributedCheck(work.alpha, a, b, work.beta, c, work.trans_a, work.trans_b)
        runs.append(multiply(slice(None)))
        verdicts.append(check.check())
    median = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
    workers = [worker for run in runs for worker in run.workers if worker.kind != "blas"]
    if grid.config.plugin is not None and not any(worker.tiles for worker in workers):
        median = replace(median, notes=(*median.notes, UNVERIFIED_PLUGIN))
    return {
        **json_header(grid.config),
        **asdict(work),
        "grid": list(grid.shape),
        "block": c.block[0],
        "depth": depth or work.k,
        "seed": seed,
        **median.to_dict(),
        "setup_seconds": warm_up.seconds,
        "run_seconds": [run.seconds for run in runs],
        "verified": all(verdict.passed for verdict in verdicts),
    }


def _check_memory(grid: Grid, elements: int) -> None:
    state = state_of(grid)
    with state.network.agreement.together():
        require_memory(DOUBLE_BYTES * elements * state.node_size // state.network.comm.size)


def _default_block(work: Workload, grid: Grid) -> int:
    """Return a block small enough that a small C still gives each rank a nearly equal part."""
    edge = min(work.m // grid.shape[0], work.n // grid.shape[1])
    return max(1, min(DEFAULT_BLOCK, edge // 8))


def _generate(
    grid: Grid, shape: tuple[int, int], block: int, pinned: bool, seed: tuple[int, int]
) -> DistributedMatrix:
    agreement = state_of(grid).network.agreement
    with agreement.together():
        axes = map(Axis, shape, (block, block), grid.shape)
        sizes = [axis.held_by(at).size for axis, at in zip(axes, grid.coordinates, strict=True)]
        local = empty_for(grid.config, sizes, "F") if pinned else np.empty(sizes, order="F")
        fill_random(local, (*seed, *grid.coordinates))
    return DistributedMatrix(grid, shape, block, local=local)


def _combined(reports: list[Report], seconds: float) -> Report:
    workers = tuple(
        replace(worker, name=f"rank {rank}: {worker.name}")
        for rank, report in enumerate(reports)
        for worker in report.workers
    )
    return replace(combine_reports(reports), seconds=seconds, workers=workers)
