"""What the tuner found for one device and driver, stored for later calls."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from types import NoneType
from typing import TYPE_CHECKING, Any

from caldgemm.config import Config
from caldgemm.errors import CaldgemmWarning
from caldgemm.interfaces.device import Device
from caldgemm.system.cache import Record, UnreadableRecordError, stored_field

if TYPE_CHECKING:
    from caldgemm.families.base import Variant

FORMAT_VERSION = 1
TUNABLE_SETTINGS = (
    "tile",
    "k_tile",
    "gpu_c",
    "output",
    "simple_queuing",
    "copy_threads",
    "emulation",
)
_TILING = ("tile", "k_tile")


class ProfileWarning(CaldgemmWarning):
    """A stored profile cannot be used."""


@dataclass(frozen=True)
class Profile:
    """A device's tuned kernel and settings."""

    kernel: Variant | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # Config fields
    sizes: tuple[int, int, int] | None = None  # m, n and k that the settings were tuned at

    def applied_to(self, config: Config, sizes: tuple[int, int, int]) -> Config:
        """Fill what the user left unset, for products like the one that was tuned."""
        if not self.settings or self.sizes is None or config.plugin is not None:
            return config
        if not all(old / 2 <= new <= old * 2 for old, new in zip(self.sizes, sizes, strict=True)):
            return config
        unset = {name: v for name, v in self.settings.items() if getattr(config, name) is None}
        if config.tile or config.k_tile or config.device_memory:
            # The pair was tuned together, and with the whole device to fit into.
            unset = {name: value for name, value in unset.items() if name not in _TILING}
        return replace(config, **unset)


def profile_record(device: Device) -> Record:
    return Record("profiles", FORMAT_VERSION, device.key)


def stored_profile(device: Device) -> Profile | None:
    """Read the device's profile. Raise UnreadableRecordError if its file is damaged or newer."""
    return profile_record(device).read(parse_profile)


def load_profile(device: Device) -> Profile:
    try:
        return stored_profile(device) or Profile()
    except UnreadableRecordError as error:
        warnings.warn(f"{error}; running untuned", ProfileWarning, stacklevel=2)
        return Profile()


def save_profile(
    device: Device, profile: Profile, measured: Mapping[str, float] | None = None
) -> None:
    """Store a profile, but raise over a damaged or newer file. `measured` is only for readers."""
    stored_profile(device)
    content = {
        "kernel": describe_kernel(profile.kernel),
        "settings": dict(profile.settings),
        "sizes": profile.sizes,
        "measured": dict(measured or {}),
    }
    profile_record(device).write(content)


def describe_kernel(kernel: Variant | None) -> dict[str, Any] | None:
    return None if kernel is None else {"family": kernel.family, **asdict(kernel)}


def parse_profile(stored: dict[str, Any]) -> Profile:
    kernel = stored_field(stored, "kernel", dict, NoneType)
    settings = stored_field(stored, "settings", dict)
    if unknown := settings.keys() - set(TUNABLE_SETTINGS):
        raise ValueError(f"unknown settings {sorted(unknown)}")
    Config(**settings)  # checks the values
    sizes = stored_field(stored, "sizes", list, NoneType)
    if sizes is not None and [type(size) is int and size > 0 for size in sizes] != [True] * 3:
        raise ValueError(f"the sizes cannot be {sizes}")
    variant = None if kernel is None else _parse_kernel(kernel)
    return Profile(variant, settings, sizes and tuple(sizes))


def _parse_kernel(stored: dict[str, Any]) -> Variant:
    from caldgemm.families.defaults import FAMILIES

    if (family := stored_field(stored, "family", str)) not in FAMILIES:
        raise ValueError(
            f"the kernel's family must be one of {', '.join(FAMILIES)}, not {family!r}"
        )
    defaults = asdict(FAMILIES[family]())
    parameters = {name: value for name, value in stored.items() if name != "family"}
    for name, value in parameters.items():
        if name not in defaults:
            raise ValueError(f"the {family} kernel has no parameter {name!r}")
        # The value goes into the compiler's options, where other text could add code.
        is_plain = str(value).isalnum() and value != 0
        if type(value) is not type(defaults[name]) or not is_plain:
            raise ValueError(f"the kernel's {name} cannot be {value!r}")
    return FAMILIES[family](**parameters)
