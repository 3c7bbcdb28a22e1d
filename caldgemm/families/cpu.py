"""The family for OpenCL CPU devices, with vector registers and no local memory."""

from dataclasses import dataclass, replace
from typing import ClassVar

from caldgemm.families.base import GROUP_EDGES, RegisterBlocked, Variant
from caldgemm.families.packing import Layout
from caldgemm.interfaces.device import Device
from caldgemm.interfaces.kernel import KernelFacts


@dataclass(frozen=True)
class Cpu(RegisterBlocked):
    family = "cpu"
    nominal_flops_per_unit = 25e9
    ladders: ClassVar = {
        "item_rows": (2, 3, 4, 5, 6, 8, 10, 12, 14),
        "item_columns": (4, 8, 12, 16, 24, 32),
        "width": (2, 4, 8),
        "group_rows": GROUP_EDGES,
        "group_columns": GROUP_EDGES,
    }

    group_columns: int = 8
    group_rows: int = 8
    item_rows: int = 6
    item_columns: int = 8
    width: int = 4

    @classmethod
    def defaults_for(cls, device: Device) -> list[Variant]:
        if device.type != "cpu":
            return []
        # Twelve sums suit AVX2's 16 registers, and sixteen suit the 32 of AVX-512 and NEON.
        if (width := device.vector_width) >= 8:
            return [cls(item_rows=8, item_columns=16, width=8, group_columns=4)]
        return [cls() if width >= 4 else cls(item_rows=4, item_columns=8, width=2)]

    @property
    def facts(self) -> KernelFacts:
        # Deeper strips fall out of a core's cache before the work-group has reused them.
        return replace(super().facts, preferred_depth=1024)

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return Layout("STRIPS", self.item_rows), Layout("STRIPS", self.item_columns)

    def obstacle(self, device: Device) -> str | None:
        if self.width not in (2, 4, 8):
            return "vectors hold 2, 4 or 8 doubles"
        if self.group_columns * self.group_rows > 256:
            return "PoCL keeps every work-item's sums on one thread's stack"
        return super().obstacle(device)
