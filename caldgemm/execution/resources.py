"""A device gives these resources to one run."""

import threading
from dataclasses import dataclass

from caldgemm.arrays import Matrix
from caldgemm.cpu.copiers import Copiers
from caldgemm.execution.buffers import Kind
from caldgemm.execution.staging import Direction
from caldgemm.interfaces.device import Buffer, Link
from caldgemm.interfaces.emulation import AnyKernel
from caldgemm.system.threads import ThreadPool


@dataclass(frozen=True)
class RunResources:
    link: Link
    kernel: AnyKernel
    buffers: dict[Kind, list[Buffer]]
    up: Direction
    down: Direction
    staging: Matrix  # all their chunks
    copiers: Copiers
    retirer: ThreadPool
    finisher: ThreadPool
    in_use: threading.Lock  # its workspace's
