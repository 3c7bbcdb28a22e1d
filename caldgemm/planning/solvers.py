"""Plans for solvers whose matrix comes from the host: its block columns on one device."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from caldgemm.arrays import DOUBLE_BYTES, ceil_div, even_part
from caldgemm.errors import ConfigError
from caldgemm.planning.facts import DeviceFacts, HostRates
from caldgemm.planning.model import STAGING_CHUNK_BYTES, chunks_each_way
from caldgemm.planning.resident import (
    Limits,
    ResidentPlan,
    Tiles,
    largest_tiles,
    plan_tiles,
    product_bytes,
    product_flops,
)

LEAF_COLUMNS = 32  # every block column starts at a multiple of this, and so does its pitch
LEDGER_ROWS = 5  # of as many doubles as the order: pivots, diagonal, two norms' sums, constants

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


@dataclass(frozen=True, kw_only=True)
class SolverPlan(ResidentPlan):
    """Its matrices are the ledger, A's block column, B's, and any two strips of the factors."""

    width: int  # of a block column of A
    sides_width: int
    strip_width: int


def pitch_for(columns: int) -> int:
    """Return an odd number of leaves, so that a column spreads over the memory's channels."""
    return (ceil_div(columns, LEAF_COLUMNS) | 1) * LEAF_COLUMNS


def host_seconds(system: System, rates: HostRates, threads: int) -> float:
    arithmetic = system.flops / (_HOST_EFFICIENCY * rates.blas_flops_per_thread * threads)
    return max(arithmetic, system.rows * system.columns * DOUBLE_BYTES / rates.copy(threads))


def largest_update(system: System) -> Tiles:
    half = ceil_div(min(system.rows, system.columns), 2)
    return Tiles(system.rows, max(system.columns - half, system.right_sides, 1), half)


def forced_depth(system: System) -> int:
    return min(_FORCED_DEPTH, min(system.rows, system.columns) // 4)


def solver_seconds(system: System, flops_per_second: float) -> float:
    """Estimate a solver on a device, without transfers, from the rate of a large product."""
    arithmetic = system.flops / (_DEVICE_EFFICIENCY * flops_per_second)
    return _CALL_SECONDS + arithmetic + min(system.rows, system.columns) * _COLUMN_SECONDS


def typical_rate(plan: ResidentPlan, largest: Tiles) -> float:
    """Return the flops a second of a product of half the largest depth, which stands for all."""
    typical = largest._replace(depth=ceil_div(largest.depth, 2))
    return product_flops(*typical) / plan.product_seconds(typical)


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

    largest, tiles = largest_update(system), None
    room = budget - bytes_for(columns) - bytes_for(min(right_sides, LEAF_COLUMNS))
    fits = widest(budget) >= columns and room >= _LEAST_PRODUCT_SHARE * budget
    if is_whole := system.is_fresh and fits:
        width, strip_width = columns, 0
        sides_width = min(right_sides, max(LEAF_COLUMNS, widest(room / 2)))
        room = budget - bytes_for(width) - bytes_for(sides_width)
        tiles = largest_tiles(largest, device, limits, room)
    if not is_whole or (tiles is None and limits.is_kernel_named):
        widest_strip = max(LEAF_COLUMNS, widest(_STRIP_SHARE * budget))
        strip_width = min(_WIDEST_STRIP, largest.depth, widest_strip)
        room = budget - 2 * bytes_for(strip_width)
        most_bytes = room - bytes_for(1)
        if system.is_factored:
            largest = Tiles(rows, right_sides, strip_width)
        tiles = largest_tiles(largest, device, limits, min(most_bytes, _PRODUCT_SHARE * budget))
        if tiles is None and limits.is_kernel_named:
            tiles = largest_tiles(largest, device, limits, most_bytes)
        if not (most := widest(room - product_bytes(tiles, device))):
            needed = ledger_bytes + 3 * bytes_for(1)
            raise ConfigError(
                f"a matrix of {rows} rows needs {needed} bytes on {device.name}, and the "
                f"device_memory budget allows {device.budget_bytes} bytes"
            )
        width = 0 if system.is_factored else even_part(columns, most, LEAF_COLUMNS)
        sides_width = right_sides and even_part(right_sides, most, LEAF_COLUMNS)

    if strip_width:  # B's block columns come after A's, and take their place
        matrices = ledger_bytes, bytes_for(max(width, sides_width)), *[bytes_for(strip_width)] * 2
    else:
        matrices = ledger_bytes, bytes_for(width), *[bytes_for(sides_width)] * bool(right_sides)
    least_depth = min(forced_depth(system), strip_width or order)
    products = plan_tiles(tiles, device, native_flops, limits, least_depth)
    upload_seconds = (columns + right_sides) * row_bytes / device.rates.upload
    whole = replace(
        products,
        staging_chunks=2 * chunks_each_way(limits.copy_threads),
        staging_chunk_bytes=min(STAGING_CHUNK_BYTES, max(columns, right_sides) * row_bytes),
        peak_device_bytes=sum(matrices) + products.peak_device_bytes,
        matrices=matrices,
        copy_threads=limits.copy_threads,
        seconds=solver_seconds(system, typical_rate(products, largest)) + upload_seconds,
    )
    return SolverPlan(**vars(whole), width=width, sides_width=sides_width, strip_width=strip_width)
