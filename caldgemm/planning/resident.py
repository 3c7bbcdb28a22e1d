"""Plans for work whose matrices stay on one device: the tiles of its products.

Nothing here searches by the pipeline's model, since a solver has hundreds of shapes of product.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from caldgemm.arrays import ceil_div, even_part, round_up
from caldgemm.errors import ConfigError
from caldgemm.planning.facts import DeviceFacts
from caldgemm.planning.memory import total_bytes
from caldgemm.planning.model import LONGEST_STEP_SECONDS
from caldgemm.planning.plan import Workspace
from caldgemm.planning.tiling import SlotSizes, Tiling
from caldgemm.planning.walks import Slots

# Packing, launching and merging outweigh what a packed kernel gains on less than this.
_LEAST_PACKED_EDGES = {"cpu": 32, "gpu": 1024}
_IN_PLACE_EFFICIENCY = 0.7  # against the packed kernel
_MERGE_DEPTH = 256  # adding a tile to C, in steps of k of a native kernel
_CERTIFICATE_SECONDS = 150e-6  # of the host's reading one, which a short step cannot hide
_LONGEST_EDGE = 16384


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int


class Limits(NamedTuple):
    """The settings that concern resident work."""

    tile: int | None
    k_tile: int | None
    overlap: bool
    is_kernel_named: bool  # by `plugin` or `emulation=True`
    copy_threads: int


@dataclass(frozen=True, kw_only=True)
class ResidentPlan(Workspace):
    device: DeviceFacts
    native_flops: float
    tiles: Tiles | None  # the largest that the packed kernel has room for
    forced_depth: int | None  # from which on a named kernel takes every product
    copy_threads: int = 0
    seconds: float = 0.0

    def product_seconds(self, product: Tiles, is_triangle: bool = False) -> float:
        if self.tiles is None:
            return product_flops(*product, is_triangle) / (_IN_PLACE_EFFICIENCY * self.native_flops)
        return _quickest_cut(product, self.tiles, self.device, is_triangle)[0]

    def tiles_for(self, m: int, n: int, k: int, is_triangle: bool) -> Tiles | None:
        """Cut a product for the packed kernel, or return None if it is faster in place."""
        if self.tiles is None:
            return None
        device, sizes = self.device, Tiles(m, n, k)
        if self.forced_depth is not None:
            return _evened(sizes, self.tiles, device) if k >= self.forced_depth else None
        if device.emulation is None:
            if min(sizes) < _LEAST_PACKED_EDGES["cpu" if device.is_cpu else "gpu"]:
                return None
        elif 2 * m * n * k < _CERTIFICATE_SECONDS * self.native_flops:
            return None
        seconds, tiles = _quickest_cut(sizes, self.tiles, device, is_triangle)
        flops = product_flops(m, n, k, is_triangle)
        is_slower = seconds * _IN_PLACE_EFFICIENCY * self.native_flops > flops
        return None if device.emulation and is_slower else tiles


def product_flops(m: int, n: int, k: int, is_triangle: bool = False) -> int:
    return k * n * (2 * m - (n - 1) * is_triangle)


def plan_tiles(
    tiles: Tiles | None, device: DeviceFacts, native_flops: float, limits: Limits, forced_depth: int
) -> ResidentPlan:
    """Plan the products' buffers alone. Without tiles, all products are computed in place."""
    if tiles is None and limits.is_kernel_named:
        raise ConfigError(
            f"the {device.kernel.name} kernel has no room beside the matrices on {device.name}, "
            f"where the device_memory budget allows {device.budget_bytes} bytes"
        )
    return ResidentPlan(
        kernel=device.kernel,
        emulates=tiles is not None and device.emulation is not None,
        sizes=_slot_sizes(tiles or Tiles(1, 1, 1), device),
        slots=_slots(device) if tiles else Slots(0, 0, 0, 0),
        overlap=limits.overlap,
        staging_chunks=0,
        staging_chunk_bytes=0,
        peak_device_bytes=product_bytes(tiles, device),
        device=device,
        native_flops=native_flops,
        tiles=tiles,
        forced_depth=forced_depth if limits.is_kernel_named else None,
    )


