"""Which devices a Config means. This is the gate in front of OpenCL: nothing starts before it."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from caldgemm.config import Config, needs_device
from caldgemm.device_filter import parse_filter
from caldgemm.errors import ConfigError, DeviceError
from caldgemm.system.lifecycle import RUNTIME

if TYPE_CHECKING:
    from caldgemm.backends.opencl.devices import Device

_log = logging.getLogger(__name__)

DEVICES_VARIABLE = "CALDGEMM_DEVICES"


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """One OpenCL device, as `caldgemm.devices` lists it."""

    name: str
    type: str  # gpu, cpu or accelerator
    platform: str
    driver: str
    filter: str | None  # names this device alone; None if it is unusable
    fp64: bool
    memory_bytes: int
    kernel: str | None  # the built-in kernel that it gets
    skipped: str | None  # why a filter of its type alone passes it over


def chosen_devices(config: Config) -> list[Device]:
    """The argument's, else the environment's, else every GPU."""
    text, origin = config.devices, "devices"
    if text is None:
        text, origin = default_filter(), DEVICES_VARIABLE
    if text is not None and not parse_filter(text):
        # The variable is only a default, so it gives way to settings that demand a device.
        if not needs_device(config):
            return []
        text = None
    if RUNTIME.opencl_lost or RUNTIME.exiting:
        RUNTIME.warn_if_lost()
        return []
    try:
        from caldgemm.backends import selection
    except DeviceError as error:
        if text is not None or needs_device(config):
            raise
        _log.warning("multiplying on CPU BLAS, since %s", error)
        return []
    if text is not None:
        return selection.select(text, origin)
    found = selection.select_default(accept_cpu=needs_device(config))
    if not found and needs_device(config):
        raise DeviceError(f"these settings need an OpenCL device, but {selection.inventory()}")
    if not found:
        _log.info("multiplying on CPU BLAS, since there is no usable GPU")
    return found


def default_filter() -> str | None:
    """The environment's filter, if it has one."""
    text = os.environ.get(DEVICES_VARIABLE, "").strip()
    if not text:
        return None
    try:
        parse_filter(text)
    except ConfigError as error:
        raise ConfigError(f"{DEVICES_VARIABLE}: {error}") from None
    return text


def why_no_device() -> str | None:
    """None if some OpenCL device can be used, if only a CPU."""
    try:
        from caldgemm.backends import selection
    except DeviceError as error:
        return str(error)
    return None if selection.select_default(accept_cpu=True) else selection.inventory()


def describe_devices() -> list[DeviceInfo]:
    if RUNTIME.opencl_lost:
        RUNTIME.warn_if_lost()
        return []
    try:
        from caldgemm.backends import selection
    except DeviceError as error:
        _log.warning("%s", error)
        return []
    from caldgemm.backends.opencl.devices import all_devices

    return [
        DeviceInfo(
            name=device.name,
            type=device.type,
            platform=device.platform_name,
            driver=device.driver,
            filter=selection.filter_for(device),
            fp64=device.has_fp64,
            memory_bytes=device.memory_bytes,
            kernel=None if device.defect else _kernel_name(device),
            skipped=selection.why_skipped(device),
        )
        for device in all_devices()
    ]


def _kernel_name(device: Device) -> str | None:
    from caldgemm.engine.profiles import load_profile
    from caldgemm.families.defaults import default_variants

    if tuned := load_profile(device).kernel:
        return f"{tuned.facts.name}, tuned"
    return next((variant.facts.name for variant in default_variants(device.handle)), None)
