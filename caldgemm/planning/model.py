"""The cost model: how long a device's pipeline, or BLAS, would take."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from caldgemm.arrays import DOUBLE_BYTES, ceil_div, round_up
from caldgemm.interfaces.device import MAX_LANES
from caldgemm.planning.facts import DeviceFacts, HostRates, Shape, Storage
from caldgemm.planning.routes import Routes
from caldgemm.planning.tiling import SlotSizes, Tiling
from caldgemm.planning.walks import Region, Slots, Walk

# Costs that differ little between machines, and so are not calibrated.
CALL_SECONDS = 400e-6  # waking the threads of a run
STEP_SECONDS = 90e-6  # Python's work for one launch, upload or download
STAGED_SECONDS = 400e-6  # handing one transfer to the copy threads
ROW_BYTES = 2500  # a strided copy pays this much again for each row
# Copy engines lose from a tenth to a third of their speed on short rows that lie far apart.
SHORT_ROW_BYTES = 24 << 10
SHORT_ROW_COST = 1.2
DEPTH_OVERHEAD = 64  # a launch's reading and writing of C, in steps of k
STAGING_CHUNK_BYTES = 32 << 20


class Estimate(NamedTuple):
    """A pipeline's time, and how long each of its resources is busy."""

    seconds: float
    kernel_seconds: float
    link_seconds: float
    host_seconds: float


@dataclass(frozen=True)
class DeviceModel:
    """What stays the same for a device while the planner tries tilings."""

    shape: Shape
    device: DeviceFacts
    routes: Routes
    copy_rate: float
    merge_rate: float  # into C, which is slower where beta is not 0
    overlap: bool


def blas_seconds(shape: Shape, rates: HostRates, threads: int) -> float:
    """BLAS is bound by arithmetic, or for thin products by memory."""
    touched_bytes = (shape.m * shape.k + shape.k * shape.n + shape.m * shape.n) * DOUBLE_BYTES
    arithmetic = shape.flops / (rates.blas_flops_per_thread * threads)
    return max(arithmetic, touched_bytes / (2 * rates.copy(threads)))


def blas_tile_efficiency(rows: int, columns: int, threads: int) -> float:
    """BLAS packs a tile's panels anew, and each thread's share of a small tile is smaller yet."""
    return 1 / (1 + 32 * math.sqrt(threads) * (1 / rows + 1 / columns))


def least_seconds(model: DeviceModel) -> float:
    """No tiling does better on this device: a quick way to rule it out."""
    shape, rates = model.shape, model.device.rates
    moved_bytes = (shape.m * shape.k + shape.k * shape.n + shape.m * shape.n) * DOUBLE_BYTES
    fixed = CALL_SECONDS + 6 * STEP_SECONDS + 3 * STAGED_SECONDS * model.routes.stages
    return fixed + max(shape.flops / rates.kernel_flops, moved_bytes / rates.duplex)


def chunks_each_way(copy_threads: int) -> int:
    """Enough staging chunks for two to be on the link while every copier has part of another."""
    return min(8, 2 + ceil_div(copy_threads, 3))


def lanes_for(device: DeviceFacts, sizes: SlotSizes) -> int:
    """Kernels to run side by side: two hide each other's last wave, and more fill the device."""
    return min(MAX_LANES, 1 + ceil_div(device.compute_units, _work_groups(device, sizes)))


def _work_groups(device: DeviceFacts, sizes: SlotSizes) -> int:
    kernel = device.kernel
    return sizes.rows // kernel.row_multiple * (sizes.columns // kernel.column_multiple)


