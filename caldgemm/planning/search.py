"""The search for the cheapest of the candidate tilings."""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from caldgemm.arrays import DOUBLE_BYTES, ceil_div, round_up
from caldgemm.config import Config
from caldgemm.errors import ConfigError, TooManyTilesError
from caldgemm.planning.facts import DeviceFacts
from caldgemm.planning.memory import SMALLEST, MemoryBudget, total_bytes
from caldgemm.planning.model import (
    LONGEST_STEP_SECONDS,
    STEP_SECONDS,
    DeviceModel,
    Estimate,
    Pipeline,
    blas_tile_efficiency,
)
from caldgemm.planning.tiling import SlotSizes, Tiling
from caldgemm.planning.walks import Region, Slots, Walk

MAX_TILES = 250_000
MAX_STEPS = 2_000_000
_LONGEST_EDGE = 4096
_DEEPEST_PANEL_ELEMENTS = 1 << 26
_ASPECTS = (1, 2, 4)
_WIDE_ASPECTS = (4, 8)
_SHORT_STRIPS = 4  # with more, a short run waits for Python
_EDGES_TRIED = 9
_DEPTHS_TRIED = 5
_OVERRUN_EXPONENT = 0.1  # a longer step raises the cost gently, so it is taken where it must be
_LARGEST_GROUP = 65535  # CUDA's limit on a grid's third dimension
_GROUPS_TRIED = 7
_THIN_EDGE = 256  # a thinner C counts as this wide, which bounds the growth of its tiles


class Schedule(NamedTuple):
    """How one device would work through its tiles."""

    walk: Walk
    slots: Slots
    sizes: SlotSizes
    step_seconds: float
    estimate: Estimate


def best_schedule(
    model: DeviceModel, config: Config, tiling: Tiling, region: Region, repeats: int
) -> Schedule:
    budget = _budget(model, config, tiling, repeats)
    pipeline = Pipeline(model, tiling, budget.sizes)
    sizes, step_seconds = budget.sizes, pipeline.step_seconds
    schedules = (
        Schedule(walk, slots, sizes, step_seconds, pipeline.estimate(walk, region, slots))
        for walk, slots in budget.options(region)
    )
    return min(schedules, key=_cost)


def worst_case_slots(model: DeviceModel, config: Config, tiling: Tiling, slots: Slots) -> Slots:
    """Return the slots that any part of this grid could need, or `slots` if those do not fit."""
    rows, columns = tiling.grid
    return _budget(model, config, tiling).worst_case(Region(rows, columns, tiling.slices)) or slots


def preallocated_tiling(devices: Sequence[DeviceFacts], config: Config) -> tuple[int, int]:
    """Return the tile and depth for `preallocate`: the user's, or the largest defaults to fit."""
    edge = _LONGEST_EDGE // 4 if any(device.is_cpu for device in devices) else _LONGEST_EDGE
    tile = config.tile or min(device.kernel.preferred_tile or edge for device in devices)
    depth = config.k_tile or min(device.kernel.preferred_depth or edge for device in devices)

    def fits(device: DeviceFacts) -> bool:
        sizes = SlotSizes.of(Tiling(tile, tile, depth, tile, tile, depth), device)
        return MemoryBudget(device, sizes, "b", None, overlap=True).holds_one_tile()

    # A tile below the kernels' padding would take the same memory, and many more launches.
    narrowest = min(min(d.kernel.row_multiple, d.kernel.column_multiple) for d in devices)
    while not all(map(fits, devices)):
        may_narrow, may_thin = not config.tile and tile > narrowest, not config.k_tile and depth > 1
        if may_narrow and (tile >= depth or not may_thin):
            tile = ceil_div(tile, 2)
        elif may_thin:
            depth = ceil_div(depth, 2)
        else:
            break  # planning will say what is needed
    return tile, depth


