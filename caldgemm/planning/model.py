"""The cost model: how long a device's pipeline, or BLAS, would take."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from caldgemm.arrays import DOUBLE_BYTES, ceil_div, round_up
from caldgemm.config import Config
from caldgemm.interfaces.device import MAX_LANES
from caldgemm.planning.facts import DeviceFacts, HostRates, Shape, Storage
from caldgemm.planning.routes import Routes
from caldgemm.planning.tiling import SlotSizes, Tiling
from caldgemm.planning.walks import Phase, Region, Slots, Walk

# Costs that differ little between machines, and so are not calibrated.
CALL_SECONDS = 400e-6  # waking the threads of a run
STEP_SECONDS = 90e-6  # Python's work for one launch, upload or download
STAGED_SECONDS = 400e-6  # handing one transfer to the copy threads
_EMULATED_RUN_SECONDS = 2.5e-3  # what an emulated run is measured to take beyond its stages
ROW_BYTES = 2500  # a strided copy pays this much again for each row
# A triangle's square tiles cannot trade height for longer rows, so they get the copiers' own cost.
_STAGED_ROW_BYTES = 500
# Work is enqueued this far ahead: enough to cover a busy host, and little to undo or wait for.
LOOK_AHEAD_SECONDS = 0.2
# Longer kernels delay the next call after Ctrl-C, and trip a display's watchdog.
LONGEST_STEP_SECONDS = 0.25
# A run within these limits needs no hand-offs. Ctrl-C waits for it, and it stages all at once.
SHORT_RUN_SECONDS, SHORT_RUN_BYTES = 0.02, 256 << 20
_SHORT_RUN_COST = 0.4  # its Python work, as a share of a device worker's
STAGING_CHUNK_BYTES = 32 << 20  # large, since a command costs the host 20 to 100 µs
_LEAST_COMMANDS = 6  # one tile takes two uploads, two packs, a kernel and a download
_EMULATED_LAUNCHES = 4  # take the place of one native launch, to pack or to multiply
_USUAL_MODULI = 15  # an emulated step multiplies each block once for each
_LEAST_HANDOVERS = 3  # staging hands A, B and C to the copy threads
_EXPOSED_PYTHON_SHARE = 0.05  # of Python's work is not hidden behind the device's
# Every plan for a triangle loads the host alike, so even then its pipeline's time counts this much.
_TRIANGLE_PIPELINE_WEIGHT = 0.3
_BLAS_PACKING_COST = 32  # BLAS packs an element in the time of this many multiply-adds
# Settings that ask for a streamed product's tiles, buffers or threads.
_STREAMING_SETTINGS = "tile", "k_tile", "bbuffers", "preallocate", "placement"


class Estimate(NamedTuple):
    """A pipeline's time, and how long each of its resources is busy."""

    seconds: float
    kernel_seconds: float
    link_seconds: float
    host_seconds: float


@dataclass(frozen=True)
class DeviceModel:
    """What stays the same while the planner tries tilings."""

    shape: Shape
    device: DeviceFacts
    routes: Routes
    copy_rate: float
    merge_rate: float  # into C, which is slower where beta is not 0
    overlap: bool
    may_be_short: bool = False


def blas_seconds(shape: Shape, rates: HostRates, threads: int) -> float:
    """Return BLAS's time, which is bound by arithmetic, or for thin products by memory."""
    arithmetic = shape.flops / (rates.blas_flops_per_thread * threads)
    if shape.count > 1:  # each matrix is a call of its own
        arithmetic /= blas_tile_efficiency(shape.m, shape.n, threads)
    return max(arithmetic, _matrix_bytes(shape) / (2 * rates.copy(threads)))


def blas_tile_efficiency(rows: int, columns: int, threads: int) -> float:
    """Return BLAS's efficiency on a tile: it packs anew, and each thread gets only a part."""
    return 1 / (1 + _BLAS_PACKING_COST * math.sqrt(threads) * (1 / rows + 1 / columns))


def may_be_short(shape: Shape, config: Config, device: DeviceFacts, routes: Routes) -> bool:
    """Tell whether the product suits a short run, and no setting concerns the pipeline."""
    return (
        _matrix_bytes(shape) <= SHORT_RUN_BYTES
        and shape.flops < SHORT_RUN_SECONDS * device.rates.kernel_flops
        and shape.count == 1
        and not shape.needs_host_merge
        and not shape.defies_emulation  # the plan is remembered, and the next data may differ
        and not (shape.reads_c or shape.a.kept or shape.b.kept or device.emulation)
        and routes.output == "device"
        and not config.use_blas
        and False not in (config.simple_queuing, config.overlap)
        and all(getattr(config, name) is None for name in _STREAMING_SETTINGS)
    )


def least_seconds(model: DeviceModel) -> float:
    """Return a lower bound for every tiling, which rules a device out without a search."""
    shape, rates = model.shape, model.device.rates
    staging = _LEAST_HANDOVERS * STAGED_SECONDS * (model.routes.stages and not model.may_be_short)
    fixed = CALL_SECONDS + _LEAST_COMMANDS * STEP_SECONDS + staging
    a, b, c = shape.elements
    link_bytes = (a * (1 - shape.a.kept) + b * (1 - shape.b.kept) + c) * DOUBLE_BYTES
    return fixed + max(shape.flops / rates.kernel_flops, link_bytes / rates.duplex)


