"""A solver's arguments, and what has become of each."""

from dataclasses import dataclass

from caldgemm.arrays import Matrix


@dataclass(eq=False)
class Argument:
    """A matrix, and the place for the result that replaces it, block column by block column.

    The source may have any layout and real type. The target is a float64 window, which is either
    the source itself or apart from every other array.
    """

    name: str
    source: Matrix | None  # None is the identity
    target: Matrix | None = None
    done: int = 0  # columns of the target
    is_overwritten: bool = False  # some of the source is gone
    is_damaged: bool = False  # and not all of that is done, so no other worker can go on

    @property
    def shape(self) -> tuple[int, int]:
        matrix = self.target if self.source is None else self.source
        assert matrix is not None
        rows, columns = matrix.shape
        return rows, columns

    @property
    def is_in_place(self) -> bool:
        return self.target is self.source

    def begin_write(self) -> None:
        if self.is_in_place:
            self.is_overwritten = self.is_damaged = True

    def end_write(self, done: int) -> None:
        self.done, self.is_damaged = done, False
