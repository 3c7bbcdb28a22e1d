"""A wrapper that turns a plugin's faults into PluginErrors.

The engine answers a DeviceError by moving the work elsewhere, which would hide a broken plugin.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import TypeVar

import pyopencl as cl

from caldgemm.errors import CaldgemmError, ConfigError, OutOfDeviceMemoryError, PluginError
from caldgemm.interfaces.kernel import (
    Kernel,
    KernelFacts,
    Panel,
    Plugin,
    Product,
    RawPanel,
    Side,
    Target,
)
from caldgemm.plugins.launching import check_fixed_work_group

T = TypeVar("T")

_SHORTAGES = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_OPERATIONS = ("allocate_panel", "pack", "multiply")
_LARGEST_MULTIPLE = 1 << 16


class GuardedPlugin:
    def __init__(self, plugin: Plugin, label: str) -> None:
        self._plugin, self._label = plugin, label

    def build(self, target: Target) -> Kernel:
        who = f"the plugin {self._label}, on {target.device.name.strip()},"
        return _GuardedKernel(_call(who, "build", lambda: self._plugin.build(target)), who, target)


class _GuardedKernel:
    def __init__(self, kernel: Kernel, who: str, target: Target) -> None:
        self._kernel, self._who = kernel, who
        if missing := [name for name in _OPERATIONS if not callable(getattr(kernel, name, None))]:
            raise PluginError(f"{who} built {kernel!r}, which lacks {', '.join(missing)}")
        self.facts = _call(who, "facts", lambda: kernel.facts, KernelFacts)
        if fault := _fault_in(self.facts):
            raise PluginError(f"{who} declares facts that make no sense: {fault}")
        if self.facts.work_group is not None:
            check_fixed_work_group(self.facts.name, self.facts.work_group, target)
        if suggest := self.facts.suggest_tile:
            self.facts = replace(self.facts, suggest_tile=partial(_suggested_tile, who, suggest))

    def allocate_panel(self, side: Side, extent: int, depth: int) -> cl.Buffer | cl.Image:
        allocate = partial(self._kernel.allocate_panel, side, extent, depth)
        return _call(self._who, "allocate_panel", allocate, cl.Buffer, cl.Image)

    def pack(
        self,
        queue: cl.CommandQueue,
        side: Side,
        raw: RawPanel,
        panel: Panel,
        wait_for: Sequence[cl.Event],
    ) -> cl.Event:
        pack = partial(self._kernel.pack, queue, side, raw, panel, wait_for)
        return _call(self._who, "pack", pack, cl.Event)

    def multiply(
        self, queue: cl.CommandQueue, product: Product, wait_for: Sequence[cl.Event]
    ) -> cl.Event:
        multiply = partial(self._kernel.multiply, queue, product, wait_for)
        return _call(self._who, "multiply", multiply, cl.Event)


def _fault_in(facts: KernelFacts) -> str | None:
    if not isinstance(facts.name, str) or not facts.name:
        return f"name is {facts.name!r}, and must be some text"
    for field in fields(facts):
        value = getattr(facts, field.name)
        if field.name in ("name", "work_group", "suggest_tile") or value is field.default:
            continue
        if not _is_count(value):
            return f"{field.name} is {value!r}, and must be a positive int"
        if field.name.endswith("_multiple") and value > _LARGEST_MULTIPLE:
            return f"{field.name} is {value}, and must be at most {_LARGEST_MULTIPLE}"
    if facts.work_group is not None and not is_pair_of_counts(facts.work_group):
        return f"work_group is {facts.work_group!r}, and must be a tuple of two positive ints"
    if facts.suggest_tile is not None and not callable(facts.suggest_tile):
        return f"suggest_tile is {facts.suggest_tile!r}, and must be a function"
    if facts.max_tile and facts.max_tile < max(facts.row_multiple, facts.column_multiple):
        return f"max_tile is {facts.max_tile}, less than row_multiple or column_multiple"
    if facts.max_depth and facts.max_depth < facts.depth_multiple:
        return f"max_depth is {facts.max_depth}, less than depth_multiple"
    return None


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def is_pair_of_counts(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(map(_is_count, value))


def _suggested_tile(who: str, suggest: Callable[..., int | None], *sizes: int) -> int | None:
    tile = _call(who, "suggest_tile", partial(suggest, *sizes))
    if tile is not None and not _is_count(tile):
        raise PluginError(f"{who} gave {tile!r} from suggest_tile, not a positive int or None")
    return tile


def _call(who: str, step: str, function: Callable[[], T], *expected: type) -> T:
    try:
        result = function()
    except (PluginError, ConfigError, OutOfDeviceMemoryError):
        raise
    except (Exception, SystemExit) as error:
        if _is_shortage(error, allocating=step == "allocate_panel"):
            raise
        cause = error if isinstance(error, CaldgemmError) else f"{type(error).__name__}: {error}"
        raise PluginError(f"{who} failed in {step}: {cause}") from error
    if expected and not isinstance(result, expected):
        names = " or ".join(kind.__name__ for kind in expected)
        raise PluginError(f"{who} gave {result!r} from {step}, which must give {names}")
    return result


def _is_shortage(error: BaseException, allocating: bool) -> bool:
    # An error that Python code raised has no code. At a launch, OUT_OF_RESOURCES means too many
    # registers or a wild write, which a smaller budget would not cure.
    code = getattr(error, "code", None) if isinstance(error, cl.Error) else None
    return code in _SHORTAGES or (allocating and code == cl.status_code.OUT_OF_RESOURCES)
