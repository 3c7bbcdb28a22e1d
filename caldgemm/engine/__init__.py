"""The engine runs one call: it chooses devices and a plan, and recovers from failures."""

from caldgemm.engine.engine import Engine
from caldgemm.engine.submissions import DgemmFuture

__all__ = ["DgemmFuture", "Engine"]
