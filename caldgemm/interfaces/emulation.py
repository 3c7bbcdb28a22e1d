"""What the engine knows of a kernel that emulates FP64 on integer units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from caldgemm.interfaces.kernel import Kernel, KernelFacts, Panel, Product, RawPanel, Side
from caldgemm.interfaces.matrix import DeviceMatrix

EVERYWHERE = 1 << 30  # a diagonal beyond every element


class Update(NamedTuple):
    """c = product + beta c, in any window, for all column - row up to `diagonal`."""

    c: DeviceMatrix
    beta: float
    diagonal: int = EVERYWHERE


@dataclass(frozen=True)
class UpdatingProduct(Product):
    """A product that, if it is emulated, makes this update and leaves its own tile alone."""

    update: Update


@dataclass(frozen=True)
class Residues:
    """How a kernel holds residues, whose memory its facts do not count."""

    moduli: int  # at the most; each takes a byte for an element of a panel or of a step's C
    row_bytes: int  # for the statistics of a panel's row
    strassen_depth: int  # deeper steps use Strassen's seven products of quarters

    def uses_strassen(self, depth: int) -> bool:
        return depth > self.strassen_depth

    def element_bytes(self, depth: int) -> int:
        return self.moduli * 7 // 4 if self.uses_strassen(depth) else self.moduli


class Certificate(Protocol):
    """The verdict on one step, which can be read once its event is complete."""

    @property
    def event(self) -> Any: ...

    @property
    def conversions(self) -> Sequence[Any]:
        """The events of what the device does to the panels meanwhile, which the step needs."""

    @property
    def reason(self) -> str | None:
        """Why the step must run natively, or None if it may be emulated."""


class RegionedMemory:
    """One buffer, which its kernel uses in regions."""

    def __init__(self, buffer: Any) -> None:
        self.buffer, self.size = buffer, buffer.size


class EmulatingKernel(Protocol):
    """A kernel that packs like any other, and certifies each step before it multiplies."""

    @property
    def facts(self) -> KernelFacts: ...

    @property
    def residues(self) -> Residues: ...

    def allocate_panel(self, side: Side, extent: int, depth: int) -> Any: ...

    def pack(self, queue: Any, side: Side, raw: RawPanel, panel: Panel, wait_for: Any) -> Any: ...

    def certify(self, queue: Any, a: Panel, b: Panel) -> Certificate: ...

    def multiply_certified(
        self, queue: Any, product: Product, certificate: Any, scratch: Any, wait_for: Any
    ) -> Any:
        """Emulate the step, or run it natively if it was rejected. All steps use one queue."""


AnyKernel = Kernel | EmulatingKernel
