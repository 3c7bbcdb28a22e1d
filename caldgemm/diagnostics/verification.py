"""Checks of a product: element by element, or in O(n²) by random vectors. NaN fails both."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from caldgemm.arrays import Matrix, cuts, runs_along_rows
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.cpu.elementwise import for_row_chunks
from caldgemm.system.lifecycle import RUNTIME

UNVERIFIED_PLUGIN = "the plugin computed no tile, so it is unverified"
EPSILON = float(np.finfo(np.float64).eps)
_SMALLEST, _LARGEST = float(np.finfo(np.float64).smallest_normal), float(np.finfo(np.float64).max)
# With weights and a norm in this range, no square that matters has overflowed or underflowed.
_SAFE_RANGE = 1e-50, 1e50
_BLOCK_EDGE = 2048
# Rounding errors add like a random walk. This many standard deviations never come by chance.
_DEVIATIONS = 8.0

M = TypeVar("M")


@dataclass(frozen=True)
class Verdict:
    wrong: int  # elements; for the quick check, rows
    checked: int
    worst: float  # error over its bound, infinite for NaN
    where: tuple[int, int] | None = None  # of the worst, if wrong; the quick check's column is -1
    found: float = 0.0
    expected: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.wrong


def check_elements(
    alpha: float, a: Matrix, b: Matrix, beta: float, c_before: Matrix | None, c: Matrix
) -> Verdict:
    """Hold each element to within (k + 2) * eps * (|alpha| |A| |B| + |beta| |C|) of BLAS's.

    That is twice DGEMM's bound, since BLAS may err as much in the other direction.
    """
    wrong, worst = 0, Verdict(0, c.size, 0.0)
    for rows in cuts(c.shape[0], _BLOCK_EDGE):
        for columns in cuts(c.shape[1], _BLOCK_EDGE):
            found = c[rows, columns]
            expected, scale = np.zeros((2, *found.shape))
            with np.errstate(all="ignore"):
                for depths in cuts(a.shape[1] if alpha else 0, _BLOCK_EDGE):
                    left = np.asarray(a[rows, depths], np.float64)
                    right = np.asarray(b[depths, columns], np.float64)
                    expected += alpha * (left @ right)
                    scale += abs(alpha) * (np.abs(left) @ np.abs(right))
                if beta != 0 and c_before is not None:
                    expected += beta * c_before[rows, columns]
                    scale += np.abs(beta * c_before[rows, columns])
            scale = np.minimum(scale + max(1, abs(alpha)) * _SMALLEST, _LARGEST)  # for underflow
            excess = _excess(found, expected, (a.shape[1] + 2) * EPSILON * scale)
            wrong += int(np.count_nonzero(excess > 1))
            i, j = map(int, np.unravel_index(np.argmax(excess), excess.shape))
            if excess[i, j] > worst.worst:
                where = (rows.start + i, columns.start + j) if excess[i, j] > 1 else None
                values = float(found[i, j]), float(expected[i, j])
                worst = Verdict(0, c.size, float(excess[i, j]), where, *values)
    return replace(worst, wrong=wrong)


class ProjectionCheck(Generic[M]):
    """C x against alpha A (B x) + beta C0 x, for a vector x that has no small entry.

    One wrong element moves its row's sum by at least half its error. Make this before the product
    runs: it reads the old C then, and needs no copy of it.
    """

    def __init__(
        self,
        project: Callable[[M, Matrix, Matrix], Matrix],
        sizes: tuple[int, int, int],
        alpha: float,
        a: M,
        b: M,
        beta: float,
        c_before: M | None,
        seed: int | None = None,
    ) -> None:
        """Compute the expected sums. `project` is `project_rows` for the operands' type."""
        m, n, k = sizes
        random = np.random.default_rng(seed)
        x = random.uniform(0.5, 1.0, n) * random.choice((-1.0, 1.0), n)
        self._x = x = x / 2 ** int(n).bit_length()  # so that no sum overflows
        self._project, self._beta, self._roundings = project, beta, k + n + 2
        # Underflow has an absolute error, as if each norm were at least this.
        self._least_norm = self._roundings * _SMALLEST
        self._product = np.zeros((2, m))  # alpha A B x, and the norm of its terms
        if alpha != 0:
            b_x, b_norms = project(b, x, np.abs(x))
            sums, norms = project(a, b_x, np.hypot(b_norms, b_x) + self._least_norm)
            with np.errstate(all="ignore"):
                self._product = alpha * np.array([sums, norms + self._least_norm])
        self.rebase(c_before)

    def rebase(self, c_before: M | None) -> None:
        """Expect the same product again, added to this C."""
        self._expected, self._norms = self._product
        if self._beta != 0 and c_before is not None:
            sums, norms = self._project(c_before, self._x, np.abs(self._x))
            with np.errstate(all="ignore"):
                self._expected = self._expected + self._beta * sums
                self._norms = np.hypot(self._norms, self._beta * (norms + self._least_norm))

    def check(self, c: M) -> Verdict:
        expected, (found, norms) = self._expected, self._project(c, self._x, np.abs(self._x))
        # Sums of one sign grow beyond their terms' spread, which the result's own size shows.
        spread = np.hypot(self._norms, norms) + self._least_norm
        excess = _excess(found, expected, _DEVIATIONS * EPSILON * self._roundings**0.5 * spread)
        worst = float(excess.max(initial=0.0))
        if worst <= 1:
            return Verdict(0, len(excess), worst)
        row, wrong = int(np.argmax(excess)), int(np.count_nonzero(excess > 1))
        return Verdict(
            wrong, len(excess), worst, (row, -1), float(found[row]), float(expected[row])
        )


