"""Notes on the user's settings that a plan makes no use of.

Limits on memory and threads are not among them, since a plan that needs less still keeps to them.
"""

from collections.abc import Iterator

from caldgemm.config import Config, Placement
from caldgemm.planning.plan import Plan

_FOR_DEVICES = (
    *("gpu_c", "k_tile", "bbuffers", "simple_queuing", "overlap", "output", "small_tiles"),
    *("strips", "balancing", "exclude_cpu_from_context", "work_group", "range_rounding"),
)
_FOR_STREAMING = (
    *("gpu_c", "bbuffers", "simple_queuing", "output", "small_tiles", "strips", "balancing"),
)
# Zero or False asks for nothing that BLAS alone lacks.
_FOR_DEVICES_IF_ON = ("gpu_ratio", "dynamic", "preallocate", "plugin_transpose", "emulation")
_CORES_FOR_DEVICES = ("feed_cores", "merge_cores", "allocation_cores")
_UNPLACED = Placement()


def notes_on_blas(config: Config) -> tuple[str, ...]:
    names = [name for name in _FOR_DEVICES if getattr(config, name) is not None]
    names += [name for name in _FOR_DEVICES_IF_ON if getattr(config, name)]
    names += [name for name in _CORES_FOR_DEVICES if _places(config, name)]
    return tuple(f"{name} has no effect on BLAS alone" for name in names)


def notes_on_resident(config: Config) -> tuple[str, ...]:
    names = [name for name in _FOR_STREAMING if getattr(config, name) is not None]
    names += [name for name in ("use_blas", "dynamic", "preallocate") if getattr(config, name)]
    names += ["gpu_ratio"] * (config.gpu_ratio not in (None, 1))
    return tuple(f"{name} has no effect on matrices that stay on a device" for name in names)


def notes_on(plan: Plan, config: Config) -> tuple[str, ...]:
    if not plan.devices:
        return notes_on_blas(config) if plan.shape.flops else ()
    return tuple(f"{name} has no effect {reason}" for name, reason in _unused(plan, config))


def _unused(plan: Plan, config: Config) -> Iterator[tuple[str, str]]:
    devices = plan.devices
    if len(devices) == len(plan.workers):
        if config.gpu_ratio not in (None, 1):
            yield "gpu_ratio", "without BLAS"
        if config.small_tiles is False:
            yield "small_tiles", "without BLAS"
    if config.dynamic and len(plan.workers) == 1:
        yield "dynamic", "with one worker"
    if len(devices) == 1:
        for name in ("strips", "balancing"):
            if getattr(config, name) is not None:
                yield name, "with one device"
    elif config.balancing and config.strips is False:
        yield "balancing", "without strips"
    if config.gpu_c and plan.shape.needs_host_merge:
        yield "gpu_c", "on how a triangle or a complex result is merged"
    if config.emulation and config.plugin is not None:
        yield "emulation", "with a plugin"
    if config.plugin_transpose and config.plugin is None:
        yield "plugin_transpose", "without a plugin"
    if _places(config, "allocation_cores") and not any(one.staging_chunks for one in devices):
        yield "allocation_cores", "where nothing is staged"


def _places(config: Config, name: str) -> bool:
    return any(core is not None for core in getattr(config.placement or _UNPLACED, name))
