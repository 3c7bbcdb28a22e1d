"""CUDA's contexts, page locks, streams and events, as objects that release themselves."""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from cuda.bindings import driver as cu

from caldgemm.arrays import Matrix, byte_span
from caldgemm.errors import DeviceError, OutOfDeviceMemoryError
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock

_log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# After one of these, every call in the context fails until the process ends.
_STICKY_ERRORS = """ASSERT CONTAINED ECC_UNCORRECTABLE EXTERNAL_DEVICE HARDWARE_STACK_ERROR
    ILLEGAL_ADDRESS ILLEGAL_INSTRUCTION INVALID_ADDRESS_SPACE INVALID_PC LAUNCH_FAILED
    LAUNCH_TIMEOUT MISALIGNED_ADDRESS MPS_CLIENT_TERMINATED TENSOR_MEMORY_LEAK"""
# Threads that serve one device and run no code of the caller's, so their context can stay.
_DEVICE_THREADS = tuple(
    f"caldgemm-{job}" for job in ("feed", "retire", "finish", "upload", "download", "set-up")
)
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY
_RELAXED_CAPTURE = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_UNIFIED = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED


class _Thread(threading.local):
    context: Primary | None = None  # the one that we have made current


_thread = _Thread()


def call(function: Callable[..., tuple[Any, ...]], *arguments: object, result: int = -1) -> Any:
    """Call the driver, and return one of its results."""
    results = function(*arguments)
    if results[0]:
        raise _error(function, results[0])
    return results[result]


def _is_sticky(status: Any) -> bool:
    return status.name.removeprefix("CUDA_ERROR_") in _STICKY_ERRORS.split()


def _error(function: Callable[..., object], status: Any) -> DeviceError:
    if _is_sticky(status) and (context := _thread.context):
        context.lose(f"has failed with {status.name}")
    is_shortage = status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    kind = OutOfDeviceMemoryError if is_shortage else DeviceError
    return kind(f"{function.__name__} failed with {status.name}")


class _InContext(Protocol):
    @property
    def primary(self) -> Primary: ...


Owner = TypeVar("Owner", bound=_InContext)


