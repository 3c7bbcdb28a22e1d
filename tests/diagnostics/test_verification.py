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
