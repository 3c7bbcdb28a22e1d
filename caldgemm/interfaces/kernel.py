"""The contract between the engine and a kernel, built in or plugged in.

A kernel is three operations on one device: pack a panel of op(A), pack a panel of op(B), and
multiply two packed panels into a tile of C. The engine moves the data, pads every size to the
kernel's multiples, slices k and orders the work. It never looks inside a packed panel.

The engine calls a kernel from one thread at a time, on in-order queues. An operation makes its
first command wait for `wait_for`, returns the event of its last, and does not block. Operations
on different queues run at the same time, so they must not share scratch memory.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    import pyopencl as cl

Side = Literal["a", "b"]
RangeRounding = Literal["on", "force", "off"]
WorkGroup = int | tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class KernelFacts:
    """These facts are what the planner must know of a kernel."""

    name: str
    row_multiple: int = 1  # of a tile's rows
    column_multiple: int = 1  # of a tile's columns
    depth_multiple: int = 1  # of a panel's depth
    max_tile: int | None = None  # the longest padded edge that the kernel can take
    max_depth: int | None = None
    preferred_tile: int | None = None  # the longest edge to use, unless the user sets `tile`
    preferred_depth: int | None = None  # likewise, unless the user sets `k_tile`
    panel_element_bytes: int = 8  # device memory for each element of a packed panel
    work_group: tuple[int, int] | None = None  # shown in plans
    # Given m, n, k and the number of devices, this returns a tile's edge, or None to leave it.
    suggest_tile: Callable[[int, int, int, int], int | None] | None = field(
        default=None, repr=False
    )


@dataclass(frozen=True, kw_only=True)
class Target:
    """A target is the device to build for, with the settings that concern kernels.

    Only the built-in kernels ever get another back end's objects than pyopencl's.
    """

    context: cl.Context  # may hold other devices too
    device: cl.Device
    work_group: WorkGroup | None = None
    range_rounding: RangeRounding = "on"
    plugin_transpose: bool = False


@dataclass(frozen=True)
class RawPanel:
    """A raw panel is part of an operand as it was uploaded: dense and unpadded.

    x counts rows of op(A) or columns of op(B), and p counts along k. Element (x, p) is at
    x * depth + p if `depth_contiguous`, and otherwise at p * extent + x.
    """

    buffer: cl.Buffer
    extent: int
    depth: int
    depth_contiguous: bool


@dataclass(frozen=True)
class Panel:
    """This is a packed panel and its padded size. Packing must fill k's padding with zeros."""

    memory: cl.Buffer | cl.Image  # from allocate_panel, possibly for a larger size than this
    extent: int
    depth: int


@dataclass(frozen=True)
class PanelGroup(Panel):
    """`count` packed panels, one after another, whose raw panels lie likewise."""

    count: int
    raw_extent: int


@dataclass(frozen=True)
class Product:
    """A product is c = alpha * a * b + beta * c, with c dense, row-major, `rows` by `columns`.

    With beta 0, c holds junk, NaN included, which must not reach the result.
    """

    a: Panel
    b: Panel
    c: cl.Buffer
    alpha: float
    beta: float

    @property
    def rows(self) -> int:
        return self.a.extent

    @property
    def columns(self) -> int:
        return self.b.extent

    @property
    def depth(self) -> int:
        return self.a.depth


class Kernel(Protocol):
    """A kernel is a plugin that has been built for one device."""

    @property
    def facts(self) -> KernelFacts: ...

    def allocate_panel(self, side: Side, extent: int, depth: int) -> cl.Buffer | cl.Image:
        """Allocate memory for any packed panel of at most this padded size."""

    def pack(
        self,
        queue: cl.CommandQueue,
        side: Side,
        raw: RawPanel,
        panel: Panel,
        wait_for: Sequence[cl.Event],
    ) -> cl.Event: ...

    def multiply(
        self, queue: cl.CommandQueue, product: Product, wait_for: Sequence[cl.Event]
    ) -> cl.Event: ...


class BuiltinKernel:
    """A kernel of the package's own, which also packs any `DeviceMatrix` of extent by depth."""


class StackingKernel(BuiltinKernel, ABC):
    """A native built-in kernel, whose second form takes many matrices in one launch."""

    @abstractmethod
    def for_panel_groups(self) -> Kernel:
        """Build that form, which multiplies `PanelGroup`s. A group of one is broadcast.

        The products follow one another in c without their padding rows.
        """


class BuiltinPlugin(ABC):
    """A plugin of the package's own, which is trusted, and may run on any back end."""

    @abstractmethod
    def build(self, target: Target) -> Kernel: ...


class Plugin(Protocol):
    """A plugin builds kernels. `Config.plugin` takes one, and a plugin's file defines one."""

    def build(self, target: Target) -> Kernel:
        """Build the kernel. The engine calls this once for each of its devices."""
