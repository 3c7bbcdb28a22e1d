"""A card's memory, from a stream-ordered pool.

What we free stays in the pool, so having it again costs nothing. The driver still gives it to any
other library of the process that needs it. Only other processes must wait for `trim`.
"""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu

from caldgemm.backends.cuda.driver import Primary, Stream, call, in_context

_POOL = cu.CUmemPool_attribute


class Buffer:
    """Memory that kernels can reach. Freeing it waits for the commands that may use it."""

    def __init__(self, address: int, size: int, whole: Buffer | None = None) -> None:
        self.address, self.size, self._whole = address, size, whole


class Memory:
    def __init__(self, primary: Primary, card: Any, has_pools: bool) -> None:
        self.primary, self._pool = primary, None
        if has_pools:
            self._open_pool(card)

    @in_context
    def allocate(self, size_bytes: int, host_visible: bool = False) -> Buffer:
        if host_visible:
            address = call(cu.cuMemHostAlloc, size_bytes, cu.CU_MEMHOSTALLOC_DEVICEMAP)
            free = cu.cuMemFreeHost
        elif self._pool is None:
            address, free = call(cu.cuMemAlloc, size_bytes), cu.cuMemFree
        else:
            address = call(cu.cuMemAllocFromPoolAsync, size_bytes, self._pool, self._stream.handle)
            free = self._free_to_pool
            self._stream.finish()  # so that every stream may use it
        buffer = Buffer(int(address), size_bytes)
        self.primary.release_with(buffer, free, buffer.address)
        return buffer

    @in_context
    def free_bytes(self) -> int:
        free_bytes = int(call(cu.cuMemGetInfo, result=1))
        if self._pool is None:
            return free_bytes
        reserved, used = (
            int(call(cu.cuMemPoolGetAttribute, self._pool, attribute))
            for attribute in (
                _POOL.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                _POOL.CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
            )
        )
        return free_bytes + reserved - used

    def trim(self) -> None:
        if self._pool is not None:
            cu.cuMemPoolTrimTo(self._pool, 0)

    @in_context
    def _open_pool(self, card: Any) -> None:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = int(card)
        self._stream, self._pool = Stream(self.primary), call(cu.cuMemPoolCreate, properties)
        never = cu.cuuint64_t(2**64 - 1)
        call(cu.cuMemPoolSetAttribute, self._pool, _POOL.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, never)

    def _free_to_pool(self, address: int) -> None:
        self.primary.finish()
        call(cu.cuMemFreeAsync, address, self._stream.handle)
        self._stream.finish()  # only then may the driver pass it on
