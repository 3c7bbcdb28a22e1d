"""From a filter to devices."""

from collections.abc import Sequence

from caldgemm.device_filter import Term, parse_filter, squeeze
from caldgemm.errors import DeviceError
from caldgemm.opencl.devices import Device, all_devices


def select(text: str, origin: str = "devices") -> list[Device]:
    """The devices that a filter names, in its order. Every term must find some."""
    chosen: list[Device] = []
    for term in parse_filter(text):
        matches = _matches(term)
        indices = term.indices or range(len(matches))
        if not matches or max(indices) >= len(matches):
            raise DeviceError(f"{origin} asks for {term.text!r}, but {inventory()}")
        chosen += [matches[index] for index in indices]
    return list(dict.fromkeys(chosen))


def select_default(accept_cpu: bool) -> list[Device]:
    """Every GPU and accelerator; failing that, and if accepted, the CPU."""
    found = [*_matches(parse_filter("gpu")[0]), *_matches(parse_filter("accelerator")[0])]
    return found or (_matches(parse_filter("cpu")[0]) if accept_cpu else [])


def filter_for(device: Device) -> str | None:
    """A filter that names this device alone, if it is usable."""
    for platform in (device.platform, str(device.platform_number)):
        term = parse_filter(f"{platform}:{device.type}")[0]
        if device in (matches := _matches(term)):
            return f"{term.text}:{matches.index(device)}"
    return None


def why_skipped(device: Device) -> str | None:
    """Why a filter of the device's type alone passes it over."""
    if device.defect or device in _matches(parse_filter(device.type)[0]):
        return device.defect
    if device.platform == "oclgrind":
        return "it is a simulator, used only when named"
    return "another runtime already offers this CPU"


def inventory() -> str:
    """What there is, to end an error message."""
    entries = [
        f"{device.name} is unusable: {device.defect}"
        if device.defect
        else f"{filter_for(device)} ({device.name})"
        for device in all_devices()
    ]
    if not entries:
        return "there is no OpenCL device; `caldgemm devices` says what to install"
    return "the devices are: " + "; ".join(entries)


def _matches(term: Term) -> list[Device]:
    candidates = [
        device
        for device in all_devices()
        if term.type in ("all", device.type) and _on_platform(device, term.platform)
    ]
    cpu_platform = _first_working_cpu_platform(candidates)
    return [
        device
        for device in candidates
        if (device.type != "cpu" or device.platform_number == cpu_platform) and not device.defect
    ]


def _on_platform(device: Device, platform: str | None) -> bool:
    if platform is None:
        return device.platform != "oclgrind"
    if platform.isdecimal():
        return device.platform_number == int(platform)
    return platform in device.platform or platform in squeeze(device.platform_name)


def _first_working_cpu_platform(devices: Sequence[Device]) -> int | None:
    """Two runtimes for one CPU would only fight over its cores."""
    working = (device for device in devices if device.type == "cpu" and not device.defect)
    return next((device.platform_number for device in working), None)
