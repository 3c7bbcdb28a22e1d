"""Plans for solvers, whose matrix stays on one device: its block columns and its products' tiles.

Nothing here searches by the pipeline's model, since a solver has hundreds of shapes of product.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from caldgemm.arrays import DOUBLE_BYTES, ceil_div, round_up
from caldgemm.errors import ConfigError
from caldgemm.planning.facts import DeviceFacts, HostRates
from caldgemm.planning.memory import total_bytes
from caldgemm.planning.model import STAGING_CHUNK_BYTES, chunks_each_way
from caldgemm.planning.plan import Workspace
from caldgemm.planning.tiling import SlotSizes, Tiling
from caldgemm.planning.walks import Slots

LEAF_COLUMNS = 32  # every block column starts at a multiple of this, and so does its pitch
LEDGER_ROWS = 5  # of as many doubles as the order: pivots, diagonal, two norms' sums, constants

# Packing, launching and merging outweigh what a packed kernel gains on less than this.
_LEAST_PACKED_EDGES = {"cpu": 32, "gpu": 1024}
_IN_PLACE_EFFICIENCY = 0.75  # against the packed kernel
_MERGE_DEPTH = 256  # adding a tile to C, in steps of k of a native kernel
_MERGE_COST = 0.45  # the same for each element, against packing one for emulation
_CERTIFICATE_SECONDS = 300e-6  # the device is idle while the host reads one
_LONGEST_EDGE, _LONGEST_STEP_SECONDS = 16384, 0.25
_FORCED_DEPTH = 512
_WIDEST_STRIP = 8192
# Shares of the budget for the products' buffers: the least, and that beside block columns.
_LEAST_PRODUCT_SHARE, _PRODUCT_SHARE = 1 / 16, 1 / 4
_STRIP_SHARE = 1 / 12  # for each of the two
# Against a large product's rate, on a device and in LAPACK.
_DEVICE_EFFICIENCY, _HOST_EFFICIENCY = 0.7, 0.3
_CALL_SECONDS, _COLUMN_SECONDS = 3e-3, 8e-6


class System(NamedTuple):
    """A solver's work, without its data."""

    rows: int
    columns: int
    right_sides: int
    flops: int
    is_fresh: bool  # none of it is factored yet, so its factors need not come from the host
    is_factored: bool


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int


class Limits(NamedTuple):
    """The settings that concern a solver."""

    tile: int | None
    k_tile: int | None
    overlap: bool
    is_kernel_named: bool  # by `plugin` or `emulation=True`
    copy_threads: int


@dataclass(frozen=True, kw_only=True)
class SolverPlan(Workspace):
    """Its matrices are the ledger, A's block column, B's, and any two strips of the factors."""

    device: DeviceFacts
    native_flops: float
    tiles: Tiles | None  # the largest that the packed kernel has room for
    forced_depth: int | None  # from which on a named kernel takes every product
    width: int  # of a block column of A
    sides_width: int
    strip_width: int
    copy_threads: int
    seconds: float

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
        flops = k * n * (2 * m - n * is_triangle)
        is_slower = seconds * _IN_PLACE_EFFICIENCY * self.native_flops > flops
        return None if device.emulation and is_slower else tiles


def pitch_for(columns: int) -> int:
    """Return an odd number of leaves, so that a column spreads over the memory's channels."""
    return (ceil_div(columns, LEAF_COLUMNS) | 1) * LEAF_COLUMNS


def host_seconds(system: System, rates: HostRates, threads: int) -> float:
    arithmetic = system.flops / (_HOST_EFFICIENCY * rates.blas_flops_per_thread * threads)
    return max(arithmetic, system.rows * system.columns * DOUBLE_BYTES / rates.copy(threads))


@functools.lru_cache(maxsize=64)
def plan_solver(system: System, native: DeviceFacts, limits: Limits) -> SolverPlan:
    """Plan on the device's native kernel, or on its emulating one where that is faster."""
    plan = _plan(system, native, native.rates.kernel_flops, limits)
    if native.emulating is None:
        return plan
    emulated = _plan(system, native.emulating, native.rates.kernel_flops, limits)
    return min(plan, emulated, key=lambda one: one.seconds)


