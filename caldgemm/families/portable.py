"""The family for any GPU: plain OpenCL 1.2, blocked through local memory."""

from dataclasses import dataclass, replace
from typing import ClassVar

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.families.base import GROUP_EDGES, RegisterBlocked, Variant
from caldgemm.families.packing import Layout
from caldgemm.interfaces.device import Device
from caldgemm.interfaces.kernel import KernelFacts


@dataclass(frozen=True)
class Portable(RegisterBlocked):
    family = "portable"
    nominal_flops_per_unit = 40e9
    ladders: ClassVar = {
        "item_rows": (2, 4, 8, 16),
        "item_columns": (2, 4, 8, 16),
        "width": (1, 2, 4),
        "step": (4, 8, 16, 32),
        "group_rows": GROUP_EDGES[2:],
        "group_columns": GROUP_EDGES[2:],
    }

    group_columns: int = 16
    group_rows: int = 16
    item_rows: int = 4
    item_columns: int = 4
    width: int = 2
    step: int = 8

    @classmethod
    def defaults_for(cls, device: Device) -> list[Variant]:
        general: list[Variant] = [cls(), cls(group_columns=8, group_rows=8)]
        for_nvidia = cls(group_columns=8, group_rows=8, item_rows=8, item_columns=8, step=16)
        return [for_nvidia, *general] if device.capability else general

    @property
    def facts(self) -> KernelFacts:
        return replace(super().facts, depth_multiple=self.step)

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        facts = self.facts
        return Layout("STRIPS", facts.row_multiple), Layout("STRIPS", facts.column_multiple)

    def obstacle(self, device: Device) -> str | None:
        if self.width not in (1, 2, 4) or self.item_rows % self.width:
            return "a work-item's rows must be whole vectors of 1, 2 or 4"
        facts = self.facts
        local_bytes = 2 * self.step * (facts.row_multiple + facts.column_multiple) * DOUBLE_BYTES
        if local_bytes > device.local_bytes:
            return f"it needs {local_bytes} bytes of local memory, of {device.local_bytes}"
        sums = facts.row_multiple * facts.column_multiple
        if sums > 128 * 128:
            return "a work-group's sums must fit in half of a 256 KiB register file"
        return super().obstacle(device)
