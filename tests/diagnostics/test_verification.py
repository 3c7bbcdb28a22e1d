"""The checks pass right products and fail wrong ones."""

import numpy as np
import pytest

from caldgemm.diagnostics.verification import QuickCheck, check_elements, fill_random


@pytest.fixture(params=["C", "F"])
def matrices(request):
    shapes = (900, 700), (700, 800), (900, 800)
    return [fill_random(np.empty(shape, order=request.param), i) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("shift", [0.0, 5.0], ids=["mixed signs", "one sign"])
def test_right_products_pass(matrices, shift):
    a, b, c = (matrix + shift for matrix in matrices)
    result = -0.7 * (a @ b) + 2 * c
    assert QuickCheck(-0.7, a, b, 2.0, c).check(result).passed
    assert check_elements(-0.7, a, b, 2.0, c, result).passed


@pytest.mark.parametrize("error", [1e-8, np.nan, np.inf])
def test_one_wrong_element_fails_both(matrices, error):
    a, b, c = matrices
    result = a @ b + c
    result[612, 345] += error
    quick, full = (
        QuickCheck(1.0, a, b, 1.0, c).check(result),
        check_elements(1.0, a, b, 1.0, c, result),
    )
    assert (quick.wrong, quick.where, full.wrong, full.where) == (1, (612, -1), 1, (612, 345))


def test_single_precision_fails_both(matrices):
    a, b, _ = matrices
    result = (a @ b).astype(np.float32).astype(float)
    assert not QuickCheck(1.0, a, b).check(result).passed
    assert not check_elements(1.0, a, b, 0.0, None, result).passed


def test_filling_depends_on_the_seed_alone():
    first, again, other = (fill_random(np.empty((1500, 1000)), seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not (first == other).any()
    assert len(np.unique(first)) == first.size


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("of_a", "of_b", "alpha"),
    [
        (1e160, 1, 1),
        (1e-170, 1, 1),
        (1, 1e306, 1),
        (1e-290, 1, -1),
        (1e-300, 1e307, 1),
        (1e100, 1e100, 1e-200),
        (1, 1, 1e200),
        (np.logspace(-250, 250, 30)[:, None], 1, 1),
        (np.logspace(-250, 250, 20), np.logspace(250, -250, 20)[:, None], 1),
    ],
)
def test_both_tell_right_from_wrong_at_any_scale(order, of_a, of_b, alpha):
    a = fill_random(np.empty((30, 20), order=order), 1) * of_a
    b = fill_random(np.empty((20, 400), order=order), 2) * of_b
    product = alpha * (a @ b)
    c = np.array(product[:, ::-1], order=order)
    result, quick = product + 0.5 * c, QuickCheck(alpha, a, b, 0.5, c)
    assert quick.check(result).passed
    assert check_elements(alpha, a, b, 0.5, c, result).passed
    result[7, 5] += 1e-9 * np.abs(result[7]).max()
    assert quick.check(result).where == (7, -1)
    assert check_elements(alpha, a, b, 0.5, c, result).where == (7, 5)


@pytest.mark.parametrize("scale", [1e-160, 1e-162, 1e-170])
def test_products_that_underflow_pass(scale):
    a, b = (fill_random(np.empty((50, 50)), seed) * scale for seed in (1, 2))
    result = (3 * a) @ b
    assert QuickCheck(3.0, a, b).check(result).passed
    assert check_elements(3.0, a, b, 0.0, None, result).passed
