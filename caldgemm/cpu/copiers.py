"""Threads that share large copies in host memory: in C if it compiles, or else NumPy.

Memory bandwidth limits every product of unpinned arrays. copiers.c streams its stores, which
NumPy cannot, and shares out the work without the GIL. Both ways give the same bits.
Pinning the arrays for each call is no alternative, since it holds up the driver's other commands.
"""

import ctypes
import functools
import mmap
import platform
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_bool, c_double, c_size_t, c_ssize_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caldgemm.arrays import Matrix, Triangle, byte_span, ceil_div, cuts, merge, round_up, row_pitch
from caldgemm.cpu.views import Destination, Interleaved, Sink, Source
from caldgemm.errors import CaldgemmError, ThreadStartError
from caldgemm.system.c_compiler import CLibrary
from caldgemm.system.locks import SignalSafeLock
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
    """How long a merge took once begun, and its threads' times added up."""

    _fields_ = (("seconds", c_double), ("thread_seconds", c_double))


class _Part(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("pitch", c_ssize_t), ("step", c_ssize_t), ("sign", c_double))


class _Gathering(ctypes.Structure):
    """A source, as gather.h takes it."""

    _fields_ = (
        *((name, c_ssize_t) for name in ("high", "wide", "lowest", "highest")),
        ("parts", _Part * 2 * 2),
    )

    @classmethod
    def of(cls, source: Source, triangle: Triangle | None) -> "_Gathering | None":
        """Return None unless the source is made of native doubles."""
        if not isinstance(source, Interleaved):
            source = Interleaved([[source]], np.ones((1, 1)))
        gathering = cls(*source.signs.shape, *_band(source.shape, triangle))
        for (i, j), sign in np.ndenumerate(source.signs):
            part = source.parts[i][j]
            if part.dtype != np.float64 or not part.flags.aligned:
                return None
            pitch, step = (stride // part.itemsize for stride in part.strides)
            gathering.parts[i][j] = _Part(part.ctypes.data, pitch, step, sign)
        return gathering


class _Mirror(ctypes.Structure):
    """A mirror image, as mirror.h takes it."""

    _fields_ = (
        ("start", c_void_p),
        *((name, c_ssize_t) for name in ("pitch", "lowest", "highest")),
    )


def _band(shape: tuple[int, ...], triangle: Triangle | None) -> tuple[int, int]:
    """Return the least and the greatest column minus row of the elements to merge."""
    lowest, highest = -shape[0], shape[1]
    if triangle is None:
        return lowest, highest
    return (lowest, triangle.diagonal) if triangle.uplo == "lower" else (triangle.diagonal, highest)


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
    job = *window, *window, c_size_t, c_size_t, c_double, c_bool
    library.pool_merge.argtypes = c_void_p, *job, *map(ctypes.POINTER, (_Gathering, _Mirror))
    library.pool_merge.restype = Effort
    library.pool_page_in.argtypes = c_void_p, c_size_t, c_size_t
    library.pool_stay_awake.argtypes = c_void_p, c_double
    return Compiled(library)


class Copiers:
    """Merges for any calling thread, on threads that start at first need."""

    def __init__(self, threads: int, cores: Collection[int] = ()) -> None:
        self.threads = threads
        on_start = partial(np.setbufsize, _UFUNC_BUFFER_ELEMENTS)
        self._numpy_pool = ThreadPool("caldgemm-copy", threads, cores, on_start)
        library = compiled().library if threads else None
        self._native = _NativeCopiers(library, threads, cores) if library else None

    def merge(self, target: Sink, source: Source, beta: float, urgent: bool = False) -> Effort:
        """Set target = beta * target + source, for matrices of one shape that do not overlap.

        An interleaved source needs a plain target, and beta 0.
        """
        c = target.c if isinstance(target, Destination) else target
        # The C checks nothing, so a mistake here would corrupt memory.
        if target.shape != source.shape or not c.flags.writeable:
            raise ValueError(f"cannot merge {source.shape} into {target.shape}, or it is read-only")
        size = source.size
        try:
            if (effort := self._merge_in_c(target, source, beta, urgent)) is not None:
                return effort
            share = min(max(size // self.threads, _SMALLEST_JOB), _LARGEST_JOB)
            return self._merge_by_numpy(target, source, beta, urgent, job_elements=share)
        except ThreadStartError:  # nothing is written yet
            return self._merge_by_numpy(target, source, beta, urgent, job_elements=size)

    @contextmanager
    def paging_in(self, array: Matrix) -> Iterator[None]:
        """Fault in a new array's pages, which is slow, beside the merges."""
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

    def stay_awake(self, seconds: float) -> None:
        """Have the threads poll for this long from now, so that a merge starts at once."""
        if self._native is not None:
            with suppress(ThreadStartError):
                self._native.stay_awake(seconds)

    def close(self) -> None:
        if self._native is not None:
            self._native.close()
        self._numpy_pool.close()

    def _merge_in_c(self, target: Sink, source: Source, beta: float, urgent: bool) -> Effort | None:
        """Return None for what only NumPy can merge."""
        if isinstance(target, Destination):
            c, triangle, image = target.c, target.triangle, target.mirror
        else:
            c, triangle, image = target, None, None
        if self._native is None or not (c_pitch := row_pitch(c)):
            return None
        start, pitch, gathering, mirror = None, None, None, None
        if isinstance(source, np.ndarray):
            start, pitch = source.ctypes.data, row_pitch(source)
        if (triangle or not pitch) and not (gathering := _Gathering.of(source, triangle)):
            return None
        if image is not None:
            if not (pitch and (image_pitch := row_pitch(image.T))):
                return None
            mirror = _Mirror(image.ctypes.data, image_pitch, *_band(c.shape, triangle))
        windows = c.ctypes.data, c_pitch, start, pitch or 0
        return self._native.merge(*windows, *c.shape, beta, urgent, gathering, mirror)

    def _merge_by_numpy(
        self, target: Sink, source: Source, beta: float, urgent: bool, job_elements: int
    ) -> Effort:
        spans: list[tuple[float, float]] = []
        height, width = target.shape

        def merge_rows(rows: slice) -> None:
            start, cut = time.perf_counter(), (rows, slice(0, width))
            _merge(target[cut], source[cut], beta)
            spans.append((start, time.perf_counter()))

        job_rows = round_up(ceil_div(job_elements, width), 2)
        jobs = [partial(merge_rows, rows) for rows in cuts(height, job_rows)]
        if len(jobs) == 1:
            jobs[0]()
        else:
            started = self._numpy_pool.start(jobs, urgent)
            try:
                started.wait()
            finally:
                started.ended.wait()  # nothing is written after Ctrl-C
        starts, ends = zip(*spans, strict=True)
        return Effort(max(ends) - min(starts), sum(ends) - sum(starts))


def _merge(target: Any, source: Any, beta: float) -> None:
    if isinstance(source, Interleaved):
        source.copy_to(target)
    elif isinstance(target, Destination):
        target.merge(source, beta)
    else:
        merge(target, source, beta)


class _NativeCopiers:
    """Copiers whose threads stay inside copiers.c until they are closed."""

    def __init__(self, library: ctypes.CDLL, threads: int, cores: Collection[int]) -> None:
        self._library, self._pool = library, ThreadPool("caldgemm-copy", threads, cores)
        self._state = ctypes.create_string_buffer(c_size_t.in_dll(library, "pool_bytes").value)
        library.pool_init(self._state)
        self._starting, self._started = SignalSafeLock(), False

    def merge(self, *arguments: object) -> Effort:
        self._start()
        effort: Effort = self._library.pool_merge(self._state, *arguments)
        return effort

    def page_in(self, low: int, high: int) -> None:
        self._start()
        self._library.pool_page_in(self._state, low, high)

    def stay_awake(self, seconds: float) -> None:
        self._start()
        self._library.pool_stay_awake(self._state, seconds)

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
