"""`dgemm_bench --mpi`: start MPI, measure one product over all the ranks, and print it."""

import importlib
import json
import sys
from collections import Counter
from typing import Any

from caldgemm.config import Config
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine.node_share import launcher_rank
from caldgemm.errors import CaldgemmError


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
    """Run the benchmark. Every rank returns the same status, and rank 0 alone prints."""
    rank = _start_mpi()
    from mpi4py.run import set_abort_status

    from caldgemm.cli.bench.mpi_measurement import measure
    from caldgemm.mpi import Grid

    try:
        with Grid(grid, config=config) as ranks:
            result = measure(ranks, workload, block, repeats, seed)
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