class Pipeline:
    """Upload, kernel and download as three machines in a row, for one tiling."""

    def __init__(self, model: DeviceModel, tiling: Tiling, sizes: SlotSizes) -> None:
        shape, device, routes = model.shape, model.device, model.routes
        self._model = model
        rows, columns = tiling.grid
        height, width, depth = shape.m / rows, shape.n / columns, shape.k / tiling.slices

        self._lanes = min(lanes_for(device, sizes), rows * columns) if model.overlap else 1
        groups = _work_groups(device, sizes)
        kernel = device.kernel
        padded_flops = 2 * (
            _padded(shape.m, tiling.tile_rows, kernel.row_multiple)
            * _padded(shape.n, tiling.tile_columns, kernel.column_multiple)
            * (
                _padded(shape.k, tiling.k_tile, kernel.depth_multiple)
                + DEPTH_OVERHEAD * tiling.slices
            )
        )
        full_speed = padded_flops / (rows * columns * tiling.slices) / device.rates.kernel_flops
        # A launch that runs alone takes whole waves of work-groups.
        self._lone_step = full_speed * round_up(groups, device.compute_units) / groups
        filled = min(1.0, self._lanes * groups / device.compute_units)
        self.step_seconds = self._lone_step if self._lanes == 1 else full_speed / filled

        self._a = _copy_bytes((height, depth), (shape.m, shape.k), shape.a, routes.direct_a)
        self._b = _copy_bytes((depth, width), (shape.k, shape.n), shape.b, routes.direct_b)
        self._c = _copy_bytes((height, width), (shape.m, shape.n), shape.c, routes.direct_c)
        self._c_up = self._c * routes.c_uploads(shape)

    def estimate(self, walk: Walk, region: Region, slots: Slots) -> Estimate:
        model, step = self._model, self.step_seconds
        routes, rates, copy_rate = model.routes, model.device.rates, model.copy_rate
        a_staged, b_staged = self._a * (not routes.direct_a), self._b * (not routes.direct_b)
        c_staged = self._c_up * (not routes.direct_c)
        c_merged = self._c * routes.c_host_passes() * copy_rate / model.merge_rate
        tile_down = max(self._c / rates.download, c_merged / copy_rate)
        tail = self._c / rates.download + c_merged / copy_rate + (self._lanes - 1) * tile_down / 2

        uploaded = computed = written = up_bytes = staged_bytes = a_panels = b_panels = 0.0
        for phase in walk.phases(region, slots):
            panels = phase.a_panels * self._a + phase.b_panels * self._b
            up = panels + phase.tiles * self._c_up
            staged = phase.a_panels * a_staged + phase.b_panels * b_staged + phase.tiles * c_staged
            # Results that are still on their way down take their share of the link.
            opposing = min(up, max(0.0, written - uploaded) * rates.download, phase.tiles * self._c)
            copied = staged and staged + opposing * routes.c_host_passes() / 2
            seconds = max(up / rates.upload, (up + opposing) / rates.duplex, copied / copy_rate)
            panels_in = uploaded + seconds * (panels / up if up else 0)
            uploaded += seconds
            computed = max(
                computed + phase.steps * step,
                panels_in + (phase.late_steps - 1) * step + self._lone_step,
                uploaded + step,
            )
            if phase.tiles:
                start = max(written, computed - phase.steps_after_first_tile * step)
                # While uploads go on, downloads get only what those leave of the link.
                crowded = min(max(0.0, uploaded - start), phase.tiles * tile_down)
                start += crowded * max(0.0, (rates.upload + rates.download) / rates.duplex - 1)
                written = max(start + phase.tiles * tile_down, computed + tail)
            up_bytes, staged_bytes = up_bytes + up, staged_bytes + staged
            a_panels, b_panels = a_panels + phase.a_panels, b_panels + phase.b_panels

        tiles = region.rows * region.columns
        steps, down_bytes = tiles * region.slices, tiles * self._c
        kernel = steps * step
        one_way = up_bytes / rates.upload, down_bytes / rates.download
        link = max(*one_way, (up_bytes + down_bytes) / rates.duplex)
        host = (staged_bytes + tiles * c_merged) / copy_rate
        handovers = a_panels * bool(a_staged) + b_panels * bool(b_staged) + tiles * bool(c_merged)
        commands = steps + 2 * (a_panels + b_panels) + tiles * (1 + bool(self._c_up))
        python = commands * STEP_SECONDS + handovers * STAGED_SECONDS

        if model.overlap:
            busiest = max(written, link + self._lone_step, host + self._lone_step, python)
            seconds = busiest + self._stalls(walk, region, slots, tile_down) + 0.05 * python
        else:
            seconds = kernel + sum(one_way) + host + python
        return Estimate(CALL_SECONDS + seconds, kernel, link, host)

    def _stalls(self, walk: Walk, region: Region, slots: Slots, tile_down: float) -> float:
        """Waiting for want of spare buffers: a transfer needs one that no kernel is using."""
        least, tiles = walk.least_slots(region), region.rows * region.columns
        seconds = 0.0
        if slots.c < tiles:
            per_batch = (2 * least.c - slots.c) * tile_down - (least.c - 1) * self.step_seconds
            seconds += tiles / least.c * max(0.0, per_batch)
            if slots.c < least.c + self._lanes:
                seconds += tiles * region.slices * (self._lone_step - self.step_seconds)
        useful = walk.useful_panels(region)
        if any(has == 1 < wants for has, wants in zip(slots, useful, strict=False)):
            seconds += tiles * region.slices * self._lone_step / 2
        return seconds


def _padded(length: int, edge: int, multiple: int) -> int:
    whole, rest = divmod(length, edge)
    return whole * round_up(edge, multiple) + round_up(rest, multiple)


def _copy_bytes(
    window: tuple[float, float], whole: tuple[int, int], operand: Storage, direct: bool
) -> float:
    """What copying a window costs, in bytes of a contiguous copy."""
    runs, run = window if operand.row_major else window[::-1]
    pitch, run_bytes = whole[operand.row_major], run * DOUBLE_BYTES
    if run >= pitch:
        return runs * run_bytes
    is_short = direct and run_bytes < SHORT_ROW_BYTES and pitch > 2 * run
    return runs * (run_bytes + ROW_BYTES) * (SHORT_ROW_COST if is_short else 1)
