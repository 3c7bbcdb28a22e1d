"""An engine's kernels, queues, buffers, staging memory and threads on one device."""

import math
import mmap
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, Matrix
from caldgemm.backends.discovery import context_of
from caldgemm.config import Config, Placement
from caldgemm.cpu.copiers import Copiers
from caldgemm.execution.buffers import BufferPools
from caldgemm.execution.kept import KeptArray, KeptCopy
from caldgemm.execution.staging import Direction, StagingThreads
from caldgemm.interfaces.device import Device, Link
from caldgemm.interfaces.emulation import AnyKernel, EmulatingKernel
from caldgemm.interfaces.kernel import Kernel, Plugin, StackingKernel, Target
from caldgemm.on_device.in_place import InPlaceKernels
from caldgemm.on_device.multiplier import Buffers
from caldgemm.on_device.trial import TrialProduct
from caldgemm.planning.facts import DeviceRates
from caldgemm.planning.plan import Workspace
from caldgemm.system import memory, topology
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock
from caldgemm.system.threads import ThreadPool

_WARM_UP_EDGE = 256
_PACKING_PATCH = 32  # panels that are whole patches have a packing kernel of their own
# Another process may free the device's memory again, so a reduced budget expires.
_SHORTAGE_SECONDS = 60.0
_GPU_MEMORY_SHARE = 0.85
_FREE_MEMORY_SHARE = 0.9
_ROOM_BITS = 6  # what others leave is rounded down to so many, so that plans come again
_IDLE_SECONDS = 2.0
_LARGE_SHARE = 1 / 16  # of a device's memory; making fewer buffers again is a cost that shows
_KEPT_SHARE = 0.75  # of the budget; the rest is left for the products' own buffers
# Memory that is really the host's also has to hold the caller's matrices.
_SHARED_MEMORY_BYTES = 1 << 30


@dataclass(frozen=True)
class RunResources:
    """The queues, buffers and threads of one run."""

    plan: Workspace
    timed: bool
    link: Link
    kernel: AnyKernel
    buffers: Buffers
    up: Direction
    down: Direction
    staging: Matrix  # all their chunks
    copiers: Copiers
    retirer: ThreadPool
    finisher: ThreadPool
    in_use: threading.Lock  # a streamed run holds it until its last command has ended


