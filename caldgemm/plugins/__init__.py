"""The contract that a kernel plugin meets, and the means to write one; see docs/plugins.md."""

import importlib
from typing import TYPE_CHECKING

from caldgemm.interfaces.kernel import Kernel, KernelFacts, Panel, Plugin, Product, RawPanel, Target

if TYPE_CHECKING:
    from caldgemm.plugins.source import PlainPanels, SourcePlugin, build_program

__all__ = [
    "Kernel",
    "KernelFacts",
    "Panel",
    "PlainPanels",
    "Plugin",
    "Product",
    "RawPanel",
    "SourcePlugin",
    "Target",
    "build_program",
]


def __getattr__(name: str) -> object:
    """Load at first use the names that need pyopencl, which importing caldgemm must not load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("caldgemm.backends.opencl")
    return getattr(importlib.import_module("caldgemm.plugins.source"), name)
