"""Kinds of data that test an emulated product, and its error in exact arithmetic."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from caldgemm.arrays import Matrix

EPS = Fraction(1, 2**52)
_LU_DEPTH = 1024  # a deeper factorisation takes seconds
_DEEPEST = 32768  # of a step, where roundings that line up do the most harm


def cases(depth: int = 4096, extent: int = 32) -> dict[str, tuple[Matrix, Matrix]]:
    """Return A and B by name. A structured one is `extent` rows spread over a square matrix."""
    rng = np.random.default_rng(depth)
    x, y, v, w = rng.standard_normal((4, extent, depth))
    r, s = rng.random((2, extent, depth))
    p, i = np.arange(depth), np.linspace(0, depth - 1, extent).astype(int)[:, None]
    corner, blocks, hilbert = i + p == 0, p // 256 == i // 256, 1 / (i + p + 1)
    q = np.linalg.qr(x.T)[0].T
    lu = scipy.linalg.lu_factor(rng.standard_normal((_LU_DEPTH + extent,) * 2))[0]
    powers, rotated = np.exp2(np.rint(np.linspace(-32, 32, depth))), (i + p) % depth
    heights = rng.normal(170, 10, (extent // 4, _DEEPEST))
    common, rare = _genotypes(rng, extent // 2, 0.05, 0.5), _genotypes(rng, extent // 2, 2e-4, 1e-2)
    huge = np.rint(rng.uniform(4.37e15, 4.48e15, (extent, depth)))
    rows = {
        "normal": (x, y),
        "uniform(0, 1)": (r, s),
        "uniform(-1, 1)": (2 * r - 1, 2 * s - 1),
        "small integers": (np.rint(9 * x), np.rint(9 * y)),
        "rows of A and columns of B scaled": (x * 1e20 ** v[:, :1], y * 1e20 ** w[:, :1]),
        "a row of zeros": (x * (i > 0), y),
        "every eighth entry zero": (x * (p % 8 > 0), y),
        "differences of integers near 4.4e15": (huge, 1.0 * (p == (i + 1) % depth) - (p == i)),
        f"genotypes × heights, k = {_DEEPEST}": (common, heights),
        f"rare genotypes × heights, k = {_DEEPEST}": (rare, heights),
        "two values × uniform(0, 1)": (np.where(x > 1, v[:, :1], w[:, :1]), s),
        "constant rows × uniform(0, 1)": (np.repeat(x[:, :1], depth, axis=1), s),
        "normal, k = 3": (x[:, :3], y[:, :3]),
        "uniform(1, 2), k = 3": (1 + r[:, :3], 1 + s[:, :3]),
        "QᵀQ": (q, q),
        f"LU update, k = {_LU_DEPTH}": (lu[-extent:, :-extent], lu[:-extent, -extent:].T),
        "subnormal × 1e300": (x * 1e-310, y * 1e300),
        "1e308 × 1e-308": (r * 1.7e308, y * 1e-308),
        **{f"φ = {phi}": (x * np.exp(phi * v), y * np.exp(phi * w)) for phi in (0.5, 1, 2, 4)},
        "graded along k by 10": (x * 10 ** (p / depth), y / 10 ** (p / depth)),
        "graded along k by 1e6": (x * 1e6 ** (p / depth), y / 1e6 ** (p / depth)),
        "Gaussian kernel × dense": (np.exp(-((10 * (p - i) / depth) ** 2)), y),
        "Hilbert²": (hilbert, hilbert),
        "banded × dense": (x * (abs(p - i) <= 32), y),
        "1% sparse × dense": (x * (r < 0.01), y),
        "10% sparse²": (x * (r < 0.1), y * (s < 0.1)),
        "1% sparse²": (x * (r < 0.01), y * (s < 0.01)),
        "triangular × dense, first rows": (x * (p <= i), y),
        "triangular × dense, later rows": (x * (p <= i + 128), y),
        "block diagonal²": (x * blocks, y * blocks),
        "uniform(1, 2) × identity": (1 + r, 1.0 * (p == i)),
        "normal × permutation": (x, 1.0 * (rng.permutation(depth) == i)),
        "an outlier of 1e8": (np.where(corner, 1e8, x), y),
        "Demmel's test, exponents ±32": (
            ((1 + r[0]) * powers)[rotated],
            ((1 + r[0]) / powers)[rotated],
        ),
    }
    return {name: (a, b.T) for name, (a, b) in rows.items()}


def _genotypes(rng: np.random.Generator, rows: int, least: float, most: float) -> Matrix:
    """Draw standardised counts of an allele. A row has three values, so its roundings repeat."""
    counts = rng.binomial(2, rng.uniform(least, most, (rows, 1)), (rows, _DEEPEST))
    return np.asarray((counts - counts.mean(1, keepdims=True)) / counts.std(1, keepdims=True))


def fractions(x: Matrix) -> NDArray[Any]:
    return np.array([[Fraction(value) for value in row] for row in x.tolist()])


def exact_product(a: Matrix, b: Matrix) -> NDArray[Any]:
    """Return A times B as fractions. Summing Python's integers is much quicker than fractions."""

    def integers(x: Matrix) -> tuple[NDArray[Any], Fraction]:
        mantissas, exponents = np.frexp(x)
        least = int(exponents.min())
        digits = np.ldexp(mantissas, 53).astype(np.int64).astype(object)
        return digits << (exponents - least).astype(object), Fraction(2) ** (least - 53)

    (x, x_unit), (y, y_unit) = integers(a), integers(b)
    return np.asarray(x @ y * (x_unit * y_unit))


class Reference:
    """alpha·A·B + beta·C in exact arithmetic, against which results are measured."""

    def __init__(
        self, a: Matrix, b: Matrix, alpha: float = 1.0, beta: float = 0.0, c: Matrix | None = None
    ) -> None:
        old = 0 if c is None else fractions(c) * Fraction(beta)
        self._exact = exact_product(a, b) * Fraction(alpha) + old
        self._unit = (exact_product(abs(a), abs(b)) * abs(Fraction(alpha)) + abs(old)) * EPS

    def errors(self, result: Matrix) -> Matrix:
        """Return each element's error in units of eps·(|alpha|·|A|·|B| + |beta|·|C|)."""
        misses = abs(fractions(result) - self._exact)
        ratios = [
            float(miss / unit) if unit else math.inf if miss else 0.0
            for miss, unit in zip(misses.flat, self._unit.flat, strict=True)
        ]
        return np.reshape(ratios, result.shape)
