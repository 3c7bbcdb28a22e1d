"""The choice of workers, tiling and shares for a shape on a machine."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.config import Config, needs_device
from caldgemm.errors import ConfigError
from caldgemm.planning import sharing
from caldgemm.planning.blas_pieces import matrices_per_piece, piece_for, scratch_bytes
from caldgemm.planning.device_plans import plan_device
from caldgemm.planning.facts import HostRates, Machine, Shape
from caldgemm.planning.model import DeviceModel, blas_seconds, least_seconds, may_be_short
from caldgemm.planning.plan import Plan, WorkerPlan
from caldgemm.planning.routes import choose_routes
from caldgemm.planning.search import best_tiling, check_size
from caldgemm.planning.tiling import Tile, Tiling
from caldgemm.report import BLAS_NAME

# BLAS or a slow device joins only if it adds this much speed: each also takes from the others.
WORTHWHILE_SHARE = 0.05
_SLOW_SHARE = 0.5  # of the fastest device's rate
_SHARING_SECONDS = 0.002  # for the threads that a call needs once BLAS works beside a device
_MAX_COPY_THREADS = 32


def plan_on_blas(shape: Shape, config: Config, machine: Machine) -> Plan:
    threads = config.blas_threads or machine.blas_threads
    m, n, k = shape.m, shape.n, shape.k
    edge = config.tile or max(m, n)
    group = shape.count if edge >= max(m, n) else 1
    tiling = Tiling.of(shape, max(1, min(edge, m)), max(1, min(edge, n)), max(1, k), group)
    check_size(tiling)
    worker = _plan_blas(shape, tiling.tiles(), threads, machine.rates, speed_factor=1.0)
    return Plan(shape=shape, tiling=tiling, workers=(worker,))


def plan_in_pieces(shape: Shape, threads: int, rates: HostRates) -> Plan:
    """Plan for BLAS alone, in tiles so brief that devices can take over after any of them."""
    rows, columns, _ = piece_for(shape, threads)
    group = matrices_per_piece(shape) if (rows, columns) == (shape.m, shape.n) else 1
    tiling = Tiling.of(shape, rows, columns, shape.k, group)
    worker = _plan_blas(shape, tiling.tiles(), threads, rates, speed_factor=1.0)
    return Plan(shape=shape, tiling=tiling, workers=(worker,))


def make_plan(
    shape: Shape,
    config: Config,
    machine: Machine,
    speed_factors: Mapping[str, float] | None = None,
    force_devices: bool = False,
) -> Plan:
    """Plan a product. With `force_devices`, devices take part even where BLAS would be faster.

    `speed_factors` say how much faster than the model each worker ran in earlier calls.
    """
    wants_only_blas = config.gpu_ratio == 0 and config.use_blas is not False
    if not machine.devices or not shape.flops or wants_only_blas:
        return plan_on_blas(shape, config, machine)
    useful = _useful_devices(shape, config, machine)
    plan = _plan_on_all(shape, config, useful, speed_factors or {}, force_devices)
    left_out = [one for one in machine.devices if one not in useful.devices and plan.devices]
    notes = tuple(f"{one.name} is left out, since it would add too little" for one in left_out)
    return replace(plan, notes=notes) if notes else plan


def _useful_devices(shape: Shape, config: Config, machine: Machine) -> Machine:
    """Leave out slow devices that add too little. They shrink every tile, and take copy threads."""
    rates = [device.rates.kernel_flops for device in machine.devices]
    if min(rates) > _SLOW_SHARE * max(rates) or any(one.is_named for one in machine.devices):
        return machine
    faster = tuple(one for one in machine.devices if one.rates.kernel_flops > min(rates))
    without = _useful_devices(shape, config, replace(machine, devices=faster))

    def seconds(some: Machine) -> float:
        copy_threads = copy_threads_for(config, some.threads, len(some.devices))
        return best_tiling(_device_models(shape, config, some, copy_threads), config)[1]

    least_gain = 1 + WORTHWHILE_SHARE
    most_gain = sum(rates) / sum(one.rates.kernel_flops for one in without.devices)
    with suppress(ConfigError):  # a tile that suits the others may not fit the slow ones
        if most_gain > least_gain and seconds(without) > least_gain * seconds(machine):
            return machine
    return without


def _plan_on_all(
    shape: Shape,
    config: Config,
    machine: Machine,
    factors: Mapping[str, float],
    force_devices: bool,
) -> Plan:
    copy_threads = copy_threads_for(config, machine.threads, len(machine.devices))
    models = _device_models(shape, config, machine, copy_threads)
    # Devices are ruled out without a search where they could save no more than sharing costs.
    quickest = min(map(least_seconds, models)) / len(models)
    is_brief = not force_devices and quickest < _SHARING_SECONDS
    if is_brief and _blas_alone_wins(shape, config, machine, quickest):
        return plan_on_blas(shape, config, machine)
    tiling, seconds = best_tiling(models, config)

    threads = config.blas_threads or _spare_threads(machine, models, seconds)
    blas_flops = shape.flops / blas_seconds(shape, machine.rates, max(1, threads))
    adds_speed = threads > 0 and blas_flops * seconds > WORTHWHILE_SHARE * shape.flops
    with_blas = _blas_is_wanted(config, machine)
    best_seconds = seconds
    if with_blas is not False and (adds_speed or config.gpu_ratio not in (None, 1)):
        shared_tiling, shared_seconds = best_tiling(models, config, blas_flops, max(1, threads))
        saves_time = shared_seconds < (1 - WORTHWHILE_SHARE) * seconds - _SHARING_SECONDS
        if with_blas := with_blas or saves_time:
            tiling, best_seconds = shared_tiling, shared_seconds
    if not force_devices and _blas_alone_wins(shape, config, machine, best_seconds):
        return plan_on_blas(shape, config, machine)

    # Efficiency is the devices' modelled speed together, divided by the speed of their kernels.
    efficiency = shape.flops / seconds / sum(d.rates.kernel_flops for d in machine.devices)
    speeds = [efficiency * d.rates.kernel_flops * factors.get(d.name, 1) for d in machine.devices]
    tiles = sharing.in_strip_order(tiling)
    blas: list[WorkerPlan] = []
    if with_blas:
        factor = factors.get(BLAS_NAME, 1.0)
        share = factor * blas_flops / (factor * blas_flops + sum(speeds))
        is_given = config.gpu_ratio is not None and not (factors and _steals(config, with_blas))
        if config.gpu_ratio is not None and is_given:
            share = 1 - config.gpu_ratio
        tiles, own = sharing.split_off_blas(tiling, tiles, share, config.small_tiles, not is_given)
        blas = [_plan_blas(shape, own, max(1, threads), machine.rates, factor)]

    if config.strips is False:
        parts = sharing.deal(tiles, len(models))
    else:
        parts = sharing.strips(tiling, tiles, speeds, config.balancing or "speed")
    devices = [
        plan_device(model, config, tiling, part, copy_threads, speed)
        for model, part, speed in zip(models, parts, speeds, strict=True)
    ]
    workers = (*devices, *blas)
    dynamic = len(workers) > 1 and _steals(config, bool(blas))
    return Plan(shape=shape, tiling=tiling, workers=workers, dynamic=dynamic)


def copy_threads_for(config: Config, threads: int, devices: int) -> int:
    # A quarter of the cores is left to the threads that wait on the devices, which drivers spin.
    free_threads = (threads - threads // 4) // devices
    return config.copy_threads or min(_MAX_COPY_THREADS, max(1, free_threads))


def _blas_alone_wins(shape: Shape, config: Config, machine: Machine, seconds: float) -> bool:
    # Whoever names an OpenCL CPU device wants to see it run, however BLAS would compare.
    if needs_device(config) or any(device.is_cpu for device in machine.devices):
        return False
    alone = blas_seconds(shape, machine.rates, config.blas_threads or machine.blas_threads)
    return alone < seconds


def _blas_is_wanted(config: Config, machine: Machine) -> bool | None:
    """Say whether BLAS works beside the devices, or return None to leave it to the model."""
    if config.use_blas is not None:
        return config.use_blas
    if config.gpu_ratio is not None:
        return config.gpu_ratio < 1 or config.small_tiles is False
    competes = any(device.is_cpu for device in machine.devices)
    return False if competes or config.plugin is not None or config.emulation else None


def _steals(config: Config, with_blas: bool) -> bool:
    if config.dynamic is not None:
        return config.dynamic
    return not (config.gpu_ratio == 1 and with_blas)


def _device_models(
    shape: Shape, config: Config, machine: Machine, copy_threads: int
) -> tuple[DeviceModel, ...]:
    count = len(machine.devices)
    copy_rate = machine.rates.copy(copy_threads * count) / count
    merge_rate = copy_rate / (machine.rates.add_cost if shape.reads_c else 1 + shape.is_mirrored)
    seen_rate = min(merge_rate, machine.seen_add_rate or merge_rate)
    overlap = config.overlap is not False
    models = []
    for device in machine.devices:
        routes = choose_routes(shape, config, device, seen_rate)
        short = count == 1 and may_be_short(shape, config, device, routes)
        models.append(DeviceModel(shape, device, routes, copy_rate, merge_rate, overlap, short))
    return tuple(models)


def _spare_threads(machine: Machine, models: Sequence[DeviceModel], seconds: float) -> int:
    """Count the cores that are left for BLAS once the devices are fed."""
    busy = 0.0
    for model in models:
        shape, routes, device = model.shape, model.routes, model.device
        if device.is_cpu:
            busy += min(device.compute_units, machine.threads / 2 / len(models))
            continue
        c_merged = shape.elements[2] * DOUBLE_BYTES * routes.c_host_passes() / len(models)
        staged_bytes = sum(routes.staged_bytes(shape)[:2]) + c_merged
        # Copies come in bursts, so they get twice their average need; one core enqueues.
        busy += 1 + 2 * staged_bytes / machine.rates.copy_per_thread / seconds
    return min(machine.blas_threads, max(0, machine.threads - round(busy)))


def _plan_blas(
    shape: Shape, tiles: Sequence[Tile], threads: int, rates: HostRates, speed_factor: float
) -> WorkerPlan:
    flops = 2 * shape.k * sum(tile.area for tile in tiles)
    speed = rates.blas_flops_per_thread * threads * speed_factor
    if shape.flops:
        speed = shape.flops / blas_seconds(shape, rates, threads) * speed_factor
    return WorkerPlan(
        name=BLAS_NAME,
        batches=tuple((tile,) for tile in tiles),
        flops=flops,
        seconds=flops / speed,
        flops_per_second=speed,
        threads=threads,
        peak_host_bytes=scratch_bytes(shape, threads),
    )
