"""The machine's OpenCL devices, each listed once, and their contexts."""

import ctypes
import functools
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress

import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES, Matrix
from caldgemm.backends import pinning
from caldgemm.backends.opencl import drivers, probe
from caldgemm.backends.opencl.link import (
    OpenCLLink,
    host_memory_flags,
    map_doubles,
    raising_device_errors,
)
from caldgemm.device_filter import normalise
from caldgemm.errors import DeviceError
from caldgemm.interfaces.device import Device, Link
from caldgemm.interfaces.kernel import Kernel, Plugin, Target
from caldgemm.system.lifecycle import RUNTIME, leak

_log = logging.getLogger(__name__)

# Filters use these short names. Each key is a part of a platform's name or vendor.
_PLATFORM_NAMES = {
    "oclgrind": "oclgrind",
    "portablecomputinglanguage": "pocl",
    "nvidia": "nvidia",
    "advancedmicrodevices": "amd",
    "intel": "intel",
    "apple": "apple",
}
_SIMULATORS = "oclgrind", "fpgaemulation"
_PCI_BUS_INFO_KHR = 0x410F


class OpenCLDevice(Device):
    backend = "opencl"

    @functools.cached_property
    def defect(self) -> str | None:
        """Why the device is unusable, or None. For PoCL, finding out takes a child process."""
        if not self.has_fp64:
            return "it has no FP64 (cl_khr_fp64)"
        if not (self.handle.available and self.handle.compiler_available):
            return "the driver reports it, or its compiler, as unavailable"
        if self.platform == "pocl":
            if self.name.startswith("basic-"):  # later releases call it cpu-minimal
                return "it deadlocks when threads share it; set POCL_DEVICES=pthread"
            return drivers.pocl_defect or probe.defect(self.platform_name, self.driver)
        return None

    @raising_device_errors
    def target(self, selection: Sequence[Device] = (), exclude_cpu: bool = True) -> Target:
        # GPUs share a context only to share pins: Intel puts each buffer on all of a context's.
        shares = self.type == "cpu" or self._pins_in_place
        members = [self, *(other for other in selection if shares and other.type == self.type)]
        group = tuple(
            other
            for other in all_devices()
            if other.platform_number == self.platform_number
            and (other in members or (other.type == "cpu" and not exclude_cpu))
        )
        with RUNTIME.lock:  # the process has one context for each set of devices
            if group not in _contexts:
                _contexts[group] = cl.Context([device.handle for device in group])
                leak(_contexts[group])  # plugins and pins may refer to it until the very end
            return Target(context=_contexts[group], device=self.handle)

    @raising_device_errors
    def build(self, plugin: Plugin, target: Target) -> Kernel:
        return plugin.build(target)

    def link(self, target: Target, serial: bool = False, timed: bool = False) -> Link:
        return OpenCLLink(target, serial, timed)

    def pinned_doubles(
        self, count: int, target: Target | None = None, interleave: bool = False
    ) -> Matrix:
        if self.type == "cpu" or not count:
            return pinning.aligned_doubles(count, interleave)
        target = target or self.target()
        if self._pins_in_place:
            return pinning.locked_doubles(count, interleave, self._pin_scope, self._locker(target))
        try:
            memory = _mapped_doubles(count, target)
        except DeviceError as error:
            _log.info("cannot map %d doubles, so they will be staged: %s", count, error)
            return pinning.aligned_doubles(count, interleave)
        with RUNTIME.lock:
            return pinning.holding(memory, [pinning.Pin(memory, {self._pin_scope: memory})])

    def pin(self, arrays: Iterable[Matrix], selection: Sequence[Device]) -> Sequence[object]:
        if not self._pins_in_place:
            return []
        return pinning.pin_arrays(arrays, self._pin_scope, self._locker(self.target(selection)))

    def pin_covering(self, array: Matrix) -> object | None:
        lock = self._locker() if self._pins_in_place else None
        return pinning.pin_covering(array, self._pin_scope, lock)

    @property
    def _pins_in_place(self) -> bool:
        # NVIDIA's driver page-locks the array behind a USE_HOST_PTR buffer as soon as it is made.
        return self.platform == "nvidia"

    @property
    def _pin_scope(self) -> pinning.Scope:
        """ROCm knows a mapping only on the device that made it."""
        return self.platform_number, None if self._pins_in_place else self.number

    def _locker(self, target: Target | None = None) -> pinning.Lock:
        return lambda memory: _buffer_around(memory, target or self.target())


@raising_device_errors
def _buffer_around(memory: Matrix, target: Target) -> cl.Buffer:
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    return cl.Buffer(target.context, flags, hostbuf=memory)


