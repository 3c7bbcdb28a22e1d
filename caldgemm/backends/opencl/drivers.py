"""This module loads pyopencl and the drivers, also in containers and with a read-only $HOME."""

from __future__ import annotations

import atexit
import ctypes
import importlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from caldgemm.device_filter import normalise
from caldgemm.errors import ConfigError, DeviceError
from caldgemm.system.cache import temporary_folder, user_cache_home
from caldgemm.system.lifecycle import RUNTIME

if TYPE_CHECKING:
    import pyopencl as cl

NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
SYSTEM_VENDORS = Path("/etc/OpenCL/vendors")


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

    overrides = _chosen_drivers() | _writable_pocl_cache()
    RUNTIME.opencl_started = True
    found = []
    with _environment(overrides), suppress(cl.Error):  # pyopencl raises if there is no platform
        for platform in cl.get_platforms():
            devices = []
            with suppress(cl.Error):  # pyopencl also raises if a platform has no device
                devices = list(platform.get_devices())
            found.append((platform, devices))
    return found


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


def named_drivers() -> list[str]:
    """Return the entries of CALDGEMM_DRIVERS. With none, every driver loads."""
    text = os.environ.get("CALDGEMM_DRIVERS", "")
    return [name.strip() for name in text.replace(";", ",").split(",") if name.strip()]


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
    if not (names := named_drivers()):
        return {}
    libraries = [library for name in names for library in _libraries_named(name)]
    vendors = _folder_until_exit()
    for number, library in enumerate(dict.fromkeys(libraries)):
        (vendors / f"{number:02}.icd").write_text(library + "\n")
    return {"OCL_ICD_VENDORS": str(vendors), "OCL_ICD_FILENAMES": None, "PYOPENCL_HOME": None}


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
    if matches:
        return matches
    if Path(name).is_file() or (".so" in name and os.sep not in name):
        return [name]
    known = ", ".join(sorted({Path(entry).stem for entry in installed})) or "none"
    raise ConfigError(f"CALDGEMM_DRIVERS names {name!r}, but the installed drivers are: {known}")


def _writable_pocl_cache() -> dict[str, str | None]:
    """Return variables that give PoCL a writable cache, without which it lists no device."""
    folder = Path(os.environ.get("POCL_CACHE_DIR") or user_cache_home() / "pocl")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return {"POCL_CACHE_DIR": str(_folder_until_exit())}
    return {}


def _folder_until_exit() -> Path:
    folder, remove = temporary_folder()
    atexit.register(remove)
    return folder


@contextmanager
def _environment(overrides: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in overrides}
    apply(overrides)
    try:
        yield
    finally:
        apply(before)
