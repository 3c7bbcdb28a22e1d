"""A workspace is the memory of one run on one device, which later runs use again."""

import threading
from dataclasses import dataclass, field

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.execution.buffers import BufferPools
from caldgemm.execution.resources import RunResources
from caldgemm.execution.short_run import ShortRun
from caldgemm.planning.plan import DevicePlan


@dataclass(eq=False)
class Ready:
    """This is what a workspace holds for the last plan, so that it costs nothing to come again."""

    plan: DevicePlan
    timed: bool
    resources: RunResources
    short_run: ShortRun | None = None


@dataclass(eq=False)
class Workspace:
    pools: BufferPools = field(default_factory=BufferPools)
    staging: Matrix = field(default_factory=lambda: np.empty(0))
    ready: Ready | None = None
    # A run takes this on the feeder thread, and holds it until its last command has ended.
    in_use: threading.Lock = field(default_factory=threading.Lock)

    def vacate(self) -> None:
        """On the feeder thread, wait until no run has this memory, and forget the last plan."""
        with self.in_use:
            self.ready = None

    def free_buffers(self) -> None:
        self.vacate()
        self.pools.release()
