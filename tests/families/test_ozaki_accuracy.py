"""These tests hold the certificate and the emulated product to exact arithmetic."""

import functools
import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from support import integers
from support.ozaki import load, normal

from benchmarks.accuracy_cases import Reference, cases, exact_product
from caldgemm.engine.sampling import defies_emulation
from caldgemm.families.ozaki.moduli import COUNTS, MAX_DEPTH, MODULI

# The moduli that each kind of data takes; 0 is the native kernel.
EXPECTED = {
    "normal": 14,
    "uniform(0, 1)": 14,
    "uniform(-1, 1)": 14,
    "small integers": 14,
    "rows of A and columns of B scaled": 14,
    "a row of zeros": 14,
    "every eighth entry zero": 14,
    "QᵀQ": 14,
    "LU update, k = 1024": 14,
    "subnormal × 1e300": 14,
    "1e308 × 1e-308": 14,
    "φ = 0.5": 14,
    "φ = 1": 14,
    "φ = 2": 16,
    "φ = 4": 0,
    "graded along k by 10": 14,
    "graded along k by 1e6": 0,
    "Gaussian kernel × dense": 14,
    "Hilbert²": 15,
    "banded × dense": 15,
    "1% sparse × dense": 15,
    "10% sparse²": 15,
    "1% sparse²": 0,
    "triangular × dense, first rows": 0,
    "triangular × dense, later rows": 15,
    "block diagonal²": 0,
    "uniform(1, 2) × identity": 16,
    "normal × permutation": 0,
    "an outlier of 1e8": 0,
    "Demmel's test, exponents ±32": 0,
}
all_cases = functools.cache(cases)