def _plan(system: System, device: DeviceFacts, native_flops: float, limits: Limits) -> SolverPlan:
    rows, columns, right_sides, *_ = system
    order, row_bytes = min(rows, columns), rows * DOUBLE_BYTES
    ledger_bytes = LEDGER_ROWS * max(rows, columns) * DOUBLE_BYTES
    budget = device.budget_bytes - ledger_bytes

    def widest(room_bytes: float) -> int:
        leaves = int(min(room_bytes, device.max_matrix_bytes)) // row_bytes // LEAF_COLUMNS
        return ((leaves - 1) | 1) * LEAF_COLUMNS if leaves > 0 else 0

    def bytes_for(width: int) -> int:
        return pitch_for(width) * row_bytes if width else 0

    half = ceil_div(order, 2)
    largest = Tiles(rows, max(columns - half, right_sides, 1), half)
    room = budget - bytes_for(columns) - bytes_for(min(right_sides, LEAF_COLUMNS))
    fits = widest(budget) >= columns and room >= _LEAST_PRODUCT_SHARE * budget
    if system.is_fresh and fits:
        width, strip_width = columns, 0
        sides_width = min(right_sides, max(LEAF_COLUMNS, widest(room / 2)))
        room = budget - bytes_for(width) - bytes_for(sides_width)
        tiles = _largest_tiles(largest, device, limits, room)
    else:
        strip_width = min(_WIDEST_STRIP, half, max(LEAF_COLUMNS, widest(_STRIP_SHARE * budget)))
        room = budget - 2 * bytes_for(strip_width)
        most_bytes = room - bytes_for(1)
        if system.is_factored:
            largest = Tiles(rows, right_sides, strip_width)
        tiles = _largest_tiles(largest, device, limits, min(most_bytes, _PRODUCT_SHARE * budget))
        if tiles is None and limits.is_kernel_named:
            tiles = _largest_tiles(largest, device, limits, most_bytes)
        if not (most := widest(room - _product_bytes(tiles, device))):
            needed = ledger_bytes + 3 * bytes_for(1)
            raise ConfigError(
                f"a matrix of {rows} rows needs {needed} bytes on {device.name}, and the "
                f"device_memory budget allows {device.budget_bytes} bytes"
            )
        width = 0 if system.is_factored else _even(columns, most, LEAF_COLUMNS)
        sides_width = right_sides and _even(right_sides, most, LEAF_COLUMNS)
    if tiles is None and limits.is_kernel_named:
        raise ConfigError(
            f"the {device.kernel.name} kernel has no room beside a matrix of {rows} rows on "
            f"{device.name}, where the device_memory budget allows {device.budget_bytes} bytes"
        )

    if strip_width:  # B's block columns come after A's, and take their place
        matrices = ledger_bytes, bytes_for(max(width, sides_width)), *[bytes_for(strip_width)] * 2
    else:
        matrices = ledger_bytes, bytes_for(width), *[bytes_for(sides_width)] * bool(right_sides)
    flops_per_second = _IN_PLACE_EFFICIENCY * native_flops
    if tiles is not None:  # the products of half this depth stand for all
        typical = largest._replace(depth=ceil_div(largest.depth, 2))
        flops_per_second = 2 * math.prod(typical) / _quickest_cut(typical, tiles, device, False)[0]
    seconds = _CALL_SECONDS + system.flops / (_DEVICE_EFFICIENCY * flops_per_second)
    seconds += order * _COLUMN_SECONDS + (columns + right_sides) * row_bytes / device.rates.upload
    forced_depth = min(_FORCED_DEPTH, order // 4, strip_width or order)
    return SolverPlan(
        kernel=device.kernel,
        emulates=tiles is not None and device.emulation is not None,
        sizes=_slot_sizes(tiles or Tiles(1, 1, 1), device),
        slots=_slots(device) if tiles else Slots(0, 0, 0, 0),
        overlap=limits.overlap,
        staging_chunks=2 * chunks_each_way(limits.copy_threads),
        staging_chunk_bytes=min(STAGING_CHUNK_BYTES, max(columns, right_sides) * row_bytes),
        peak_device_bytes=sum(matrices) + _product_bytes(tiles, device),
        matrices=matrices,
        device=device,
        native_flops=native_flops,
        tiles=tiles,
        forced_depth=forced_depth if limits.is_kernel_named else None,
        width=width,
        sides_width=sides_width,
        strip_width=strip_width,
        copy_threads=limits.copy_threads,
        seconds=seconds,
    )


def _largest_tiles(
    product: Tiles, device: DeviceFacts, limits: Limits, room_bytes: float
) -> Tiles | None:
    """Halve whichever edge costs the least time for the memory that it saves, until all fits."""
    kernel = device.kernel

    def longest(*edges: int | None) -> int:
        return min(filter(None, (_LONGEST_EDGE, *edges)))

    def seconds(tiles: Tiles) -> float:
        return _packed_seconds(product, _evened(product, tiles, device), device)

    def size(tiles: Tiles) -> int:
        return _product_bytes(tiles, device)

    def fits(tiles: Tiles) -> bool:
        is_brief = 2 * math.prod(tiles) <= _LONGEST_STEP_SECONDS * device.rates.kernel_flops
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
    """Return the seconds and the tiles. A triangle's narrower tiles compute less above it."""
    cuts = []
    for parts in (1, 2, 4, 8) if is_triangle else (1,):
        narrower = most._replace(columns=min(most.columns, ceil_div(product.columns, parts)))
        tiles = _evened(product, narrower, device)
        above = (product.columns - tiles.columns) // 2 * is_triangle
        computed = product._replace(rows=product.rows - above)
        cuts.append((_packed_seconds(computed, tiles, device), tiles))
    return min(cuts)


def _packed_seconds(product: Tiles, tiles: Tiles, device: DeviceFacts) -> float:
    """Estimate a product in which each panel of B meets all of A's in turn."""
    (m, n, k), kernel = product, device.kernel
    down, across, slices = map(ceil_div, product, tiles)
    area = round_up(m, kernel.row_multiple) * round_up(n, kernel.column_multiple)
    if device.emulation is None:
        return 2 * area * (k + slices * _MERGE_DEPTH) / device.rates.kernel_flops
    rates = device.emulation.rates_at(tiles.depth)
    seconds = 2 * area * (k + slices * rates.depth_overhead) / rates.kernel_flops
    seconds += k * (m * (across if down > 1 else 1) + n) / rates.packed_elements
    seconds += slices * area * _MERGE_COST / device.emulation.rates.packed_elements
    return seconds + down * across * slices * _CERTIFICATE_SECONDS


def _evened(product: Tiles, most: Tiles, device: DeviceFacts) -> Tiles:
    kernel = device.kernel
    multiples = kernel.row_multiple, kernel.column_multiple, kernel.depth_multiple
    return Tiles(*map(_even, product, most, multiples))


def _even(length: int, most: int, multiple: int) -> int:
    """Cut a length into the fewest parts of at most `most`, which are about equal."""
    return min(length, most, round_up(ceil_div(length, ceil_div(length, most)), multiple))


def _slots(device: DeviceFacts) -> Slots:
    # Only the built-in kernels pack a window. A plugin gets a dense copy of each.
    return Slots(a=1, b=1, c=1, raw=0 if device.groups_matrices else 2)


def _slot_sizes(tiles: Tiles, device: DeviceFacts) -> SlotSizes:
    return SlotSizes.of(Tiling(*tiles, *tiles), device)


def _product_bytes(tiles: Tiles | None, device: DeviceFacts) -> int:
    return total_bytes(_slots(device), _slot_sizes(tiles, device)) if tiles else 0
