"""Everything that the executor needs to know, as frozen data."""

from dataclasses import dataclass, field
from typing import Any

from caldgemm.interfaces.kernel import KernelFacts
from caldgemm.planning.facts import DeviceFacts, Shape
from caldgemm.planning.model import Estimate
from caldgemm.planning.routes import Routes
from caldgemm.planning.tiling import Batch, SlotSizes, Tiling
from caldgemm.planning.walks import Slots, Walk
from caldgemm.report import WorkerKind


@dataclass(frozen=True, kw_only=True)
class Workspace:
    """The kernel, queues, buffers and staging memory that one run needs on a device."""

    kernel: KernelFacts
    emulates: bool
    sizes: SlotSizes
    slots: Slots
    matrices: tuple[int, ...] = ()  # the bytes of each further buffer
    has_host_visible_c: bool = False
    overlap: bool
    staging_chunks: int
    staging_chunk_bytes: int
    peak_device_bytes: int


@dataclass(frozen=True, kw_only=True)
class DevicePlan(Workspace):
    """One device's walk, routes and traffic in a product."""

    facts: DeviceFacts = field(repr=False)
    walk: Walk
    routes: Routes
    worst_case_slots: Slots  # for reserving: enough for other shares, and for smaller products
    lanes: int  # kernels that may run side by side
    look_ahead: int  # steps that may be enqueued and unfinished
    simple_queuing: bool
    is_short: bool  # every panel and tile has a buffer, so the calling thread can run it
    bytes_to_device: int
    bytes_from_device: int
    estimate: Estimate

    def to_dict(self) -> dict[str, Any]:
        routes = self.routes
        direct = {"a": routes.direct_a, "b": routes.direct_b, "c": routes.direct_c}
        return {
            "kernel": self.kernel.name,
            "work_group": self.kernel.work_group and list(self.kernel.work_group),
            "walk": str(self.walk),
            "direct": [name for name, is_direct in direct.items() if is_direct],
            "gpu_c_share": 1 - routes.host_share,
            "output": routes.output,
            "overlap": self.overlap,
            "simple_queuing": self.simple_queuing,
            "look_ahead": self.look_ahead,
            "buffers": self.slots._asdict(),
            "bytes_to_device": self.bytes_to_device,
            "bytes_from_device": self.bytes_from_device,
            "peak_device_bytes": self.peak_device_bytes,
            "kernel_seconds": self.estimate.kernel_seconds,
            "link_seconds": self.estimate.link_seconds,
            "host_seconds": self.estimate.host_seconds,
        }


@dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    """The tiles that one device, or BLAS, starts with."""

    name: str
    batches: tuple[Batch, ...] = field(repr=False)
    flops: int
    seconds: float
    flops_per_second: float  # expected, transfers included
    threads: int  # that multiply for BLAS, and that copy for a device
    peak_host_bytes: int = 0
    device: DevicePlan | None = None

    @property
    def kind(self) -> WorkerKind:
        """The kind that reports give, where "opencl" is any device."""
        return "opencl" if self.device else "blas"

    @property
    def tiles(self) -> int:
        return sum(map(len, self.batches))

    def to_dict(self) -> dict[str, Any]:
        common = {
            "name": self.name,
            "kind": self.kind,
            "tiles": self.tiles,
            "flops": self.flops,
            "seconds": self.seconds,
            "threads": self.threads,
            "peak_host_bytes": self.peak_host_bytes,
        }
        return common | (self.device.to_dict() if self.device else {})


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A call's tiles and workers, as `Engine.plan` predicts them.

    `to_dict()` has the attributes, and `m`, `n`, `k`, `tile_rows`, `tile_columns`, `k_tile`,
    `dynamic`, `notes` and `workers`. Each worker has `name`, `kind`, `tiles`, `flops`, `seconds`,
    `threads` and `peak_host_bytes`. A device adds the other three byte counts, `kernel`,
    `work_group`, `output`, `overlap`, `simple_queuing` and these keys:

    - `walk`: the order of its tiles
    - `direct`: which of "a", "b" and "c" are not staged
    - `gpu_c_share`: the share of tiles for which it applies beta
    - `look_ahead`: the most steps in flight
    - `buffers`: the counts for `a`, `b`, `c` and `raw` panels
    - `kernel_seconds`, `link_seconds`, `host_seconds`: how long each resource would be busy

    Attributes
    ----------
    tiles : int
        The number of tiles.
    seconds : float
        The estimated time.
    bytes_to_device, bytes_from_device : int
        The transfers, which are exact for one worker or with `dynamic=False`, unless one fails.
    peak_device_bytes, peak_host_bytes : int
        As in a `Report`. A call stays within them.
    """

    shape: Shape
    tiling: Tiling
    workers: tuple[WorkerPlan, ...]
    dynamic: bool = False
    ends_at_rejection: bool = False  # since BLAS should then do much more of it
    notes: tuple[str, ...] = ()
    speed_factors: tuple[tuple[str, float], ...] = ()  # learnt ones that it assumes, by worker

    @property
    def devices(self) -> list[DevicePlan]:
        return [worker.device for worker in self.workers if worker.device]

    @property
    def has_blas(self) -> bool:
        return self.workers[-1].device is None

    @property
    def emulates(self) -> bool:
        return any(device.emulates for device in self.devices)

    @property
    def is_short(self) -> bool:
        return len(self.workers) == 1 and any(device.is_short for device in self.devices)

    @property
    def tiles(self) -> int:
        return sum(worker.tiles for worker in self.workers)

    @property
    def seconds(self) -> float:
        """The cost model's estimate of the call's time."""
        return max(worker.seconds for worker in self.workers)

    @property
    def bytes_to_device(self) -> int:
        return sum(device.bytes_to_device for device in self.devices)

    @property
    def bytes_from_device(self) -> int:
        return sum(device.bytes_from_device for device in self.devices)

    @property
    def peak_device_bytes(self) -> int:
        """The most memory that any one device holds."""
        return max((device.peak_device_bytes for device in self.devices), default=0)

    @property
    def peak_host_bytes(self) -> int:
        """The staging and scratch memory, beyond the operands."""
        return sum(worker.peak_host_bytes for worker in self.workers)

    def to_dict(self) -> dict[str, Any]:
        tiling = self.tiling
        return {
            "m": tiling.m,
            "n": tiling.n,
            "k": tiling.k,
            "tile_rows": tiling.tile_rows,
            "tile_columns": tiling.tile_columns,
            "k_tile": tiling.k_tile,
            "tiles": self.tiles,
            "dynamic": self.dynamic,
            "seconds": self.seconds,
            "bytes_to_device": self.bytes_to_device,
            "bytes_from_device": self.bytes_from_device,
            "peak_device_bytes": self.peak_device_bytes,
            "peak_host_bytes": self.peak_host_bytes,
            "workers": [worker.to_dict() for worker in self.workers],
            "notes": list(self.notes),
        }
