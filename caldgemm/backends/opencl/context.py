"""The Context protocol on a plugin's Target, whose kernels are pyopencl's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from caldgemm.arrays import Matrix
from caldgemm.backends.opencl import programs
from caldgemm.backends.opencl.devices import describe_device
from caldgemm.backends.opencl.link import Events, raising_device_errors
from caldgemm.interfaces.context import Context, Dialect, Function
from caldgemm.interfaces.kernel import Target

# NVIDIA's driver and PoCL keep what they compile. These do so only in some releases.
_WITHOUT_A_CACHE = "amd", "intel"


class OpenCLContext(Context):
    @raising_device_errors
    def __init__(self, target: Target) -> None:
        self._target = target
        self.device = describe_device(target.device.platform, target.device)

    def build(
        self, source: str, defines: Mapping[str, object], dialect: Dialect | None = None
    ) -> cl.Program:
        # PoCL would print its warnings, such as that of a loop which it has not unrolled.
        options = ["-w", *(f"-D{name}={value}" for name, value in defines.items())]
        if dialect == "sm_90a":
            return programs.build_for_sm_90a(self._target, source, options)
        options += [f"-cl-std={dialect}"] if dialect else []
        if self.device.platform in _WITHOUT_A_CACHE:
            return programs.build_and_store(self._target, source, options)
        return programs.build_program(self._target, source, options)

    @raising_device_errors
    def function(self, program: cl.Program, name: str, argument_types: Sequence[Any]) -> Function:
        return programs.typed_kernel(program, name, argument_types)

    @raising_device_errors
    def max_work_items(self, function: Any) -> int:
        query = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return int(function.get_work_group_info(query, self._target.device))

    @raising_device_errors
    def allocate(self, size_bytes: int) -> cl.Buffer:
        return cl.Buffer(self._target.context, cl.mem_flags.READ_WRITE, size_bytes)

    @raising_device_errors
    def region(self, buffer: cl.Buffer, start_byte: int, size_bytes: int) -> cl.Buffer:
        return buffer.get_sub_region(start_byte, size_bytes)

    @raising_device_errors
    def queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._target.context, self._target.device)

    @raising_device_errors
    def zero(
        self, queue: cl.CommandQueue, buffer: cl.Buffer, size_bytes: int, wait_for: Events = ()
    ) -> cl.Event:
        return cl.enqueue_fill_buffer(queue, buffer, np.zeros(1), 0, size_bytes, wait_for)

    @raising_device_errors
    def read(self, queue: cl.CommandQueue, target: Matrix, buffer: cl.Buffer) -> None:
        cl.enqueue_copy(queue, target, buffer)

    @raising_device_errors
    def is_complete(self, event: cl.Event) -> bool:
        return event.command_execution_status == cl.command_execution_status.COMPLETE