class DeviceState:
    """What an engine keeps for one device from call to call.

    Any thread may build the kernels. They, `link`, `pinned`, `warm_up` and `free_buffers` run on
    the `feeder` thread.
    """

    def __init__(
        self, device: Device, name: str, selection: Sequence[Device], config: Config, plugin: Plugin
    ) -> None:
        self.device, self.name = device, name
        self.full_budget_bytes = memory_budget(device, config)
        self.measured_rates: DeviceRates | None = None
        self.failures = 0  # calls in a row
        self._shortage = 0, 0.0  # a smaller budget, and when it ends
        self._room_bytes = self.full_budget_bytes  # what others left of it, at the last look
        self._selection, self._config, self._plugin = selection, config, plugin
        self._placement = placement = config.placement or Placement()
        position = selection.index(device)
        feed_core, self._merge_core, self._allocation_core = (
            cores[position] if position < len(cores) else None
            for cores in (placement.feed_cores, placement.merge_cores, placement.allocation_cores)
        )
        self._cores = topology.usable_cores(placement)
        feed_cores = self._cores if feed_core is None else [feed_core]
        self.feeder = ThreadPool("caldgemm-feed", cores=feed_cores)
        self._retirer = ThreadPool("caldgemm-retire", cores=self._merge_cores(1))
        self._finisher = ThreadPool("caldgemm-finish", cores=self._merge_cores(1))
        self._stagers = StagingThreads(0)
        self.built_kernel: Kernel | None = None
        self.emulating_kernel: EmulatingKernel | None = None  # built before a plan needs it
        self.built_in_place_kernels: InPlaceKernels | None = None
        self._building = SignalSafeLock()
        self._links: dict[tuple[bool, bool], Link] = {}
        self._pools, self._staging = BufferPools(), np.empty(0)
        self._ready: RunResources | None = None
        self._in_use = threading.Lock()
        self.kept: dict[KeptArray, KeptCopy] = {}  # outside the pools, so they outlast idleness
        self.kept_bytes, self._keeping = 0, SignalSafeLock()
        self._other_allocations = 0

    @property
    def target(self) -> Target:
        config = self._config
        return replace(
            self.device.target(self._selection, config.exclude_cpu_from_context is not False),
            work_group=config.work_group,
            range_rounding=config.range_rounding or "on",
            plugin_transpose=bool(config.plugin_transpose),
        )

    @property
    def budget_bytes(self) -> int:
        """The memory that a plan may use."""
        return self._whole_budget_bytes - self.kept_bytes

    @property
    def _whole_budget_bytes(self) -> int:
        budget, until = self._shortage
        return min(budget, self._room_bytes) if time.monotonic() < until else self._room_bytes

    @property
    def allocations(self) -> int:
        return self._pools.allocations + self._other_allocations

    @property
    def held_bytes(self) -> int:
        return self._pools.held_bytes

    @property
    def staging_bytes(self) -> int:
        return self._staging.nbytes

    def pinned(self, count: int) -> Matrix:
        return self.device.pinned_doubles(count, self.target, self._placement.interleave)

    def kernel(self) -> Kernel:
        if self.built_kernel is None:
            with self._building:
                if self.built_kernel is None:
                    self.built_kernel = self.device.build(self._plugin, self.target)
        return self.built_kernel

    def in_place_kernels(self, height: int = 0) -> InPlaceKernels:
        """Return them. If they are new, they come with the leaf for an LU of this height."""
        return self.built_in_place_kernels or RUNTIME.without_fork(self._build_in_place, height)

    def link(self, serial: bool = False, timed: bool = False) -> Link:
        if (serial, timed) not in self._links:
            self._links[serial, timed] = self.device.link(self.target, serial, timed)
        return self._links[serial, timed]

    def warm_up(self) -> None:
        """Launch the kernels once, since some drivers finish compiling only at the first launch."""
        facts = self.kernel().facts
        # One product is padded and one fits exactly, since packing has a kernel for each.
        edge = math.lcm(facts.row_multiple, facts.column_multiple, _PACKING_PATCH)
        edge = min(edge, facts.max_tile or edge, _WARM_UP_EDGE)
        patch_depth = min(_PACKING_PATCH, facts.max_depth or _PACKING_PATCH)
        for extent, depth in ((1, 1), (edge, patch_depth)):
            ones = np.ones((extent, depth)), np.ones((depth, extent))
            TrialProduct(self.link(), self.kernel(), *ones)

    def allocate(self, plan: Workspace, copy_threads: int, timed: bool) -> RunResources:
        """Make everything ready for a run. A plan that comes again costs nothing."""
        ready = self._ready
        if ready and ready.plan is plan and ready.timed == timed and not self._in_use.locked():
            return ready
        del ready  # its buffers may have to make room
        return self.feeder.call(partial(self._allocate, plan, copy_threads, timed))

    def kept_rows(self, array: KeptArray) -> int:
        """Count the rows of a kept array that the device holds, or else has room for."""
        if copy := self.kept.get(array):
            return copy.rows
        if array.row_bytes > self.device.max_allocation_bytes:
            return 0
        room_bytes = int(_KEPT_SHARE * self._whole_budget_bytes) - self.kept_bytes
        return max(0, min(len(array.rows), room_bytes // array.row_bytes))

    def keep(self, array: KeptArray) -> None:
        """Allocate a kept array's copy, if there is none yet. Its first run fills it."""
        if array not in self.kept and (rows := self.kept_rows(array)):
            self.feeder.call(partial(self._keep, array, rows))

    def drop_kept(self, arrays: Iterable[KeptArray]) -> None:
        with self._keeping:
            dropped = [self.kept.pop(array) for array in list(arrays) if array in self.kept]
            self.kept_bytes = sum(copy.size_bytes for copy in self.kept.values())
        if dropped:
            dropped.clear()
            self.device.trim()

    def look_for_free_memory(self) -> None:
        """Lower the budget to what others have left. Some drivers spill to the host, not fail."""
        if (free_bytes := self.device.free_bytes()) is not None:
            room = int(_FREE_MEMORY_SHARE * (free_bytes + self.held_bytes + self.kept_bytes))
            if room < self.full_budget_bytes:
                room -= room % (1 << max(0, room.bit_length() - _ROOM_BITS))
            self._room_bytes = min(room, self.full_budget_bytes)

    def free_large_buffers(self) -> None:
        is_large = self.held_bytes > _LARGE_SHARE * self.device.memory_bytes
        if is_large and not self._in_use.locked():
            self.feeder.call(self._free_pools)

    def free_when_idle(self, own_buffers_too: bool) -> None:
        """Whenever the device has had no work for a while, let other processes have its memory."""

        def free() -> None:
            if own_buffers_too:
                self.free_buffers()
            self.device.trim()

        self.feeder.when_idle = _IDLE_SECONDS, free

    def shrink(self, failed_bytes: int) -> int:
        """Halve the budget for a while, and return it."""
        budget = min(failed_bytes, self._whole_budget_bytes) // 2
        self._shortage = budget, time.monotonic() + _SHORTAGE_SECONDS
        self._reset()
        return budget

    def record_failure(self) -> None:
        self.failures += 1
        self._shortage = 0, 0.0
        self._reset()

    def close(self) -> None:
        self.feeder.afterwards(self._release)
        self.feeder.close()

    def free_buffers(self) -> None:
        self._free_pools()
        self._links.clear()

    def _build_in_place(self, height: int) -> InPlaceKernels:
        with self._building:
            if self.built_in_place_kernels is None:
                kernels = InPlaceKernels(context_of(self.target))
                if height:
                    kernels.leaf_for(height)
                self.built_in_place_kernels = kernels
            return self.built_in_place_kernels

    def _allocate(self, plan: Workspace, copy_threads: int, timed: bool) -> RunResources:
        self._vacate()
        for pool in (self._retirer, self._finisher):
            pool.start_threads()  # later, a download could have begun with no thread to await it
        link = self.link(serial=not plan.overlap, timed=timed)
        kernel = (plan.emulates and self.emulating_kernel) or self.kernel()
        if plan.sizes.group > 1:
            kernel = RUNTIME.without_fork(cast(StackingKernel, kernel).for_panel_groups)
        budget_bytes = max(self._room_bytes - self.kept_bytes, plan.peak_device_bytes)
        buffers = self._pools.provide(link, kernel, plan, budget_bytes)
        if copy_threads and copy_threads != self._stagers.copiers.threads:
            self._stagers.close()
            self._stagers = StagingThreads(copy_threads, self._merge_cores(copy_threads))
        up, down = self._stagers.directions(self._staging_chunks(plan))
        self._ready = ready = RunResources(
            plan=plan,
            timed=timed,
            link=link,
            kernel=kernel,
            buffers=buffers,
            up=up,
            down=down,
            staging=self._staging,
            copiers=self._stagers.copiers,
            retirer=self._retirer,
            finisher=self._finisher,
            in_use=self._in_use,
        )
        return ready

    def _keep(self, array: KeptArray, rows: int) -> None:
        if array in self.kept:
            return  # by a call that Ctrl-C cut short
        if self.held_bytes + rows * array.row_bytes > self.budget_bytes:
            self._free_pools()
        band_rows = self.device.max_allocation_bytes // array.row_bytes
        copy = KeptCopy.allocate(self.link(), array, rows, band_rows)
        self._other_allocations += len(copy.bands)
        with self._keeping:
            if not array.is_released:  # by another thread, meanwhile
                self.kept[array] = copy
                self.kept_bytes += copy.size_bytes

    def _reset(self) -> None:
        """Drop the device's queues and buffers, which a failure may have left unusable."""
        self.drop_kept(self.kept)
        self._ready = None
        self.feeder.afterwards(self.free_buffers)

    def _vacate(self) -> None:
        """Wait until no run has the buffers, and forget the last plan."""
        with self._in_use:
            self._ready = None

    def _free_pools(self) -> None:
        self._vacate()
        self._pools.release()

    def _release(self) -> None:
        self.free_buffers()
        for threads in (self._retirer, self._finisher, self._stagers):
            threads.close()
        self.drop_kept(self.kept)
        self._staging = np.empty(0)
        self.built_kernel = self.emulating_kernel = self.built_in_place_kernels = None
        self.device.trim()

    def _merge_cores(self, threads: int) -> Sequence[int]:
        if self._merge_core is None:
            return self._cores
        first = self._cores.index(self._merge_core)
        return (self._cores[first:] + self._cores[:first])[:threads]

    def _staging_chunks(self, plan: Workspace) -> list[Matrix]:
        count, elements = plan.staging_chunks, plan.staging_chunk_bytes // DOUBLE_BYTES
        if self._staging.size < count * elements:
            self._staging = np.empty(0)
            with topology.running_on(self._allocation_core):
                self._staging = self.pinned(count * elements)
                # This makes the pages on that core, in case no lock has made them.
                self._staging[:: mmap.PAGESIZE // DOUBLE_BYTES] = 0
            self._other_allocations += 1
        return list(self._staging[: count * elements].reshape(count, elements))


def memory_budget(device: Device, config: Config) -> int:
    if config.device_memory is not None:
        return min(config.device_memory, device.memory_bytes)
    if device.shares_host_memory:
        least = min(device.memory_bytes // 2, _SHARED_MEMORY_BYTES)
        quarter = min(device.memory_bytes, memory.total_bytes()) // 4
        return least if device.type == "cpu" else max(least, quarter)
    return int(device.memory_bytes * _GPU_MEMORY_SHARE)
