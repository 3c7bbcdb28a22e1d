"""The built-in kernels as data: each family's parameters, and which values can work."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import ClassVar

import numpy as np
import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.backends.opencl.programs import build_builtin, max_work_items, typed_kernel
from caldgemm.errors import BuildError, ConfigError
from caldgemm.families.packing import Layout, PackedBuffers
from caldgemm.interfaces.kernel import Kernel, KernelFacts, Product, Target

_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64)
_ARGUMENT_TYPES = (None, None, None, np.int32, np.int32, np.int32, np.float64, np.float64)


@dataclass(frozen=True)
class Variant(ABC):
    """A built-in kernel with its parameters set. It is a plugin like any other."""

    family: ClassVar[str]  # also the name of its .cl file

    @property
    @abstractmethod
    def facts(self) -> KernelFacts: ...

    @property
    @abstractmethod
    def work_group(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def layouts(self) -> tuple[Layout, Layout]: ...

    @abstractmethod
    def regrouped(self) -> Iterator[Variant]:
        """This variant with each work-group size that its source allows."""

    def obstacle(self, device: cl.Device) -> str | None:
        """Why these parameters cannot work on the device, if that is known before building."""
        x, y = self.work_group
        limit_x, limit_y = device.max_work_item_sizes[:2]
        if x * y > device.max_work_group_size or x > limit_x or y > limit_y:
            return f"the device's work-groups hold at most {device.max_work_group_size} items"
        return None

    def build(self, target: Target) -> Kernel:
        variant = self._with_work_group(target)
        if obstacle := variant.obstacle(target.device):
            raise BuildError(f"{variant} cannot run on {target.device.name}: {obstacle}")
        return _BuiltinKernel(variant, target)

    def _with_work_group(self, target: Target) -> Variant:
        if target.work_group is None:
            return self
        options = [other for other in self.regrouped() if not other.obstacle(target.device)]
        # Of the shapes with a given number of items, the squarest block loads the least.
        options.sort(key=lambda other: other.facts.row_multiple + other.facts.column_multiple)
        for option in options:
            x, y = option.work_group
            if target.work_group in ((x, y), x * y):
                return option
        sizes = ", ".join(f"{x}x{y}" for x, y in sorted(option.work_group for option in options))
        raise ConfigError(
            f"work_group {target.work_group} cannot work for the {self.family} kernel on "
            f"{target.device.name}; these can: {sizes}"
        )


@dataclass(frozen=True)
class TensorCore(Variant):
    family = "tensor_core"
    instruction: str = "M16N8K8"
    warp_rows: int = 2
    warp_columns: int = 4
    band: int = 12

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

    def obstacle(self, device: cl.Device) -> str | None:
        if self.warp_rows * self.warp_columns > 8:
            return "a multiprocessor has registers for 8 of this kernel's warps"
        return super().obstacle(device)


@dataclass(frozen=True)
class _RegisterBlocked(Variant):
    group_columns: int
    group_rows: int
    item_rows: int
    item_columns: int
    width: int

    @property
    def work_group(self) -> tuple[int, int]:
        return self.group_columns, self.group_rows

    @property
    def facts(self) -> KernelFacts:
        return KernelFacts(
            name=self.family,
            row_multiple=self.group_rows * self.item_rows,
            column_multiple=self.group_columns * self.item_columns,
            work_group=self.work_group,
        )

    def regrouped(self) -> Iterator[Variant]:
        for columns, rows in product(_POWERS_OF_TWO, repeat=2):
            yield replace(self, group_columns=columns, group_rows=rows)

    def obstacle(self, device: cl.Device) -> str | None:
        if self.item_columns % self.width:
            return "a work-item's columns must be whole vectors"
        return super().obstacle(device)


@dataclass(frozen=True)
class Portable(_RegisterBlocked):
    family = "portable"
    group_columns: int = 16
    group_rows: int = 16
    item_rows: int = 4
    item_columns: int = 4
    width: int = 2
    step: int = 8

    @property
    def facts(self) -> KernelFacts:
        return replace(super().facts, depth_multiple=self.step)

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        facts = self.facts
        return Layout("STRIPS", facts.row_multiple), Layout("STRIPS", facts.column_multiple)

    def obstacle(self, device: cl.Device) -> str | None:
        if self.width not in (1, 2, 4) or self.item_rows % self.width:
            return "a work-item's rows must be whole vectors of 1, 2 or 4"
        facts = self.facts
        local_bytes = 2 * self.step * (facts.row_multiple + facts.column_multiple) * DOUBLE_BYTES
        if local_bytes > device.local_mem_size:
            return f"it needs {local_bytes} bytes of local memory, of {device.local_mem_size}"
        sums = facts.row_multiple * facts.column_multiple
        if sums > 128 * 128:
            return "a work-group's sums must fit in half of a 256 KiB register file"
        return super().obstacle(device)


@dataclass(frozen=True)
class Cpu(_RegisterBlocked):
    family = "cpu"
    group_columns: int = 8
    group_rows: int = 8
    item_rows: int = 6
    item_columns: int = 8
    width: int = 4

    @property
    def facts(self) -> KernelFacts:
        # Deeper strips fall out of a core's cache before the work-group has reused them.
        return replace(super().facts, preferred_depth=1024)

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return Layout("STRIPS", self.item_rows), Layout("STRIPS", self.item_columns)

    def obstacle(self, device: cl.Device) -> str | None:
        if self.width not in (2, 4, 8):
            return "vectors hold 2, 4 or 8 doubles"
        if self.group_columns * self.group_rows > 256:
            return "PoCL keeps every work-item's sums on one thread's stack"
        return super().obstacle(device)


FAMILIES: dict[str, type[Variant]] = {kind.family: kind for kind in (TensorCore, Portable, Cpu)}


class _BuiltinKernel(PackedBuffers):
    def __init__(self, variant: Variant, target: Target) -> None:
        defines = {name.upper(): value for name, value in asdict(variant).items()}
        program = build_builtin(target, f"{variant.family}.cl", defines)
        self._multiply = typed_kernel(program, "multiply", _ARGUMENT_TYPES)
        self._group = variant.work_group
        if self._group[0] * self._group[1] > max_work_items(self._multiply, target.device):
            raise BuildError(f"{variant} needs more registers than {target.device.name} has")
        super().__init__(target, *variant.layouts)
        self.facts = variant.facts

    def multiply(
        self, queue: cl.CommandQueue, product: Product, wait_for: Sequence[cl.Event]
    ) -> cl.Event:
        rows, columns = product.rows, product.columns
        # Work-groups are numbered along one axis, and each kernel maps them onto C in its own way.
        groups = rows // self.facts.row_multiple * (columns // self.facts.column_multiple)
        size = (groups * self._group[0], self._group[1])
        buffers = (product.c, product.a.memory, product.b.memory)
        scalars = (rows, columns, product.depth, product.alpha, product.beta)
        return self._multiply(queue, size, self._group, *buffers, *scalars, wait_for=wait_for)
