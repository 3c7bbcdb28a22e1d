"""alpha * op(A) * op(B) + beta * C from host to host, on GPUs and CPUs."""

import importlib
import logging
import sys
from types import ModuleType

if sys.platform != "linux":  # before the imports that would fail with no word of why
    raise ImportError(f"caldgemm needs Linux (on Windows, WSL2), but this system is {sys.platform}")

from caldgemm.api import devices, dgemm, dsyrk, empty, kept, matmul, pinned, zgemm
from caldgemm.config import Config, Placement
from caldgemm.engine import Engine
from caldgemm.errors import (
    CaldgemmError,
    CaldgemmWarning,
    ConfigError,
    DeviceError,
    PartialResultError,
    PluginError,
)

__version__ = "0.3.0"

__all__ = [
    "CaldgemmError",
    "CaldgemmWarning",
    "Config",
    "ConfigError",
    "DeviceError",
    "Engine",
    "PartialResultError",
    "Placement",
    "PluginError",
    "devices",
    "dgemm",
    "dsyrk",
    "empty",
    "kept",
    "matmul",
    "pinned",
    "zgemm",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> ModuleType:
    """Load `linalg`, `plugins` and `tuning` at first use, with no import of their own."""
    if name not in ("linalg", "plugins", "tuning"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