def in_context(method: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
    """Run a method in its object's context, and then give the caller's thread its own back."""

    @functools.wraps(method)
    def switching(owner: Owner, /, *arguments: P.args, **options: P.kwargs) -> T:
        ours, outer = owner.primary, _thread.context
        ours.require_unchanged()
        if ours is outer:
            return method(owner, *arguments, **options)
        callers = call(cu.cuCtxGetCurrent)
        may_stay = False
        try:
            call(cu.cuCtxSetCurrent, ours.handle)
            _thread.context = ours
            may_stay = not outer and threading.current_thread().name.startswith(_DEVICE_THREADS)
            if may_stay:  # or else its calls would spoil a graph that the program is capturing
                cu.cuThreadExchangeStreamCaptureMode(_RELAXED_CAPTURE)
            return method(owner, *arguments, **options)
        finally:
            if not may_stay:
                _thread.context = outer
                cu.cuCtxSetCurrent(callers)

    return switching


class Primary:
    """A card's primary context, which PyTorch and CuPy use too. We never release it."""

    def __init__(self, card: Any) -> None:
        self.handle, self.is_lost = call(cu.cuDevicePrimaryCtxRetain, card), False
        self._identity = int(call(cu.cuCtxGetId, self.handle))
        self.spare_events: dict[bool, list[Any]] = {False: [], True: []}  # by whether they time
        self.streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()

    @property
    def primary(self) -> Primary:
        return self

    def lose(self, reason: str) -> None:
        if not self.is_lost:
            self.is_lost = True
            _log.warning("a GPU is set aside, since its CUDA context %s", reason)

    def finish(self) -> None:
        """Wait for our own streams. Waiting for all would spoil the capture of a graph."""
        for reference in self.streams.valuerefs():
            if (stream := reference()) is not None:
                call(cu.cuStreamSynchronize, stream.handle)

    def require_unchanged(self) -> None:
        """Raise if another library has reset the context, which leaves our handles dangling."""
        failed, identity = cu.cuCtxGetId(self.handle)
        if not _is_sticky(failed) if failed else int(identity) != self._identity:
            self.lose("was reset")
            raise DeviceError("another library has reset its CUDA context")

    def release_with(
        self, owner: object, release: Callable[[Any], object], handle: Any
    ) -> weakref.finalize[..., object]:
        """Release a handle when its owner is dropped."""
        finalizer = weakref.finalize(owner, self._release, release, handle)
        finalizer.atexit = False
        return finalizer

    def _release(self, release: Callable[[Any], object], handle: Any) -> None:
        if not RUNTIME.drivers_lost:
            with suppress(DeviceError):
                in_context(lambda _: release(handle))(self)


class PageLock:
    """An array's memory, registered with CUDA for all cards for as long as the lock lives."""

    def __init__(self, primary: Primary, memory: Matrix) -> None:
        self.primary = primary
        self._register(memory)

    @in_context
    def _register(self, memory: Matrix) -> None:
        # The driver would take a new array at a stale address for pinned, and copy the old pages.
        # So the array is kept until it is unregistered, wherever Ctrl-C strikes.
        _registered[id(memory)] = memory
        finalizer = self.primary.release_with(self, _unregister, memory)
        try:
            flags = cu.CU_MEMHOSTREGISTER_PORTABLE
            call(cu.cuMemHostRegister, memory.ctypes.data, memory.nbytes, flags)
        except DeviceError:
            finalizer.detach()  # the memory may be registered by someone else
            del _registered[id(memory)]
            raise


_registered: dict[int, Matrix] = {}


def is_locked_by_us(address: int) -> bool:
    """Tell whether a PageLock holds this address, or is only now letting go of it."""
    spans = map(byte_span, list(_registered.values()))
    return any(low <= address < high for low, high in spans)


def _unregister(memory: Matrix) -> None:
    cu.cuMemHostUnregister(memory.ctypes.data)
    del _registered[id(memory)]


class Event:
    """The end of a command. Once it is dropped, its handle serves another."""

    __slots__ = "_spares", "failure", "handle", "is_done", "keeps", "start", "stream"

    def __init__(self, stream: Stream, handle: Any, spares: list[Any]) -> None:
        self.stream, self.handle, self._spares = stream, handle, spares
        self.is_done = False
        self.start: Event | None = None  # of the command, on a timed stream
        self.keeps: object = None  # the array of a copy
        self.failure: str | None = None  # of a copy that may have begun

    def __del__(self) -> None:
        self._spares.append(self.handle)

    @property
    def primary(self) -> Primary:
        return self.stream.primary

    @in_context
    def query(self) -> bool:
        if not self._is_settled():
            if (status := cu.cuEventQuery(self.handle)[0]) == _NOT_READY:
                return False
            if status:
                raise _error(cu.cuEventQuery, status)
            self.is_done = True
        return True

    @in_context
    def wait(self) -> None:
        if not self._is_settled():
            call(cu.cuEventSynchronize, self.handle)
            self.is_done = True

    def _is_settled(self) -> bool:
        if self.failure:
            raise DeviceError(self.failure)
        return self.is_done


class Stream:
    """An in-order queue that never waits for the default stream of other libraries.

    All of its methods but `finish` need the context to be current.
    """

    def __init__(self, primary: Primary, timed: bool = False, urgent: bool = False) -> None:
        self.primary, self.is_timed = primary, timed
        priority = call(cu.cuCtxGetStreamPriorityRange) if urgent else 0
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = call(cu.cuStreamCreateWithPriority, flags, priority)
        primary.release_with(self, _destroy, self.handle)
        primary.streams[id(self)] = self
        self.lock = SignalSafeLock()  # keeps a command and its events together

    def wait_for(self, events: Iterable[Event]) -> None:
        for event in events:
            if not event.is_done and event.stream is not self:
                call(cu.cuStreamWaitEvent, self.handle, event.handle, 0)

    def new_event(self) -> Event:
        spares = self.primary.spare_events[self.is_timed]
        try:
            return Event(self, spares.pop(), spares)
        except IndexError:
            flags = 0 if self.is_timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
            return Event(self, call(cu.cuEventCreate, flags), spares)

    def record(self, event: Event | None = None) -> Event:
        event = event or self.new_event()
        call(cu.cuEventRecord, event.handle, self.handle)
        return event

    def copy(
        self, target: int, target_pitch: int, source: int, source_pitch: int, rows: int, width: int
    ) -> None:
        """Copy rows between any two addresses. Pitches and the width count bytes."""
        if rows == 1 or target_pitch == source_pitch == width:
            call(cu.cuMemcpyAsync, target, source, rows * width, self.handle)
            return
        copy = cu.CUDA_MEMCPY2D()
        copy.dstMemoryType, copy.dstDevice, copy.dstPitch = _UNIFIED, target, target_pitch
        copy.srcMemoryType, copy.srcDevice, copy.srcPitch = _UNIFIED, source, source_pitch
        copy.Height, copy.WidthInBytes = rows, width
        call(cu.cuMemcpy2DAsync, copy, self.handle)

    def raise_if_failed(self) -> None:
        if (status := cu.cuStreamQuery(self.handle)[0]) and status != _NOT_READY:
            raise _error(cu.cuStreamQuery, status)

    @in_context
    def finish(self) -> None:
        call(cu.cuStreamSynchronize, self.handle)


def _destroy(stream: Any) -> None:
    cu.cuStreamSynchronize(stream)  # `Primary.finish` no longer knows it
    cu.cuStreamDestroy(stream)
