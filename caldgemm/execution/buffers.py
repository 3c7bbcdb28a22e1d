"""The device buffers that a plan needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from caldgemm.interfaces.device import Buffer, Link
from caldgemm.interfaces.emulation import AnyKernel
from caldgemm.on_device.multiplier import Kind
from caldgemm.planning.plan import Workspace

# A buffer is reused only within its pool. Panels are pooled by kernel, which decides their size.
_Pool = tuple[Kind, object]

# Buffers of other products are kept until all come to this many times the largest need so far.
_MAX_POOL_GROWTH = 3


@dataclass(frozen=True)
class _Need:
    count: int
    size: tuple[int, ...]  # a panel's extent and depth, which an image needs; otherwise bytes
    size_bytes: int
    allocate: Callable[[], Buffer]


@dataclass(frozen=True, eq=False)
class _Held:
    memory: Buffer
    size: tuple[int, ...]
    size_bytes: int

    def serves(self, need: _Need) -> bool:
        return all(has >= wants for has, wants in zip(self.size, need.size, strict=True))


class BufferPools:
    """One device's buffers, kept from call to call for any plan that they fit."""

    def __init__(self) -> None:
        self._held: dict[_Pool, list[_Held]] = {}
        self._peak_need_bytes = 0
        self.allocations = self.held_bytes = 0

    def provide(
        self, link: Link, kernel: AnyKernel, plan: Workspace, budget_bytes: int
    ) -> dict[Kind, list[Buffer]]:
        """Return the plan's buffers. All that is held, in use or not, stays within the budget."""
        needs = _needs(link, kernel, plan)
        chosen = {key: self._reusable(key, need) for key, need in needs.items()}
        if any(len(chosen[key]) < need.count for key, need in needs.items()):
            self._grow(link, needs, chosen, budget_bytes)
        buffers: dict[Kind, list[Buffer]] = {}
        for (kind, _), pool in chosen.items():
            buffers.setdefault(kind, []).extend(held.memory for held in pool)
        return buffers

    def release(self) -> None:
        self._held.clear()
        self.held_bytes = 0

    def _reusable(self, key: _Pool, need: _Need) -> list[_Held]:
        fitting = (held for held in self._held.get(key, ()) if held.serves(need))
        return sorted(fitting, key=lambda held: held.size_bytes)[: need.count]

    def _grow(
        self, link: Link, needs: dict[_Pool, _Need], chosen: dict[_Pool, list[_Held]], budget: int
    ) -> None:
        missing_bytes = sum((n.count - len(chosen[key])) * n.size_bytes for key, n in needs.items())
        needed_bytes = sum(need.count * need.size_bytes for need in needs.values())
        self._peak_need_bytes = max(self._peak_need_bytes, needed_bytes)
        if self.held_bytes + missing_bytes > min(budget, _MAX_POOL_GROWTH * self._peak_need_bytes):
            self._held = {key: list(in_use) for key, in_use in chosen.items()}
            self.held_bytes = sum(held.size_bytes for pool in chosen.values() for held in pool)
        if self.held_bytes + missing_bytes > budget:
            self.release()
            chosen.update({key: [] for key in needs})
        fresh = []
        try:
            for key, need in needs.items():
                while len(chosen[key]) < need.count:
                    held = _Held(need.allocate(), need.size, need.size_bytes)
                    self.allocations += 1
                    self.held_bytes += held.size_bytes
                    chosen[key].append(held)
                    self._held.setdefault(key, []).append(held)
                    fresh.append(held.memory)
            link.commit(fresh)
        except BaseException:
            self.release()  # a retry needs the memory
            raise


def _needs(link: Link, kernel: AnyKernel, plan: Workspace) -> dict[_Pool, _Need]:
    sizes, slots = plan.sizes, plan.slots
    a, b = (sizes.a_group * sizes.rows, sizes.depth), (sizes.b_group * sizes.columns, sizes.depth)
    c_bytes, raw_bytes, scratch = sizes.c_bytes, sizes.raw_bytes, sizes.scratch_bytes
    panel, buffer, visible = link.allocate_panel, link.allocate, plan.has_host_visible_c
    needs: dict[_Pool, _Need] = {
        ("a", kernel): _Need(slots.a, a, sizes.a_bytes, lambda: panel(kernel, "a", *a)),
        ("b", kernel): _Need(slots.b, b, sizes.b_bytes, lambda: panel(kernel, "b", *b)),
        ("c", visible): _Need(slots.c, (c_bytes,), c_bytes, lambda: buffer(c_bytes, visible)),
        ("raw", None): _Need(slots.raw, (raw_bytes,), raw_bytes, lambda: buffer(raw_bytes)),
        ("scratch", None): _Need(plan.emulates, (scratch,), scratch, lambda: buffer(scratch)),
    }
    for number, size in enumerate(plan.matrices):
        needs["matrix", number] = _Need(1, (size,), size, partial(buffer, size))
    return needs
