"""The user's settings and their checks. None always means "choose for me"."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from caldgemm.device_filter import parse_filter
from caldgemm.errors import ConfigError
from caldgemm.interfaces.kernel import BuiltinPlugin, Plugin, RangeRounding, WorkGroup
from caldgemm.report import Backend

Balancing = Literal["count", "area", "speed"]
Output = Literal["device", "host"]

BALANCINGS = ("count", "area", "speed")
BACKENDS: tuple[Backend, ...] = ("opencl", "cuda")
MAX_THREADS = 4096
EMULATION_VARIABLE = "CALDGEMM_EMULATION"
EMULATION_WORDS = {"auto": None, "1": True, "on": True, "true": True}
EMULATION_WORDS |= {"0": False, "off": False, "false": False}


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The cores on which an engine's threads run, and where its host memory lies.

    The first three fields hold a core for each device, in the order of selection. None, or a
    sequence that ends early, leaves a device unplaced. The calling thread is never moved.

    Parameters
    ----------
    feed_cores : sequence of int or None, optional
        The core that enqueues the device's work.
    merge_cores : sequence of int or None, optional
        The first of the consecutive cores that stage and merge for it.
    allocation_cores : sequence of int or None, optional
        The core that first touches its staging memory.
    avoid_cores : sequence of int, optional
        Cores that the engine's threads keep off.
    interleave : bool, optional
        Whether to spread staging memory over the NUMA nodes.

    Raises
    ------
    ConfigError
        If a value is invalid.

    Examples
    --------
    >>> config = caldgemm.Config(placement=caldgemm.Placement(feed_cores=[0, 8]))
    >>> config.placement.feed_cores
    (0, 8)
    """

    feed_cores: tuple[int | None, ...] = ()
    merge_cores: tuple[int | None, ...] = ()
    allocation_cores: tuple[int | None, ...] = ()
    avoid_cores: tuple[int, ...] = ()
    interleave: bool = False

    def __post_init__(self) -> None:
        per_device = _each(lambda core: None if core is None else _count(core))
        checks = dict.fromkeys(("feed_cores", "merge_cores", "allocation_cores"), per_device)
        _normalise(self, checks | {"avoid_cores": _each(_count), "interleave": _switch})