def test_every_case_has_an_expectation():
    assert list(all_cases()) == list(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_data_takes_the_fewest_moduli_and_meets_the_bound(emulator, name):
    a, b = all_cases()[name]
    step = emulator.step(a, b)
    assert step.certificate.moduli == EXPECTED[name]
    assert (step.certificate.reason is None) == bool(EXPECTED[name])
    load(step, a, b, stride=6)


def test_samples_foretell_only_rejections():
    foretold = {name for name, operands in all_cases().items() if defies_emulation(*operands)}
    # Four in five of their elements fail, or more.
    assert {"block diagonal²", "graded along k by 1e6", "Demmel's test, exponents ±32"} <= foretold
    assert not any(EXPECTED[name] for name in foretold)


@pytest.mark.parametrize("moduli", COUNTS)
def test_integers_give_the_correctly_rounded_product(emulator, moduli):
    """The rows are nearly parallel and as long as the moduli allow, so products reach ±0.49 P."""
    rng = np.random.default_rng(moduli)
    limit = math.sqrt(0.49 * math.prod(MODULI[:moduli]))
    rows = 1 + normal(24, 50, moduli) / 100
    rows *= (
        limit * np.linspace(-0.9999, 0.9999, 24)[:, None] / np.linalg.norm(rows, axis=1)[:, None]
    )
    rows[8:16] *= rng.choice([-1, 1], (8, 50))  # these cancel
    a = np.rint(rows)
    step = emulator.step(a, a.T)
    step.certificate = SimpleNamespace(moduli=moduli)
    np.testing.assert_array_equal(step.result(), exact_product(a, a.T).astype(float))


def test_the_one_rounding_is_to_nearest_even_and_sees_every_bit(emulator):
    # The products are ±2^100, plus half a unit in the last place or three halves, plus -1, 0 or 1.
    tails = [(halves, last) for halves in (1, 3) for last in (-1, 0, 1)]
    a = np.array([[sign * 2.0**50, sign * h * 2.0**23, x] for sign in (1, -1) for h, x in tails])
    b = np.array([[2.0**50], [2.0**24], [1.0]])
    step = emulator.step(a, b)
    assert step.certificate.moduli == 14
    np.testing.assert_array_equal(step.result(), exact_product(a, b).astype(float))


def test_ties_in_the_input_leave_no_bias(emulator):
    # With a norm of 2^54.2, the rows keep their whole part. Rounding ties up would be 128 off.
    a, b = np.zeros((2, 1, 257))
    a[0, 0], a[0, 1:], b[0, 1:] = 2.0**54.2, np.arange(256) + 0.5, 1
    step = emulator.step(a, b.T)
    step.certificate = SimpleNamespace(moduli=14)
    assert step.result() == a[0, 1:].sum()


@pytest.mark.parametrize("a", [1 + np.random.default_rng(0).random((40, 300)), normal(40, 300)])
def test_identity_changes_nothing(emulator, a):
    """A single term may have no error at all, however deep the panel is."""
    np.testing.assert_array_equal(emulator.step(a, np.eye(300)).result(), a)
    np.testing.assert_array_equal(emulator.step(np.eye(40), a).result(), a)


def test_an_entry_that_scales_to_nothing_is_not_exact(emulator):
    step = emulator.step(np.array([[1e300, 1e-300]]), np.array([[0.0], [1e30]]))
    assert (step.certificate.moduli, step.result()) == (0, 1e-300 * 1e30)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("transposed", [False, True])
def test_inf_and_nan_run_natively_even_against_zeros(emulator, special, transposed):
    a, b = integers(150, 200), np.zeros((200, 3))
    a[133, 177], b[:, 0] = special, 1
    a, b = (b.T, a.T) if transposed else (a, b)
    step = emulator.step(a, b)
    assert (step.certificate.moduli, step.certificate.reason) == (0, "it holds Inf or NaN")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(step.result(), np.einsum("ik,kj", a, b))
    assert not emulator.moduli(a * (np.abs(a) != 1), b * (np.abs(b) != 1))


@pytest.mark.parametrize("scale", [1e-160, 1e154])
def test_products_that_may_underflow_or_overflow_run_natively(emulator, scale):
    certificate = emulator.step(normal(4, 100) * scale, normal(100, 4) * scale).certificate
    assert (certificate.moduli, certificate.reason) == (0, "its exponents are out of range")


@pytest.mark.parametrize("exponents", [range(-968, -944), range(1000, 1024)], ids=["low", "high"])
def test_results_are_exact_up_to_the_ends_of_the_range(emulator, exponents):
    # The rows cancel to 2^-104 of their norms, which at the low end is subnormal.
    x = 1 + 2.0**-52
    a, b = np.array([[x, 1], [1, 1]]), np.array([[x, 1], [-(1 + 2.0**-51), 1]])
    accepted = []
    for exponent in exponents:
        step = emulator.step(np.ldexp(a, exponent), b)
        accepted.append(bool(step.certificate.moduli))
        if accepted[-1]:
            expected = exact_product(a, b) * Fraction(2) ** exponent
            np.testing.assert_array_equal(step.result(), expected.astype(float))
    assert accepted[0] != accepted[-1]


def test_zeros_are_emulated_whatever_they_multiply(emulator):
    step = emulator.step(np.full((3, 70), -0.0), normal(70, 5) * 1e200 ** normal(70, 5).clip(-1, 1))
    assert step.certificate.moduli == 14
    assert step.result(-1.0).tobytes() == np.zeros((3, 5)).tobytes()


def test_padding_along_k_does_not_weaken_the_certificate(emulator):
    a = 1 + np.random.default_rng(0).random((9, 3))
    assert emulator.moduli(a * 0.1, a.T * 0.1) == 14


@pytest.mark.parametrize("seed", range(4))
def test_one_structural_zero_rejects_its_step_unless_it_is_exact(emulator, seed):
    """Only the product bound sees the zero, and it must pair each sum with its own two rows."""
    rng, block = np.random.default_rng(seed), emulator.kernel.block
    a, b = normal(3 * block.rows, 256, seed), normal(256, 2 * block.columns, seed)
    i, j = rng.integers(len(a)), rng.integers(b.shape[1])
    a[i, ::2] = b[1::2, j] = 0
    a[i, 1] = 1e-9  # which no number of moduli holds exactly
    assert emulator.step(a, b).certificate.reason.startswith("its entries vary too widely")
    a[i], b[:, j] = np.rint(9 * a[i]), np.rint(9 * b[:, j])
    assert emulator.moduli(a, b)


def test_aligned_rounding_errors_come_near_the_bound_and_never_pass_it(emulator):
    """One large entry, which meets a zero, sets the scale. All the others round down by a half."""
    b, loads = np.ones((1024, 1)), {}
    b[0] = 0
    for exponent in np.arange(47.0, 43.0, -0.125):
        a = np.full((1, 1024), np.floor(2**exponent) + 0.5 - 2**-6)
        a[0, 0] = 2.0**53.9
        step = emulator.step(a, b)
        loads.setdefault(step.certificate.moduli, []).append(load(step, a, b))
    assert set(loads) >= {14, 15}
    assert max(loads[14]) > 0.5


def spread_magnitudes(rng, depth):
    noise = rng.standard_normal((2, 3, depth))
    return lambda strength: noise * np.exp(4 * strength * noise[:, ::-1, ::-1])


def opposed_magnitudes(rng, depth):
    noise, signs = rng.random((2, 3, depth)), rng.choice([-1.0, 1.0], depth)
    return lambda strength: noise * 1e4 ** (strength * np.array([[signs], [-signs]]))


def hidden_outliers(rng, depth):
    noise = 1 + rng.random((2, 3, depth))
    noise[0, :, 1] = noise[1, :, 0] = 0
    return lambda strength: noise * 1e9 ** (strength * np.eye(2, depth)[:, None])


@pytest.mark.parametrize("depth", [5, 64, 700])
@pytest.mark.parametrize("family", [spread_magnitudes, opposed_magnitudes, hidden_outliers])
def test_data_on_the_edge_of_each_verdict_meets_the_bound(emulator, family, depth):
    operands = family(np.random.default_rng(depth), depth)
    assert emulator.moduli(operands(0)[0], operands(0)[1].T)
    assert not emulator.moduli(operands(3)[0], operands(3)[1].T)
    for moduli in COUNTS:
        passes, fails = 0.0, 3.0
        for _ in range(12):
            a, b = operands(middle := (passes + fails) / 2)
            if 0 < emulator.moduli(a, b.T) <= moduli:
                passes = middle
            else:
                fails = middle
        a, b = operands(passes)
        load(emulator.step(a, b.T), a, b.T)


def test_the_deepest_panel_overflows_no_sum(emulator):
    # Constant rows give every term the same residues, the largest among them.
    a = np.arange(-16.0, 16)[:, None] * np.full(MAX_DEPTH, 12345.0)
    step = emulator.step(a, a.T)
    assert step.certificate.moduli == 14
    np.testing.assert_array_equal(step.result(), a @ a.T)


@pytest.mark.parametrize("depths", [(1, 1, 1, 1), (2, 2, 2, 2), (130, 3, 70, 257)], ids=str)
def test_emulated_and_native_slices_add_up_within_dgemms_bound(emulator, depths):
    a, b, c = abs(normal(6, sum(depths), 1)), abs(normal(sum(depths), 7, 2)), normal(6, 7, 3)
    a[0, depths[0]], b[depths[0]] = 1e-300, b[depths[0]] * 1e-9  # spoils the second slice
    a[0, depths[0] + 1 : sum(depths[:2])] = 0
    result, beta, verdicts = c, -1 / 3, []
    starts = np.cumsum(depths[:-1])
    for x, y in zip(np.hsplit(a, starts), np.vsplit(b, starts), strict=True):
        step = emulator.step(x, y)
        result, beta = step.result(0.7, beta, result), 1.0
        verdicts.append(bool(step.certificate.moduli))
    assert verdicts == [True, False, True, True]
    assert Reference(a, b, 0.7, -1 / 3, c).errors(result).max() <= sum(depths) + 2
