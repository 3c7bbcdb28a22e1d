"""A device's buffers, kept from call to call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from caldgemm.interfaces.device import Buffer, Link
from caldgemm.interfaces.kernel import Kernel
from caldgemm.planning.plan import DevicePlan

Kind = Literal["a", "b", "c", "raw"]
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
    def __init__(self) -> None:
        self._held: dict[_Pool, list[_Held]] = {}
        self._most_needed_bytes = 0
        self.allocations = 0

    @property
    def held_bytes(self) -> int:
        return sum(held.size_bytes for pool in self._held.values() for held in pool)

    def provide(
        self, link: Link, kernel: Kernel, plan: DevicePlan, budget_bytes: int
    ) -> dict[Kind, list[Buffer]]:
        """The plan's buffers. All that is held, in use or not, stays within the budget."""
        needs = _needs(link, kernel, plan)
        chosen = {name: self._reusable(name, need) for name, need in needs.items()}
        if any(len(chosen[name]) < need.count for name, need in needs.items()):
            self._grow(link, needs, chosen, budget_bytes)
        return {kind: [held.memory for held in pool] for (kind, _), pool in chosen.items()}

    def release(self) -> None:
        self._held.clear()

    def _reusable(self, name: _Pool, need: _Need) -> list[_Held]:
        fitting = (held for held in self._held.get(name, ()) if held.serves(need))
        return sorted(fitting, key=lambda held: held.size_bytes)[: need.count]

    def _grow(
        self,
        link: Link,
        needs: Mapping[_Pool, _Need],
        chosen: dict[_Pool, list[_Held]],
        budget: int,
    ) -> None:
        missing_bytes = sum(
            (n.count - len(chosen[name])) * n.size_bytes for name, n in needs.items()
        )
        needed_bytes = sum(need.count * need.size_bytes for need in needs.values())
        self._most_needed_bytes = max(self._most_needed_bytes, needed_bytes)
        if self.held_bytes + missing_bytes > min(
            budget, _MAX_POOL_GROWTH * self._most_needed_bytes
        ):
            self._held = {name: list(in_use) for name, in_use in chosen.items()}
        if self.held_bytes + missing_bytes > budget:
            self.release()
            chosen.update({name: [] for name in needs})
        fresh = []
        try:
            for name, need in needs.items():
                while len(chosen[name]) < need.count:
                    held = _Held(need.allocate(), need.size, need.size_bytes)
                    self.allocations += 1
                    chosen[name].append(held)
                    self._held.setdefault(name, []).append(held)
                    fresh.append(held.memory)
            link.commit(fresh)
        except BaseException:
            # The error's traceback keeps this frame alive, and a retry needs the memory.
            self.release()
            chosen.clear()
            fresh.clear()
            raise


def _needs(link: Link, kernel: Kernel, plan: DevicePlan) -> dict[_Pool, _Need]:
    sizes, slots = plan.sizes, plan.slots
    a, b = (sizes.rows, sizes.depth), (sizes.columns, sizes.depth)
    visible = plan.routes.output == "host"
    return {
        ("a", kernel): _Need(
            slots.a, a, sizes.a_bytes, lambda: link.allocate_panel(kernel, "a", *a)
        ),
        ("b", kernel): _Need(
            slots.b, b, sizes.b_bytes, lambda: link.allocate_panel(kernel, "b", *b)
        ),
        ("c", plan.routes.output): _Need(
            slots.c, (sizes.c_bytes,), sizes.c_bytes, lambda: link.allocate(sizes.c_bytes, visible)
        ),
        ("raw", None): _Need(
            slots.raw, (sizes.raw_bytes,), sizes.raw_bytes, lambda: link.allocate(sizes.raw_bytes)
        ),
    }
