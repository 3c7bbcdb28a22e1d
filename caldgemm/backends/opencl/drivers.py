"""Loading pyopencl and the drivers, also in containers and with a read-only $HOME."""

from __future__ import annotations

import atexit
import ctypes
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from caldgemm.backends.loading import CUDA_DRIVER, named_drivers, require_address_space
from caldgemm.backends.opencl import pocl_cache
from caldgemm.device_filter import normalise
from caldgemm.errors import ConfigError, DeviceError
from caldgemm.system.cache import temporary_folder
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.signals import keeping_handlers

if TYPE_CHECKING:
    import pyopencl as cl

NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
SYSTEM_VENDORS = Path("/etc/OpenCL/vendors")
DEVICE_FILES = Path("/dev")
_GPU_FILES = "nvidia[0-9]*", "nvgpu", "dri/renderD*", "dxg"
_CPU_RUNTIMES = "libpocl", "libintelocl", "liboclgrind"

pocl_defect: str | None = None  # known once the drivers have started


def import_pyopencl() -> None:
    # pyopencl's own caches raise when they are damaged or unwritable, and drivers keep theirs.
    with _environment({"PYOPENCL_NO_CACHE": "1"}):
        try:
            importlib.import_module("pyopencl")
        except ImportError as error:
            raise DeviceError(f"pyopencl cannot be imported: {error}") from error


def load_platforms() -> list[tuple[cl.Platform, list[cl.Device]]]:
    """Start the drivers. They read the environment now, and never again."""
    import pyopencl as cl

    require_address_space()
    RUNTIME.end_if_exiting()
    overrides = _chosen_drivers() | _usable_pocl_cache()
    # PoCL sets this one, which would take hwloc's plugins from the program's MPI.
    overrides["HWLOC_PLUGINS_PATH"] = _getenv("HWLOC_PLUGINS_PATH")
    RUNTIME.drivers_started = True
    found = []
    # The LLVM in a driver takes over most signals. pyopencl raises if there is no platform.
    with _environment(overrides), keeping_handlers(), suppress(cl.Error):
        # Unlike pyopencl, ctypes lets the program's threads run while the drivers start.
        with suppress(OSError, AttributeError):
            loader().clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint32()))
        for platform in cl.get_platforms():
            devices = []
            with suppress(cl.Error):  # pyopencl also raises if a platform has no device
                devices = list(platform.get_devices())
            found.append((platform, devices))
    return found


def loader() -> ctypes.CDLL:
    """Return the OpenCL library that pyopencl links to."""
    return ctypes.CDLL(sys.modules["pyopencl._cl"].__file__)


def has_only_cpu_runtimes() -> bool:
    """Tell, without loading any driver, that none of them can offer a GPU."""
    libraries = _named_libraries() if named_drivers() else list(installed_drivers().values())
    names = [Path(library).name for library in libraries]
    # PoCL can drive GPUs too, and some loaders read folders that we do not know.
    has_gpu = any(next(DEVICE_FILES.glob(pattern), None) for pattern in _GPU_FILES)
    return bool(names) and all(name.startswith(_CPU_RUNTIMES) for name in names) and not has_gpu


def installed_drivers() -> dict[str, str]:
    """Map each ICD file or entry that the loader would read to the library that it names."""
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    vendors = Path(chosen) if chosen else SYSTEM_VENDORS
    files = [vendors] if vendors.suffix == ".icd" else sorted(vendors.glob("*.icd"))
    files += sorted(Path(os.environ.get("PYOPENCL_HOME", ""), ".libs").glob("*.icd"))
    listed = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    drivers = {name: name for name in listed if name}
    for file in files:
        with suppress(OSError, ValueError):
            drivers[str(file)] = _library_in(file)
    return drivers


def nvidia_lacks_icd_file() -> bool:
    """Tell whether NVIDIA's driver is mounted without its ICD file, as in many containers."""
    if any("nvidia" in library for library in installed_drivers().values()):
        return False
    try:
        ctypes.CDLL(NVIDIA_LIBRARY)
    except OSError:
        return False
    return True


def _library_in(icd_file: Path) -> str:
    library = icd_file.read_text().strip()
    beside = icd_file.parent / library
    return str(beside) if beside.is_file() else library


def _chosen_drivers() -> dict[str, str | None]:
    """Return variables that show the loader only the drivers which CALDGEMM_DRIVERS names."""
    if not named_drivers():
        return {}
    libraries = _named_libraries()
    vendors = _folder_until_exit()
    for number, library in enumerate(dict.fromkeys(libraries)):
        (vendors / f"{number:02}.icd").write_text(library + "\n")
    return {"OCL_ICD_VENDORS": str(vendors), "OCL_ICD_FILENAMES": None, "PYOPENCL_HOME": None}


def _named_libraries() -> list[str]:
    return [library for name in named_drivers() for library in _libraries_named(name)]


def _libraries_named(name: str) -> list[str]:
    if normalise(name) == "none":
        return []
    if name.endswith(".icd") and Path(name).is_file():
        return [_library_in(Path(name))]
    installed = installed_drivers()
    matches = [
        library
        for entry, library in installed.items()
        if any(normalise(name) in normalise(Path(known).name) for known in (entry, library))
    ]
    if matches or normalise(name) == CUDA_DRIVER:
        return matches
    if Path(name).is_file() or (".so" in name and os.sep not in name):
        return [name]
    known = ", ".join(sorted({Path(entry).stem for entry in installed})) or "none"
    raise ConfigError(f"CALDGEMM_DRIVERS names {name!r}, but the installed drivers are: {known}")


def _usable_pocl_cache() -> dict[str, str | None]:
    """Return variables that move PoCL's cache to a temporary folder, if its own will not do."""
    global pocl_defect
    if (reason := pocl_cache.obstacle(pocl_cache.configured_folder())) is None:
        return {}
    folder = _folder_until_exit()
    if second_reason := pocl_cache.obstacle(folder):
        pocl_defect = f"it has no cache folder ({reason}; {second_reason}); set POCL_CACHE_DIR"
    return {"POCL_CACHE_DIR": str(folder)}


def _folder_until_exit() -> Path:
    folder, remove = temporary_folder()
    atexit.register(remove)
    return folder


def _getenv(name: str) -> str | None:
    """Read a variable as C code does. os.environ misses what C code sets."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return None if (value := getenv(name.encode())) is None else os.fsdecode(value)


@contextmanager
def _environment(overrides: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
                os.unsetenv(name)
            else:
                os.environ[name] = value

    before = {name: _getenv(name) for name in overrides}
    apply(overrides)
    try:
        yield
    finally:
        # The program's own threads may have set one meanwhile.
        apply({name: before[name] for name in before if os.environ.get(name) == overrides[name]})
