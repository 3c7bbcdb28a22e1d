"""What an engine keeps for one device: its kernel, queues, buffers, staging memory and threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES, Matrix
from caldgemm.backends.opencl import pinning
from caldgemm.backends.opencl.devices import Device, context_for
from caldgemm.backends.opencl.link import Link, Memory, as_device_error
from caldgemm.config import Config, Placement
from caldgemm.cpu.copiers import Copiers
from caldgemm.execution.buffers import BufferPools, Kind
from caldgemm.execution.staging import Direction, StagingThreads
from caldgemm.families.packing import PATCH
from caldgemm.families.standalone import StandaloneProduct
from caldgemm.interfaces.kernel import Kernel, Plugin, Target
from caldgemm.planning.model import MAX_LANES
from caldgemm.planning.plan import DevicePlan, WorkerPlan
from caldgemm.system import topology
from caldgemm.system.threads import ThreadPool

T = TypeVar("T")

_WARM_UP_EDGE = 256
_GPU_MEMORY_SHARE = 0.85
# Memory that is really the host's also has to hold the caller's matrices.
_SHARED_MEMORY_BYTES = 1 << 30


@dataclass(frozen=True)
class RunResources:
    """What a device worker has for one run."""

    link: Link
    buffers: dict[Kind, list[Memory]]
    up: Direction
    down: Direction
    copiers: Copiers
    retirer: ThreadPool
    finisher: ThreadPool


class DeviceState:
    """`kernel`, `link`, `pinned` and `warm_up` belong to the `feeder` thread: use `call`.

    A cancelled run may still be draining there, and this is what keeps the next one behind it.
    """

    def __init__(
        self, device: Device, name: str, selection: Sequence[Device], config: Config, plugin: Plugin
    ) -> None:
        self.device, self.name = device, name
        self.budget_bytes = memory_budget(device, config)
        self._selection, self._config, self._plugin = selection, config, plugin
        self._placement = placement = config.placement or Placement()
        position = selection.index(device)
        feed_core, self._merge_core, self._allocation_core = (
            cores[position] if position < len(cores) else None
            for cores in (placement.feed_cores, placement.merge_cores, placement.allocation_cores)
        )
        self._cores = topology.usable_cores(placement)
        self.feeder = ThreadPool(
            "caldgemm-feed", cores=self._cores if feed_core is None else [feed_core]
        )
        self._retirer = ThreadPool("caldgemm-retire", cores=self._merge_cores(1))
        self._finisher = ThreadPool("caldgemm-finish", cores=self._merge_cores(1))
        self._stagers = StagingThreads(0)
        self._kernel: Kernel | None = None
        self._links: dict[tuple[bool, bool], Link] = {}
        self._pools = BufferPools()
        self._staging: Matrix = np.empty(0)
        self._staging_allocations = 0
        self._ready: tuple[DevicePlan, bool, RunResources] | None = None

    @property
    def target(self) -> Target:
        config = self._config
        exclude_cpu = config.exclude_cpu_from_context is not False
        return Target(
            context=context_for(self.device, self._selection, exclude_cpu),
            device=self.device.handle,
            work_group=config.work_group,
            range_rounding=config.range_rounding or "on",
            plugin_transpose=bool(config.plugin_transpose),
        )

    @property
    def allocations(self) -> int:
        return self._pools.allocations + self._staging_allocations

    @property
    def held_bytes(self) -> int:
        return self._pools.held_bytes

    @property
    def staging_bytes(self) -> int:
        return self._staging.nbytes

    def call(self, function: Callable[[], T]) -> T:
        """Run on the feeder thread and wait, with OpenCL's errors as ours."""
        try:
            return self.feeder.call(function)
        except cl.Error as error:
            raise as_device_error(error) from error

    def pinned(self, count: int) -> Matrix:
        context, interleave = self.target.context, self._placement.interleave
        return pinning.pinned_doubles(count, self.device, context, interleave)

    def kernel(self) -> Kernel:
        if self._kernel is None:
            self._kernel = self._plugin.build(self.target)
        return self._kernel

    def link(self, serial: bool = False, timed: bool = False) -> Link:
        if (serial, timed) not in self._links:
            self._links[serial, timed] = Link(self.target, self.kernel(), MAX_LANES, serial, timed)
        return self._links[serial, timed]

    def warm_up(self) -> None:
        """Some drivers finish compiling a kernel only at its first launch."""
        facts = self.kernel().facts
        # A padded product and one that fits exactly, since packing has a kernel for each.
        edge = math.lcm(facts.row_multiple, facts.column_multiple, PATCH)
        edge = min(edge, facts.max_tile or edge, _WARM_UP_EDGE)
        for extent, depth in ((1, 1), (edge, min(PATCH, facts.max_depth or PATCH))):
            StandaloneProduct(self.link(), np.ones((extent, depth)), np.ones((depth, extent))).run()

    def allocate(self, worker: WorkerPlan, plan: DevicePlan, timed: bool) -> RunResources:
        """Make everything ready for a run. A plan that comes again costs nothing."""
        if self._ready is None or self._ready[0] is not plan or self._ready[1] != timed:
            self._ready = None
            self._ready = plan, timed, self.call(partial(self._allocate, worker, plan, timed))
        return self._ready[2]

    def reset(self) -> None:
        """After a failure, trust nothing that the device held."""
        self._ready = None
        self.feeder.afterwards(self._drop_device_state)

    def close(self, timeout: float | None = None) -> None:
        self._ready = None
        self.feeder.afterwards(self._release)
        self.feeder.close(timeout)

    def _allocate(self, worker: WorkerPlan, plan: DevicePlan, timed: bool) -> RunResources:
        link = self.link(serial=not plan.overlap, timed=timed)
        buffers = self._pools.provide(link, plan, self.budget_bytes)
        if worker.threads and worker.threads != self._stagers.copiers.threads:
            self._stagers.close()
            self._stagers = StagingThreads(worker.threads, self._merge_cores(worker.threads))
        chunks = self._staging_chunks(plan.staging_chunks, plan.staging_chunk_bytes // DOUBLE_BYTES)
        (up, down), copiers = self._stagers.directions(chunks), self._stagers.copiers
        return RunResources(link, buffers, up, down, copiers, self._retirer, self._finisher)

    def _drop_device_state(self) -> None:
        self._links.clear()
        self._pools.release()

    def _release(self) -> None:
        for threads in (self._retirer, self._finisher, self._stagers):
            threads.close()
        self._drop_device_state()
        self._kernel, self._staging = None, np.empty(0)

    def _merge_cores(self, threads: int) -> Sequence[int]:
        if self._merge_core is None:
            return self._cores
        first = self._cores.index(self._merge_core)
        return (self._cores[first:] + self._cores[:first])[:threads]

    def _staging_chunks(self, count: int, elements: int) -> list[Matrix]:
        if self._staging.size < count * elements:
            self._staging = np.empty(0)
            with topology.running_on(self._allocation_core):
                self._staging = self.pinned(count * elements)
                self._staging.fill(0)
            self._staging_allocations += 1
        return [self._staging[i * elements : (i + 1) * elements] for i in range(count)]


def memory_budget(device: Device, config: Config) -> int:
    if config.device_memory is not None:
        return min(config.device_memory, device.memory_bytes)
    if device.shares_host_memory:
        return min(device.memory_bytes // 2, _SHARED_MEMORY_BYTES)
    return int(device.memory_bytes * _GPU_MEMORY_SHARE)