def largest_tiles(
    product: Tiles, device: DeviceFacts, limits: Limits, room_bytes: float
) -> Tiles | None:
    """Halve whichever edge costs the least time for the memory that it saves, until all fits."""
    kernel = device.kernel

    def longest(*edges: int | None) -> int:
        return min(filter(None, (_LONGEST_EDGE, *edges)))

    def seconds(tiles: Tiles) -> float:
        return _packed_seconds(product, _evened(product, tiles, device), device)

    def size(tiles: Tiles) -> int:
        return product_bytes(tiles, device)

    def fits(tiles: Tiles) -> bool:
        is_brief = 2 * math.prod(tiles) <= LONGEST_STEP_SECONDS * device.rates.kernel_flops
        sizes = _slot_sizes(tiles, device)
        return (
            size(tiles) <= room_bytes
            and sizes.largest_bytes <= device.max_allocation_bytes
            and max(sizes.rows, sizes.columns) <= (kernel.max_tile or math.inf)
            and sizes.depth <= (kernel.max_depth or math.inf)
            and is_brief
        )

    def halved(tiles: Tiles) -> Iterator[Tiles]:
        for name, edge in tiles._asdict().items():
            if size(smaller := tiles._replace(**{name: ceil_div(edge, 2)})) < size(tiles):
                yield smaller

    edge = longest(limits.tile, kernel.preferred_tile, kernel.max_tile)
    most = Tiles(edge, edge, longest(limits.k_tile, kernel.preferred_depth, kernel.max_depth))
    tiles = Tiles(*map(min, product, most))
    while not fits(tiles):
        costs = {
            one: (seconds(one) - seconds(tiles)) / (size(tiles) - size(one))
            for one in halved(tiles)
        }
        if not costs:
            return None
        tiles = min(costs, key=costs.__getitem__)
    return tiles


def _quickest_cut(
    product: Tiles, most: Tiles, device: DeviceFacts, is_triangle: bool
) -> tuple[float, Tiles]:
    """Return the seconds and the tiles.

    Less is computed above a triangle in narrower tiles, and nothing in steps that are emulated
    without Strassen's algorithm.
    """
    limits = [most]
    if is_triangle:
        limits += [
            most._replace(columns=min(most.columns, ceil_div(product.columns, parts)))
            for parts in (2, 4, 8)
        ]
        if device.emulation:
            limits.append(
                most._replace(depth=min(most.depth, device.emulation.residues.strassen_depth))
            )
    cuts = (_evened(product, limit, device) for limit in limits)
    return min((_packed_seconds(product, tiles, device, is_triangle), tiles) for tiles in cuts)


def _packed_seconds(
    product: Tiles, tiles: Tiles, device: DeviceFacts, is_triangle: bool = False
) -> float:
    """Estimate a product in which each panel of B meets all of A's in turn."""
    (m, n, k), kernel, emulation = product, device.kernel, device.emulation
    m -= (n - tiles.columns) // 2 * is_triangle  # each column of tiles starts at the diagonal
    down, across, slices = map(ceil_div, (m, n, k), tiles)
    area = round_up(m, kernel.row_multiple) * round_up(n, kernel.column_multiple)
    if emulation is None:
        return 2 * area * (k + slices * _MERGE_DEPTH) / device.rates.kernel_flops
    if is_triangle and not emulation.residues.uses_strassen(tiles.depth):
        area -= n * tiles.columns // 2
    rates = emulation.rates_at(tiles.depth)
    seconds = 2 * area * (k + slices * rates.depth_overhead) / rates.kernel_flops
    packings_of_a = across if down > 1 or is_triangle else 1
    seconds += k * (m * packings_of_a + n) / rates.packed_elements
    return seconds + down * across * slices * _CERTIFICATE_SECONDS


def _evened(product: Tiles, most: Tiles, device: DeviceFacts) -> Tiles:
    kernel = device.kernel
    multiples = kernel.row_multiple, kernel.column_multiple, kernel.depth_multiple
    return Tiles(*map(even_part, product, most, multiples))


def _slots(device: DeviceFacts) -> Slots:
    # Only the built-in kernels pack a window. A plugin gets a dense copy of each.
    return Slots(a=1, b=1, c=1, raw=0 if device.groups_matrices else 2)


def _slot_sizes(tiles: Tiles, device: DeviceFacts) -> SlotSizes:
    return SlotSizes.of(Tiling(*tiles, *tiles), device)


def product_bytes(tiles: Tiles | None, device: DeviceFacts) -> int:
    return total_bytes(_slots(device), _slot_sizes(tiles, device)) if tiles else 0