@dataclass(frozen=True, kw_only=True)
class Config:
    """An engine's settings, which are checked at once and cannot be changed.

    Every field defaults to None, which lets caldgemm choose. An argument overrides the environment,
    which overrides a tuned profile. The engine cuts C into tiles, and A and B into panels. Its
    workers are the devices and CPU BLAS. The manual's page on scheduling explains the effects.

    Parameters
    ----------
    devices : str
        A filter such as "nvidia:gpu:0,2", "cpu" or "none". By default `CALDGEMM_DEVICES`, or else
        every GPU.
    backend : {"opencl", "cuda"}
        By default `CALDGEMM_BACKEND`, or else the faster one that reaches a card.
    emulation : bool
        Whether to emulate FP64 on INT8 units. By default `CALDGEMM_EMULATION`, or else where it is
        faster.
    use_blas : bool
        Whether CPU BLAS takes tiles. False without a GPU uses an OpenCL CPU device.
    gpu_ratio : float
        The devices' starting share of C, from 0 to 1.
    dynamic : bool
        Whether workers steal tiles.
    gpu_c : bool
        Whether the device applies beta. The host always does for triangles and complex results.
    tile, k_tile : int
        A tile's edge, and a panel's depth.
    bbuffers : int
        The most panels of B that a device keeps.
    preallocate : int
        N reserves buffers for N by N tiles when the engine starts.
    simple_queuing : bool
        Whether to enqueue ahead, rather than wait for each step.
    overlap : bool
        Whether transfers overlap kernels.
    output : {"device", "host"}
        The memory that kernels write to.
    small_tiles : bool
        Whether the devices get the remainders, or BLAS. None and 2 mean either.
    strips : bool
        Whether each device gets a strip of C.
    balancing : {"count", "area", "speed"}
        What sizes the strips. 0, 1 and 2 stand for these.
    plugin : str, path or caldgemm.plugins.Plugin
        A kernel plugin: its file, its entry point's name, or the object itself.
    plugin_transpose : bool
        Whether to use the plugin's transposition kernel.
    exclude_cpu_from_context : bool
        False adds CPU devices to the OpenCL context.
    device_memory : int
        The most bytes on each device. By default 85% of a discrete GPU, or 1 GiB on a CPU. On CUDA,
        it is never over 90% of what others leave.
    work_group : int or (int, int)
        The multiply kernel's local size, as a total or as (x, y).
    range_rounding : {"on", "force", "off"}
        Whether the packing kernels' range is rounded up to whole work-groups. "force" guards the
        edge even where that is needless.
    blas_threads, copy_threads : int
        The threads for BLAS, and for each device's copies.
    placement : Placement
        The cores for the engine's threads.

    Raises
    ------
    ConfigError
        If a value is invalid, or two contradict each other.

    Examples
    --------
    >>> config = caldgemm.Config(devices="cpu", use_blas=False, device_memory=64 << 20)
    >>> with caldgemm.Engine(config) as engine:
    ...     engine.plan(4096, 4096, 4096).peak_device_bytes <= 64 << 20
    True
    """

    devices: str | None = None
    use_blas: bool | None = None
    gpu_ratio: float | None = None
    dynamic: bool | None = None
    gpu_c: bool | None = None
    tile: int | None = None
    k_tile: int | None = None
    bbuffers: int | None = None
    preallocate: int | None = None
    simple_queuing: bool | None = None
    overlap: bool | None = None
    output: Output | None = None
    small_tiles: bool | None = None
    strips: bool | None = None
    balancing: Balancing | None = None
    plugin: str | os.PathLike[str] | Plugin | None = None
    plugin_transpose: bool | None = None
    exclude_cpu_from_context: bool | None = None
    device_memory: int | None = None
    work_group: WorkGroup | None = None
    range_rounding: RangeRounding | None = None
    blas_threads: int | None = None
    copy_threads: int | None = None
    placement: Placement | None = None
    emulation: bool | None = None
    backend: Backend | None = None

    def __post_init__(self) -> None:
        _normalise(self, _CHECKS)
        if self.devices is not None and not parse_filter(self.devices):
            if self.use_blas is False:
                raise ConfigError("devices='none' with use_blas=False leaves nothing to multiply")
            if self.plugin is not None:
                raise ConfigError("devices='none' leaves the plugin nothing to run on")
        if self.backend == "cuda" and needs_opencl(self):
            raise ConfigError("a plugin runs on OpenCL, so it cannot go with backend='cuda'")


def with_environment(config: Config) -> Config:
    """Fill in `emulation` from its variable, unless it is set."""
    word = os.environ.get(EMULATION_VARIABLE, "").strip().lower()
    if config.emulation is not None or not word:
        return config
    if word not in EMULATION_WORDS:
        choices = ", ".join(EMULATION_WORDS)
        raise ConfigError(f"{EMULATION_VARIABLE} must be one of {choices}, not {word!r}")
    return replace(config, emulation=EMULATION_WORDS[word])


def may_emulate(config: Config) -> bool:
    """Tell whether emulation is allowed. Unset, it gives way to settings that it would void."""
    if config.emulation is None:
        return config.plugin is None and config.work_group is None and not config.preallocate
    return config.emulation and config.plugin is None


def needs_opencl(config: Config) -> bool:
    """Tell whether there is an outside plugin, which expects pyopencl's objects."""
    return config.plugin is not None and not isinstance(config.plugin, BuiltinPlugin)


def needs_device(config: Config) -> bool:
    """Tell whether the settings rule out multiplying on BLAS alone."""
    return config.use_blas is False or config.plugin is not None


def forces_planning(config: Config) -> bool:
    """Tell whether even a small product must be tiled as the settings say."""
    is_tiled = config.gpu_ratio is not None or config.tile is not None
    return needs_device(config) or is_tiled or bool(config.emulation)


