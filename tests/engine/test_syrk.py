"""A matrix times its own transpose: dsyrk, matmul's symmetric results, and bare triangles."""

from itertools import product

import numpy as np
import pytest
from scipy.linalg import blas
from support import integers, opencl_engine, operands

import caldgemm
from caldgemm import Config, Engine
from caldgemm.execution.problem import Problem

assert_equal = np.testing.assert_array_equal


def mask_of(n, lower):
    return np.tri(n, dtype=bool) if lower else np.tri(n, dtype=bool).T


def window_of(matrix, order):
    """Copy a matrix into the middle of a larger array."""
    window = np.full(np.add(matrix.shape, 5), np.nan, order=order)[2:-3, 3:-2]
    window[...] = matrix
    return window


@pytest.mark.parametrize("tile", [None, 23])
def test_dsyrk_updates_one_triangle_in_every_layout(settings, tile):
    with Engine(Config(**settings, tile=tile, k_tile=tile)) as engine:
        for trans, lower, a_order, c_order in product((0, 1), (0, 1), "CF", "CF"):
            a, old = integers(*((37, 70) if trans else (70, 37))), integers(70, 70)
            old[~mask_of(70, lower)] = -0.0  # which adding zero would change
            expected = blas.dsyrk(2.0, a, -3.0, old, trans, lower)
            c = window_of(old, c_order)
            assert engine.dsyrk(2.0, window_of(a, a_order), -3.0, c, trans, lower, True) is c
            assert_equal(c, expected)
            assert np.signbit(c[~mask_of(70, lower)]).all()
            assert np.isnan(c.base).sum() == c.base.size - c.size


def test_dsyrk_returns_what_scipy_does_without_overwriting():
    a, c = integers(30, 20), integers(30, 30)
    assert_equal(caldgemm.dsyrk(2.0, a), blas.dsyrk(2.0, a))
    assert_equal(caldgemm.dsyrk(2.0, a.astype(int), trans=2), blas.dsyrk(2.0, a, trans=2))
    for beta in (0.0, 3.0):
        assert_equal(caldgemm.dsyrk(2, a, beta, c, lower=1), blas.dsyrk(2, a, beta, c, lower=1))
    assert_equal(c, integers(30, 30))


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("beta", [0.0, 1.0, -2.0])
def test_dsyrk_without_a_product_only_scales_its_triangle(lower, beta):
    old = integers(300, 300)
    for alpha, a in ((0.0, np.full((300, 4), np.nan)), (1.0, np.ones((300, 0)))):
        c = caldgemm.dsyrk(alpha, a, beta, np.asfortranarray(old), lower=lower, overwrite_c=True)
        assert_equal(c, np.where(mask_of(300, lower), beta * old, old))
    assert caldgemm.dsyrk(1.0, np.ones((0, 3))).shape == (0, 0)


def test_dsyrk_with_beta_zero_never_reads_c(settings):
    a, c = integers(150, 9), np.full((150, 300), np.nan)[::-1, ::2]
    with Engine(Config(**settings, tile=140)) as engine:
        engine.dsyrk(1.0, a[:, ::-1], 0.0, c, overwrite_c=True)
    assert_equal(c, np.where(mask_of(150, False), a @ a.T, np.nan))


def test_dsyrk_may_overwrite_its_own_input(settings):
    a = integers(50, 50)
    expected = blas.dsyrk(1.0, a, 1.0, a)
    with Engine(Config(**settings, tile=16)) as engine:
        assert_equal(engine.dsyrk(1.0, a, 1.0, a, overwrite_c=True), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": np.ones(3)}, ValueError, "a must be a matrix"),
        ({"a": np.ones((3, 2), complex)}, TypeError, "real numbers"),
        ({"alpha": 1j}, TypeError, "alpha"),
        ({"trans": "T"}, ValueError, "trans must be"),
        ({"lower": "L"}, ValueError, "lower must be"),
        ({"trans": 1}, ValueError, r"product is \(2, 2\)"),
        ({"c": np.ones((3, 3), np.float32)}, TypeError, "float64"),
    ],
)
def test_dsyrk_refuses_bad_arguments_before_it_writes(arguments, error, message):
    given = {"alpha": 1.0, "a": np.ones((3, 2)), "c": np.ones((3, 3))} | arguments
    with pytest.raises(error, match=message):
        caldgemm.dsyrk(**given, overwrite_c=True)
    assert (given["c"] == 1).all()


@pytest.mark.parametrize("triangle", ["lower", "upper"])
@pytest.mark.parametrize("order", "CF")
def test_any_square_product_can_be_kept_to_a_triangle(settings, triangle, order):
    a, b, old = operands(60, 60, 21)
    c = old.copy(order)
    with Engine(Config(**settings, tile=25)) as engine:
        problem = Problem.of(2.0, a, b, -1.0, c, triangle=triangle)
        engine._compute([problem], caldgemm.engine.call_log.CallLog())
    assert_equal(c, np.where(mask_of(60, triangle == "lower"), 2 * a @ b - old, old))


@pytest.mark.parametrize("tile", [None, 40])
def test_matmul_gives_exactly_symmetric_gram_matrices(settings, tile):
    random = np.random.default_rng(0).standard_normal((3, 131, 190))
    one, stack = random[0], random[:, :90, :50]
    sources = [one, one.T, one[::-1, ::2], one[:, :1], stack, stack.swapaxes(1, 2), stack[:1]]
    with Engine(Config(**settings, tile=tile, k_tile=tile, blas_threads=1)) as engine:
        for a in [*sources, one + 1j * random[1], (one + 1j * random[1]).T]:
            turned = a.swapaxes(-1, -2)
            for out in (None, np.full_like(a @ turned, np.nan).swapaxes(-1, -2)):
                c = engine.matmul(a, turned, out=out)
                np.testing.assert_allclose(c, a @ turned, rtol=0, atol=1e-11)
                assert_equal(c, c.swapaxes(-1, -2))


def test_only_a_true_transpose_makes_a_triangle():
    a = integers(64, 65)
    square = a[:, :64]
    with opencl_engine(tile=16) as engine:
        for left, right in ((square, square), (square, a[:, 1:].T), (a, a.view(np.int64).T)):
            np.testing.assert_allclose(engine.matmul(left, right), left @ right, atol=1e8)
            assert engine.last_report.workers[0].tiles == 16
        assert_equal(engine.matmul(a, a.T), a @ a.T)
        assert engine.last_report.workers[0].tiles == 10
        assert not engine.matmul(a[:, :0], a[:, :0].T, out=np.ones((64, 64))).any()
