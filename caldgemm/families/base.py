"""Variants, which are built-in kernels with their parameters set. A class of them is a family."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import ClassVar

import numpy as np

from caldgemm.backends.discovery import context_of
from caldgemm.errors import BuildError, ConfigError
from caldgemm.families.packing import Layout, PackedBuffers
from caldgemm.interfaces.context import Queue
from caldgemm.interfaces.device import Device, Event, Events
from caldgemm.interfaces.kernel import (
    BuiltinPlugin,
    Kernel,
    KernelFacts,
    PanelGroup,
    Product,
    StackingKernel,
    Target,
)

GROUP_EDGES = (1, 2, 4, 8, 16, 32, 64)
_ARGUMENT_TYPES = (None, None, None, np.int32, np.int32, np.int32, np.float64, np.float64)


@dataclass(frozen=True)
class Variant(BuiltinPlugin):
    """A plugin like any other, whose fields become the macros of its .cl file."""

    family: ClassVar[str]  # also the name of its .cl file
    nominal_flops_per_unit: ClassVar[float]  # per second; a guess, the same on every run
    # A ladder lists a parameter's values. The tuner steps one parameter, or two as limits demand.
    ladders: ClassVar[Mapping[str, tuple[int, ...]]]
    joint_steps: ClassVar[Sequence[Mapping[str, int]]]

    @classmethod
    @abstractmethod
    def defaults_for(cls, device: Device) -> list[Variant]:
        """Return the family's variants that suit the device, fastest first."""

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
        """Yield this variant with each work-group size that its source allows."""

    def obstacle(self, device: Device) -> str | None:
        """Return why the parameters cannot work on the device, if known before building."""
        x, y = self.work_group
        limit_x, limit_y = device.max_group_shape
        if x * y > device.max_group_items or x > limit_x or y > limit_y:
            return f"the device's work-groups hold at most {device.max_group_items} items"
        return None

    def build(self, target: Target) -> Kernel:
        device = context_of(target).device
        variant = self._with_work_group(target, device)
        if obstacle := variant.obstacle(device):
            raise BuildError(f"{variant} cannot run on {device.name}: {obstacle}")
        return _BuiltinKernel(variant, target)

    def _with_work_group(self, target: Target, device: Device) -> Variant:
        if target.work_group is None:
            return self
        options = [other for other in self.regrouped() if not other.obstacle(device)]
        # Of the shapes with a given number of items, the squarest block loads the least.
        options.sort(key=lambda other: other.facts.row_multiple + other.facts.column_multiple)
        for option in options:
            x, y = option.work_group
            if target.work_group in ((x, y), x * y):
                return option
        sizes = ", ".join(f"{x}x{y}" for x, y in sorted(option.work_group for option in options))
        raise ConfigError(
            f"work_group {target.work_group} cannot work for the {self.family} kernel on "
            f"{device.name}; these can: {sizes}"
        )


@dataclass(frozen=True)
class RegisterBlocked(Variant):
    """A variant in which each work-item keeps a block of C in its registers."""

    joint_steps = (
        {"item_rows": 1, "item_columns": -1},
        {"group_rows": 1, "group_columns": -1},
        {"item_rows": 1, "group_rows": -1},
        {"item_columns": 1, "group_columns": -1},
        {"width": 1, "item_columns": 1},
    )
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
        for columns, rows in product(GROUP_EDGES, repeat=2):
            yield replace(self, group_columns=columns, group_rows=rows)

    def obstacle(self, device: Device) -> str | None:
        if self.item_columns % self.width:
            return "a work-item's columns must be whole vectors"
        return super().obstacle(device)


class _BuiltinKernel(PackedBuffers, StackingKernel):
    def __init__(self, variant: Variant, target: Target, grouped: bool = False) -> None:
        self._variant, self._target = variant, target
        self._grouped: Kernel | None = None
        defines = {name.upper(): value for name, value in asdict(variant).items()}
        defines |= {"GROUPED": 1} if grouped else {}
        context = context_of(target)
        program = context.build_file(f"{variant.family}.cl", defines)
        types = _ARGUMENT_TYPES + (np.int32,) * 3 * grouped
        self._multiply = context.function(program, "multiply", types)
        self._group = variant.work_group
        if self._group[0] * self._group[1] > context.max_work_items(self._multiply):
            raise BuildError(f"{variant} needs more registers than {context.device.name} has")
        super().__init__(target, *variant.layouts)
        self.facts, self.nominal_flops_per_unit = variant.facts, variant.nominal_flops_per_unit

    def for_panel_groups(self) -> Kernel:
        self._grouped = self._grouped or _BuiltinKernel(self._variant, self._target, grouped=True)
        return self._grouped

    def multiply(self, queue: Queue, product: Product, wait_for: Events) -> Event:
        rows, columns = product.rows, product.columns
        # Work-groups are numbered along one axis, and each kernel maps them onto C in its own way.
        groups = rows // self.facts.row_multiple * (columns // self.facts.column_multiple)
        size = (groups * self._group[0], self._group[1])
        buffers = (product.c, product.a.memory, product.b.memory)
        scalars = (rows, columns, product.depth, product.alpha, product.beta)
        if isinstance(a := product.a, PanelGroup) and isinstance(b := product.b, PanelGroup):
            ranges = (*size, max(a.count, b.count)), (*self._group, 1)
            grouping = a.raw_extent, int(a.count > 1), int(b.count > 1)
            return self._multiply(queue, *ranges, *buffers, *scalars, *grouping, wait_for=wait_for)
        return self._multiply(queue, size, self._group, *buffers, *scalars, wait_for=wait_for)
