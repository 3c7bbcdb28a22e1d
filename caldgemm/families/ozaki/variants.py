"""The variants of the integer product as data, and the devices that each one suits."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from caldgemm.backends.discovery import context_of
from caldgemm.errors import BuildError, DeviceError, OutOfDeviceMemoryError
from caldgemm.families.ozaki import panel
from caldgemm.families.ozaki.certificate import REJECTIONS
from caldgemm.families.ozaki.kernel import ITEMS, Block, OzakiKernel
from caldgemm.families.ozaki.moduli import MAX_DEPTH, MODULI, USUAL_COUNT, tables
from caldgemm.families.ozaki.self_check import self_check
from caldgemm.interfaces.context import KERNEL_FOLDER, Dialect
from caldgemm.interfaces.device import Device
from caldgemm.interfaces.emulation import Residues
from caldgemm.interfaces.kernel import Kernel, KernelFacts, Target

_BRACES = str.maketrans("[]", "{}")


@dataclass(frozen=True, kw_only=True)
class _Facts(KernelFacts):
    """The key of stored rates, which hold for one number of moduli."""

    usual_moduli: int = USUAL_COUNT


@dataclass(frozen=True)
class Ozaki(ABC):
    """A way to multiply bytes, with its parameters, which the .cl files describe."""

    strip: int = 128
    step: int = 64
    block_columns: int = 128
    warp_rows: int = 64
    warp_columns: int = 64
    band: int = 16
    dot: str = "PTX"

    name: ClassVar[str]  # its source is ozaki_<name>.cl
    # In a shallower step, Strassen's sums cost about as much as they save.
    residues: ClassVar[Residues] = Residues(len(MODULI), panel.ROW_BYTES, strassen_depth=8192)

    @property
    def block(self) -> Block:
        warps = self.strip // self.warp_rows * (self.block_columns // self.warp_columns)
        return Block(self.strip, self.block_columns, 32 * warps)

    @abstractmethod
    def nominal_flops(self, device: Device) -> float:
        """Guess the FP64 rate that this variant stands in for, in the same way on every run."""

    def facts_for(self, native: KernelFacts) -> KernelFacts:
        """Return the facts without building. A step may be cut in halves, or go to `native`."""
        return _Facts(
            name=f"int8 {self.name}",
            row_multiple=math.lcm(2 * self.strip, native.row_multiple),
            column_multiple=math.lcm(2 * self.block_columns, native.column_multiple),
            depth_multiple=math.lcm(2 * self.step, native.depth_multiple),
            max_tile=native.max_tile,
            max_depth=min(MAX_DEPTH, native.max_depth or MAX_DEPTH),
            panel_element_bytes=panel.ELEMENT_BYTES,
            work_group=(self.block.group_items, 1),
        )

    def build(self, target: Target, native: Kernel) -> OzakiKernel:
        """Raise BuildError unless the variant builds, runs, and passes its self-check."""
        device = context_of(target).device
        try:
            kernel = self.build_unchecked(target, native)
            fault = self_check(kernel, target)
        except DeviceError as error:
            if type(error) in (BuildError, OutOfDeviceMemoryError):  # a shortage may pass
                raise
            raise BuildError(f"{self} does not run on {device.name}: {error}") from error
        if fault:
            raise BuildError(f"{self} fails its self-check on {device.name}: {fault}")
        return kernel

    def build_unchecked(self, target: Target, native: Kernel) -> OzakiKernel:
        context, facts = context_of(target), self.facts_for(native.facts)
        panels, blocks = (
            context.build(source, {}, dialect)
            for source, dialect in zip(self.sources(), self.dialects, strict=True)
        )
        return OzakiKernel(target, native, facts, self.residues, self.block, (panels, blocks))

    def sources(self) -> tuple[str, str]:
        """Return the source that works on panels and on C, and the one that multiplies blocks."""
        parameters = {name.upper(): value for name, value in asdict(self).items()}
        defines = parameters | tables() | REJECTIONS | {"ITEMS": ITEMS}
        header = "".join(f"#define {name} {value}\n" for name, value in defines.items())

        def source(*parts: str) -> str:
            files = (KERNEL_FOLDER / f"ozaki_{part}.cl" for part in ("common", *parts))
            return header.translate(_BRACES) + "".join(file.read_text() for file in files)

        return source("pack", "reconstruct", "strassen"), source(self.name, "products", "certify")

    @property
    def dialects(self) -> tuple[Dialect | None, Dialect | None]:
        """What the two sources need of a compiler."""
        return ("CL3.0", "CL3.0") if self.dot == "KHR" else (None, None)


@dataclass(frozen=True)
class Wgmma(Ozaki):
    """On the warpgroup instructions that only sm_90 has."""

    name = "wgmma"
    step: int = 128
    block_columns: int = 256
    warp_rows: int = 16
    warp_columns: int = 256
    stages: int = 4

    @property
    def block(self) -> Block:
        items = super().block.group_items + 32  # one more warp loads
        return Block(self.strip, self.block_columns, items, groups_per_unit=1, persistent=True)

    def nominal_flops(self, device: Device) -> float:
        return 660e9 * device.compute_units

    @property
    def dialects(self) -> tuple[Dialect | None, Dialect | None]:
        return None, "sm_90a"


@dataclass(frozen=True)
class Mma(Ozaki):
    """On mma.sync, within the 99 KiB of local memory that a GeForce card has."""

    name = "mma"
    block_columns: int = 256
    stages: int = 4

    @property
    def block(self) -> Block:
        # A multiprocessor has registers for 256 of this kernel's work-items.
        return replace(super().block, groups_per_unit=256 // super().block.group_items)

    def nominal_flops(self, device: Device) -> float:
        return 235e9 * device.compute_units


@dataclass(frozen=True)
class PortableInt8(Ozaki):
    """In plain OpenCL, with square blocks."""

    name = "portable"
    warp_columns: int = 32
    dot: str = "PLAIN"

    def nominal_flops(self, device: Device) -> float:
        if device.type == "cpu":
            return 0.3e9 * device.compute_units
        return (7.5e9 if self.dot == "PLAIN" else 28e9) * device.compute_units


def candidates(device: Device) -> list[Ozaki]:
    """Return the variants that may work on the device, fastest first."""
    portable = PortableInt8()
    if device.type == "cpu":
        portable = PortableInt8(strip=32, block_columns=32, warp_rows=16)
    variants: list[Ozaki] = []
    if capability := device.capability:
        if capability == (9, 0):
            variants.append(Wgmma())
        if capability >= (8, 0):
            # The second suits a driver that holds a kernel to the 48 KiB that it reports.
            variants += [Mma(), Mma(block_columns=128, stages=2)]
        if capability >= (6, 1):
            portable = replace(portable, dot="PTX")
    elif device.has_integer_dot:
        variants.append(replace(portable, dot="KHR"))
    limit = device.max_group_items
    return [one for one in (*variants, portable) if max(one.block.group_items, ITEMS) <= limit]
