"""Every device, described for the user."""

import logging
from dataclasses import dataclass

from caldgemm.backends import selection
from caldgemm.backends.discovery import all_devices
from caldgemm.engine.profiles import load_profile
from caldgemm.errors import DeviceError
from caldgemm.interfaces.device import Device
from caldgemm.report import Backend
from caldgemm.system.lifecycle import RUNTIME

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """One device, as `caldgemm.devices` lists it."""

    name: str
    type: str  # gpu, cpu or accelerator
    platform: str
    driver: str
    filter: str | None  # names this device alone; None if it is unusable
    fp64: bool
    memory_bytes: int
    kernel: str | None  # the built-in kernel that it gets
    skipped: str | None  # why a filter of its type alone passes it over
    backend: Backend = "opencl"


def describe_devices() -> list[DeviceInfo]:
    if RUNTIME.drivers_lost:
        RUNTIME.warn_if_lost()
        return []
    try:
        devices = all_devices(selection.default_backend())
    except DeviceError as error:
        _log.warning("%s", error)
        return []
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
            backend=device.backend,
        )
        for device in devices
    ]


def _kernel_name(device: Device) -> str | None:
    from caldgemm.families.defaults import contenders

    if tuned := load_profile(device).kernel:
        return f"{tuned.facts.name}, tuned"
    return " or ".join(variant.facts.name for variant in contenders(device)) or None
