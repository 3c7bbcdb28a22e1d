"""All that the built-in kernels know of a back end.

Its methods raise DeviceError. A launch may raise the back end's own errors instead, which the
Link that gave the queue translates.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from caldgemm.arrays import Matrix
from caldgemm.interfaces.device import Buffer, Device, Event, Events

_PACKAGE = Path(__file__).parents[1]
# An installed package holds the kernels; in a checkout they lie beside it.
KERNEL_FOLDER = next(f for f in (_PACKAGE / "kernels", _PACKAGE.parent / "kernels") if f.is_dir())

# The back end's own objects. An event has `wait`, and a queue has `finish`.
Program = Any
Queue = Any
Range = tuple[int, ...]  # in work-items
# A source may need more than OpenCL C 1.2. For sm_90a, see the macro SM90A in ozaki_wgmma.cl.
Dialect = Literal["CL3.0", "sm_90a"]


class Function(Protocol):
    """The launcher of one kernel of a program, for one thread at a time."""

    def __call__(
        self, queue: Queue, size: Range, group: Range, /, *arguments: Any, wait_for: Events = ()
    ) -> Event: ...


class Context(ABC):
    """The builder of OpenCL C for one device, and the holder of what it builds and allocates."""

    device: Device
    runs_groups_together = False  # and has atomic loads and stores of 16 bytes

    @abstractmethod
    def build(
        self, source: str, defines: Mapping[str, object], dialect: Dialect | None = None
    ) -> Program:
        """Build a source, once for each process. A failure raises BuildError with the log."""

    def build_file(self, name: str, defines: Mapping[str, object]) -> Program:
        return self.build((KERNEL_FOLDER / name).read_text(), defines)

    @abstractmethod
    def function(self, program: Program, name: str, argument_types: Sequence[Any]) -> Function:
        """Make a function. A scalar argument has a NumPy type, and a buffer has None."""

    def cooperative(
        self, program: Program, name: str, argument_types: Sequence[Any], group_items: int
    ) -> tuple[Function, int]:
        """Make a function whose groups may wait for each other, and count the most it can have."""
        raise NotImplementedError("this needs `runs_groups_together`")

    @abstractmethod
    def max_work_items(self, function: Any) -> int:
        """Return the largest work-group that a function's registers leave room for."""

    @abstractmethod
    def allocate(self, size_bytes: int) -> Buffer: ...

    @abstractmethod
    def region(self, buffer: Buffer, start_byte: int, size_bytes: int) -> Buffer: ...

    @abstractmethod
    def queue(self) -> Queue: ...

    @abstractmethod
    def zero(self, queue: Queue, buffer: Buffer, size_bytes: int, wait_for: Events = ()) -> Event:
        """Enqueue the clearing of a buffer's first doubles."""

    @abstractmethod
    def read(self, queue: Queue, target: Matrix, buffer: Buffer) -> None:
        """Fill a contiguous array from a buffer, and wait for that."""

    @abstractmethod
    def is_complete(self, event: Event) -> bool: ...
