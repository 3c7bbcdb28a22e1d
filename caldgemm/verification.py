"""Checking a product: element by element, or in O(n²) by random vectors. NaN fails both."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from caldgemm import host
from caldgemm.execution.blas_library import BLAS_THREADS
from caldgemm.execution.threads import run_in_parallel
from caldgemm.runtime import RUNTIME
from caldgemm.views import Matrix, cuts, runs_along_rows

EPSILON = float(np.finfo(np.float64).eps)
_BLOCK_EDGE = 2048
_CHUNK_ELEMENTS = 1 << 19
# Rounding errors add like a random walk. This many standard deviations never come by chance.
_DEVIATIONS = 8.0
_FILL_CHUNK_ELEMENTS = 1 << 20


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
    """Hold each element to DGEMM's bound, (k + 2) * eps * (|alpha| |A| |B| + |beta| |C|)."""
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
            excess = _excess(found, expected, (a.shape[1] + 2) * EPSILON * scale)
            wrong += int(np.count_nonzero(excess > 1))
            i, j = map(int, np.unravel_index(np.argmax(excess), excess.shape))
            if excess[i, j] > worst.worst:
                where = (rows.start + i, columns.start + j) if excess[i, j] > 1 else None
                worst = Verdict(0, 0, float(excess[i, j]), where, found[i, j], expected[i, j])
    return Verdict(
        wrong, c.size, worst.worst, worst.where, float(worst.found), float(worst.expected)
    )


class QuickCheck:
    """Compares C x with alpha A (B x) + beta C0 x, for a vector x that has no small entry.

    One wrong element moves its row's sum by at least half its error. Make this before the product
    runs: it reads the old C then, and needs no copy of it.
    """

    def __init__(
        self, alpha: float, a: Matrix, b: Matrix, beta: float = 0.0, c_before: Matrix | None = None
    ) -> None:
        (m, k), n = a.shape, b.shape[1]
        random = np.random.default_rng()
        self._x = random.uniform(0.5, 1.0, n) * random.choice((-1.0, 1.0), n)
        self._product, variance = np.zeros((2, m))
        if alpha != 0:
            b_x, b_squares = _project(b, self._x, self._x**2)
            a_b_x, variance = _project(a, b_x, b_squares + b_x**2)
            self._product, variance = alpha * a_b_x, alpha**2 * variance
        self._beta = beta
        self._variance, self._roundings = variance, k + n + 2
        self.rebase(c_before)

    def rebase(self, c_before: Matrix | None) -> None:
        """Expect the same product again, added to this C."""
        self._expected, variance = self._product, self._variance
        if self._beta != 0 and c_before is not None:
            c_x, c_squares = _project(c_before, self._x, self._x**2)
            self._expected = self._expected + self._beta * c_x
            variance = variance + self._beta**2 * c_squares
        self._expected_variance = variance

    def check(self, c: Matrix) -> Verdict:
        found, squares = _project(c, self._x, self._x**2)
        # Sums of one sign grow beyond their terms' spread, which the result's own size shows.
        spread = np.sqrt(self._roundings * (self._expected_variance + squares))
        excess = _excess(found, self._expected, _DEVIATIONS * EPSILON * spread)
        worst = float(excess.max(initial=0.0))
        if worst <= 1:
            return Verdict(0, len(excess), worst)
        row = int(np.argmax(excess))
        wrong = int(np.count_nonzero(excess > 1))
        return Verdict(wrong, len(excess), worst, (row, -1), found[row], self._expected[row])


def fill_random(matrix: Matrix, seed: int | tuple[int, ...]) -> Matrix:
    """Uniform values in [-1, 1) on every core. They depend only on the seed, shape and order."""
    rows = matrix if runs_along_rows(matrix) else matrix.T

    def fill(chunk: slice) -> None:
        part = rows[chunk]
        values = np.random.default_rng((*np.atleast_1d(seed), chunk.start)).random(part.shape)
        values *= 2.0
        np.subtract(values, 1.0, out=part)

    for_row_chunks(rows, fill, _FILL_CHUNK_ELEMENTS)
    return matrix


def for_row_chunks(
    matrix: Matrix, function: Callable[[slice], object], elements: int = _CHUNK_ELEMENTS
) -> None:
    """Call `function` with slices that cover the matrix's rows, on every core."""
    chunks = list(cuts(matrix.shape[0], max(1, elements // max(1, matrix.shape[1]))))
    if len(chunks) == 1:
        function(chunks[0])
        return
    threads = host.thread_budget(host.allowed_cores())
    run_in_parallel([partial(function, chunk) for chunk in chunks], threads)


def _project(matrix: Matrix, vector: Matrix, weights: Matrix) -> tuple[Matrix, Matrix]:
    """matrix @ vector and matrix² @ weights, in one pass."""
    by_rows = runs_along_rows(matrix)
    stored = matrix if by_rows else matrix.T
    parts: dict[int, Matrix] = {}

    def project(chunk: slice) -> None:
        block = np.asarray(stored[chunk], np.float64)
        with np.errstate(all="ignore"), RUNTIME.fork_deferred():
            if by_rows:
                parts[chunk.start] = np.stack([block @ vector, np.square(block) @ weights])
            else:
                parts[chunk.start] = np.stack(
                    [vector[chunk] @ block, weights[chunk] @ np.square(block)]
                )

    if not matrix.size:
        return np.zeros(matrix.shape[0]), np.zeros(matrix.shape[0])
    with BLAS_THREADS.at(1):
        for_row_chunks(
            stored,
            project,
            _CHUNK_ELEMENTS if by_rows else max(_CHUNK_ELEMENTS, 64 * stored.shape[1]),
        )
    ordered = [parts[start] for start in sorted(parts)]
    sums, squares = np.concatenate(ordered, axis=1) if by_rows else np.sum(ordered, axis=0)
    return sums, squares


def _excess(found: Matrix, expected: Matrix, bound: Matrix) -> Matrix:
    """Each error over its bound. Whatever is not finite is infinitely wrong."""
    with np.errstate(all="ignore"):
        error = np.abs(found - expected)
        ratio = np.where(error == 0, 0.0, error / bound)
    return np.where(np.isfinite(ratio) & np.isfinite(bound), ratio, np.inf)
