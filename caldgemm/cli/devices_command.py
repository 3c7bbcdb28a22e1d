"""`caldgemm devices`: which devices there are, which will be used, and what to install."""

import argparse
import os
from collections.abc import Iterator, Sequence

from caldgemm.backends import cuda
from caldgemm.backends.loading import DRIVERS_VARIABLE, named_drivers
from caldgemm.backends.selection import (
    BACKEND_VARIABLE,
    DEVICES_VARIABLE,
    GPU_MASKS,
    chosen_devices,
    filter_of,
    why_no_cuda,
)
from caldgemm.config import EMULATION_VARIABLE, Config
from caldgemm.engine.inventory import DeviceInfo, describe_devices
from caldgemm.errors import CaldgemmError

_VARIABLES = (
    *(DEVICES_VARIABLE, BACKEND_VARIABLE, DRIVERS_VARIABLE),
    *("CALDGEMM_CACHE_DIR", EMULATION_VARIABLE),
    *("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "OPENCL_VENDOR_PATH", "POCL_DEVICES"),
    *GPU_MASKS,
)
_GPU_RUNTIMES = """\
For a GPU, install its maker's OpenCL driver:
  NVIDIA  comes with the GPU driver; a container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility
  AMD     ROCm's rocm-opencl-runtime
  Intel   intel-opencl-icd"""
_CPU_RUNTIMES = """\
For OpenCL on the CPU, install PoCL: your system's package (pocl-opencl-icd on Debian and Ubuntu),
or `pip install 'caldgemm[pocl]'`, which also needs binutils and gcc."""


def main(arguments: Sequence[str]) -> int:
    argparse.ArgumentParser(
        prog="caldgemm devices",
        description="List the devices with their filters, and say why any is skipped.",
    ).parse_args(arguments)
    # The variables are printed and flushed first, in case a broken driver ends the process.
    in_force = variables_in_force()
    print("Variables in force:", *in_force or ["none"], sep="\n  " if in_force else " ", flush=True)
    if not (devices := describe_devices()):
        from caldgemm.backends import opencl  # noqa: F401  (raises if pyopencl cannot be imported)

    paragraphs = [*map(_entry, devices)] or ["There is no OpenCL device."]
    print("", *paragraphs, sep="\n", end="\n\n")
    try:
        chosen, status = f"The library's default: {_default_choice()}", 0
    except CaldgemmError as error:
        chosen, status = f"The library's default fails: {error}", 1
    print(chosen, *_advice(devices), sep="\n\n")
    return status


def variables_in_force() -> list[str]:
    return [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]


def _entry(device: DeviceInfo) -> str:
    facts = [
        f"FP64 {'yes' if device.fp64 else 'no'}",
        f"{device.memory_bytes / 2**30:.1f} GiB",
        *([f"kernel {device.kernel}"] if device.kernel else []),
    ]
    lines = [
        f"{device.filter or '(unusable ' + device.type + ')'}  {device.name}",
        f"{device.platform}, driver {device.driver}, back end {device.backend}",
        ", ".join(facts),
        *([f"skipped: {device.skipped}"] if device.skipped else []),
    ]
    return "\n    ".join(lines)


def _default_choice() -> str:
    devices = chosen_devices(Config())
    return f"{filter_of(devices)}, and CPU BLAS where that helps" if devices else "CPU BLAS alone"


def _advice(devices: Sequence[DeviceInfo]) -> Iterator[str]:
    has_nvidia = any("nvidia" in device.platform.lower() for device in devices)
    if cuda.driver_version() and (reason := why_no_cuda()):
        yield f"NVIDIA's driver is here, but CUDA cannot be used, as {reason}."
    if named_drivers():
        yield "CALDGEMM_DRIVERS hides every driver that it does not name."
    elif not has_nvidia and (remedy := _missing_icd_file()):
        yield remedy
        return
    usable_types = {device.type for device in devices if device.filter}
    if usable_types <= {"cpu"}:
        yield _GPU_RUNTIMES
    if not usable_types:
        yield _CPU_RUNTIMES


def _missing_icd_file() -> str | None:
    from caldgemm.backends.opencl import drivers

    if not drivers.nvidia_lacks_icd_file():
        return None
    return (
        "NVIDIA's OpenCL driver is here, but no ICD file announces it. Either of these helps:\n"
        f"  export CALDGEMM_DRIVERS={drivers.NVIDIA_LIBRARY}\n"
        f"  mkdir -p {drivers.SYSTEM_VENDORS} && "
        f"echo {drivers.NVIDIA_LIBRARY} > {drivers.SYSTEM_VENDORS}/nvidia.icd"
    )
