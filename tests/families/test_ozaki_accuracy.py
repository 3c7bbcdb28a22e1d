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
    "normal": 15,
    "uniform(0, 1)": 15,
    "uniform(-1, 1)": 15,
    "small integers": 14,
    "rows of A and columns of B scaled": 15,
    "a row of zeros": 15,
    "every eighth entry zero": 15,
    "differences of integers near 4.4e15": 15,
    "genotypes × heights, k = 32768": 15,
    "rare genotypes × heights, k = 32768": 16,
    "two values × uniform(0, 1)": 15,
    "constant rows × uniform(0, 1)": 15,
    "normal, k = 3": 16,
    "uniform(1, 2), k = 3": 14,
    "QᵀQ": 15,
    "LU update, k = 1024": 15,
    "subnormal × 1e300": 15,
    "1e308 × 1e-308": 15,
    "φ = 0.5": 15,
    "φ = 1": 15,
    "φ = 2": 16,
    "φ = 4": 0,
    "graded along k by 10": 15,
    "graded along k by 1e6": 0,
    "Gaussian kernel × dense": 15,
    "Hilbert²": 16,
    "banded × dense": 16,
    "1% sparse × dense": 16,
    "10% sparse²": 16,
    "1% sparse²": 0,
    "triangular × dense, first rows": 0,
    "triangular × dense, later rows": 16,
    "block diagonal²": 0,
    "uniform(1, 2) × identity": 16,
    "normal × permutation": 0,
    "an outlier of 1e8": 0,
    "Demmel's test, exponents ±32": 0,
}
all_cases = functools.cache(cases)


def force_moduli(trial, moduli):
    event = trial.certificate.event
    trial.step.certificate = SimpleNamespace(
        event=event, conversions=(), reason=None, moduli=moduli
    )


def test_every_case_has_an_expectation():
    assert list(all_cases()) == list(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_data_takes_its_moduli_and_meets_the_bound(emulator, name):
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
    force_moduli(step, moduli)
    np.testing.assert_array_equal(step.result(), exact_product(a, a.T).astype(float))


def test_the_one_rounding_is_to_nearest_even_and_sees_every_bit(emulator):
    # The products are ±2^100, plus half a unit in the last place or three halves, plus -1, 0 or 1.
    tails = [(halves, last) for halves in (1, 3) for last in (-1, 0, 1)]
    a = np.array([[sign * 2.0**50, sign * h * 2.0**23, x] for sign in (1, -1) for h, x in tails])
    b = np.array([[2.0**50], [2.0**24], [1.0]])
    step = emulator.step(a, b)
    assert step.certificate.moduli == 14
    np.testing.assert_array_equal(step.result(), exact_product(a, b).astype(float))


@pytest.mark.parametrize("fraction", [0.25, 0.5, 0.75])
def test_equal_entries_do_not_round_alike(emulator, fraction):
    # With a norm of 2^54.2, the row keeps its whole part. To nearest, it would be 1024 or more off.
    a, b = np.zeros((2, 1, 4097))
    a[0, 0], a[0, 1:], b[0, 1:] = 2.0**54.2, 6 + fraction, 1
    step = emulator.step(a, b.T)
    force_moduli(step, 14)
    assert abs(step.result() - a[0, 1:].sum()) < 100


@pytest.mark.parametrize("name", [name for name in EXPECTED if "genotypes" in name])
def test_rows_with_few_values_are_as_accurate_as_others(emulator, name):
    a, b = all_cases()[name]
    errors = Reference(a, b[:, :1]).errors(emulator.step(a, b).result()[:, :1])
    assert np.sqrt(np.mean(errors**2)) < 0.2


@pytest.mark.parametrize("depth", [64, 16384])
@pytest.mark.parametrize(("terms", "first"), [(2, 0), (2, 2**59), (32, 2**59)])
@pytest.mark.parametrize("transposed", [False, True])
def test_integers_are_exact_where_every_dgemm_is(emulator, depth, terms, first, transposed):
    """A large first column meets zeros, and would have the rest rounded."""
    rng = np.random.default_rng(depth)
    a, b = rng.integers(0.97 * 2**53 / terms, 2**53 / terms, (8, depth)), np.zeros((depth, 8), int)
    a[:, 0], b[1 : terms + 1] = first, rng.choice([-1, 1], (terms, 8))
    a, b = (b.T, a.T) if transposed else (a, b)
    step = emulator.step(a * 2.0**-70, b * 8.0)
    assert step.certificate.moduli
    np.testing.assert_array_equal(step.result() * 2.0**67, a @ b)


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


@pytest.mark.parametrize("depth", [2, 3, 4, 6])
def test_a_search_of_short_sums_never_passes_the_textbook_bound(emulator, depth):
    """One large entry sets a row's scale, and meets a tiny one. The others lose their last bits."""
    rng, taken = np.random.default_rng(depth), set()
    for exponent in np.arange(0, 13, 0.25):
        a, b = 1 + rng.random((24, depth)) / 64, 1 + rng.integers(0, 4, (depth, 2)) / 64
        a[:, 0], b[0] = 2**exponent, 2.0**-20
        step = emulator.step(a, b)
        load(step, a, b)
        taken.add(step.certificate.moduli)
    assert taken >= {0, 15, 16}


def test_two_terms_are_allowed_less_than_the_square_root_would_give(emulator):
    # With 14 moduli, E/2 is 0.3 eps L. The square root would allow 1, but tau is 1/4.
    assert emulator.moduli(np.array([[1.25, 1e-4]]), np.array([[0.375], [1.0]])) == 16


def test_errors_aligned_against_the_dither_come_near_the_bound_and_never_pass_it(emulator):
    """One large entry, which meets a zero, sets the scale. The others that count lose 7/8."""
    mixed = np.arange(1, 1025, dtype=np.uint32) * np.uint32(0x9E3779B9)
    dither = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B) / 2**32
    b, loads = 1.0 * (dither < 1 / 8)[:, None], {}
    b[0] = 0
    for exponent in np.arange(49.875, 48.0, -0.125):
        a = np.full((1, 1024), np.floor(2**exponent) + 7 / 8)
        a[0, 0] = 2.0**61.5
        step = emulator.step(a, b)
        loads.setdefault(step.certificate.moduli, []).append(load(step, a, b))
    assert set(loads) == {0, 16}
    assert max(loads[16]) > 0.3  # the product bound alone reaches half of the promise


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
    for moduli in COUNTS[1:]:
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
    assert Reference(a, b, 0.7, -1 / 3, c).errors(result).max() <= (sum(depths) + 2) / 2
