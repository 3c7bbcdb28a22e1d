"""Selection turns the settings, and the filters in them, into devices."""

import logging
import os
from collections.abc import Sequence
from itertools import groupby

from caldgemm.backends.discovery import all_devices, may_have_gpu
from caldgemm.config import Config, needs_device
from caldgemm.device_filter import Term, normalise, parse_filter
from caldgemm.errors import ConfigError, DeviceError
from caldgemm.interfaces.device import Device
from caldgemm.system.lifecycle import RUNTIME

_log = logging.getLogger(__name__)

DEVICES_VARIABLE = "CALDGEMM_DEVICES"
# Drivers hide GPUs by these. Launchers and wrapper scripts use them to give each rank its own.
GPU_MASKS = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"


def chosen_devices(config: Config) -> list[Device]:
    """Return the devices that the settings name, else the environment's, else every GPU."""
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
    is_demanded = text is not None or needs_device(config)
    try:
        has_devices = (is_demanded or may_have_gpu()) and bool(all_devices())
    except DeviceError as error:
        if is_demanded:
            raise
        _log.warning("multiplying on CPU BLAS, since %s", error)
        return []
    if text is not None:
        return select(text, origin)
    found = select_default(accept_cpu=needs_device(config)) if has_devices else []
    if not found and needs_device(config):
        raise DeviceError(f"these settings need an OpenCL device, but {inventory()}")
    if not found:
        _log.info("multiplying on CPU BLAS, since there is no usable GPU")
    return found


def default_filter() -> str | None:
    """Return the environment's filter, if it has one."""
    text = os.environ.get(DEVICES_VARIABLE, "").strip()
    if not text:
        return None
    try:
        parse_filter(text)
    except ConfigError as error:
        raise ConfigError(f"{DEVICES_VARIABLE}: {error}") from None
    return text


def why_no_device() -> str | None:
    """Return why no OpenCL device can be used, not even a CPU, or None if one can."""
    try:
        all_devices()
    except DeviceError as error:
        return str(error)
    return None if select_default(accept_cpu=True) else inventory()


def select(text: str, origin: str = "devices") -> list[Device]:
    """Return the devices that a filter names, in its order. Every term must find some."""
    chosen: list[Device] = []
    for term in parse_filter(text):
        matches = _matches(term)
        indices = term.indices or range(len(matches))
        if not matches or max(indices) >= len(matches):
            raise DeviceError(f"{origin} asks for {term.text!r}, but {inventory()}")
        chosen += [matches[index] for index in indices]
    return list(dict.fromkeys(chosen))


def select_default(accept_cpu: bool) -> list[Device]:
    """Return every GPU and accelerator; failing that, and if accepted, the CPU."""
    found = [*_matches(parse_filter("gpu")[0]), *_matches(parse_filter("accelerator")[0])]
    return found or (_matches(parse_filter("cpu")[0]) if accept_cpu else [])


def filter_for(device: Device) -> str | None:
    """Return a filter that names this device alone, if it is usable."""
    for platform in (device.platform, str(device.platform_number)):
        term = parse_filter(f"{platform}:{device.type}")[0]
        if device in (matches := _matches(term)):
            return f"{term.text}:{matches.index(device)}"
    return None


def filter_of(devices: Sequence[Device]) -> str:
    """Return a filter that names these usable devices, in this order."""
    parts = [str(filter_for(device)).rpartition(":") for device in devices]
    runs = groupby(parts, key=lambda part: part[0])
    return ";".join(f"{term}:{','.join(index for _, _, index in run)}" for term, run in runs)


def why_skipped(device: Device) -> str | None:
    """Return why a filter of the device's type alone skips it, if it does."""
    if device.defect or device in _matches(parse_filter(device.type)[0]):
        return device.defect
    if device.is_simulator:
        return "it is a simulator, used only when named"
    return f"another runtime already offers this {device.type.upper()}"


def inventory() -> str:
    """Describe the devices that there are, to end an error message."""
    devices = all_devices()
    if not devices:
        return "there is no OpenCL device; `caldgemm devices` says what to install"
    usable = [f"{filter_for(device)} ({device.name})" for device in devices if not device.defect]
    unusable = [f"{d.name} is unusable, as {d.defect}" for d in devices if d.defect]
    found = "the usable devices are " + ", ".join(usable) if usable else "no device is usable"
    return "; ".join([found, *dict.fromkeys(unusable)])


def _matches(term: Term) -> list[Device]:
    candidates = [
        device
        for device in all_devices()
        if term.type in ("all", device.type) and _on_platform(device, term.platform)
    ]
    return [
        device
        for device in candidates
        if not _has_earlier_runtime(device, candidates) and not device.defect
    ]


def _on_platform(device: Device, platform: str | None) -> bool:
    if platform is None:
        return not device.is_simulator
    if platform.isdecimal():
        return device.platform_number == int(platform)
    return platform in device.platform or platform in normalise(device.platform_name)


def _has_earlier_runtime(device: Device, candidates: Sequence[Device]) -> bool:
    """Tell whether an earlier runtime offers this processor. Two would only compete for it."""
    return any(
        other.platform_number < device.platform_number
        and _is_same_processor(device, other)
        and not other.defect
        for other in candidates
    )


def _is_same_processor(one: Device, other: Device) -> bool:
    if one.type == "cpu" or other.type == "cpu":
        return one.type == other.type
    return one.bus_address is not None and one.bus_address == other.bus_address