@raising_device_errors
def _mapped_doubles(count: int, target: Target) -> Matrix:
    flags = cl.mem_flags.READ_WRITE | host_memory_flags(target.device)
    buffer = cl.Buffer(target.context, flags, count * DOUBLE_BYTES)
    queue = cl.CommandQueue(target.context, target.device)
    return map_doubles(queue, buffer, cl.map_flags.READ | cl.map_flags.WRITE, (count,))


_devices: list[Device] | None = None
_contexts: dict[tuple[Device, ...], cl.Context] = {}


def all_devices() -> list[Device]:
    global _devices
    with RUNTIME.lock:
        if _devices is None:
            _devices = describe(drivers.load_platforms())
        return _devices


def may_have_gpu() -> bool:
    return _devices is not None or not drivers.has_only_cpu_runtimes()


def describe(platforms: Sequence[tuple[cl.Platform, Sequence[cl.Device]]]) -> list[Device]:
    # A driver that two ICD entries name appears as two platforms with the same devices.
    distinct: dict[object, tuple[cl.Platform, Sequence[cl.Device]]] = {}
    for platform, handles in platforms:
        identity = (platform.name, platform.version, *((h.name, _bus_address(h)) for h in handles))
        distinct.setdefault(identity, (platform, handles))
    return [
        describe_device(platform, handle, platform_number, number)
        for platform_number, (platform, handles) in enumerate(distinct.values())
        for number, handle in enumerate(handles)
    ]


def describe_device(
    platform: cl.Platform, handle: cl.Device, platform_number: int = 0, number: int = 0
) -> Device:
    known_as = normalise(platform.name + platform.vendor)
    short_names = (short for part, short in _PLATFORM_NAMES.items() if part in known_as)
    if handle.type & cl.device_type.CPU:
        device_type = "cpu"
    else:
        device_type = "gpu" if handle.type & cl.device_type.GPU else "accelerator"
    extensions, capability = handle.extensions.split(), None
    if "cl_nv_device_attribute_query" in extensions and device_type != "cpu":
        capability = handle.compute_capability_major_nv, handle.compute_capability_minor_nv
    return OpenCLDevice(
        handle=handle,
        name=handle.name.strip(),
        type=device_type,
        platform=next(short_names, normalise(platform.name).replace(":", "").replace(";", "")),
        platform_name=platform.name,
        platform_number=platform_number,
        number=number,
        driver=handle.driver_version,
        has_fp64="cl_khr_fp64" in extensions,
        memory_bytes=handle.global_mem_size,
        max_allocation_bytes=handle.max_mem_alloc_size,
        compute_units=handle.max_compute_units,
        shares_host_memory=device_type == "cpu" or _has_unified_memory(handle),
        bus_address=_bus_address(handle),
        is_simulator=any(part in known_as for part in _SIMULATORS),
        max_group_items=handle.max_work_group_size,
        max_group_shape=(handle.max_work_item_sizes[0], handle.max_work_item_sizes[1]),
        local_bytes=handle.local_mem_size,
        vector_width=handle.native_vector_width_double,
        capability=capability,
        has_integer_dot="cl_khr_integer_dot_product" in extensions,
    )


def _bus_address(handle: cl.Device) -> tuple[int, int, int] | None:
    """Return the PCI address, which tells one card listed twice from two cards of one model."""
    extensions = handle.extensions.split()
    with suppress(cl.Error, AttributeError):  # an old driver or pyopencl lacks the query
        if "cl_nv_device_attribute_query" in extensions:
            return handle.pci_domain_id_nv, handle.pci_bus_id_nv, handle.pci_slot_id_nv
        if "cl_khr_pci_bus_info" in extensions and (info := _integers(handle, _PCI_BUS_INFO_KHR)):
            return info[0], info[1], info[2]
        if "cl_amd_device_attribute_query" in extensions:
            return 0, handle.topology_amd.bus & 0xFF, handle.topology_amd.device
    return None


def _integers(handle: cl.Device, query: int) -> list[int] | None:
    """Return the answer to a query that pyopencl lacks, of at most four 32-bit integers."""
    answer = (ctypes.c_uint32 * 4)()
    size = ctypes.c_size_t(ctypes.sizeof(answer))
    failed = drivers.loader().clGetDeviceInfo(
        ctypes.c_void_p(handle.int_ptr), query, size, answer, None
    )
    return None if failed else list(answer)


def _has_unified_memory(handle: cl.Device) -> bool:
    try:
        return bool(handle.host_unified_memory)
    except cl.Error:  # the query is optional since OpenCL 2.0
        return False
