"""The Context protocol on CUDA: modules, launches and memory."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from caldgemm.arrays import Matrix
from caldgemm.backends.cuda import compiler
from caldgemm.backends.cuda.driver import Event, Primary, Stream, call, in_context
from caldgemm.backends.cuda.memory import Buffer, Memory
from caldgemm.errors import BuildError, DeviceError
from caldgemm.interfaces.context import Context, Dialect, Range
from caldgemm.interfaces.device import Device, Events
from caldgemm.system.lifecycle import RUNTIME

_ATTRIBUTES = cu.CUfunction_attribute


class Module:
    def __init__(self, primary: Primary, image: bytes) -> None:
        self.handle = call(cu.cuModuleLoadData, image)
        primary.release_with(self, cu.cuModuleUnload, self.handle)


class CudaFunction:
    def __init__(self, primary: Primary, module: Module, name: str, types: Sequence[Any]) -> None:
        self.primary, self._module = primary, module
        self.is_cooperative = False
        self.handle = call(cu.cuModuleGetFunction, module.handle, name.encode())
        self._types = tuple(
            ctypes.c_void_p if kind is None else np.ctypeslib.as_ctypes_type(kind) for kind in types
        )
        # See RESERVE_LOCAL_CHUNKS in the prelude.
        absent, _, size = cu.cuModuleGetGlobal(module.handle, f"{name}_local_memory".encode())
        self._local_bytes = 0 if absent else size
        if self._local_bytes:
            limit = _ATTRIBUTES.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, self.handle, limit, size)

    @in_context
    def __call__(
        self, stream: Stream, size: Range, group: Range, /, *arguments: Any, wait_for: Events = ()
    ) -> Event:
        padding = (1,) * (3 - len(size))
        grid = [items // edge for items, edge in zip(size, group, strict=True)]
        values = tuple([one.address if type(one) is Buffer else one for one in arguments])
        shape = *grid, *padding, *group, *padding, self._local_bytes
        stream.wait_for(wait_for)
        launch = self.handle, *shape, stream.handle, (values, self._types)
        if self.is_cooperative:
            call(cu.cuLaunchCooperativeKernel, *launch)
        else:
            call(cu.cuLaunchKernel, *launch, 0)
        return stream.record()


class CudaContext(Context):
    def __init__(self, device: Device, local_limit_bytes: int, has_pools: bool) -> None:
        self.device, self.primary = device, Primary(device.handle)
        self.memory = Memory(self.primary, device.handle, has_pools)
        self._local_limit = {"LOCAL_LIMIT": local_limit_bytes}

    def build(
        self, source: str, defines: Mapping[str, object], dialect: Dialect | None = None
    ) -> Module:
        with RUNTIME.compiling:
            RUNTIME.end_if_exiting()
            return _build(self, source, tuple((self._local_limit | dict(defines)).items()), dialect)

    @in_context
    def load(self, image: bytes) -> Module:
        try:
            return Module(self.primary, image)
        except DeviceError as error:
            if type(error) is not DeviceError or self.primary.is_lost:
                raise
            raise BuildError(f"a kernel does not load on {self.device.name}: {error}") from error

    @in_context
    def function(self, program: Module, name: str, argument_types: Sequence[Any]) -> CudaFunction:
        return CudaFunction(self.primary, program, name, argument_types)

    @in_context
    def cooperative(
        self, program: Module, name: str, argument_types: Sequence[Any], group_items: int
    ) -> tuple[CudaFunction, int]:
        function = self.function(program, name, argument_types)
        function.is_cooperative = True
        occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
        groups_per_unit = call(occupancy, function.handle, group_items, 0)
        return function, groups_per_unit * self.device.compute_units

    @in_context
    def max_work_items(self, function: CudaFunction) -> int:
        limit = _ATTRIBUTES.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        return int(call(cu.cuFuncGetAttribute, limit, function.handle))

    def allocate(self, size_bytes: int) -> Buffer:
        return self.memory.allocate(size_bytes)

    def region(self, buffer: Buffer, start_byte: int, size_bytes: int) -> Buffer:
        return Buffer(buffer.address + start_byte, size_bytes, buffer)

    @in_context
    def queue(self) -> Stream:
        return Stream(self.primary)

    @in_context
    def zero(self, queue: Stream, buffer: Buffer, size_bytes: int, wait_for: Events = ()) -> Event:
        queue.wait_for(wait_for)
        call(cu.cuMemsetD8Async, buffer.address, 0, size_bytes, queue.handle)
        return queue.record()

    @in_context
    def read(self, queue: Stream, target: Matrix, buffer: Buffer) -> None:
        queue.copy(target.ctypes.data, 0, buffer.address, 0, 1, target.nbytes)
        queue.finish()

    def is_complete(self, event: Event) -> bool:
        return event.query()


@functools.lru_cache(maxsize=128)
def _build(
    context: CudaContext, source: str, defines: tuple[Any, ...], dialect: Dialect | None
) -> Module:
    native = compiler.architecture_for(context.device.capability or (0, 0))
    architecture = dialect if dialect == "sm_90a" else str(native)
    return context.load(compiler.image_of(source, dict(defines), architecture))
