"""A Plugin made of a kernel library that was written for CALDGEMM."""

import ctypes
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.backends.discovery import all_devices
from caldgemm.errors import PluginError
from caldgemm.families.packing import DEPTH_CONTIGUOUS, EXTENT_CONTIGUOUS, PackedBuffers
from caldgemm.interfaces.kernel import Kernel, KernelFacts, Panel, Product, RawPanel, Side, Target
from caldgemm.plugins.c_library.abi import KernelType, Library, RefusalError
from caldgemm.plugins.c_library.panels import (
    TRANSPOSITION_MULTIPLE,
    ImagePanels,
    Panels,
    TransposedPanels,
    image_limits,
)
from caldgemm.plugins.c_library.private_copy import UndefinedSymbolError
from caldgemm.plugins.launching import check_fixed_work_group, cleared_if_beta_is_zero
from caldgemm.system.child import START_SECONDS, Child, TrialError
from caldgemm.system.lifecycle import RUNTIME

# Kernels of this interface index a tile with an int.
_LARGEST_TILE = math.isqrt(2**31 - 1)
_STANDARD_OUTPUTS = (1, 2)


class SharedLibraryPlugin:
    """A library loaded once for the devices of each context, until their kernels end."""

    def __init__(self, path: Path, lazy: bool = False) -> None:
        self._path, self._content, self._lazy = path, path.read_bytes(), lazy
        self._lock = threading.Lock()
        self._leases: weakref.WeakValueDictionary[cl.Context, _Lease] = (
            weakref.WeakValueDictionary()
        )

    def build(self, target: Target) -> Kernel:
        try:
            return _LibraryKernel(self._path.name, self._lease(target), target)
        except RefusalError as refusal:
            message = str(refusal)
        raise PluginError(message + self._output_of_failure(target))

    def _lease(self, target: Target) -> "_Lease":
        with self._lock:
            lease = self._leases.get(target.context) or self._open(target)
            self._leases[target.context] = lease
            return lease

    def _open(self, target: Target) -> "_Lease":
        try:
            return _Lease(Library(self._path, self._content, target.context, self._lazy))
        except UndefinedSymbolError:
            if self._lazy or not _survives_lazy_binding(self._path, target):
                raise
        self._lazy = True
        return self._open(target)

    def _output_of_failure(self, target: Target) -> str:
        """Return the build log, which a library can only print, by making it fail again."""
        with tempfile.TemporaryFile() as file:
            with RUNTIME.lock, _output_to(file), suppress(PluginError):
                _LibraryKernel(self._path.name, self._open(target), target)
            file.seek(0)
            output = file.read().decode(errors="replace").strip()
        return f"; it printed:\n{output}" if output else ", and printed nothing"


class _Lease:
    """A hold that keeps a library open. Unlike weakref.finalize, it works while Python exits."""

    _open: dict[object, Library] = {}  # noqa: RUF012

    def __init__(self, library: Library) -> None:
        self.library = library
        libraries = self._open
        libraries[weakref.ref(self, lambda lease: libraries.pop(lease).close())] = library


