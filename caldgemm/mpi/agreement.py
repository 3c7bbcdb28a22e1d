"""Agreement among ranks, so that an error on one raises on all.

A rank that left a collective call early would leave the others waiting for ever. So it keeps its
error, goes on exchanging messages, and raises with the rest at their next `check`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mpi4py import MPI

from caldgemm.errors import CaldgemmError, ConfigError, DeviceError, PluginError
from caldgemm.system.lifecycle import on_ctrl_c

# All ranks raise the same one of these, so that an `except` clause takes them all the same way.
_KINDS: tuple[type[BaseException], ...] = (
    ConfigError,
    DeviceError,
    PluginError,
    CaldgemmError,
    ValueError,
    TypeError,
    MemoryError,
    KeyboardInterrupt,
)


class Agreement:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._error: BaseException | None = None

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Keep the block's error for the next `check`. The block must send no message."""
        try:
            yield
        except BaseException as error:
            self._error = self._error or error

    def check(self) -> None:
        """Raise the error of the first rank that has one, on every rank. This is collective."""
        comm, error, self._error = self._comm, self._error, None
        first = comm.allreduce(comm.size if error is None else comm.rank, MPI.MIN)
        if first < comm.size:
            kind, message = comm.bcast(None if error is None else _portable(error), first)
            raise kind(f"rank {first}: {message}") from error

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run the block so that every rank gets through it or every rank raises (collective)."""
        with self.deferring():
            yield
        self.check()

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Keep Ctrl-C for the next `check`, since it could come between any two messages."""
        try:
            with on_ctrl_c(self._note_interrupt):
                yield
        finally:
            late, self._error = self._error, None
        if late is not None:
            raise late

    def require_same(self, **arguments: object) -> None:
        """Raise unless all ranks pass the same values, as matching messages need (collective)."""
        own = {name: repr(value) for name, value in arguments.items()}
        first: Mapping[str, str] = self._comm.bcast(own)
        with self.together():
            for name, text in own.items():
                if text != first.get(name):
                    raise ValueError(f"{name} is {text} here, but {first.get(name)} on rank 0")

    def _note_interrupt(self) -> None:
        self._error = KeyboardInterrupt()


def _portable(error: BaseException) -> tuple[type[BaseException], str]:
    """Return the error's kind and text, since the error itself might not survive pickling."""
    for kind in _KINDS:
        if isinstance(error, kind):
            return kind, str(error) or kind.__name__
    return CaldgemmError, f"{type(error).__name__}: {error}"
