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
    """A placement says where the engine's threads run and where its host memory lies.

    Its first three fields hold a core for each device, in the order of selection; None, or a tuple
    that ends early, leaves a device unplaced.
    """

    feed_cores: tuple[int | None, ...] = ()  # runs the thread that enqueues the device's work
    merge_cores: tuple[int | None, ...] = ()  # the first of the cores that stage and merge
    allocation_cores: tuple[int | None, ...] = ()  # touches the staging memory first
    avoid_cores: tuple[int, ...] = ()
    interleave: bool = False  # spread staging memory over the NUMA nodes

    def __post_init__(self) -> None:
        per_device = _each(lambda core: None if core is None else _count(core))
        checks = dict.fromkeys(("feed_cores", "merge_cores", "allocation_cores"), per_device)
        _normalise(self, checks | {"avoid_cores": _each(_count), "interleave": _switch})


@dataclass(frozen=True, kw_only=True)
class Config:
    """A Config holds an engine's settings; docs/library.md describes each."""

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
