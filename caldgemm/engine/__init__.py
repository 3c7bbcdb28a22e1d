"""The engine runs one call: it chooses devices and a plan, and recovers from failures."""

from caldgemm.engine.engine import DgemmFuture, Engine

__all__ = ["DgemmFuture", "Engine"]
