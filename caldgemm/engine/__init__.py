"""One call: the choice of devices and a plan, and recovery from failures."""

from caldgemm.engine.engine import Engine
from caldgemm.engine.submissions import DgemmFuture

__all__ = ["DgemmFuture", "Engine"]
