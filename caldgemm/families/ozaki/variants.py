"""These are the variants of the integer product as data, and the devices that each one suits."""

from __future__ import annotations

import math
import re
import warnings
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

import pyopencl as cl

from caldgemm.backends.opencl.programs import KERNEL_FOLDER, build_program
from caldgemm.errors import BuildError, OutOfDeviceMemoryError
from caldgemm.families.base import compute_capability
from caldgemm.families.ozaki import panel
from caldgemm.families.ozaki.certificate import REJECTIONS
from caldgemm.families.ozaki.kernel import ITEMS, SCRATCH_ELEMENT_BYTES, Block, OzakiKernel
from caldgemm.families.ozaki.moduli import MAX_DEPTH, tables
from caldgemm.families.ozaki.self_check import self_check
from caldgemm.interfaces.kernel import Kernel, KernelFacts, Target
from caldgemm.system.lifecycle import RUNTIME

_BRACES = str.maketrans("[]", "{}")
_SM90A_COMMENT = "//sm_90a "


@dataclass(frozen=True)
class Ozaki(ABC):
    """A variant is a way to multiply bytes, with its parameters, which the .cl files describe."""

    strip: int = 128
    step: int = 64
    block_columns: int = 128
    warp_rows: int = 64
    warp_columns: int = 64
    band: int = 16
    dot: str = "PTX"

    name: ClassVar[str]  # its source is ozaki_<name>.cl
    panel_row_bytes: ClassVar[int] = panel.ROW_BYTES
    scratch_element_bytes: ClassVar[int] = SCRATCH_ELEMENT_BYTES

    @property
    def block(self) -> Block:
        warps = self.strip // self.warp_rows * (self.block_columns // self.warp_columns)
        return Block(self.strip, self.block_columns, 32 * warps)

    @abstractmethod
    def nominal_flops(self, device: cl.Device) -> float:
        """Guess the FP64 rate that this variant stands in for, in the same way on every run."""

    def facts_for(self, native: KernelFacts) -> KernelFacts:
        """Return the facts without building. Any step may fall back, so they suit `native` too."""
        return KernelFacts(
            name=f"int8 {self.name}",
            row_multiple=math.lcm(self.strip, native.row_multiple),
            column_multiple=math.lcm(self.block_columns, native.column_multiple),
            depth_multiple=math.lcm(self.step, native.depth_multiple),
            max_tile=native.max_tile,
            max_depth=min(MAX_DEPTH, native.max_depth or MAX_DEPTH),
            panel_element_bytes=panel.ELEMENT_BYTES,
            work_group=(self.block.group_items, 1),
        )

    def build(self, target: Target, native: Kernel) -> OzakiKernel:
        """Raise BuildError unless the variant builds, runs, and passes its self-check."""
        try:
            kernel = self.build_unchecked(target, native)
            fault = self_check(kernel, target)
        except cl.Error as error:
            if error.code == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE:  # it may work later
                raise OutOfDeviceMemoryError(str(error)) from error
            raise BuildError(f"{self} does not run on {target.device.name}: {error}") from error
        if fault:
            raise BuildError(f"{self} fails its self-check on {target.device.name}: {fault}")
        return kernel

    def build_unchecked(self, target: Target, native: Kernel) -> OzakiKernel:
        facts = self.facts_for(native.facts)
        return OzakiKernel(target, native, facts, self.block, self.programs(target))

    def sources(self) -> tuple[str, str]:
        """Return the source that works on panels and on C, and the one that multiplies blocks."""
        parameters = {name.upper(): value for name, value in asdict(self).items()}
        defines = parameters | tables() | REJECTIONS | {"ITEMS": ITEMS}
        header = "".join(f"#define {name} {value}\n" for name, value in defines.items())

        def source(*parts: str) -> str:
            files = (KERNEL_FOLDER / f"ozaki_{part}.cl" for part in ("common", *parts))
            return header.translate(_BRACES) + "".join(file.read_text() for file in files)

        return source("pack", "reconstruct"), source(self.name, "products", "certify")

    def programs(self, target: Target) -> tuple[cl.Program, cl.Program]:
        options = ["-cl-std=CL3.0"] if self.dot == "KHR" else []
        panels, blocks = (build_program(target, source, options) for source in self.sources())
        return panels, blocks


@dataclass(frozen=True)
class Wgmma(Ozaki):
    """This variant uses the warpgroup instructions that only sm_90 has."""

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

    def nominal_flops(self, device: cl.Device) -> float:
        return 700e9 * device.max_compute_units

    def programs(self, target: Target) -> tuple[cl.Program, cl.Program]:
        """The driver compiles OpenCL C for sm_90, but it loads PTX that is edited for sm_90a."""
        panels, blocks = self.sources()
        commented = build_program(target, f'#define SM90A "{_SM90A_COMMENT}"\n{blocks}')
        ptx = commented.binaries[commented.devices.index(target.device)].decode()
        ptx = re.sub(r"\.target sm_90\b", ".target sm_90a", ptx).replace(_SM90A_COMMENT, "")
        with RUNTIME.lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            edited = cl.Program(target.context, [target.device], [ptx.encode()]).build()
        return build_program(target, panels), edited


@dataclass(frozen=True)
class Mma(Ozaki):
    """This variant uses mma.sync, within the 99 KiB of local memory that a GeForce card has."""

    name = "mma"
    block_columns: int = 256
    stages: int = 4

    @property
    def block(self) -> Block:
        # A multiprocessor has registers for 256 of this kernel's work-items.
        return replace(super().block, groups_per_unit=256 // super().block.group_items)

    def nominal_flops(self, device: cl.Device) -> float:
        return 250e9 * device.max_compute_units


@dataclass(frozen=True)
class PortableInt8(Ozaki):
    """This variant is plain OpenCL. Its blocks are square."""

    name = "portable"
    warp_columns: int = 32
    dot: str = "PLAIN"

    def nominal_flops(self, device: cl.Device) -> float:
        if device.type & cl.device_type.CPU:
            return 0.3e9 * device.max_compute_units
        return (8e9 if self.dot == "PLAIN" else 30e9) * device.max_compute_units


def candidates(device: cl.Device) -> list[Ozaki]:
    """Return the variants that may work on the device, fastest first."""
    portable = PortableInt8()
    if device.type & cl.device_type.CPU:
        portable = PortableInt8(strip=32, block_columns=32, warp_rows=16)
    variants: list[Ozaki] = []
    if capability := compute_capability(device):
        if capability == (9, 0):
            variants.append(Wgmma())
        if capability >= (8, 0):
            # The second suits a driver that holds a kernel to the 48 KiB that it reports.
            variants += [Mma(), Mma(block_columns=128, stages=2)]
        if capability >= (6, 1):
            portable = replace(portable, dot="PTX")
    elif "cl_khr_integer_dot_product" in device.extensions:
        variants.append(replace(portable, dot="KHR"))
    limit = device.max_work_group_size
    return [one for one in (*variants, portable) if max(one.block.group_items, ITEMS) <= limit]
