"""The cards that CUDA reaches, and their pinned memory."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

from cuda.bindings import driver as cu

from caldgemm.arrays import Matrix, byte_span
from caldgemm.backends import pinning
from caldgemm.backends.cuda import compiler
from caldgemm.backends.cuda.context import CudaContext
from caldgemm.backends.cuda.driver import PageLock, Primary, call, in_context, is_locked_by_us
from caldgemm.backends.cuda.link import CudaLink
from caldgemm.backends.cuda.memory import Buffer
from caldgemm.errors import DeviceError
from caldgemm.interfaces.device import Device, Link
from caldgemm.interfaces.kernel import Kernel, Plugin, Target
from caldgemm.system.lifecycle import RUNTIME

_ALLOCATION = [
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID,
]


class CudaDevice(Device):
    backend = "cuda"

    @cached_property
    def defect(self) -> str | None:
        if self.capability and compiler.architecture_for(self.capability):
            return None
        # NVRTC 13 is another package than 12, and the bindings would go on loading it.
        advice = "`pip uninstall nvidia-cuda-nvrtc`, then `pip install 'caldgemm[cuda12]'`"
        return f"this NVRTC is too new for the card; run {advice}"

    @property
    def card(self) -> int:
        return int(self.handle)

    @property
    def is_lost(self) -> bool:
        return self in _contexts and self.primary.is_lost

    @property
    def max_matrix_bytes(self) -> int:
        return self.memory_bytes

    @property
    def primary(self) -> Primary:
        return self._context().primary

    def free_bytes(self) -> int | None:
        return self._context().memory.free_bytes()

    def trim(self) -> None:
        if self in _contexts and not RUNTIME.drivers_lost:
            _contexts[self].memory.trim()

    def borrow(self, address: int, size_bytes: int) -> Buffer:
        return Buffer(address, size_bytes)

    def target(self, selection: Sequence[Device] = (), exclude_cpu: bool = True) -> Target:
        return Target(context=cast(Any, self._context()), device=self.handle)

    def build(self, plugin: Plugin, target: Target) -> Kernel:
        return plugin.build(target)

    def link(self, target: Target, serial: bool = False, timed: bool = False) -> Link:
        return CudaLink(self._context().memory, serial, timed)

    def pinned_doubles(
        self, count: int, target: Target | None = None, interleave: bool = False
    ) -> Matrix:
        return pinning.locked_doubles(count, interleave, self.backend, self._lock)

    def pin(self, arrays: Iterable[Matrix], selection: Sequence[Device]) -> Sequence[object]:
        return pinning.pin_arrays(arrays, self.backend, self._lock)

    def pin_covering(self, array: Matrix) -> object | None:
        if pin := pinning.pin_covering(array, self.backend, self._lock):
            return pin
        with suppress(DeviceError):
            return self._pin_of_another_library(array)
        return None

    def _context(self) -> CudaContext:
        if self not in _contexts:
            local_limit = _attribute(self.handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
            has_pools = bool(_attribute(self.handle, "MEMORY_POOLS_SUPPORTED"))
            context = CudaContext(self, local_limit, has_pools)
            cooperates = _attribute(self.handle, "COOPERATIVE_LAUNCH")
            context.runs_groups_together = bool(cooperates) and (self.capability or ()) >= (7, 0)
            _contexts.setdefault(self, context)
        return _contexts[self]

    def _lock(self, memory: Matrix) -> PageLock:
        return PageLock(self.primary, memory)

    @in_context
    def _pin_of_another_library(self, array: Matrix) -> object | None:
        """Recognise memory that PyTorch or CuPy has pinned, which the array itself keeps."""
        low, high = byte_span(array)
        if is_locked_by_us(low):
            return None
        first = call(cu.cuPointerGetAttributes, len(_ALLOCATION), _ALLOCATION, low)
        if first[0] != cu.CUmemorytype.CU_MEMORYTYPE_HOST:
            return None
        last = call(cu.cuPointerGetAttributes, len(_ALLOCATION), _ALLOCATION, high - 1)
        return first if first == last else None


_devices: list[Device] | None = None
_contexts: dict[Device, CudaContext] = {}


def all_devices(others: Sequence[Device]) -> list[Device]:
    """List the cards. Each takes the numbers that it has among `others`, or else new ones."""
    global _devices
    with RUNTIME.lock:
        if _devices is None:
            cards = [call(cu.cuDeviceGet, number) for number in range(call(cu.cuDeviceGetCount))]
            twins = [device for device in others if device.platform == "nvidia"]
            last_platform = max((device.platform_number for device in others), default=-1)
            _devices = [_describe(card, twins, last_platform + 1) for card in cards]
        return _devices


def _describe(card: Any, twins: list[Device], new_platform_number: int) -> Device:
    def read(*names: str) -> Any:
        return tuple(_attribute(card, name) for name in names)

    address = read("PCI_DOMAIN_ID", "PCI_BUS_ID", "PCI_DEVICE_ID")
    if twin := next((device for device in twins if device.bus_address == address), None):
        twins.remove(twin)  # the parts of a partitioned card have one address
    version, memory_bytes = call(cu.cuDriverGetVersion), call(cu.cuDeviceTotalMem, card)
    return CudaDevice(
        handle=card,
        name=call(cu.cuDeviceGetName, 256, card).split(b"\0")[0].decode().strip(),
        type="gpu",
        platform="nvidia",
        platform_name="NVIDIA CUDA",  # as NVIDIA's OpenCL calls itself, so that filters agree
        platform_number=twin.platform_number if twin else new_platform_number,
        number=twin.number if twin else int(card),
        # With its twin's driver, a card has one stored profile for both back ends.
        driver=twin.driver if twin else f"CUDA {version // 1000}.{version % 1000 // 10}",
        has_fp64=True,
        memory_bytes=memory_bytes,
        max_allocation_bytes=memory_bytes // 4,  # as on OpenCL, so that plans agree
        compute_units=_attribute(card, "MULTIPROCESSOR_COUNT"),
        shares_host_memory=bool(_attribute(card, "INTEGRATED")),
        bus_address=address,
        max_group_items=_attribute(card, "MAX_THREADS_PER_BLOCK"),
        max_group_shape=read("MAX_BLOCK_DIM_X", "MAX_BLOCK_DIM_Y"),
        local_bytes=_attribute(card, "MAX_SHARED_MEMORY_PER_BLOCK"),
        capability=read("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"),
    )


def _attribute(card: Any, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cu.cuDeviceGetAttribute, attribute, card))
