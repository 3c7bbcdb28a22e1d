"""A Device and its Link: all that the engine knows of a back end.

Whatever goes wrong in a driver is raised as a DeviceError.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from caldgemm.arrays import Matrix
from caldgemm.interfaces.emulation import AnyKernel, Certificate, EmulatingKernel
from caldgemm.interfaces.kernel import Kernel, Panel, Plugin, Product, RawPanel, Side, Target
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.report import Backend

# The back end's own objects, which the engine only holds and hands back.
Buffer = Any
Event = Any
Events = Sequence[Event]

MAX_LANES = 4


class Link(Protocol):
    """A device's queues for uploads, packing, kernels and downloads, which overlap.

    No command blocks but `commit`, `mapped`, `wait`, `drain` and `times`. The caller keeps a
    copy's event until the copy is done. Both sides of a copy are row-major and of one shape.
    """

    backend: ClassVar[Backend]

    def allocate(self, size_bytes: int, host_visible: bool = False) -> Buffer: ...

    def allocate_panel(self, kernel: AnyKernel, side: Side, extent: int, depth: int) -> Buffer: ...

    def commit(self, buffers: Sequence[Buffer]) -> None:
        """Use the buffers now, so that a shortage shows now: drivers allocate at first use."""

    def upload(self, source: Matrix, target: DeviceMatrix, wait_for: Events = ()) -> Event: ...

    def copy(self, source: DeviceMatrix, target: DeviceMatrix, wait_for: Events = ()) -> Event:
        """Copy within the device, among the uploads."""

    def download(self, target: Matrix, source: DeviceMatrix) -> Event:
        """Start a copy to the host. If this raises, the target has not changed."""

    def pack(
        self, kernel: AnyKernel, side: Side, raw: RawPanel, panel: Panel, wait_for: Events = ()
    ) -> Event: ...

    def multiply(self, kernel: Kernel, lane: int, product: Product, wait_for: Events = ()) -> Event:
        """Enqueue a product. Those in one lane run in order, and lanes run side by side."""

    def certify(self, kernel: EmulatingKernel, a: Panel, b: Panel) -> Certificate:
        """Start to certify a step, behind the packing of its panels."""

    def multiply_certified(
        self,
        kernel: EmulatingKernel,
        product: Product,
        certificate: Certificate,
        scratch: Buffer,
        wait_for: Events = (),
    ) -> Event:
        """Enqueue a product whose certificate is complete, in the first lane."""

    def launch(
        self, function: Any, size: tuple[int, ...], group: tuple[int, ...], arguments: Sequence[Any]
    ) -> Event:
        """Enqueue a context's function in the first lane."""

    def is_complete(self, event: Event) -> bool:
        """Say whether the command has ended, and raise if it ended in error."""

    def mapped(self, matrix: DeviceMatrix) -> AbstractContextManager[Matrix]:
        """Show the start of a host-visible buffer as an array, for reading."""

    def wait(self, events: Events) -> None:
        """Return when all are complete, and raise if any ended in error."""

    def drain(self) -> None:
        """Wait for every command, even on a failed device."""

    def times(self, events: Events) -> list[tuple[float, float]]:
        """Return when each command of a timed link began and ended, by `time.perf_counter`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Device(ABC):
    """One processor, as one back end offers it."""

    backend: ClassVar[Backend]

    handle: Any = field(repr=False)  # the back end's own object
    name: str
    type: str  # gpu, cpu or accelerator
    platform: str  # its short name
    platform_name: str
    platform_number: int
    number: int  # within the platform
    driver: str
    has_fp64: bool
    memory_bytes: int
    max_allocation_bytes: int
    compute_units: int
    shares_host_memory: bool
    bus_address: tuple[int, int, int] | None = None  # PCI domain, bus and slot, where known
    is_simulator: bool = False
    # The built-in kernels are chosen by these.
    max_group_items: int
    max_group_shape: tuple[int, int]
    local_bytes: int
    vector_width: int = 1  # in doubles
    capability: tuple[int, int] | None = None  # an NVIDIA GPU's generation
    has_integer_dot: bool = False  # cl_khr_integer_dot_product

    @property
    def key(self) -> tuple[str, str, str]:
        """What calibrations and profiles are stored under."""
        return self.name, self.platform_name, self.driver

    @property
    def max_matrix_bytes(self) -> int:
        """The largest buffer for a solver's matrix."""
        return self.max_allocation_bytes

    @property
    @abstractmethod
    def defect(self) -> str | None:
        """Why the device is unusable, or None."""

    @property
    def card(self) -> int | None:
        """The number by which CuPy and PyTorch know it, if it can work on their arrays."""
        return None

    @property
    def is_lost(self) -> bool:
        """Whether an error has made the device unusable for the rest of the process."""
        return False

    def free_bytes(self) -> int | None:
        """Return the memory that we could still allocate, if the driver tells."""
        return None

    def trim(self) -> None:  # noqa: B027
        """Let other processes have the memory that we have freed, where that takes a step."""

    def borrow(self, address: int, size_bytes: int) -> Buffer:
        """View memory that another library keeps on this `card`."""
        raise NotImplementedError

    @abstractmethod
    def target(self, selection: Sequence["Device"] = (), exclude_cpu: bool = True) -> Target:
        """Return what to build for, in a context that this device may share with `selection`."""

    @abstractmethod
    def build(self, plugin: Plugin, target: Target) -> Kernel: ...

    @abstractmethod
    def link(self, target: Target, serial: bool = False, timed: bool = False) -> Link:
        """Make new queues. A serial link runs one command at a time."""

    @abstractmethod
    def pinned_doubles(
        self, count: int, target: Target | None = None, interleave: bool = False
    ) -> Matrix:
        """Make a flat array that copies at full speed, or a plain one if none can be pinned."""

    @abstractmethod
    def pin(self, arrays: Iterable[Matrix], selection: Sequence["Device"]) -> Sequence[object]:
        """Pin what can be pinned of these arrays in place, for as long as the result is kept."""

    @abstractmethod
    def pin_covering(self, array: Matrix) -> object | None:
        """Return the one pin that holds the whole array, if there is one."""