# Plans that differ only in the workers' shares have the same tiling.
@functools.lru_cache(maxsize=64)
def best_tiling(
    models: tuple[DeviceModel, ...], config: Config, blas_flops: float = 0.0, blas_threads: int = 1
) -> tuple[Tiling, float]:
    """Return the best tiling and its seconds, for these devices and for BLAS at this rate."""
    speeds = [model.device.rates.kernel_flops for model in models]
    shared = len(models) > 1 or blas_flops > 0
    # Only the fastest device and the one with least memory are estimated, to keep planning quick.
    representatives = {
        max(models, key=lambda model: model.device.rates.kernel_flops),
        min(models, key=lambda model: model.device.budget_bytes),
    }

    def cost_and_seconds(tiling: Tiling) -> tuple[float, float]:
        efficiency = blas_tile_efficiency(tiling.tile_rows, tiling.tile_columns, blas_threads)
        all_speeds = [*speeds, blas_flops * efficiency] if blas_flops else speeds
        total_speed, slowest = sum(all_speeds), min(all_speeds)
        costs = []
        for model in representatives:
            share = model.device.rates.kernel_flops / total_speed
            region = _part_of(tiling, share)
            repeats = max(1, round(share * tiling.groups))
            schedule = best_schedule(model, config, tiling, region, repeats)
            # The region is whole strips, but tiles are shared out one by one.
            scale = share * tiling.tile_count / schedule.walk.tile_count(region)
            costs.append((_cost(schedule) * scale, schedule.estimate.seconds * scale))
        cost, seconds = max(costs)
        # Workers finish up to a tile apart.
        gap = shared * tiling.tile_area * tiling.k / slowest
        return cost + gap, seconds + gap

    first, *others = _candidates(models, config)
    best, lowest = first, cost_and_seconds(first)
    for tiling in others:
        # Python's work alone rules out most fine tilings, without an estimate.
        launches = tiling.tile_count * tiling.slices * min(speeds) / (sum(speeds) + blas_flops)
        if 2 * launches * STEP_SECONDS < lowest[0] and (cost := cost_and_seconds(tiling)) < lowest:
            best, lowest = tiling, cost
    return best, lowest[1]


def check_size(tiling: Tiling) -> None:
    if _is_too_fine(tiling):
        raise TooManyTilesError(
            f"tiles of {tiling.tile_rows}x{tiling.tile_columns} and depth {tiling.k_tile} cut this "
            f"product into {tiling.tile_count} tiles and {tiling.tile_count * tiling.slices} "
            f"launches, over the limits of {MAX_TILES} and {MAX_STEPS}: raise tile, k_tile or "
            "device_memory"
        )


def _is_too_fine(tiling: Tiling) -> bool:
    return tiling.tile_count > MAX_TILES or tiling.tile_count * tiling.slices > MAX_STEPS


def _cost(schedule: Schedule) -> float:
    overrun: float = max(1.0, schedule.step_seconds / LONGEST_STEP_SECONDS) ** _OVERRUN_EXPONENT
    return schedule.estimate.seconds * overrun


def _part_of(tiling: Tiling, share: float) -> Region:
    rows, columns = tiling.grid
    if tiling.count > 1:  # workers share a stack by its matrices
        return Region(rows, columns, tiling.slices)
    if tiling.m > tiling.n:
        return Region(max(1, round(rows * share)), columns, tiling.slices)
    return Region(rows, max(1, round(columns * share)), tiling.slices)


def _budget(model: DeviceModel, config: Config, tiling: Tiling, repeats: int = 1) -> MemoryBudget:
    return MemoryBudget(
        model.device,
        SlotSizes.of(tiling, model.device),
        limited_side="a" if model.shape.swapped else "b",
        bbuffers=config.bbuffers,
        overlap=model.overlap,
        repeats=repeats if tiling.count > 1 else None,
        broadcast=tiling.broadcast,
        triangle=tiling.triangle,
    )


def _candidates(models: Sequence[DeviceModel], config: Config) -> list[Tiling]:
    """Return the largest few tilings that fit every device."""
    shape = models[0].shape

    def fits(tiling: Tiling) -> bool:
        return all(_budget(model, config, tiling).holds_one_tile() for model in models)

    found: list[Tiling] = []
    suggested = _suggested_shapes(models) if config.tile is None else []
    edges_left = 1 if suggested else _EDGES_TRIED
    for rows, columns in chain(suggested, _tile_shapes(models, config)):
        tilings = [
            Tiling.of(shape, rows, columns, depth)
            for depth in _depths(models, config, max(rows, columns))
        ]
        if fitting := list(islice(filter(fits, tilings), _DEPTHS_TRIED)):
            found += fitting
            if not (edges_left := edges_left - 1):
                break
    if not found:
        too_small = next(m for m in models if not _budget(m, config, tilings[-1]).holds_one_tile())
        raise _does_not_fit(too_small, tilings[-1])
    found[:0] = islice(filter(fits, _grouped(models, config)), _GROUPS_TRIED)
    check_size(min(found, key=_is_too_fine))
    return [tiling for tiling in found if not _is_too_fine(tiling)]


def _grouped(models: Sequence[DeviceModel], config: Config) -> Iterator[Tiling]:
    """Yield the tilings in which one transfer and one launch take many matrices, largest first."""
    shape, devices = models[0].shape, [model.device for model in models]
    m, n, k = shape.m, shape.n, shape.k
    if (
        all(device.groups_matrices and not device.emulation for device in devices)
        and all(one.joins or one.broadcast for one in (shape.a, shape.b, shape.c))
        and not (shape.a.broadcast and shape.b.broadcast)
        and max(m, n) <= (config.tile or _LONGEST_EDGE)
        and k <= (config.k_tile or k)
        and not config.preallocate  # the buffers that were reserved fix the tiling
    ):
        for group in _halvings(min(shape.count, _LARGEST_GROUP)):
            tiling = Tiling.of(shape, m, n, k, group)
            largest_bytes = max(SlotSizes.of(tiling, device).largest_bytes for device in devices)
            if group > 1 and largest_bytes <= _LONGEST_EDGE**2 * DOUBLE_BYTES:
                yield tiling


