"""`dgemm_bench --mpi`: one product over all the ranks, generated and verified where it lies."""

from __future__ import annotations

import importlib
import json
import secrets
import sys
from collections import Counter
from dataclasses import asdict, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from caldgemm.api import empty_for
from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.cli.bench.results import JSON_VERSION
from caldgemm.config import Config
from caldgemm.diagnostics.verification import fill_random
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine.node_share import launcher_rank
from caldgemm.errors import CaldgemmError
from caldgemm.report import Report
from caldgemm.system.memory import require_memory

if TYPE_CHECKING:
    from caldgemm.mpi import DistributedMatrix, Grid


def run_mpi(
    workload: Workload,
    config: Config,
    *,
    grid: tuple[int, int] | None,
    block: int | None,
    repeats: int,
    seed: int | None,
    json_lines: bool,
) -> int:
    """Every rank returns the same status, and rank 0 alone prints."""
    rank = _start_mpi()
    from mpi4py.run import set_abort_status

    from caldgemm.mpi import Grid

    try:
        with Grid(grid, config=config) as ranks:
            result = _measure(ranks, workload, block, repeats, seed)
    except (CaldgemmError, ValueError, MemoryError) as error:  # each is raised on every rank
        if rank == 0:
            print(f"dgemm_bench: {error}", file=sys.stderr)
        return 1
    except BaseException as error:
        set_abort_status(error)  # the other ranks may be waiting for this one
        raise
    if rank == 0:
        print(json.dumps(result, allow_nan=False) if json_lines else _describe(result), flush=True)
    return 0 if result["verified"] else 1


def _start_mpi() -> int:
    try:
        importlib.import_module("caldgemm.mpi")
    except ImportError as error:
        raise CaldgemmError(str(error)) from error
    from mpi4py import MPI

    if (launched := launcher_rank()) and launched[1] > MPI.COMM_WORLD.size:
        raise CaldgemmError(
            f"the launcher started {launched[1]} ranks here, but MPI sees {MPI.COMM_WORLD.size}; "
            f"use the mpiexec of {MPI.get_vendor()[0]}, which is the library that mpi4py loaded"
        )
    return MPI.COMM_WORLD.rank


def _measure(
    grid: Grid, work: Workload, block: int | None, repeats: int, seed: int | None
) -> dict[str, Any]:
    from mpi4py import MPI

    from caldgemm.mpi import pdgemm
    from caldgemm.mpi.summa import choose_depth
    from caldgemm.mpi.verification import DistributedCheck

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
    warm_up = multiply(slice(depth and 2 * depth))
    runs, verdicts = [], []
    for _ in range(repeats):
        check = DistributedCheck(work.alpha, a, b, work.beta, c, work.trans_a, work.trans_b)
        runs.append(multiply(slice(None)))
        verdicts.append(check.check())
    median = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
    return {
        "version": JSON_VERSION,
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
    from caldgemm.mpi.grid import member_of

    member = member_of(grid)
    with member.network.agreement.together():
        require_memory(DOUBLE_BYTES * elements * member.node_size // member.network.comm.size)


def _default_block(work: Workload, grid: Grid) -> int:
    """Small enough that a small C still gives every rank a nearly equal part."""
    from caldgemm.mpi.matrix import DEFAULT_BLOCK

    edge = min(work.m // grid.shape[0], work.n // grid.shape[1])
    return max(1, min(DEFAULT_BLOCK, edge // 8))


def _generate(
    grid: Grid, shape: tuple[int, int], block: int, pinned: bool, seed: tuple[int, int]
) -> DistributedMatrix:
    from caldgemm.mpi import DistributedMatrix
    from caldgemm.mpi.grid import member_of
    from caldgemm.mpi.layout import Axis

    agreement = member_of(grid).network.agreement
    with agreement.together():
        axes = map(Axis, shape, (block, block), grid.shape)
        sizes = [axis.held_by(at).size for axis, at in zip(axes, grid.coordinates, strict=True)]
        local = empty_for(grid.config, sizes, "F") if pinned else np.empty(sizes, order="F")
        fill_random(local, (*seed, *grid.coordinates))
    return DistributedMatrix(grid, shape, block, local=local)


def _combined(reports: list[Report], seconds: float) -> Report:
    return Report(
        seconds=seconds,
        workers=tuple(
            replace(worker, name=f"rank {rank}: {worker.name}")
            for rank, report in enumerate(reports)
            for worker in report.workers
        ),
        allocations=sum(report.allocations for report in reports),
        notes=tuple(dict.fromkeys(note for report in reports for note in report.notes)),
    )


def _describe(result: dict[str, Any]) -> str:
    used = Counter(w["name"].partition(": ")[2] for w in result["workers"] if w["tiles"])
    lines = [
        "m={m} n={n} k={k} on a {grid[0]}x{grid[1]} grid, block {block}, depth {depth}",
        "{seconds:.4f} s, {gflops:.1f} GFLOP/s (set-up: {setup_seconds:.2f} s)",
    ]
    lines = [line.format_map(result) for line in lines]
    lines += [f"  {count} × {name}" for name, count in used.items()]
    lines += [f"note: {note}" for note in result["notes"]]
    lines.append("Verification " + ("PASSED" if result["verified"] else "FAILED"))
    return "\n".join(lines)
