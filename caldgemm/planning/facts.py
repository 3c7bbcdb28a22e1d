"""The planner's input: the product's shape, and the machine."""

from dataclasses import dataclass

from caldgemm.arrays import Uplo
from caldgemm.interfaces.emulation import Residues
from caldgemm.interfaces.kernel import KernelFacts

# Strassen's sums are 7/4 as many bytes to write and read, which costs this much more on an H100.
_STRASSEN_OVERHEAD, _STRASSEN_PACKING = 2.5, 1.3


@dataclass(frozen=True)
class Storage:
    """How a matrix lies in host memory."""

    row_major: bool = True
    window: bool = True  # native numbers of C's type that a pointer and a pitch describe
    pinned: bool = False
    kept: float = 0.0  # the share that stays on the devices from call to call
    broadcast: bool = False  # one matrix serves the whole stack
    joins: bool = False  # the stack's matrices follow one another, so one copy moves many


@dataclass(frozen=True)
class Shape:
    """A product without its data. C is row-major."""

    m: int
    n: int
    k: int
    reads_c: bool = False  # beta is not 0
    a: Storage = Storage()
    b: Storage = Storage()
    c: Storage = Storage()
    swapped: bool = False  # the caller's op(B) is this product's A
    defies_emulation: bool = False  # a sample of its data fails the certificate
    was_rejected: bool = False  # a step of this call has failed it
    count: int = 1  # of the matrices in a stack
    triangle: Uplo | None = None  # the only part of a square C to compute
    is_gram: bool = False  # the triangle's B is the transpose of its real A
    is_mirrored: bool = False  # the result also goes to another block of C, transposed
    is_complex: bool = False  # n and k count doubles, and no cut may part a pair of them

    @property
    def flops(self) -> int:
        twice_rows = self.m + 1 if self.triangle else 2 * self.m
        return self.count * twice_rows * self.n * self.k

    @property
    def needs_host_merge(self) -> bool:
        """Whether no plain copy from a device can put a tile into C."""
        return self.is_complex or self.is_mirrored or self.triangle is not None

    @property
    def elements(self) -> tuple[int, int, int]:
        """The counts of distinct elements in A, B and C."""
        a, b = (1 if one.broadcast else self.count for one in (self.a, self.b))
        c = self.count * self.m * self.n // (2 if self.triangle else 1)
        return a * self.m * self.k, 0 if self.is_gram else b * self.k * self.n, c


@dataclass(frozen=True)
class DeviceRates:
    kernel_flops: float  # flops a second; the others are bytes a second
    upload: float
    download: float
    duplex: float  # both ways at once, summed


@dataclass(frozen=True)
class HostRates:
    blas_flops_per_thread: float
    copy_per_thread: float
    copy_total: float  # memory's limit, whatever the threads
    add_cost: float = 1.0  # adding to C takes this many times as long as overwriting it

    def copy(self, threads: int) -> float:
        return min(self.copy_per_thread * threads, self.copy_total)


@dataclass(frozen=True)
class EmulationRates:
    """Rates by which a step takes 2 * rows * columns * (depth + depth_overhead) / kernel_flops."""

    kernel_flops: float  # a second
    depth_overhead: float  # reducing the residues and reconstructing C, in steps of k
    packed_elements: float  # a second, with their statistics and residues


@dataclass(frozen=True)
class EmulationFacts:
    """The costs that an emulating kernel has beyond those of a native one."""

    rates: EmulationRates
    residues: Residues

    def rates_at(self, depth: int) -> EmulationRates:
        """Return the rates for a step of this depth."""
        if not self.residues.uses_strassen(depth):
            return self.rates
        return EmulationRates(
            self.rates.kernel_flops * 8 / 7,
            self.rates.depth_overhead * _STRASSEN_OVERHEAD,
            self.rates.packed_elements / _STRASSEN_PACKING,
        )


@dataclass(frozen=True, kw_only=True)
class DeviceFacts:
    name: str
    kernel: KernelFacts
    rates: DeviceRates
    budget_bytes: int
    max_allocation_bytes: int
    max_matrix_bytes: int = 0  # of a solver's, which no tiling cuts
    compute_units: int = 1
    is_cpu: bool = False  # runs on the cores that BLAS would use, and copies any memory directly
    shares_host_memory: bool = False
    groups_matrices: bool = False  # its native kernel can take many matrices in one launch
    is_named: bool = False  # by a filter, so it takes part however little it adds
    is_measured: bool = False  # its native kernel's rate is no guess
    emulation: EmulationFacts | None = None  # if `kernel` emulates
    emulating: "DeviceFacts | None" = None  # the same device on its emulating kernel


@dataclass(frozen=True, kw_only=True)
class Machine:
    devices: tuple[DeviceFacts, ...]
    threads: int  # that can run at once
    blas_threads: int  # the most that the program lets BLAS use
    rates: HostRates
    seen_add_rate: float | None = None  # of one device's threads, beside a busy link