def _suggested_shapes(models: Sequence[DeviceModel]) -> list[tuple[int, int]]:
    """Return the plugin's own choice, if it has one. It is taken wherever it fits."""
    shape, suggest = models[0].shape, models[0].device.kernel.suggest_tile
    edge = suggest and suggest(shape.m, shape.n, shape.k, len(models))
    return [(min(edge, shape.m), min(edge, shape.n))] if edge else []


def _tile_shapes(models: Sequence[DeviceModel], config: Config) -> Iterator[tuple[int, int]]:
    shape, kernels = models[0].shape, [model.device.kernel for model in models]
    if config.tile is not None:
        yield min(config.tile, shape.m), min(config.tile, shape.n)
        return
    row_multiple = math.lcm(*(kernel.row_multiple for kernel in kernels))
    column_multiple = math.lcm(*(kernel.column_multiple for kernel in kernels))
    preferred = min(filter(None, (kernel.preferred_tile for kernel in kernels)), default=None)
    longest = preferred or _LONGEST_EDGE
    # Wide and low tiles keep the rows of strided copies long, yet start and end a run finely.
    limits = [(longest // aspect, longest) for aspect in _ASPECTS if longest >= aspect]
    if not preferred:
        limits += [(longest // aspect, 2 * longest) for aspect in _WIDE_ASPECTS]
    squares = [(edge, edge) for edge in _halvings(longest)]
    limits = squares if shape.triangle else limits + squares[1:]
    if shape.triangle:
        row_multiple = column_multiple = math.lcm(row_multiple, column_multiple)
    seen = set()
    if models[0].may_be_short and not preferred:  # strips of whole rows copy fastest
        yield _even(shape.m, shape.m // _SHORT_STRIPS, row_multiple), shape.n
    for most_rows, most_columns in limits:
        if not preferred:  # where C is thin one way, a tile grows the other way and keeps its area
            taller = most_columns // max(shape.n, _THIN_EDGE)
            wider = most_rows // max(shape.m, _THIN_EDGE)
            most_rows, most_columns = most_rows * max(1, taller), most_columns * max(1, wider)
        rows = _even(shape.m, most_rows, row_multiple)
        if (tile := (rows, _even(shape.n, most_columns, column_multiple))) not in seen:
            seen.add(tile)
            yield tile


def _depths(models: Sequence[DeviceModel], config: Config, edge: int) -> list[int]:
    k, kernels = models[0].shape.k, [model.device.kernel for model in models]
    if config.k_tile is not None:
        return [min(config.k_tile, k)]
    multiple = math.lcm(*(kernel.depth_multiple for kernel in kernels))
    preferred = filter(None, (kernel.preferred_depth for kernel in kernels))
    deepest = min(k, max(1, _DEEPEST_PANEL_ELEMENTS // edge), *preferred)
    depths, between = list(_halvings(deepest)), 3 * deepest // 4
    # Strassen's panels are large, so somewhat shallower ones may allow a much better walk.
    if (emulation := models[0].device.emulation) and emulation.residues.uses_strassen(between):
        depths.insert(1, between)
    return list(dict.fromkeys(_even(k, depth, multiple) for depth in depths))


def _halvings(value: int) -> Iterator[int]:
    while value > 1:
        yield value
        value = ceil_div(value, 2)
    yield 1


def _even(length: int, most: int, multiple: int) -> int:
    """Cut `length` into equal parts of about `most` at the most, with no sliver at the end."""
    parts = ceil_div(length, max(most, multiple))
    return min(length, round_up(ceil_div(length, parts), multiple))


def _does_not_fit(model: DeviceModel, smallest: Tiling) -> ConfigError:
    device, kernel = model.device, model.device.kernel
    sizes = SlotSizes.of(smallest, device)
    tile = f"a tile of {sizes.rows}x{sizes.columns} and depth {sizes.depth}"
    if (needed := total_bytes(SMALLEST, sizes)) > device.budget_bytes:
        return ConfigError(
            f"{tile} needs {needed} bytes on {device.name}, and the device_memory budget allows "
            f"{device.budget_bytes} bytes"
        )
    if sizes.largest_bytes > device.max_allocation_bytes:
        return ConfigError(
            f"{tile} needs {sizes.largest_bytes} bytes in one buffer, and {device.name} allows "
            f"{device.max_allocation_bytes} bytes"
        )
    return ConfigError(
        f"{tile} is too large for the {kernel.name} kernel, whose max_tile is {kernel.max_tile} "
        f"and max_depth {kernel.max_depth}"
    )
