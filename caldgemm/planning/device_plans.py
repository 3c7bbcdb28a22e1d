"""One device's part of a plan: its order of work, its buffers and its exact traffic."""

from collections.abc import Sequence

from caldgemm.arrays import DOUBLE_BYTES, ceil_div
from caldgemm.config import Config
from caldgemm.planning.memory import total_bytes
from caldgemm.planning.model import (
    LOOK_AHEAD_SECONDS,
    STAGING_CHUNK_BYTES,
    DeviceModel,
    chunks_each_way,
    lanes_for,
)
from caldgemm.planning.panel_cache import PanelCache, steps
from caldgemm.planning.plan import DevicePlan, WorkerPlan
from caldgemm.planning.search import Schedule, best_schedule, worst_case_slots
from caldgemm.planning.tiling import Batch, SlotSizes, Tile, Tiling
from caldgemm.planning.walks import Region, Slots

_CPU_LOOK_AHEAD_SECONDS = 0.02  # a CPU has no link to hide, and what it claims cannot be stolen
_LOOK_AHEAD_STEPS = range(3, 65)


def plan_device(
    model: DeviceModel,
    config: Config,
    tiling: Tiling,
    tiles: Sequence[Tile],
    copy_threads: int,
    flops_per_second: float,
) -> WorkerPlan:
    # A device with no tiles of its own still needs buffers for those that it may take over.
    rows, columns = len({t.row for t in tiles}) or 1, len({t.column for t in tiles}) or 1
    region, repeats = Region(rows, columns, tiling.slices), len({t.matrix for t in tiles}) or 1
    schedule = best_schedule(model, config, tiling, region, repeats)
    batches = schedule.walk.batches(tiles)
    routes, sizes, slots = model.routes, schedule.sizes, schedule.slots
    is_whole = len(tiles) == tiling.tile_count
    short_slots = _short_slots(model, region, sizes) if is_whole else None
    slots = short_slots or slots
    chunk_bytes = min(STAGING_CHUNK_BYTES, max(sizes.raw_bytes, sizes.c_bytes))
    chunks = 2 * chunks_each_way(copy_threads) * routes.stages
    if short_slots:
        chunks = max(chunks, ceil_div(sum(routes.staged_bytes(model.shape)), chunk_bytes))

    in_order = [tile for batch in batches for tile in batch]
    area = sum(tile.area for tile in tiles)
    c_uploaded = model.shape.reads_c * sum(
        tile.area for ordinal, tile in enumerate(in_order) if not routes.merges_on_host(ordinal)
    )
    may_vary = not is_whole or bool(config.preallocate or config.use_blas)
    simple_queuing = config.simple_queuing is not False
    uploaded = _panel_uploads(batches, tiling, slots) + c_uploaded
    device = DevicePlan(
        kernel=model.device.kernel,
        emulates=model.device.emulation is not None,
        facts=model.device,
        walk=schedule.walk,
        routes=routes,
        has_host_visible_c=routes.output == "host",
        sizes=sizes,
        slots=slots,
        worst_case_slots=worst_case_slots(model, config, tiling, slots) if may_vary else slots,
        lanes=lanes_for(model.device, sizes),
        look_ahead=_look_ahead(model, simple_queuing, schedule),
        overlap=model.overlap,
        simple_queuing=simple_queuing,
        is_short=short_slots is not None,
        staging_chunks=chunks,
        staging_chunk_bytes=chunk_bytes,
        bytes_to_device=uploaded * DOUBLE_BYTES,
        bytes_from_device=area * DOUBLE_BYTES * (routes.output == "device"),
        peak_device_bytes=total_bytes(slots, sizes),
        estimate=schedule.estimate,
    )
    return WorkerPlan(
        name=model.device.name,
        batches=batches,
        flops=2 * tiling.k * area,
        seconds=schedule.estimate.seconds * len(tiles) / schedule.walk.tile_count(region),
        flops_per_second=flops_per_second,
        threads=copy_threads if routes.stages or routes.output == "host" else 0,
        peak_host_bytes=device.staging_chunks * device.staging_chunk_bytes,
        device=device,
    )


def _short_slots(model: DeviceModel, region: Region, sizes: SlotSizes) -> Slots | None:
    """Return a slot for every panel and tile, if the product suits a short run and those fit."""
    a, b = region.rows * region.slices, region.columns * region.slices
    slots = Slots(a, b, region.rows * region.columns, raw=a + b)
    fits = total_bytes(slots, sizes) <= model.device.budget_bytes
    return slots if model.may_be_short and fits else None


def _look_ahead(model: DeviceModel, simple_queuing: bool, schedule: Schedule) -> int:
    if not model.overlap:
        return 1
    if not simple_queuing:
        return 2  # one step uploads while the other multiplies
    seconds = _CPU_LOOK_AHEAD_SECONDS if model.device.is_cpu else LOOK_AHEAD_SECONDS
    wanted, estimate = int(seconds / schedule.step_seconds), schedule.estimate
    is_link_bound = estimate.link_seconds > estimate.kernel_seconds and not model.device.emulation
    if model.shape.count > 1 and is_link_bound:
        # NVIDIA holds an upload that waits for its buffer behind every earlier kernel.
        wanted = min(wanted, schedule.slots.raw // 2)
    # Emulated steps also wait in line for their uploads and their certificates.
    most = _LOOK_AHEAD_STEPS[-1] * (4 if model.device.emulation else 1)
    return min(max(wanted, _LOOK_AHEAD_STEPS[0]), most)


def _panel_uploads(batches: Sequence[Batch], tiling: Tiling, slots: Slots) -> int:
    """Count the uploaded elements of A and B, by replaying the walk on the executor's cache."""
    a_cache, b_cache = PanelCache(slots.a), PanelCache(slots.b)
    elements = 0
    for batch in batches:
        for tile, slice_index in steps(batch, tiling.slices):
            (a, a_count), (b, b_count) = tiling.panel_of("a", tile), tiling.panel_of("b", tile)
            extent = a_count * tile.rows * a_cache.place((a, slice_index))[1]
            if b_cache.place((b, slice_index))[1] and not (extent and tiling.has_one_panel(tile)):
                extent += b_count * tile.columns
            elements += extent and extent * tiling.depth_of(slice_index)
    return elements
