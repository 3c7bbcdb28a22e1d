"""Kernel plugins: the contract that a kernel meets, and the means to write one."""

from caldgemm.plugins.contract import Kernel, KernelFacts, Panel, Plugin, Product, RawPanel, Target

__all__ = ["Kernel", "KernelFacts", "Panel", "Plugin", "Product", "RawPanel", "Target"]
