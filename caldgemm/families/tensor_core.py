"""The family for NVIDIA's FP64 tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

from caldgemm.families.base import Variant
from caldgemm.families.packing import Layout
from caldgemm.interfaces.device import Device
from caldgemm.interfaces.kernel import KernelFacts


@dataclass(frozen=True)
class TensorCore(Variant):
    family = "tensor_core"
    nominal_flops_per_unit = 400e9
    ladders: ClassVar = {
        "warp_rows": (1, 2, 4),
        "warp_columns": (1, 2, 4, 8),
        "band": (1, 2, 4, 8, 16, 32),
    }
    joint_steps = ({"warp_rows": 1, "warp_columns": -1},)

    instruction: str = "M16N8K8"
    warp_rows: int = 2
    warp_columns: int = 4
    band: int = 12

    @classmethod
    def defaults_for(cls, device: Device) -> list[Variant]:
        capability = device.capability or (0, 0)
        if capability >= (9, 0):
            return [cls("M16N8K8")]
        return [cls("M8N8K4")] if capability == (8, 0) else []

    @property
    def facts(self) -> KernelFacts:
        return KernelFacts(
            name=f"tensor core {self.instruction.lower()}",
            row_multiple=64 * self.warp_rows,
            column_multiple=32 * self.warp_columns,
            depth_multiple=16,
            work_group=self.work_group,
        )

    @property
    def work_group(self) -> tuple[int, int]:
        return 32 * self.warp_columns, self.warp_rows

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return Layout("FRAGMENTS_A", 64), Layout("FRAGMENTS_B", 32)

    def regrouped(self) -> Iterator[Variant]:
        for rows, columns in product((1, 2, 4), (1, 2, 4, 8)):
            yield replace(self, warp_rows=rows, warp_columns=columns)

    def obstacle(self, device: Device) -> str | None:
        if self.warp_rows * self.warp_columns > 8:
            return "a multiprocessor has registers for 8 of this kernel's warps"
        return super().obstacle(device)
