"""The copiers' views of real matrices that no pointer and pitch describe.

Each can be cut like an array, at even rows and columns where it holds complex numbers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, Matrix, Triangle, merge

Cut = tuple[slice, slice]


@dataclass(frozen=True)
class Interleaved:
    """A matrix of small blocks, each with one element of every part, times its sign.

    With parts `[[x, y]]`, for example, its even columns are x and its odd columns are y.
    """

    parts: list[list[Matrix]]  # at most 2 by 2, all of one shape
    signs: Matrix

    @property
    def shape(self) -> tuple[int, int]:
        (high, wide), (rows, columns) = self.signs.shape, self.parts[0][0].shape
        return high * rows, wide * columns

    @property
    def size(self) -> int:
        return int(self.signs.size * self.parts[0][0].size)

    @property
    def T(self) -> Interleaved:  # noqa: N802
        columns = zip(*self.parts, strict=True)
        return Interleaved([[part.T for part in column] for column in columns], self.signs.T)

    def __getitem__(self, cut: Cut) -> Interleaved:
        blocks = tuple(map(in_units, cut, self.signs.shape))
        return Interleaved([[part[blocks] for part in row] for row in self.parts], self.signs)

    def copy_to(self, target: Matrix) -> None:
        high, wide = self.signs.shape
        with np.errstate(all="ignore"):
            for (i, j), sign in np.ndenumerate(self.signs):
                place = target[i::high, j::wide]
                np.multiply(self.parts[i][j], sign, out=place, dtype=np.float64, casting="unsafe")


@dataclass(frozen=True)
class Destination:
    """A block of C that takes more than a plain merge of a device's real sums."""

    c: Matrix
    triangle: Triangle | None = None  # the only elements to read and write
    mirror: Matrix | None = None  # gets the same elements, which needs beta to be 0
    factors: tuple[complex, complex] = (1, 1)  # of the sums and of beta

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.c), self.c.shape[1] * self._doubles

    @property
    def size(self) -> int:
        return self.c.size * self._doubles

    @property
    def nbytes(self) -> int:
        return self.c.nbytes

    @property
    def T(self) -> Destination:  # noqa: N802
        """The transpose, of a real block with no mirror."""
        return Destination(self.c.T, self.triangle and self.triangle.transposed())

    @property
    def _doubles(self) -> int:
        return self.c.itemsize // DOUBLE_BYTES

    def __getitem__(self, cut: Cut) -> Destination:
        block = rows, columns = cut[0], in_units(cut[1], self._doubles)
        triangle = self.triangle and self.triangle.from_corner(rows.start, columns.start)
        mirror = None if self.mirror is None else self.mirror[block]
        return replace(self, c=self.c[block], triangle=triangle, mirror=mirror)

    def merge(self, sums: Matrix, beta: float) -> None:
        (factor, beta_factor), is_complex = self.factors, self.c.dtype.kind == "c"
        product = sums.view(np.complex128) if is_complex else sums
        if factor != 1:
            with np.errstate(all="ignore"):
                product = factor * product
        merge(self.c, product, beta * beta_factor, self.triangle)
        if self.mirror is not None:
            merge(self.mirror, product, 0.0, self.triangle)


Source = Matrix | Interleaved
Sink = Matrix | Destination


def real_view(matrix: Matrix) -> Matrix | None:
    """View complex numbers as pairs of doubles in a row, if that is how they are stored."""
    is_paired = matrix.dtype == np.complex128 and matrix.strides[1] == matrix.itemsize
    return matrix.view(np.float64) if is_paired else None


def in_units(cut: slice, unit: int) -> slice:
    if cut.start % unit or cut.stop % unit:
        raise ValueError(f"{cut} would part the halves of a complex number")
    return slice(cut.start // unit, cut.stop // unit)
