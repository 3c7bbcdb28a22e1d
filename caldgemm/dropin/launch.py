"""The environment variables that carry the shim and its settings to a program and its children."""

import ctypes
import json
import os
import sys
import sysconfig
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import caldgemm
from caldgemm.config import Config
from caldgemm.engine.adaptive_planner import FLOP_FLOOR
from caldgemm.system.c_compiler import CLibrary

SHIM = CLibrary(
    name="shim",
    sources=tuple(Path(__file__).with_name("shim").glob("*.[ch]")),
    options=("-O1", "-pthread", "-ldl", "-lm"),  # -O2 doubles the wait, and gains nothing
    preloaded=True,
)
# AddressSanitizer would refuse to start after a preload, though ours hides nothing from it, and its
# leak check can crash on the thread-local storage of libraries that load late.
_ASAN_OPTIONS = "verify_asan_link_order=0:intercept_tls_get_addr=0"
_BLAS_NAMES = "dgemm_", "cblas_dgemm", "dgemm_64_", "cblas_dgemm64_", "dgetrf_", "dgetrf_64_"
_SETTINGS = "devices", "use_blas", "emulation", "device_memory"
_STARTUP = Path(__file__).with_name("startup")


def preloading_environment(config: Config, min_size: int | None, stats: bool) -> dict[str, str]:
    """Return the environment for the program that this process is about to execute."""
    environment = _environment_as_given()
    preloads = environment.get("LD_PRELOAD", "").replace(":", " ").split()
    others = [path for path in preloads if not Path(path).name.startswith(SHIM.file_prefix)]
    # A sanitizer's runtime must stay first, but a BLAS before the shim would get every call.
    place = next((i for i, path in enumerate(others) if _is_blas(path)), len(others))
    shim = replace(SHIM, options=(*SHIM.options, "-DWITH_STATS")) if stats else SHIM
    settings = {
        "config": {name: getattr(config, name) for name in _SETTINGS},
        "package": caldgemm.__file__,
        "path": [str(Path(folder).absolute()) for folder in sys.path],
        "abi": sysconfig.get_config_var("SOABI"),
    }
    return environment | {
        "LD_PRELOAD": ":".join([*others[:place], str(shim.built()), *others[place:]]),
        "ASAN_OPTIONS": f"{_ASAN_OPTIONS}:{environment.get('ASAN_OPTIONS', '')}",
        "PYTHONPATH": _with_startup(environment.get("PYTHONPATH")),
        "CALDGEMM_RUN_MIN_SIZE": str(min_size or 0),
        "CALDGEMM_RUN_MIN_FLOPS": str(FLOP_FLOOR if min_size is None else 0),
        "CALDGEMM_RUN_STATS": str(os.getpid() if stats else 0),
        "CALDGEMM_RUN_BOOTSTRAP": str(Path(__file__).with_name("bootstrap.py")),
        "CALDGEMM_RUN_SETTINGS": json.dumps(settings),
        "CALDGEMM_RUN_LIBPYTHON": str(libpython()),
        "CALDGEMM_RUN_PYTHON": sys.executable,
        "CALDGEMM_RUN_PYTHON_HOME": f"{sys.base_prefix}:{sys.base_exec_prefix}",
    }


def libpython() -> Path:
    """Return where this Python's shared library is, or would be. Compiled programs need it."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so"
    folders = [Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")]
    folders.append(folders[0] / (sysconfig.get_config_var("MULTIARCH") or ""))
    candidates = [folder / file for folder in folders for file in (f"{name}.1.0", name)]
    return next((path for path in candidates if path.exists()), candidates[0])


def _with_startup(python_path: str | None) -> str:
    """Put our sitecustomize first, in place of that of any outer `caldgemm run`."""
    folders = python_path.split(os.pathsep) if python_path else []
    others = [folder for folder in folders if Path(folder).parts[-3:] != _STARTUP.parts[-3:]]
    return os.pathsep.join([str(_STARTUP), *others])


def _is_blas(preload: str) -> bool:
    """Tell whether a library that was preloaded into this process too is a BLAS or a LAPACK."""
    try:
        library = ctypes.CDLL(preload, os.RTLD_NOLOAD)
    except OSError:
        return False
    return any(hasattr(library, name) for name in _BLAS_NAMES)


def _environment_as_given() -> dict[str, str]:
    """Return the environment without the LC_CTYPE that Python sets for itself in the C locale."""
    environment = dict(os.environ)
    with suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        environment.pop("LC_CTYPE", None)
        for name, _, value in (entry.partition("=") for entry in entries):
            if name == "LC_CTYPE":
                environment[name] = value
    return environment
