"""A sweep's axes, parsed and printed, and the grid of points that they span."""

import difflib
import itertools
import math
import os
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from caldgemm.config import Config, Placement
from caldgemm.device_filter import parse_filter
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine.profiles import Profile
from caldgemm.errors import ConfigError
from caldgemm.system.memory import parse_bytes

AUTO = "auto"
_SIZE = "size"  # m, n and k together
_WORKLOAD_FIELDS = tuple(one.name for one in fields(Workload))
_CONFIG_FIELDS = tuple(one.name for one in fields(Config))
_PLACEMENT_FIELDS = tuple(f"placement.{one.name}" for one in fields(Placement))
FIELDS = (_SIZE, *_WORKLOAD_FIELDS, *_CONFIG_FIELDS, *_PLACEMENT_FIELDS)

_TEXT_FIELDS = ("devices", "plugin", "range_rounding", "backend")
_WORDS = {"true": True, "on": True, "false": False, "off": False}
_MOST_POINTS = 10_000


@dataclass(frozen=True)
class Point:
    """One product with one set of settings."""

    values: Mapping[str, Any]  # of the swept fields
    workload: Workload
    config: Config
    profile: Profile | None = None  # stands in for the stored one
    conflict: str = ""  # why the values, each valid alone, cannot be combined
    serial: int = field(default_factory=itertools.count().__next__, init=False)


def parse_axes(words: Sequence[str]) -> dict[str, list[Any]]:
    """Parse words such as `bbuffers=2,4,8`."""
    axes: dict[str, list[Any]] = {}
    for word in words:
        name, _, text = word.partition("=")
        name = name.strip().replace("-", "_")
        # In `gpu:0,1` the comma continues a list of indices.
        pieces = re.split(r",(?!\d+(?:[,;]|$))" if name == "devices" else ",", text)
        if not all(piece.strip() for piece in pieces):
            raise ConfigError(f"--sweep takes FIELD=V1,V2,..., not {word!r}")
        if name in axes:
            raise ConfigError(f"{name} is swept twice")
        axes[name] = [parse_value(name, piece.strip()) for piece in pieces]
    return axes


def parse_value(name: str, text: str) -> Any:
    """Parse one value. What is not understood stays text, for the field's own check to refuse."""
    if text == AUTO:
        return None
    if name in _TEXT_FIELDS:
        return text
    if name.endswith("_cores") and re.fullmatch(r"\d+(\+\d+)*", text):
        return tuple(map(int, text.split("+")))
    if pair := re.fullmatch(r"(\d+)x(\d+)", text):
        return int(pair[1]), int(pair[2])
    for kind in (int, float, parse_bytes):
        with suppress(ValueError, OverflowError):
            return kind(text)
    return _WORDS.get(text.lower(), text)


def checked_value(name: str, text: str) -> Any:
    """Parse a value from a sweep's file, and raise if its field would refuse it."""
    value = parse_value(name, text)
    if not name.startswith("placement"):  # whose objects do not come back from their text
        _checked_axis(name, [value])
    return value


def format_value(name: str, value: object) -> str:
    if value is None:
        return AUTO
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, tuple | list):
        return ("+" if name.endswith("_cores") else "x").join(map(str, value))
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    # An object's address would differ when the sweep resumes.
    return re.sub(r" at 0x[0-9a-f]+>", ">", str(value))


def label(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={format_value(name, value)}" for name, value in values.items())


def grid(workload: Workload, config: Config, axes: Mapping[str, Iterable[Any]]) -> list[Point]:
    """Return every combination, with the last axis changing fastest. Any bad value raises."""
    if not axes:
        raise ConfigError("a sweep needs at least one field to vary")
    if _SIZE in axes and axes.keys() & {"m", "n", "k"}:
        raise ConfigError("size sets m, n and k, so none of those can be swept with it")
    columns = [_checked_axis(name, values) for name, values in axes.items()]
    if (count := math.prod(map(len, columns))) > _MOST_POINTS:
        raise ConfigError(f"the grid has {count} points, and a sweep takes {_MOST_POINTS} at most")
    if "plugin" not in axes:
        _check_plugin_pickles(config.plugin)
    points = []
    for combination in itertools.product(*columns):
        values = dict(zip(axes, combination, strict=True))
        sized = _with_workload_values(workload, values)
        try:
            points.append(Point(values, sized, _with_config_values(config, values)))
        except ConfigError as error:
            points.append(Point(values, sized, config, conflict=str(error)))
    return points


def check_workload(workload: Workload) -> None:
    for name, value in vars(workload).items():
        if name in ("m", "n", "k"):
            is_integer = isinstance(value, Integral) and not isinstance(value, bool)
            is_valid, expected = is_integer and int(value) > 0, "a positive integer"
        elif name in ("alpha", "beta"):
            is_valid = isinstance(value, Real) and math.isfinite(value)
            is_valid, expected = is_valid and (name == "beta" or value != 0), "a finite number"
            expected += " other than 0" * (name == "alpha")
        else:
            is_valid, expected = value in (0, 1), "True or False"
        if not is_valid:
            raise ConfigError(f"{name} must be {expected}, not {value!r}")


def _checked_axis(name: str, given: Iterable[Any]) -> list[Any]:
    if name not in FIELDS:
        close = difflib.get_close_matches(name, FIELDS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the fields are {', '.join(FIELDS)}"
        raise ConfigError(f"cannot sweep {name!r}; {hint}")
    if isinstance(given, str) or not isinstance(given, Iterable) or not (values := list(given)):
        raise ConfigError(f"{name} needs a list of values to sweep, not {given!r}")
    texts = Counter(format_value(name, value) for value in values)
    if repeated := next((text for text, count in texts.items() if count > 1), None):
        raise ConfigError(f"{name} lists {repeated} twice")
    for value in values:
        _with_workload_values(Workload(), {name: value})
        _check_plugin_pickles(_with_config_values(Config(), {name: value}).plugin)
    return values


def _with_workload_values(workload: Workload, values: Mapping[str, Any]) -> Workload:
    changes = {name: value for name, value in values.items() if name in _WORKLOAD_FIELDS}
    if _SIZE in values:
        changes |= dict.fromkeys("mnk", values[_SIZE])
    changed = replace(workload, **changes)
    check_workload(changed)
    return changed


def _with_config_values(config: Config, values: Mapping[str, Any]) -> Config:
    changes = {name: value for name, value in values.items() if name in _CONFIG_FIELDS}
    parts = {name.split(".")[1]: v for name, v in values.items() if name in _PLACEMENT_FIELDS}
    if parts:
        parts = {name: getattr(Placement(), name) if v is None else v for name, v in parts.items()}
        whole = changes.get("placement", config.placement) or Placement()
        changes["placement"] = replace(whole, **parts)
    devices = changes.get("devices")
    if config.use_blas is False and isinstance(devices, str) and not parse_filter(devices):
        changes.setdefault("use_blas", None)  # this point asks for BLAS alone
    return replace(config, **changes)


def _check_plugin_pickles(plugin: object) -> None:
    """Raise unless the child process, which imports its class by name, can get the plugin."""
    cause = None
    if type(plugin).__module__ == "__main__" or getattr(plugin, "__module__", None) == "__main__":
        cause = "it is defined in the main script"
    try:
        pickle.dumps(plugin)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        cause = str(error)
    if cause:
        raise ConfigError(
            f"the plugin {plugin!r} cannot be sent to the sweep's process ({cause}); "
            "give the path of its file instead"
        )
