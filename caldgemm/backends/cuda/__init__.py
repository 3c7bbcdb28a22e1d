"""The CUDA back end. Its modules import NVIDIA's bindings, so ask `obstacle` first."""

import ctypes
import functools

from caldgemm.backends.loading import DRIVERS_VARIABLE, may_load_cuda, require_address_space
from caldgemm.errors import DeviceError
from caldgemm.system.lifecycle import RUNTIME

DRIVER_LIBRARY = "libcuda.so.1"
_EXTRAS = 12, 13  # the major versions of CUDA that have one
_CAPABILITY_AND_UNITS = 75, 76, 16  # of CUdevice_attribute
_FAST_NVRTC = 12, 9  # an older one serialises wgmma


def driver_version() -> tuple[int, int] | None:
    """Return the newest CUDA that NVIDIA's driver runs, if there is a driver that we may load."""
    try:
        require_address_space()
    except DeviceError:
        return None
    return _installed_version() if may_load_cuda() else None


def size_of_card(card: int) -> tuple[tuple[int, int], int] | None:
    """Return the capability and compute units, at once, if some library has started the driver."""
    if not driver_version():
        return None
    major, minor, units = values = [ctypes.c_int() for _ in _CAPABILITY_AND_UNITS]
    read = ctypes.CDLL(DRIVER_LIBRARY).cuDeviceGetAttribute
    for value, attribute in zip(values, _CAPABILITY_AND_UNITS, strict=True):
        if read(ctypes.byref(value), attribute, card):
            return None
    return (major.value, minor.value), units.value


def obstacle() -> str | None:
    """Start CUDA, or return why it does not start and what to install."""
    if not may_load_cuda():
        return f"{DRIVERS_VARIABLE} does not name it"
    with RUNTIME.lock:
        return _start()


def is_faster() -> bool:
    """Tell whether CUDA should get a card that OpenCL reaches too. See benchmarks/backends.py."""
    if obstacle():
        return False
    from cuda.bindings import nvrtc

    return tuple(nvrtc.nvrtcVersion()[1:]) >= _FAST_NVRTC


@functools.cache
def _installed_version() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


@functools.cache
def _start() -> str | None:
    try:
        require_address_space()
    except DeviceError as error:
        return str(error)
    if (version := _installed_version()) is None:
        extras = " or ".join(f"caldgemm[cuda{major}]" for major in _EXTRAS)
        return f"there is no {DRIVER_LIBRARY}; install NVIDIA's driver, and {extras}"
    if (major := version[0]) < _EXTRAS[0]:
        return f"NVIDIA's driver runs CUDA {major}; install one for CUDA {_EXTRAS[0]} or later"
    advice = f"run `pip install 'caldgemm[cuda{min(major, _EXTRAS[-1])}]'`"
    RUNTIME.end_if_exiting()
    try:
        from cuda.bindings import driver, nvrtc

        compiler_major = nvrtc.nvrtcVersion()[1]
    except (ImportError, RuntimeError, OSError) as error:
        return f"its packages are missing ({str(error).splitlines()[0]}); {advice}"
    if compiler_major > major:
        problem = f"NVRTC {compiler_major} is newer than the driver's CUDA {major}"
        return f"{problem}; uninstall nvidia-cuda-nvrtc, and {advice}"
    RUNTIME.end_if_exiting()
    RUNTIME.drivers_started = True
    (status,) = driver.cuInit(0)
    return f"its driver does not start ({status.name})" if status else None
