"""The workers that -c, -g, -O and the flags that name devices choose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from caldgemm.backends import selection
from caldgemm.backends.selection import (
    DEVICES_VARIABLE,
    chosen_devices,
    default_filter,
    filter_of,
    why_no_device,
)
from caldgemm.cli.bench import flags
from caldgemm.cli.bench.options import BLAS_ALONE, OPENCL, Options
from caldgemm.config import Config
from caldgemm.device_filter import parse_filter
from caldgemm.diagnostics.workload import Workload
from caldgemm.errors import DeviceError
from caldgemm.interfaces.device import Device

_NEED_A_DEVICE = ("devices", *flags.targets(flags.DEVICES, flags.TUNING, flags.SHARING))
_PICK_DEVICES = (
    *("platform", "cpus_count", "only_device", "device_order"),
    *("most_devices", "most_main_devices"),
)


@dataclass(frozen=True)
class Workers:
    devices: str | None
    use_blas: bool | None
    count: int = 0  # of devices


def choose_workers(options: Options, workload: Workload) -> Workers:
    if reason := _why_blas_alone(options, workload):
        return _blas_alone(options, reason)
    named, backend = options.settings.get("devices"), options.required_backend
    if options.auto and not options.typed(*_PICK_DEVICES):
        config = Config(devices=named, plugin=options.settings.get("plugin"), backend=backend)
        return Workers(named, None, len(chosen_devices(config)))

    # These flags count from the machine's devices, whatever the variable has left of them.
    by_number = options.only_device is not None or bool(options.device_order)
    explicit = named or options.platform is not None or options.cpus_count or by_number
    inherited = None if explicit else default_filter()
    if inherited is not None and not parse_filter(inherited):
        if not options.gpu and not options.typed("plugin"):
            return _fall_back(options, f"{DEVICES_VARIABLE} is none")
        inherited = None
    if not explicit and inherited is None and (reason := why_no_device(backend)):
        if options.typed("plugin"):
            raise DeviceError(f"{options.given['plugin']} needs an OpenCL device, but {reason}")
        return _fall_back(options, reason)

    by_default = Config(use_blas=False, backend=backend)
    candidates = chosen_devices(by_default) if inherited else _candidates(options)
    devices = _narrowed(options, candidates)
    on_cpu = all(device.type == "cpu" for device in devices)
    if on_cpu and not (named or inherited or options.cpus_count):
        place = "" if options.platform is None else f" on platform {options.platform}"
        options.remarks.insert(
            0, f"no usable GPU{place}, so running on the OpenCL CPU device {devices[0].name}"
        )
    use_blas = None if options.auto else bool(options.cpu)
    is_whole = devices == candidates and options.platform is None
    if is_whole and (named or inherited or not (explicit or on_cpu or default_filter())):
        return Workers(named, use_blas, len(devices))
    return Workers(filter_of(devices), use_blas, len(devices))


def _why_blas_alone(options: Options, workload: Workload) -> str | None:
    named = options.settings.get("devices")
    if named is not None and not parse_filter(named):
        del options.given["devices"]
        return "with --devices none"
    if options.backend_number == BLAS_ALONE:
        return "with -O 3"
    # CALDGEMM's tuning guide writes -c for both, on lines that plainly mean a GPU.
    implies_gpu = options.backend_number == OPENCL or options.typed("gpu_c", "plugin")
    if options.cpu and not (implies_gpu if options.gpu is None else options.gpu):
        return "on the CPU alone (-c without -g)"
    shortest = min(workload.m, workload.n, workload.k)
    if options.side_queue and shortest < options.side_threshold:
        options.remarks.insert(
            0, f"running on CPU BLAS, since a size is below -Or {options.side_threshold}"
        )
        return "on CPU BLAS"
    return None


def _blas_alone(options: Options, reason: str) -> Workers:
    options.disregard(reason, "stages", *_NEED_A_DEVICE)
    return Workers("none", use_blas=True)


def _fall_back(options: Options, reason: str) -> Workers:
    options.remarks.insert(0, f"running on CPU BLAS, since {reason}")
    return _blas_alone(options, "on CPU BLAS")


def _candidates(options: Options) -> list[Device]:
    """Return the devices that -y and -/ count in."""
    platform, backend = options.platform, options.required_backend
    if named := options.settings.get("devices"):
        options.disregard("with --devices", "cpus_count")
        found = selection.select(named, "--devices", backend)
        found = [device for device in found if platform in (None, device.platform_number)]
    elif platform is None and not options.cpus_count:
        found = selection.select_default(accept_cpu=True, backend=backend)
    else:
        text, origin = ("all", "-Fc") if platform is None else (f"{platform}:all", "-F")
        found = selection.select(text, origin, backend)
        if not options.cpus_count:
            found = [device for device in found if device.type != "cpu"] or found
    if not found:
        asked = " and ".join(options.typed("devices", "platform", "only_device", "device_order"))
        raise DeviceError(f"no device fits {asked}: {selection.inventory(backend)}")
    return found


def _narrowed(options: Options, candidates: Sequence[Device]) -> list[Device]:
    numbers = range(len(candidates))
    if options.only_device is not None:
        if options.only_device not in numbers:
            listed = "; ".join(f"{number}: {candidates[number].name}" for number in numbers)
            raise DeviceError(f"-y asks for device {options.only_device}, but there are: {listed}")
        options.disregard("with -y", "device_order")
        return [candidates[options.only_device]]
    if absent := [str(number) for number in options.device_order if number not in numbers]:
        options.remarks.append(f"-/ skips the devices that are not here: {', '.join(absent)}")
    order = dict.fromkeys(n for n in (*options.device_order, *numbers) if n in numbers)
    limits = [
        options.most_devices,
        None if options.side_queue else options.most_main_devices,
        None if options.threaded else 1,
    ]
    return [candidates[number] for number in order][: min(filter(None, limits), default=None)]
