"""From Options to the engine's Config."""

from dataclasses import replace
from typing import Any

from caldgemm.arrays import round_up
from caldgemm.backends.selection import chosen_devices
from caldgemm.cli.bench.options import CAL, CUDA, DEFAULT_TILE, OPENCL, Options
from caldgemm.cli.bench.workers import Workers, choose_workers
from caldgemm.config import Config, Placement, forces_planning
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine import Engine
from caldgemm.errors import ConfigError, DeviceError
from caldgemm.planning.plan import Plan
from caldgemm.system import topology


def configure(options: Options, workload: Workload) -> Config:
    workers = choose_workers(options, workload)
    _drop_flags_without_effect(options, workers)
    settings: dict[str, Any] = options.settings | {
        "devices": workers.devices,
        "use_blas": workers.use_blas,
        "tile": _tile(options),
        "placement": _placement(options, workers),
    }
    if workers.count:
        _choose_backend(options, settings)
    _share_work(options, settings)
    if workers.count and not options.threaded:
        settings |= {"dynamic": False, "copy_threads": settings.get("copy_threads") or 1}
    if options.stages:
        settings["overlap"] = False
    config = _within_tile_cap(options, workload, Config(**settings))
    if workers.count and workers.use_blas and not (options.sweep or options.mpi):
        config = _on_both(workload, config)
    return _within_share_cap(options, workload, config)


def device_share(plan: Plan) -> float:
    on_devices = sum(worker.flops for worker in plan.workers if worker.device)
    return on_devices / max(1, plan.shape.flops)


def _drop_flags_without_effect(options: Options, workers: Workers) -> None:
    if workers.use_blas is False:
        unused = ("share", "most_share", "slow_cpu", "blas_threads")
        options.disregard("without -c", *unused)
    if not workers.count:
        options.disregard("on CPU BLAS", "most_share", "stages")
    if options.stages and options.settings.get("overlap"):
        options.disregard("with -v", "overlap")
    if not options.threaded and options.settings.get("dynamic"):
        options.disregard("with -z 0", "dynamic")


def _tile(options: Options) -> int | None:
    tile: int | None = options.settings.get("tile")
    if tile and options.reduced_tile and options.reduced_tile > tile:
        raise ConfigError(f"-H {options.reduced_tile} must not exceed -h {tile}")
    fixed = options.automatic_tile is False and not options.typed("plugin")
    return options.reduced_tile or tile or (DEFAULT_TILE if fixed else None)


def _choose_backend(options: Options, settings: dict[str, Any]) -> None:
    config = Config(devices=settings["devices"], use_blas=False, plugin=settings.get("plugin"))
    if options.backend_number == CAL:
        gpu_c = int(bool(settings.setdefault("gpu_c", False)))
        is_cuda = any(device.backend == "cuda" for device in chosen_devices(config))
        name = "CUDA" if is_cuda else "OpenCL"
        options.remarks.append(f"-O 0 (CAL) runs on {name}, with GPU_C={gpu_c}")
    elif options.backend_number == OPENCL:
        settings["backend"] = "opencl"
    elif options.backend_number == CUDA:
        try:
            chosen_devices(replace(config, backend="cuda"))
            settings["backend"] = "cuda"
        except (ConfigError, DeviceError) as error:
            options.remarks.append(f"-O 2 (CUDA) runs on OpenCL: {error}")


def _share_work(options: Options, settings: dict[str, Any]) -> None:
    share = options.share
    if options.slow_cpu:
        later = options.targets_after("slow_cpu")
        share = share if "share" in later else 1.0
        implied = {"small_tiles": True, "dynamic": False}
        settings |= {name: value for name, value in implied.items() if name not in later}
    if share is not None and share != -1:
        settings["gpu_ratio"] = min(1.0, abs(share))
        if share < 0:  # the share may never fall, and stealing could lower it
            settings.setdefault("dynamic", False)


def _within_tile_cap(options: Options, workload: Workload, config: Config) -> Config:
    """Apply -l, which leaves the tile to the planner unless that would choose more than -h."""
    if not options.automatic_tile or config.tile is None:
        return config
    free = replace(config, tile=None)
    tiling = _trial_plan(workload, free).tiling
    return free if max(tiling.tile_rows, tiling.tile_columns) <= config.tile else config


def _within_share_cap(options: Options, workload: Workload, config: Config) -> Config:
    """Apply -jm. Even a lower share is held, since stealing and later calls could raise it."""
    if options.most_share is None or options.most_share == 1:
        return config
    share = config.gpu_ratio
    if share is None:
        share = device_share(_trial_plan(workload, config))
    return replace(config, gpu_ratio=min(share, options.most_share), dynamic=bool(config.dynamic))


def _on_both(workload: Workload, config: Config) -> Config:
    """Give a small product a tile for -c -g, since the library would leave it to BLAS alone."""
    if forces_planning(config) or _trial_plan(workload, config).devices:
        return config
    return replace(config, tile=round_up(max(workload.m, workload.n) // 4 + 1, 64))


def _trial_plan(workload: Workload, config: Config) -> Plan:
    w = workload
    with Engine(replace(config, preallocate=None)) as engine:
        return engine.plan(w.m, w.n, w.k, w.beta, w.trans_a, w.trans_b, w.pinned)


def _placement(options: Options, workers: Workers) -> Placement | None:
    """Place the threads. Old scripts name other machines' cores and devices, so skip those."""
    usable = topology.usable_cores(Placement(avoid_cores=options.avoid_cores))
    placed: dict[str, Any] = {}
    for target, cores in options.cores.items():
        stem = options.given[target].rstrip("0123456789")
        kept = {}
        for device, core in cores.items():
            if core is None:
                continue
            if device >= workers.count:
                options.remarks.append(f"{stem}{device} has no effect: there is no device {device}")
            elif core not in usable:
                options.remarks.append(f"{stem}{device} has no effect: core {core} is not usable")
            else:
                kept[device] = core
        placed[target] = tuple(map(kept.get, range(max(kept, default=-1) + 1)))
    if options.interleave and not topology.can_interleave():
        options.remarks.append("-p has no effect: this system does not interleave memory")
    placement = Placement(avoid_cores=options.avoid_cores, interleave=options.interleave, **placed)
    return None if placement == Placement() else placement
