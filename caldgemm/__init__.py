"""C = alpha * op(A) * op(B) + beta * C from host to host, on GPUs and CPUs at once."""

import logging

from caldgemm.api import devices, dgemm, empty, matmul, pinned
from caldgemm.config import Config, Placement
from caldgemm.engine.engine import Engine
from caldgemm.errors import (
    CaldgemmError,
    CaldgemmWarning,
    ConfigError,
    DeviceError,
    PartialResultError,
    PluginError,
)

__version__ = "0.1.0"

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
    "empty",
    "matmul",
    "pinned",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