def chunks_each_way(copy_threads: int) -> int:
    """Count staging chunks: two can be on the link while every copier has part of another."""
    return min(8, 2 + ceil_div(copy_threads, 3))


def lanes_for(device: DeviceFacts, sizes: SlotSizes) -> int:
    """Count concurrent kernels: two hide each other's last wave, and more fill the device."""
    if device.emulation:
        return 1  # its steps share one scratch, and at the power cap a second lane only loses
    return min(MAX_LANES, 1 + ceil_div(device.compute_units, _work_groups(device, sizes)))


def _matrix_bytes(shape: Shape) -> int:
    return sum(shape.elements) * DOUBLE_BYTES


def _work_groups(device: DeviceFacts, sizes: SlotSizes) -> int:
    kernel = device.kernel
    blocks = sizes.rows // kernel.row_multiple * (sizes.columns // kernel.column_multiple)
    return blocks * _USUAL_MODULI if device.emulation else blocks * sizes.group


class Pipeline:
    """Upload, kernel and download as three stages in a row, for one tiling."""

    def __init__(self, model: DeviceModel, tiling: Tiling, sizes: SlotSizes) -> None:
        shape, device, routes = model.shape, model.device, model.routes
        self._model = model
        rows, columns = tiling.grid
        height, width, depth = shape.m / rows, shape.n / columns, shape.k / tiling.slices

        self._lanes = min(lanes_for(device, sizes), tiling.tile_count) if model.overlap else 1
        groups, kernel = _work_groups(device, sizes), device.kernel
        m = _padded(shape.m, tiling.tile_rows, kernel.row_multiple)
        n = _padded(shape.n, tiling.tile_columns, kernel.column_multiple)
        k = _padded(shape.k, tiling.k_tile, kernel.depth_multiple)
        emulation = device.emulation and device.emulation.rates_at(sizes.depth)
        kernel_flops = emulation.kernel_flops if emulation else device.rates.kernel_flops
        k += round(emulation.depth_overhead) * tiling.slices if emulation else 0
        full_speed = 2 * m * n * k / (rows * columns * tiling.slices) / kernel_flops
        group = tiling.count / tiling.groups
        full_speed *= group
        # A launch that runs alone takes whole waves of work-groups.
        self._lone_step = full_speed * round_up(groups, device.compute_units) / groups
        filled = min(1.0, self._lanes * groups / device.compute_units)
        self.step_seconds = self._lone_step if self._lanes == 1 else full_speed / filled

        # A native kernel's rate includes its packing, which is slight.
        row_seconds = depth / emulation.packed_elements if emulation else 0.0
        self._pack_a, self._pack_b = height * row_seconds, width * row_seconds

        cost = partial(_copy_bytes, _STAGED_ROW_BYTES if shape.triangle else ROW_BYTES)
        self._a = cost((height, depth), (shape.m, shape.k), shape.a, routes.direct_a)
        self._b = cost((depth, width), (shape.k, shape.n), shape.b, routes.direct_b)
        self._c = cost((height, width), (shape.m, shape.n), shape.c, routes.direct_c)
        self._a, self._b = self._a * (1 - shape.a.kept), self._b * (1 - shape.b.kept)
        if tiling.group > 1:
            self._a *= 1 if shape.a.broadcast else group
            self._b *= 1 if shape.b.broadcast else group
            # The device's rows are padded, which makes a strided copy of short ones.
            self._c = group * (self._c + (sizes.columns > shape.n) * shape.m * ROW_BYTES)
        self._c_up = self._c * routes.c_uploads(shape)
        self._c_merged = self._c * routes.c_host_passes() * model.copy_rate / model.merge_rate
        download, merge = self._c / device.rates.download, self._c_merged / model.copy_rate
        self._tile_down = max(download, merge)
        self._tail = download + merge + (self._lanes - 1) * self._tile_down / 2

    def estimate(self, walk: Walk, region: Region, slots: Slots) -> Estimate:
        """Estimate a walk: the busiest resource sets the time, or without overlap their sum."""
        model, rates = self._model, self._model.device.rates
        phases, tiles = list(walk.phases(region)), walk.tile_count(region)
        written, up_bytes, staged_bytes = self._simulate(phases)
        kernel, down_bytes = tiles * region.slices * self.step_seconds, tiles * self._c
        kernel += sum(map(self._packing_seconds, phases))
        one_way = up_bytes / rates.upload, down_bytes / rates.download
        link = max(*one_way, (up_bytes + down_bytes) / rates.duplex)
        host = (staged_bytes + tiles * self._c_merged) / model.copy_rate
        python = self._python_seconds(phases, tiles, region.slices)
        if model.overlap:
            copying = host + python * model.may_be_short  # a short run's one thread does both
            busiest = max(written, link + self._lone_step, copying + self._lone_step, python)
            if model.shape.triangle:
                busiest -= _TRIANGLE_PIPELINE_WEIGHT * (busiest - max(written, python))
            seconds = busiest + self._stalls(walk, region, slots) + _EXPOSED_PYTHON_SHARE * python
        else:
            seconds = kernel + sum(one_way) + host + python
        fixed = CALL_SECONDS + _EMULATED_RUN_SECONDS * bool(model.device.emulation)
        return Estimate(fixed + seconds, kernel, link, host)

    def _simulate(self, phases: list[Phase]) -> tuple[float, float, float]:
        """Return when the last tile is in C, the bytes uploaded, and the bytes staged.

        Each phase advances the times at which its uploads, kernels and writes to C end:

            uploaded' = uploaded + the longest of its upload, duplex and staging times
            computed' = max(computed + packing + steps * step,
                            panels_in + one panel's packing + its late steps, uploaded' + step)
            written'  = max(start + tiles * tile_down, computed' + tail)

        Its last panel arrives at `panels_in`. Its downloads `start` when its first tile is
        computed and the earlier ones are written. `tail` is the last tiles' way into C.
        """
        routes, rates = self._model.routes, self._model.device.rates
        step, tile_down, copy_rate = self.step_seconds, self._tile_down, self._model.copy_rate
        a_staged, b_staged = self._a * (not routes.direct_a), self._b * (not routes.direct_b)
        c_staged = self._c_up * (not routes.direct_c)
        uploaded = computed = written = up_bytes = staged_bytes = 0.0
        for phase in phases:
            b_panels = self._uploads_of_b(phase)
            panels = phase.a_panels * self._a + b_panels * self._b
            up = panels + phase.tiles * self._c_up
            staged = phase.a_panels * a_staged + b_panels * b_staged + phase.tiles * c_staged
            # Results that are still on their way down take their share of the link.
            opposing = min(up, max(0.0, written - uploaded) * rates.download, phase.tiles * self._c)
            copied = staged and staged + opposing * routes.c_host_passes() / 2
            seconds = max(up / rates.upload, (up + opposing) / rates.duplex, copied / copy_rate)
            panels_in = uploaded + seconds * (panels / up if up else 0)
            uploaded += seconds
            late_steps_end = panels_in + (phase.late_steps - 1) * step + self._lone_step
            computed += phase.steps * step + self._packing_seconds(phase)
            computed = max(computed, late_steps_end + self._pack_b, uploaded + step)
            if phase.tiles:
                start = max(written, computed - phase.steps_after_first_tile * step)
                # While uploads go on, downloads get only what those leave of the link.
                both_ways = min(max(0.0, uploaded - start), phase.tiles * tile_down)
                start += both_ways * max(0.0, (rates.upload + rates.download) / rates.duplex - 1)
                written = max(start + phase.tiles * tile_down, computed + self._tail)
            up_bytes, staged_bytes = up_bytes + up, staged_bytes + staged
        return written, up_bytes, staged_bytes

    def _uploads_of_b(self, phase: Phase) -> float:
        return phase.b_panels - phase.paired_panels * self._model.shape.is_gram

    def _packing_seconds(self, phase: Phase) -> float:
        return phase.a_panels * self._pack_a + phase.b_panels * self._pack_b

    def _python_seconds(self, phases: list[Phase], tiles: int, slices: int) -> float:
        """Return Python's time to enqueue every command and hand over every staged copy."""
        routes, shape = self._model.routes, self._model.shape
        a, b = sum(phase.a_panels for phase in phases), sum(phase.b_panels for phase in phases)
        a_sent = a * (1 - shape.a.kept)
        b_sent = sum(map(self._uploads_of_b, phases)) * (1 - shape.b.kept)
        staged = a_sent * (not routes.direct_a) + b_sent * (not routes.direct_b)
        launches = _EMULATED_LAUNCHES if self._model.device.emulation else 1
        commands = launches * (tiles * slices + a + b) + a + b + tiles * (1 + bool(self._c_up))
        handovers = staged + tiles * bool(self._c_merged)
        if self._model.may_be_short:
            return _SHORT_RUN_COST * STEP_SECONDS * (commands + handovers)
        return commands * STEP_SECONDS + handovers * STAGED_SECONDS

    def _stalls(self, walk: Walk, region: Region, slots: Slots) -> float:
        """Return the time lost to too few buffers: a transfer needs one that no kernel is using."""
        least, tiles = walk.least_slots(region), walk.tile_count(region)
        seconds = 0.0
        if slots.c < tiles:
            awaited_downloads = (2 * least.c - slots.c) * self._tile_down
            per_batch = awaited_downloads - (least.c - 1) * self.step_seconds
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
    staged_row_bytes: int,
    window: tuple[float, float],
    whole: tuple[int, int],
    operand: Storage,
    direct: bool,
) -> float:
    """Return the cost of copying a window, in bytes of a contiguous copy."""
    runs, run = window if operand.row_major else window[::-1]
    pitch, run_bytes = whole[operand.row_major], run * DOUBLE_BYTES
    if run >= pitch:
        return runs * run_bytes
    return runs * (run_bytes + (ROW_BYTES if direct else staged_row_bytes))
