"""From the settings, and the filters in them, to devices."""

import logging
import os
from collections.abc import Sequence
from itertools import groupby

from caldgemm.backends import cuda
from caldgemm.backends.discovery import all_devices, may_have_gpu
from caldgemm.backends.loading import may_load_cuda
from caldgemm.config import BACKENDS, Config, needs_device, needs_opencl
from caldgemm.device_filter import Term, normalise, parse_filter
from caldgemm.errors import ConfigError, DeviceError
from caldgemm.interfaces.device import Device
from caldgemm.report import Backend
from caldgemm.system.lifecycle import RUNTIME

_log = logging.getLogger(__name__)

DEVICES_VARIABLE, BACKEND_VARIABLE = "CALDGEMM_DEVICES", "CALDGEMM_BACKEND"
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
    if RUNTIME.drivers_lost or RUNTIME.exiting:
        RUNTIME.warn_if_lost()
        return []
    backend = "opencl" if needs_opencl(config) else config.backend or default_backend()
    if backend == "cuda" and (config.backend or text is None):
        return _cuda_devices(text, origin, is_strict=config.backend is not None)
    is_demanded = text is not None or needs_device(config)
    try:
        has_devices = (is_demanded or may_have_gpu()) and bool(all_devices(backend))
    except DeviceError as error:
        if is_demanded:
            raise
        _log.warning("multiplying on CPU BLAS, since %s", error)
        return []
    if text is not None:
        return select(text, origin, backend)
    found = select_default(needs_device(config), backend) if has_devices else []
    if not found and needs_device(config):
        kind = "an OpenCL device" if backend else "a device"
        raise DeviceError(f"these settings need {kind}, but {inventory(backend)}")
    if not found:
        _log.info("multiplying on CPU BLAS, since there is no usable GPU")
    return found


def names_devices(config: Config) -> bool:
    """Tell whether a filter is in force, from the settings or the environment."""
    return config.devices is not None or bool(parse_filter(default_filter() or "none"))


def default_backend() -> Backend | None:
    """Return the environment's back end, if it names one."""
    word = os.environ.get(BACKEND_VARIABLE, "").strip().lower()
    if word not in ("", "auto", *BACKENDS):
        raise ConfigError(f"{BACKEND_VARIABLE} must be opencl, cuda or auto, not {word!r}")
    if word == "cuda":
        return "cuda" if may_load_cuda() else None  # a default gives way to CALDGEMM_DRIVERS
    return "opencl" if word == "opencl" else None


def why_no_cuda() -> str | None:
    """Return why CUDA reaches no card, or None if it does."""
    if reason := cuda.obstacle():
        return reason
    from caldgemm.backends.cuda import devices

    defects = [card.defect for card in devices.all_devices(all_devices("cuda"))]
    return next(iter(defects), "it finds no GPU") if all(defects) else None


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


def why_no_device(backend: Backend | None = None) -> str | None:
    """Return why no device can be used, not even a CPU, or None if one can."""
    try:
        all_devices(backend)
    except DeviceError as error:
        return str(error)
    return None if select_default(True, backend) else inventory(backend)


def select(text: str, origin: str = "devices", backend: Backend | None = None) -> list[Device]:
    """Return the devices that a filter names, in its order. Every term must find some."""
    chosen: list[Device] = []
    backend = backend or default_backend()
    for term in parse_filter(text):
        matches = _matches(term, backend)
        indices = term.indices or range(len(matches))
        if not matches or max(indices) >= len(matches):
            raise DeviceError(f"{origin} asks for {term.text!r}, but {inventory(backend)}")
        chosen += [matches[index] for index in indices]
    if backend == "cuda" and any(d.platform == "nvidia" and d.backend != "cuda" for d in chosen):
        reason = why_no_cuda() or "it does not reach the card"
        raise DeviceError(f"CUDA cannot be used, as {reason}")
    return list(dict.fromkeys(chosen))


def select_default(accept_cpu: bool, backend: Backend | None = None) -> list[Device]:
    """Return every GPU and accelerator; failing that, and if accepted, the CPU."""

    def of_type(name: str) -> list[Device]:
        return _matches(parse_filter(name)[0], backend or default_backend())

    return [*of_type("gpu"), *of_type("accelerator")] or (of_type("cpu") if accept_cpu else [])


def filter_for(device: Device) -> str | None:
    """Return a filter that names this device alone, if it is usable."""
    for platform in (device.platform, str(device.platform_number)):
        term = parse_filter(f"{platform}:{device.type}")[0]
        if device in (matches := _matches(term, device.backend)):
            return f"{term.text}:{matches.index(device)}"
    return None


def filter_of(devices: Sequence[Device]) -> str:
    """Return a filter that names these usable devices, in this order."""
    parts = [str(filter_for(device)).rpartition(":") for device in devices]
    runs = groupby(parts, key=lambda part: part[0])
    return ";".join(f"{term}:{','.join(index for _, _, index in run)}" for term, run in runs)


def why_skipped(device: Device) -> str | None:
    """Return why a filter of the device's type alone skips it, if it does."""
    if device.defect or device in _matches(parse_filter(device.type)[0], device.backend):
        return device.defect
    if device.is_simulator:
        return "it is a simulator, used only when named"
    return f"another runtime already offers this {device.type.upper()}"


def inventory(backend: Backend | None = None) -> str:
    """Describe the devices that there are, to end an error message."""
    devices = all_devices(backend)
    if not devices:
        return "there is no OpenCL device; `caldgemm devices` says what to install"
    usable = [f"{filter_for(device)} ({device.name})" for device in devices if not device.defect]
    unusable = [f"{d.name} is unusable, as {d.defect}" for d in devices if d.defect]
    found = "the usable devices are " + ", ".join(usable) if usable else "no device is usable"
    return "; ".join([found, *dict.fromkeys(unusable)])


def _cuda_devices(text: str | None, origin: str, is_strict: bool) -> list[Device]:
    """Select for CUDA. Only the variable, which is a default, leaves other makers' devices in."""
    if reason := why_no_cuda():
        raise DeviceError(f"CUDA cannot be used, as {reason}")
    if text is None:
        found = select_default(False, "cuda")
        return [device for device in found if device.backend == "cuda" or not is_strict]
    chosen = select(text, origin, "cuda")
    if others := [device.name for device in chosen if device.backend != "cuda"]:
        raise DeviceError(f"{origin} names {', '.join(others)}, which CUDA does not reach")
    return chosen


def _matches(term: Term, backend: Backend | None) -> list[Device]:
    candidates = [
        device
        for device in all_devices(backend)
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
