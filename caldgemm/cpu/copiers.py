"""Copiers are threads that share large copies in host memory: in C if it compiles, or NumPy.

Memory bandwidth limits every product of unpinned arrays. copiers.c streams its stores, which
NumPy cannot, and shares out the work without the GIL. Both ways give the same bits.
"""

import ctypes
import functools
import mmap
import platform
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_bool, c_double, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caldgemm.arrays import Matrix, byte_span, ceil_div, cuts, merge, row_pitch
from caldgemm.errors import CaldgemmError, ThreadStartError
from caldgemm.system.c_compiler import CLibrary
from caldgemm.system.threads import ThreadPool

IS_SUPPORTED = platform.machine() == "x86_64"
LIBRARY = CLibrary(
    name="copying",
    sources=tuple(Path(__file__).parent.glob("*.[ch]")),
    options=("-pthread", "-ffp-contract=off"),  # NumPy rounds beta * c before it adds
)
# One thread gives NumPy this many elements at a time: 1 to 4 MiB.
_SMALLEST_JOB, _LARGEST_JOB = 1 << 17, 1 << 19
# NumPy copies rows that are shorter than its buffer before it adds them.
_UFUNC_BUFFER_ELEMENTS = 256


class Effort(ctypes.Structure):
    """An Effort is how long a merge took once begun, and its threads' times added up."""

    _fields_ = (("seconds", c_double), ("thread_seconds", c_double))


class Compiled(NamedTuple):
    library: ctypes.CDLL | None = None
    problem: str | None = None  # why there is none, if the user can do something about it


@functools.cache
def compiled() -> Compiled:
    """Load copiers.c as a library. The first call on a machine runs the compiler."""
    if not IS_SUPPORTED:
        return Compiled()
    try:
        library = ctypes.CDLL(str(LIBRARY.built()))
    except CaldgemmError as error:
        return Compiled(problem=f"unpinned arrays are copied more slowly, because {error}")
    window = c_void_p, c_size_t
    library.pool_merge.argtypes = c_void_p, *window, *window, c_size_t, c_size_t, c_double, c_bool
    library.pool_merge.restype = Effort
    library.pool_page_in.argtypes = c_void_p, c_size_t, c_size_t
    return Compiled(library)


class Copiers:
    """Copiers run merges for any calling thread. Their own threads start at first need."""

    def __init__(self, threads: int, cores: Collection[int] = ()) -> None:
        self.threads = threads
        on_start = partial(np.setbufsize, _UFUNC_BUFFER_ELEMENTS)
        self._numpy_pool = ThreadPool("caldgemm-copy", threads, cores, on_start)
        library = compiled().library if threads else None
        self._native = _NativeCopiers(library, threads, cores) if library else None

    def merge(self, target: Matrix, source: Matrix, beta: float, urgent: bool = False) -> Effort:
        """Set target = beta * target + source, for matrices of one shape that do not overlap."""
        # The C checks nothing, so a mistake here would corrupt memory.
        if target.shape != source.shape or not target.flags.writeable:
            raise ValueError(f"cannot merge {source.shape} into {target.shape}, or it is read-only")
        windows = target.ctypes.data, row_pitch(target), source.ctypes.data, row_pitch(source)
        try:
            if self._native is not None and all(windows):
                return self._native.merge(*windows, *target.shape, beta, urgent)
            share = min(max(target.size // self.threads, _SMALLEST_JOB), _LARGEST_JOB)
            return self._merge_by_numpy(target, source, beta, urgent, job_elements=share)
        except ThreadStartError:  # nothing is written yet
            return self._merge_by_numpy(target, source, beta, urgent, job_elements=target.size)

    @contextmanager
    def paging_in(self, array: Matrix) -> Iterator[None]:
        """Fault in a new array's pages, which is slow, whenever the copiers are idle."""
        if self._native is None:
            yield
            return
        low, high = byte_span(array)
        try:
            with suppress(ThreadStartError):
                self._native.page_in(low - low % mmap.PAGESIZE, high)
            yield
        finally:
            self._native.stop_paging()

    def close(self) -> None:
        if self._native is not None:
            self._native.close()
        self._numpy_pool.close()

    def _merge_by_numpy(
        self, target: Matrix, source: Matrix, beta: float, urgent: bool, job_elements: int
    ) -> Effort:
        spans: list[tuple[float, float]] = []

        def merge_rows(rows: slice) -> None:
            start = time.perf_counter()
            merge(target[rows], source[rows], beta)
            spans.append((start, time.perf_counter()))

        height, width = target.shape
        jobs = [partial(merge_rows, rows) for rows in cuts(height, ceil_div(job_elements, width))]
        if len(jobs) == 1:
            jobs[0]()
        else:
            self._numpy_pool.start(jobs, urgent).wait()
        starts, ends = zip(*spans, strict=True)
        return Effort(max(ends) - min(starts), sum(ends) - sum(starts))


class _NativeCopiers:
    """These copiers' threads stay inside copiers.c until they are closed."""

    def __init__(self, library: ctypes.CDLL, threads: int, cores: Collection[int]) -> None:
        self._library, self._pool = library, ThreadPool("caldgemm-copy", threads, cores)
        self._state = ctypes.create_string_buffer(c_size_t.in_dll(library, "pool_bytes").value)
        library.pool_init(self._state)
        self._starting, self._started = threading.Lock(), False

    def merge(self, *arguments: float | None) -> Effort:
        self._start()
        effort: Effort = self._library.pool_merge(self._state, *arguments)
        return effort

    def page_in(self, low: int, high: int) -> None:
        self._start()
        self._library.pool_page_in(self._state, low, high)

    def stop_paging(self) -> None:
        self._library.pool_page_in(self._state, 0, 0)

    def close(self) -> None:
        self._library.pool_close(self._state)
        self._pool.close()

    def _start(self) -> None:
        with self._starting:
            if not self._started:
                self._pool.start([partial(self._library.pool_serve, self._state)] * self._pool.size)
                self._started = True