def is_repeatable(config: Config) -> bool:
    """Tell whether the user asked for the same bits from every run."""
    return config.dynamic is False and (config.gpu_ratio is not None or config.use_blas is False)


class _ExpectedError(Exception):
    """A failed check, with a description of the values that its field takes."""


_Check = Callable[[Any], object]


def _normalise(settings: Config | Placement, checks: Mapping[str, _Check]) -> None:
    for field in fields(settings):
        value = getattr(settings, field.name)
        if value is None and field.default is None:
            continue
        try:
            object.__setattr__(settings, field.name, checks[field.name](value))
        except _ExpectedError as expected:
            raise ConfigError(f"{field.name} must be {expected}, not {value!r}") from None


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _count(value: Any, least: int = 0) -> int:
    if not _is_integer(value) or value < least:
        raise _ExpectedError(f"an integer of at least {least}")
    return int(value)


def _positive(value: Any) -> int:
    return _count(value, least=1)


def _threads(value: Any) -> int:
    if not _is_integer(value) or not 1 <= value <= MAX_THREADS:
        raise _ExpectedError(f"an integer from 1 to {MAX_THREADS}")
    return int(value)


def _switch(value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise _ExpectedError("True or False")
    return bool(value)


def _share(value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise _ExpectedError("a number from 0 to 1")
    return float(value)


def _one_of(*choices: str) -> _Check:
    def check(value: Any) -> object:
        if not isinstance(value, str) or value not in choices:
            raise _ExpectedError("one of " + ", ".join(map(repr, choices)))
        return value

    return check


def _each(check: _Check) -> _Check:
    def check_all(values: Any) -> object:
        if not isinstance(values, Iterable) or isinstance(values, str | Mapping):
            raise _ExpectedError("a sequence of core numbers")
        try:
            return tuple(check(value) for value in values)
        except _ExpectedError:
            raise _ExpectedError("a sequence of core numbers") from None

    return check_all


def _instance(kind: type, description: str, value: Any) -> object:
    if not isinstance(value, kind):
        raise _ExpectedError(description)
    return value


def _small_tiles(value: Any) -> object:
    return None if _is_integer(value) and value == 2 else _switch(value)


def _balancing(value: Any) -> object:
    if _is_integer(value) and 0 <= value < len(BALANCINGS):
        return BALANCINGS[value]
    return _one_of(*BALANCINGS)(value)


def _plugin(value: Any) -> object:
    if value == "" or not (isinstance(value, str | os.PathLike) or hasattr(value, "build")):
        raise _ExpectedError("a path, an entry point's name or an object with a build method")
    return value


def _work_group(value: Any) -> object:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(sizes) not in (1, 2) or not all(_is_integer(size) and size > 0 for size in sizes):
        raise _ExpectedError("a positive number of work-items, or a pair (x, y)")
    return int(sizes[0]) if len(sizes) == 1 else tuple(map(int, sizes))


_CHECKS: dict[str, _Check] = {
    "devices": partial(_instance, str, "a filter such as 'gpu' or 'nvidia:gpu:0,2'"),
    "use_blas": _switch,
    "gpu_ratio": _share,
    "dynamic": _switch,
    "gpu_c": _switch,
    "tile": _positive,
    "k_tile": _positive,
    "bbuffers": _positive,
    "preallocate": _count,
    "simple_queuing": _switch,
    "overlap": _switch,
    "output": _one_of("device", "host"),
    "small_tiles": _small_tiles,
    "strips": _switch,
    "balancing": _balancing,
    "plugin": _plugin,
    "plugin_transpose": _switch,
    "exclude_cpu_from_context": _switch,
    "device_memory": _positive,
    "work_group": _work_group,
    "range_rounding": _one_of("on", "force", "off"),
    "blas_threads": _threads,
    "copy_threads": _threads,
    "placement": partial(_instance, Placement, "a caldgemm.Placement"),
    "emulation": _switch,
    "backend": _one_of(*BACKENDS),
}
