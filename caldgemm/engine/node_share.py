"""A node divided among the ranks of an MPI job, without an MPI library."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TypeVar

from caldgemm.arrays import ceil_div
from caldgemm.backends.selection import (
    DEVICES_VARIABLE,
    GPU_MASKS,
    chosen_devices,
    filter_for,
    select_default,
)
from caldgemm.config import Config, Placement
from caldgemm.errors import CaldgemmError
from caldgemm.execution.device_state import memory_budget
from caldgemm.system import topology

T = TypeVar("T")

_RANK_AND_SIZE_VARIABLES = (
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),  # Open MPI
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # Hydra: MPICH and Intel MPI
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),  # MVAPICH
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),  # Cray PALS
)
_CPU_ROOT = Path("/sys/devices/system/cpu")


def launcher_rank() -> tuple[int, int] | None:
    """Return this process's rank in its node and the node's number of ranks, if a launcher says."""
    pairs = [(os.getenv(rank), os.getenv(size)) for rank, size in _RANK_AND_SIZE_VARIABLES]
    # Slurm comes last: under mpiexec, its variables describe the launcher's own daemons.
    pairs.append((os.getenv("SLURM_LOCALID"), _slurm_tasks_here()))
    for rank, size in pairs:
        if rank and size and rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return int(rank), int(size)
    return None


def share_of_node(config: Config, rank: int, size: int) -> Config:
    """Return the settings of one of a node's `size` ranks, from those that all were given."""
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} among {size}")
    if size == 1:
        return config
    sharers = _ranks_on_these_gpus(config, size)
    config = share_of_devices(config, rank % sharers, sharers)
    own, total = len(topology.allowed_cores()), _cores_of_job()
    if own >= total:
        return share_of_threads(share_of_cores(config, rank, size), 1, size)
    # The launcher has bound the ranks. We can tell how many share these cores, but not which.
    return share_of_threads(config, ceil_div(size * own, total), size)


def devices_seen(config: Config) -> object:
    """Return a value that is equal in the ranks of a node that see the same devices."""
    addresses = []  # Slurm hides cards from a rank, and numbers the rest from 0
    with suppress(CaldgemmError):  # opening the engine raises it again, on all ranks together
        addresses = [device.bus_address for device in chosen_devices(config)]
    # The parts of a partitioned card have one address, and only a mask tells them apart.
    return config.devices, [os.getenv(name) for name in (DEVICES_VARIABLE, *GPU_MASKS)], addresses


def share_of_devices(config: Config, rank: int, size: int) -> Config:
    """Give the rank whole devices if there are enough, or else one with its memory divided."""
    if size == 1 or not (devices := chosen_devices(config)):
        return config
    positions = _part(range(len(devices)), rank, size)
    sharers = sum(_part(range(len(devices)), other, size) == positions for other in range(size))
    config = replace(config, devices=";".join(str(filter_for(devices[i])) for i in positions))
    if sharers > 1:
        budget_bytes = memory_budget(devices[positions[0]], config)
        config = replace(config, device_memory=max(1, budget_bytes // sharers))
    if (placement := config.placement) is None:
        return config
    own = slice(positions[0], positions[-1] + 1)
    placement = replace(
        placement,
        feed_cores=placement.feed_cores[own],
        merge_cores=placement.merge_cores[own],
        allocation_cores=placement.allocation_cores[own],
    )
    return replace(config, placement=placement)


def share_of_cores(config: Config, rank: int, size: int) -> Config:
    """Keep one of `size` ranks that may all run on the same cores off the others' part."""
    placement = config.placement or Placement()
    cores = sorted(topology.usable_cores(placement), key=_location)
    named = (*placement.feed_cores, *placement.merge_cores, *placement.allocation_cores)
    others = set(cores).difference(_part(cores, rank, size), named)
    if not others:
        return config
    avoided = tuple(sorted(others.union(placement.avoid_cores)))
    return replace(config, placement=replace(placement, avoid_cores=avoided))


def share_of_threads(config: Config, core_sharers: int, node_size: int) -> Config:
    """Lower the thread counts, where other ranks use the same cores or the same CPU quota."""
    threads = topology.thread_budget(topology.usable_cores(config.placement or Placement()))
    node_cores = max(_cores_of_job(), len(topology.allowed_cores()))
    node_threads = topology.thread_budget(range(node_cores))
    fair = max(1, min(threads // core_sharers, ceil_div(node_threads, node_size)))
    if fair == threads:
        return config
    return replace(
        config, blas_threads=config.blas_threads or fair, copy_threads=config.copy_threads or fair
    )


def _part(things: Sequence[T], rank: int, size: int) -> Sequence[T]:
    """Return a rank's part. Neighbours get neighbouring things, or share if there are too few."""
    first = rank * len(things) // size
    return things[first : max(first + 1, (rank + 1) * len(things) // size)]


def _location(core: int) -> tuple[int, ...]:
    """Return a key that sorts a socket's cores together, and a core's threads side by side."""
    topology = _CPU_ROOT / f"cpu{core}" / "topology"
    with suppress(OSError, ValueError):
        names = ("physical_package_id", "core_id")
        return (*(int((topology / name).read_text()) for name in names), core)
    return (core,)


def _cores_of_job() -> int:
    """Count the cores that the node's ranks have between them, before a launcher binds each."""
    versions = "cpuset.cpus.effective", "cpuset.effective_cpus"
    for folder, name in product(reversed(topology.cgroup_folders("cpuset")), versions):
        with suppress(OSError, ValueError):
            spans = (folder / name).read_text().split(",")
            ends = [list(map(int, span.split("-"))) for span in spans]
            return sum(end[-1] - end[0] + 1 for end in ends)
    with suppress(OSError):  # a container's first process has all of its cores
        if (cores := os.sched_getaffinity(1)).issuperset(topology.allowed_cores()):
            return len(cores)
    return os.cpu_count() or 1


def _ranks_on_these_gpus(config: Config, size: int) -> int:
    """Count the ranks that see this one's GPUs, where Slurm says that the job has more of them."""
    on_node, per_task = (
        int(count) if (count := os.getenv(name, "").rpartition(":")[2]).isdecimal() else 0
        for name in ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK")  # such as "1" or "h100:1"
    )
    total = max(on_node, per_task * size)
    if not total or all(device.type == "cpu" for device in chosen_devices(config)):
        return size
    return min(size, ceil_div(size * len(select_default(accept_cpu=False)), total) or size)


def _slurm_tasks_here() -> str | None:
    """Read this node's task count from srun's list, in which "4(x2),3" means 4, 4 and 3 tasks."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.getenv("SLURM_STEP_TASKS_PER_NODE", ""))
    counts: list[str] = [count for count, nodes in runs for _ in range(int(nodes or 1))]
    node = os.getenv("SLURM_NODEID", "")
    return counts[int(node)] if node.isdecimal() and int(node) < len(counts) else None
