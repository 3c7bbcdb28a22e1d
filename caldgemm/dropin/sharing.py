"""The devices' memory, divided among the processes that are offloading to them.

Workers come and go with no launcher to count them. So each takes a seat in a file that they share:
its lock on the seat ends with the process, and the seat says until when it wants its part.
"""

import fcntl
import hashlib
import itertools
import math
import os
import platform
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from caldgemm.backends.selection import DEVICES_VARIABLE, GPU_MASKS, chosen_devices
from caldgemm.config import Config
from caldgemm.engine import Engine
from caldgemm.engine.engine import ImplicitEngine
from caldgemm.engine.node_share import launcher_rank, share_of_node
from caldgemm.execution.device_state import memory_budget
from caldgemm.system.cache import cache_folder, make_folder

# Slurm gives each job cards of its own, and numbers them from 0.
_CHOOSING_DEVICES = DEVICES_VARIABLE, *GPU_MASKS, "SLURM_JOB_ID"
_SEAT = struct.Struct("d")
# Longer than an idle engine keeps its memory, and than most pauses between a worker's calls.
_LINGERING_SECONDS = 10.0


class SharedDevices:
    """An engine for each call, with an equal part of the memory unless `device_memory` is set."""

    def __init__(self, config: Config) -> None:
        rank, ranks = launcher_rank() or (0, 1)
        self._seat: _Seat | None = None
        # Before the drivers start, so that workers which begin together see each other in time.
        if ranks == 1 and config.device_memory is None:
            with suppress(OSError):  # without a cache folder, the process takes what it finds free
                self._seat = _Seat(config.devices)
        self.config = share_of_node(config, rank, ranks)
        self._engine, self._sharers = ImplicitEngine(self.config), 1

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        if self._seat is None:
            yield self._engine
            return
        self._seat.stay(math.inf)
        try:
            if (sharers := 1 + self._seat.others()) != self._sharers:
                self._engine.close()
                self._engine, self._sharers = ImplicitEngine(self._part(sharers)), sharers
            yield self._engine
        finally:
            self._seat.stay(_LINGERING_SECONDS)

    def _part(self, sharers: int) -> Config:
        config = self.config
        if sharers == 1:
            return config
        whole = max(memory_budget(device, config) for device in chosen_devices(config))
        return replace(config, device_memory=whole // sharers)


class _Seat:
    def __init__(self, devices: str | None) -> None:
        make_folder(folder := cache_folder() / "sharing")
        view = platform.node(), devices, *map(os.getenv, _CHOOSING_DEVICES)
        name = hashlib.sha256(repr(view).encode()).hexdigest()[:16]
        self._file = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        self._offset = next(filter(self._take, itertools.count(0, _SEAT.size)))
        self.stay(_LINGERING_SECONDS)

    def stay(self, seconds: float) -> None:
        with suppress(OSError):  # a full disk must not fail a call that is done
            os.pwrite(self._file, _SEAT.pack(time.monotonic() + seconds), self._offset)

    def others(self) -> int:
        """Count the other processes that live, and that want their part now."""
        size, now = os.fstat(self._file).st_size, time.monotonic()
        seats = enumerate(_SEAT.iter_unpack(os.pread(self._file, size, 0)))
        return sum(until > now and self._is_anothers(i * _SEAT.size) for i, (until,) in seats)

    def _take(self, offset: int) -> bool:
        with suppress(BlockingIOError):
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, _SEAT.size, offset)
            return True
        return False

    def _is_anothers(self, offset: int) -> bool:
        os.lseek(self._file, offset, os.SEEK_SET)
        with suppress(BlockingIOError, PermissionError):
            os.lockf(self._file, os.F_TEST, _SEAT.size)
            return False
        return True
