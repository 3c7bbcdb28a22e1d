"""The cores and NUMA nodes that this process may use, and binding to them."""

import ctypes
import logging
import math
import mmap
import os
import platform
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import numpy as np

from caldgemm.arrays import Matrix, byte_span
from caldgemm.config import Placement
from caldgemm.errors import ConfigError
from caldgemm.system.affinity import process_cores

_log = logging.getLogger(__name__)

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_MBIND_SYSCALL = {"x86_64": 237, "aarch64": 235, "ppc64le": 259}
_MPOL_INTERLEAVE = 3


def allowed_cores() -> tuple[int, ...]:
    return tuple(sorted(process_cores()))


def usable_cores(placement: Placement) -> tuple[int, ...]:
    """Return the cores left to the engine, and refuse a placement that names any other."""
    allowed = allowed_cores()
    cores = tuple(core for core in allowed if core not in placement.avoid_cores)
    if not cores:
        raise ConfigError(f"placement avoids every core that this process may use: {allowed}")
    for core in (*placement.feed_cores, *placement.merge_cores, *placement.allocation_cores):
        if core is not None and core not in cores:
            raise ConfigError(f"placement names core {core}, but the usable cores are {cores}")
    return cores


def thread_budget(cores: Collection[int]) -> int:
    """Return how many threads can run at once on these cores, under a container's CPU quota."""
    return max(1, math.ceil(min([len(cores), *_cpu_quotas()])))


def processor_model() -> str:
    """Return what similar nodes share: the CPU's model. Failing that, return the host's name."""
    with suppress(OSError):
        if model := re.search(r"model name.*", Path("/proc/cpuinfo").read_text()):
            return model[0]
    return platform.node()


def cgroup_folders(controller: str) -> list[Path]:
    """Return this process's control groups, whose limits all apply, each after its parent.

    Version 2 has one tree of groups, and version 1 has one for each controller.
    """
    groups: dict[str, str] = {}
    with suppress(OSError):
        for line in os.fsdecode(CGROUP_MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), group)
    folders = []
    for tree in ("", controller):
        parts = Path(groups.get(tree, "/")).parts[1:]
        folders += [CGROUP_ROOT.joinpath(tree, *parts[:depth]) for depth in range(len(parts) + 1)]
    return folders


def _cpu_quotas() -> Iterator[float]:
    versions = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    for folder, names in product(cgroup_folders("cpu"), versions):
        with suppress(OSError, ValueError):  # no such controller, or "max"
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                yield quota / period


def bind_thread(cores: Collection[int]) -> None:
    """Keep the calling thread on these cores, where the system can."""
    try:
        os.sched_setaffinity(0, cores)
    except OSError as error:
        _log.warning("cannot move a thread to cores %s: %s", sorted(cores), error)


@contextmanager
def running_on(core: int | None) -> Iterator[None]:
    """Move the calling thread for a while, so that what it touches first lies near that core."""
    if core is None:
        yield
        return
    before = os.sched_getaffinity(0)
    bind_thread([core])
    try:
        yield
    finally:
        bind_thread(before)


def can_interleave() -> bool:
    return interleave(np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8))


def interleave(array: Matrix) -> bool:
    """Spread the array's untouched pages over the NUMA nodes, and return whether that worked."""
    number = _MBIND_SYSCALL.get(platform.machine())
    nodes = [int(path.name[4:]) for path in Path("/sys/devices/system/node").glob("node[0-9]*")]
    if number is None or not nodes or not array.size:
        return False
    low, high = byte_span(array)
    low -= low % mmap.PAGESIZE
    words = (ctypes.c_ulong * (max(nodes) // 64 + 1))()
    for node in nodes:
        words[node // 64] |= 1 << node % 64
    arguments = (number, low, high - low, _MPOL_INTERLEAVE, ctypes.addressof(words))
    arguments_and_sizes = (*arguments, 64 * len(words) + 1, 0)
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_ulong, arguments_and_sizes)) == 0)