class _LibraryKernel:
    def __init__(self, name: str, lease: _Lease, target: Target) -> None:
        self._lease = lease
        self._library = library = lease.library
        self._settings = settings = library.settings
        self._group = settings.group_size_x, settings.group_size_y
        check_fixed_work_group(name, self._group, target)
        self.facts = _facts(name, lease, target)

        library.create(target.device, KernelType.GENERAL)
        library.create(target.device, KernelType.ALPHA_ONE)
        if target.plugin_transpose:
            library.create(target.device, KernelType.TRANSPOSITION)
        self._linpack_depth = None
        with suppress(RefusalError):  # a library for GPU_C=0 alone was never asked for this type
            library.create(target.device, KernelType.LINPACK)
            self._linpack_depth = settings.created_depth
        self._panels = _panels(library, target)

    def allocate_panel(self, side: Side, extent: int, depth: int) -> cl.Buffer | cl.Image:
        return self._panels.allocate_panel(side, extent, depth)

    def pack(
        self,
        queue: cl.CommandQueue,
        side: Side,
        raw: RawPanel,
        panel: Panel,
        wait_for: Sequence[cl.Event],
    ) -> cl.Event:
        return self._panels.pack(queue, side, raw, panel, wait_for)

    def multiply(
        self, queue: cl.CommandQueue, product: Product, wait_for: Sequence[cl.Event]
    ) -> cl.Event:
        rows, columns, pitch, offset = product.rows, product.columns, product.columns, 0
        return self._library.launch(
            self._type_for(product),
            queue,
            (columns // self._settings.tiling_x, rows // self._settings.tiling_y),
            self._group,
            *(product.c, product.a.memory, product.b.memory),
            *(columns, rows, product.depth, product.alpha, product.beta, pitch, offset),
            wait_for=cleared_if_beta_is_zero(queue, product, wait_for),
        )

    def _type_for(self, product: Product) -> KernelType:
        if (product.alpha, product.beta, product.depth) == (-1, 1, self._linpack_depth):
            return KernelType.LINPACK
        return KernelType.ALPHA_ONE if product.alpha == 1 else KernelType.GENERAL


def _survives_lazy_binding(path: Path, target: Target) -> bool:
    """Tell whether a library that names undefined functions works, as CALDGEMM would let it.

    Calling such a function ends the process, so a child builds the library's kernels first.
    """
    number = [device.handle for device in all_devices("opencl")].index(target.device)
    child = Child(shows_output=True)
    with closing(child), suppress(TrialError):
        child.call(_build_lazily, path, number, target.plugin_transpose, seconds=2 * START_SECONDS)
        return True
    return False


def _build_lazily(path: Path, device_number: int, transpose: bool) -> None:
    target = replace(all_devices("opencl")[device_number].target(), plugin_transpose=transpose)
    kernel = SharedLibraryPlugin(path, lazy=True).build(target)
    if kernel.facts.suggest_tile is not None:
        kernel.facts.suggest_tile(64, 64, 64, 1)


def _facts(name: str, lease: _Lease, target: Target) -> KernelFacts:
    settings = lease.library.settings
    tile_multiple, depth_multiple = settings.min_tile_size, settings.min_k
    max_tile, max_depth = _LARGEST_TILE, None
    if settings.texture_buffers:
        image_tile, max_depth = image_limits(target.device, depth_contiguous=settings.transpose_b)
        max_tile = min(max_tile, image_tile)
        # A texel holds two neighbours.
        if settings.transpose_b:
            depth_multiple = math.lcm(depth_multiple, 2)
        else:
            tile_multiple = math.lcm(tile_multiple, 2)
    if target.plugin_transpose:
        tile_multiple = math.lcm(tile_multiple, TRANSPOSITION_MULTIPLE)
        depth_multiple = math.lcm(depth_multiple, TRANSPOSITION_MULTIPLE)

    max_height = lease.library.suggested_max_height
    longest = min(max_height or max_tile, max_tile)

    def tile_of(height: int) -> int | None:
        return max(1, min(height, longest) // tile_multiple) * tile_multiple if height else None

    return KernelFacts(
        name=name,
        row_multiple=tile_multiple,
        column_multiple=tile_multiple,
        depth_multiple=depth_multiple,
        max_tile=max_tile,
        max_depth=max_depth,
        preferred_tile=tile_of(max_height),
        suggest_tile=partial(_auto_height, weakref.ref(lease), tile_of),
        panel_element_bytes=DOUBLE_BYTES * (2 if target.plugin_transpose else 1),
        work_group=(settings.group_size_x, settings.group_size_y),
    )


def _auto_height(
    # Weak, since plans are cached with their facts and outlive their engine.
    weak_lease: Callable[[], _Lease | None],
    tile_of: Callable[[int], int | None],
    m: int,
    n: int,
    k: int,
    devices: int,
) -> int | None:
    lease = weak_lease()
    return None if lease is None else tile_of(lease.library.auto_height(m, n, k, devices))


def _panels(library: Library, target: Target) -> Panels:
    # The two valid settings both store A and B alike: transposeB along k, transposeA across it.
    settings = library.settings
    layout = DEPTH_CONTIGUOUS if settings.transpose_b else EXTENT_CONTIGUOUS
    panels: Panels = (
        ImagePanels(target, layout)
        if settings.texture_buffers
        else PackedBuffers(target, layout, layout)
    )
    if not target.plugin_transpose:
        return panels
    return TransposedPanels(
        target, layout, panels, partial(library.launch, KernelType.TRANSPOSITION)
    )


@contextmanager
def _output_to(file: IO[bytes]) -> Iterator[None]:
    flush_c_streams = partial(ctypes.CDLL(None).fflush, None)
    flush_c_streams()
    saved = {}
    try:
        for descriptor in _STANDARD_OUTPUTS:
            with suppress(OSError):  # a daemon may have closed it
                saved[descriptor] = os.dup(descriptor)
                os.dup2(file.fileno(), descriptor)
        yield
    finally:
        flush_c_streams()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
