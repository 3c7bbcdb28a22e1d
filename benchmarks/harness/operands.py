"""Random operands, and the referees of their products."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.bench import Bench
from caldgemm import Engine
from caldgemm.api import empty_for
from caldgemm.arrays import Matrix
from caldgemm.cpu.elementwise import for_row_chunks
from caldgemm.diagnostics.verification import QuickCheck, project_rows
from caldgemm.execution.problem import Operands

_ARENA_ROW = 4096
# Narrower than any tile, so that a tile which is never written keeps some NaN.
_POISON_STRIDE = 61


class Product(NamedTuple):
    """A product at full scale."""

    m: int
    n: int
    k: int
    alpha: float = 1.0
    beta: float = 0.0
    stack: tuple[int, ...] = ()
    is_complex: bool = False

    def shapes(self, bench: Bench) -> list[tuple[int, ...]]:
        """Return those of A, B and C, counted in doubles."""
        m, n, k = map(bench.edge, (self.m, self.n, self.k))
        doubles = 2 if self.is_complex else 1
        return [(*self.stack, rows, doubles * width) for rows, width in ((m, k), (k, n), (m, n))]


def cube(edge: int) -> Product:
    return Product(edge, edge, edge)


def fill_normal(matrix: Matrix, seed: int) -> Matrix:
    def fill(rows: slice) -> None:
        np.random.default_rng([seed, rows.start]).standard_normal(out=matrix[rows])

    for_row_chunks(matrix, fill)
    return matrix


class Arena:
    """One block of normal random numbers, with A and B at its start and every C beyond them."""

    def __init__(self, bench: Bench, products: Iterable[Product], pinned: bool) -> None:
        self._bench, self.memory = bench, "pinned" if pinned else "plain"
        sizes = [list(map(math.prod, one.shapes(bench))) for one in products]
        input_rows = math.ceil(max(a + b for a, b, _ in sizes) / _ARENA_ROW)
        shape = input_rows + math.ceil(max(c for *_, c in sizes) / _ARENA_ROW), _ARENA_ROW
        block = empty_for(bench.config(), shape) if pinned else np.empty(shape)
        self._block, self._c_start = fill_normal(block, 0).reshape(-1), input_rows * _ARENA_ROW

    def operands(self, product: Product) -> Operands:
        shapes = product.shapes(self._bench)
        starts = 0, math.prod(shapes[0]), self._c_start
        dtype = np.complex128 if product.is_complex else np.float64
        a, b, c = (
            self._block[start : start + math.prod(shape)].reshape(shape).view(dtype)
            for start, shape in zip(starts, shapes, strict=True)
        )
        return Operands(product.alpha, a, b, product.beta, c)

    def show_to_peers(self) -> None:
        if self.memory == "pinned":
            peers.share_pin(self._bench.device, self._block)


def multiply(operands: Operands, engine: Engine) -> Matrix:
    alpha, a, b, beta, c = operands.alpha, operands.a, operands.b, operands.beta, operands.c
    if (alpha, beta) == (1, 0):
        return np.asarray(engine.matmul(a, b, c))
    return engine.dgemm(alpha, a, b, beta, c, overwrite_c=True)


class ProductReferee:
    """The package's own check of a real product, along a random vector."""

    def __init__(self, operands: Operands) -> None:
        self._operands = operands
        self._check = QuickCheck(operands.alpha, operands.a, operands.b, operands.beta)

    def prepare(self) -> None:
        if self._operands.beta:
            self._check.rebase(self._operands.c)
        else:
            self._operands.c[::_POISON_STRIDE] = np.nan

    def error(self, result: Matrix) -> float:
        return self._check.check(result).worst


class MatmulReferee:
    """A check of `a @ b` that takes stacks and complex numbers too, on elements of about 1."""

    def __init__(self, operands: Operands) -> None:
        a, b, self._rows = operands.a, operands.b, self._real_rows(operands.c)
        self._x = np.random.default_rng(0).uniform(0.5, 1.0, len(self._rows.T))
        # A complex row's doubles times x is the real part of that row times this.
        vector = self._x.view(b.dtype).conj()
        self._expected = (a @ (b @ vector)[..., None]).real.reshape(-1)
        self._tolerance = 1e-12 * math.sqrt(len(self._x) * a.shape[-1])

    def prepare(self) -> None:
        self._rows[::_POISON_STRIDE] = np.nan

    def error(self, result: Matrix) -> float:
        found = project_rows(self._real_rows(result), self._x, self._x)[0]
        return float(np.abs(found - self._expected).max() / self._tolerance)

    @staticmethod
    def _real_rows(c: Matrix) -> Matrix:
        return c.reshape(-1, c.shape[-1]).view(np.float64)