class QuickCheck(ProjectionCheck[Matrix]):
    """The projection check for NumPy arrays."""

    def __init__(
        self, alpha: float, a: Matrix, b: Matrix, beta: float = 0.0, c_before: Matrix | None = None
    ) -> None:
        sizes = a.shape[0], b.shape[1], a.shape[1]
        super().__init__(project_rows, sizes, alpha, a, b, beta, c_before)


def fill_random(matrix: Matrix, seed: int | tuple[int, ...]) -> Matrix:
    """Fill uniformly from [-1, 1), on every core. Only seed, shape and order decide the values."""
    rows = matrix if runs_along_rows(matrix) else matrix.T
    scratch = _Scratch()

    def fill(chunk: slice) -> None:
        values = scratch.like(part := rows[chunk])
        np.random.default_rng((*np.atleast_1d(seed), chunk.start)).random(out=values)
        values *= 2.0
        np.subtract(values, 1.0, out=part)

    for_row_chunks(rows, fill)
    return matrix


def project_rows(matrix: Matrix, vector: Matrix, weights: Matrix) -> Matrix:
    """Return matrix @ vector, and the 2-norm of each row of matrix * weights, in one array.

    It takes one pass, and a second over the rows whose squares leave the range of a float64.
    """
    with np.errstate(all="ignore"):
        totals = _sums_and_squares(matrix, vector, weights**2)
    norms = np.sqrt(totals[1], out=totals[1])
    is_unsafe = ~(_is_safe(norms) & _is_safe(weights).all())

    def rescale(chunk: slice) -> None:
        if not is_unsafe[chunk].any():
            return
        norms[chunk] = 0.0
        if matrix[chunk].any():  # a C of zeros is common
            with np.errstate(all="ignore"):
                terms = np.abs(matrix[chunk] * weights)
                largest = terms.max(axis=1, initial=_SMALLEST)
                terms /= largest[:, None]
                norms[chunk] = largest * np.sqrt(np.einsum("ij,ij->i", terms, terms))

    if is_unsafe.any():
        for_row_chunks(matrix, rescale)
    return totals


def _is_safe(values: Matrix) -> Matrix:
    return (_SAFE_RANGE[0] < values) & (values < _SAFE_RANGE[1])


def _sums_and_squares(matrix: Matrix, vector: Matrix, weights: Matrix) -> Matrix:
    """Return matrix @ vector and matrix² @ weights as the rows of one array, in one pass."""
    by_rows = runs_along_rows(matrix)
    stored = matrix if by_rows else matrix.T
    totals, adding, scratch = np.zeros((2, matrix.shape[0])), threading.Lock(), _Scratch()

    def project(chunk: slice) -> None:
        block = np.asarray(stored[chunk], np.float64)
        with np.errstate(all="ignore"):
            squares = np.square(block, out=scratch.like(block))
            # np.dot lets go of the GIL, which matmul keeps when its result is short.
            if by_rows:
                totals[:, chunk] = np.dot(block, vector), np.dot(squares, weights)
                return
            sums = np.dot(vector[chunk], block), np.dot(weights[chunk], squares)
            with adding:
                np.add(totals, sums, out=totals)

    if matrix.size:
        each_chunk = partial(BLAS_THREADS.call_with, 1, RUNTIME.without_fork, project)
        for_row_chunks(stored, each_chunk)
    return totals


class _Scratch(threading.local):
    """Memory that each thread reuses, since a new array for each chunk is mostly page faults."""

    memory: Matrix = np.empty(0)

    def like(self, block: Matrix) -> Matrix:
        if self.memory.size < block.size:
            self.memory = np.empty(block.size)
        return self.memory[: block.size].reshape(block.shape)


def _excess(found: Matrix, expected: Matrix, bound: Matrix) -> Matrix:
    """Return each error over its bound. Whatever is not finite is infinitely wrong."""
    with np.errstate(all="ignore"):
        error = np.abs(found - expected)
        ratio = np.where(error == 0, 0.0, error / bound)
    return np.where(np.isfinite(ratio) & np.isfinite(bound), ratio, np.inf)
