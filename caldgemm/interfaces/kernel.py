"""The contract between the engine and a kernel, built in or plugged in.

A kernel is three operations on one device: pack a panel of op(A), pack a panel of op(B), and
multiply two packed panels into a tile of C. The engine moves the data, pads every size to the
kernel's multiples, slices k and orders the work. It never looks inside a packed panel.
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
    """What the planner must know of a kernel.

    Parameters
    ----------
    name : str
        The kernel's name in plans and reports.
    row_multiple, column_multiple, depth_multiple : int, optional
        The multiples to which a tile's rows and columns and a panel's depth are padded.
    max_tile, max_depth : int, optional
        The longest padded edge and depth that the kernel can take.
    preferred_tile, preferred_depth : int, optional
        The longest to use, unless the user sets `tile` or `k_tile`.
    panel_element_bytes : int, optional
        The device memory for each element of a packed panel. The budget counts no other memory of
        the kernel's.
    work_group : (int, int), optional
        The local size, which plans show.
    suggest_tile : callable, optional
        Given m, n, k and the number of devices, it returns a tile's edge, or None to leave it.

    Examples
    --------
    >>> caldgemm.plugins.KernelFacts(name="blocked", row_multiple=64).depth_multiple
    1
    """

    name: str
    row_multiple: int = 1
    column_multiple: int = 1
    depth_multiple: int = 1
    max_tile: int | None = None
    max_depth: int | None = None
    preferred_tile: int | None = None
    preferred_depth: int | None = None
    panel_element_bytes: int = 8
    work_group: tuple[int, int] | None = None
    suggest_tile: Callable[[int, int, int, int], int | None] | None = field(
        default=None, repr=False
    )


@dataclass(frozen=True, kw_only=True)
class Target:
    """The device that `Plugin.build` builds for, with the settings that concern kernels.

    Only the built-in kernels ever get another back end's objects than pyopencl's.

    Attributes
    ----------
    context : pyopencl.Context
        The device's context, which may hold other devices too.
    device : pyopencl.Device
        The device.
    work_group, range_rounding, plugin_transpose
        As in `caldgemm.Config`.
    """

    context: cl.Context
    device: cl.Device
    work_group: WorkGroup | None = None
    range_rounding: RangeRounding = "on"
    plugin_transpose: bool = False


@dataclass(frozen=True)
class RawPanel:
    """Part of an operand as it was uploaded, dense and unpadded, which `Kernel.pack` reads.

    Attributes
    ----------
    buffer : pyopencl.Buffer
        The doubles.
    extent : int
        The rows of op(A) or columns of op(B), which x counts.
    depth : int
        The length along k, which p counts.
    depth_contiguous : bool
        Whether element (x, p) is at x * depth + p, rather than at p * extent + x.
    """

    buffer: cl.Buffer
    extent: int
    depth: int
    depth_contiguous: bool


@dataclass(frozen=True)
class Panel:
    """A packed panel, in the kernel's own layout. Packing must fill k's padding with zeros.

    Attributes
    ----------
    memory : pyopencl.Buffer or pyopencl.Image
        From `Kernel.allocate_panel`, possibly for a larger size than this.
    extent, depth : int
        The sizes of its `RawPanel`, padded to the kernel's multiples.
    """

    memory: cl.Buffer | cl.Image
    extent: int
    depth: int


@dataclass(frozen=True)
class PanelGroup(Panel):
    """`count` packed panels, one after another, whose raw panels lie likewise."""

    count: int
    raw_extent: int


@dataclass(frozen=True)
class Product:
    """c = alpha * a * b + beta * c, as `Kernel.multiply` computes it.

    Attributes
    ----------
    a, b : Panel
        The packed operands.
    c : pyopencl.Buffer
        A dense, row-major tile. With beta 0 it holds junk, NaN included, which must not reach the
        result.
    alpha, beta : float
        The factors.
    rows, columns, depth : int
        The padded sizes of c, and of the panels along k.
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
    """A plugin that has been built for one device.

    `pack` and `multiply` enqueue on `queue` without blocking. Each makes its first command wait for
    `wait_for`, and returns the event of its last. `side` is "a" or "b". Operations on different
    queues run at the same time, so they must not share scratch memory. The engine calls them from
    one thread at a time, and each queue is in order.

    Attributes
    ----------
    facts : KernelFacts
        What the planner must know.
    """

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
    ) -> cl.Event:
        """Fill `panel` from `raw`, in any layout, and zero its padding along k."""

    def multiply(
        self, queue: cl.CommandQueue, product: Product, wait_for: Sequence[cl.Event]
    ) -> cl.Event:
        """Set the product's ``c = alpha * a * b + beta * c``, and write nothing else."""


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
    """A builder of kernels. `Config.plugin` takes one, and a plugin's file defines one.

    Any object with this method will do. `SourcePlugin` makes one from an OpenCL source.
    """

    def build(self, target: Target) -> Kernel:
        """Build the kernel. The engine calls this once for each of its devices.

        Parameters
        ----------
        target : Target
            The device and its settings.

        Returns
        -------
        Kernel
            The kernel for that device.
        """
