"""Complex products, through zgemm and matmul."""

from itertools import product

import numpy as np
import pytest
from scipy.linalg import blas
from support import integers, opencl_engine

import caldgemm
from caldgemm import Config, Engine

assert_equal = np.testing.assert_array_equal
SCALARS = [(1, 0), (2, -3), (1 - 2j, 0), (2j, 3 + 1j), (-1, 1j)]


def gaussian_integers(rows, columns, seed=0):
    return integers(rows, columns, seed) + 1j * integers(rows, columns, seed + 100)


def complex_operands(m, n, k):
    return gaussian_integers(m, k, 1), gaussian_integers(k, n, 2), gaussian_integers(m, n, 3)


def window_of(matrix, order):
    """Copy a matrix into the middle of a larger array."""
    window = np.full(np.add(matrix.shape, 5), np.nan + 0j, order=order)[2:-3, 3:-2]
    window[...] = matrix
    return window


def test_zgemm_takes_every_transpose_and_order(settings):
    cases = product((0, 1, 2), (0, 1, 2), product("CF", repeat=3))
    with Engine(Config(**settings, tile=23, k_tile=15)) as engine:
        for number, (trans_a, trans_b, orders) in enumerate(cases):
            alpha, beta = SCALARS[number % len(SCALARS)]
            a, b, c = complex_operands(27, 19, 13)
            given = a.T if trans_a else a, b.T if trans_b else b, c
            expected = blas.zgemm(alpha, *given[:2], beta, c, trans_a, trans_b)
            a, b, c = map(window_of, given, orders)
            assert engine.zgemm(alpha, a, b, beta, c, trans_a, trans_b, overwrite_c=True) is c
            assert_equal(c, expected)
            assert np.isnan(c.base).sum() == c.base.size - c.size
            assert engine.last_report.flops == 8 * 27 * 19 * 13


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 5), (9, 1, 5), (9, 5, 1), (300, 290, 280)])
def test_zgemm_takes_any_shape(settings, shape):
    a, b, c = complex_operands(*shape)
    with Engine(Config(**settings)) as engine:
        for (alpha, beta), order in zip(SCALARS, "CFCFC", strict=True):
            result = engine.zgemm(alpha, a.copy(order), b.conj().T, beta, c, trans_b=2)
            assert_equal(result, alpha * a @ b + beta * c)


def test_zgemm_takes_any_type_and_strides(settings):
    a, b, c = complex_operands(21, 18, 11)
    forms = [
        lambda x: x.astype(np.complex64),
        lambda x: x.astype(">c16"),
        lambda x: np.repeat(x, 2, axis=1)[::-1, ::2],
        lambda x: x.real,
        lambda x: x.real.astype(np.int8).copy("F"),
    ]
    with Engine(Config(**settings, tile=16)) as engine:
        for left, right in product(forms, repeat=2):
            expected = 2j * left(a).astype(complex) @ right(b)
            assert_equal(engine.zgemm(2j, left(a), right(b).conj().T, trans_b=2), expected)
        for form, beta in product(forms[1:3], (2, 1j)):
            expected = a @ b + beta * form(c)
            assert_equal(engine.zgemm(1, a, b, beta, form(c), overwrite_c=True), expected)


def test_zgemm_reads_only_what_its_scalars_need(settings):
    a, b, c = complex_operands(20, 20, 20)
    with Engine(Config(**settings)) as engine:
        assert_equal(engine.zgemm(1j, a, b, 0, c * np.nan, overwrite_c=True), 1j * a @ b)
        assert_equal(engine.zgemm(0, a * np.nan, b, 2 - 1j, c), (2 - 1j) * c)
        assert_equal(engine.zgemm(1, a[:, :0], b[:0], 1j, c), 1j * c)
        assert engine.zgemm(1, a[:0], b).shape == (0, 20)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": np.ones(3)}, ValueError, "a must be a matrix"),
        ({"b": np.full((3, 3), "x")}, TypeError, "b must hold numbers"),
        ({"beta": [1j]}, TypeError, "beta must be a number"),
        ({"trans_a": 3}, ValueError, "trans_a must be"),
        ({"b": np.ones((2, 3))}, ValueError, "inner sizes"),
        ({"c": np.ones((3, 3))}, TypeError, "complex128 array, not float64"),
    ],
)
def test_zgemm_refuses_bad_arguments_before_it_writes(arguments, error, message):
    given = {name: np.ones((3, 3), complex) for name in "abc"} | arguments
    with pytest.raises(error, match=message):
        caldgemm.zgemm(1j, **given, overwrite_c=True)
    assert (given["c"] == 1).all()


def test_matmul_offloads_whatever_gives_complex128():
    a, b, _ = complex_operands(30, 20, 10)
    stack = np.stack([a, 2 * a, a.conj()])
    pairs = [(a, b), (a.real, b), (a, b.real), (a.astype(np.complex64), b.real), (stack, b)]
    pairs += [(stack, np.stack([b] * 3)), (b.T, stack.swapaxes(1, 2)), (a, a.conj().T)]
    with opencl_engine() as engine:
        for left, right in pairs:
            result = engine.matmul(left, right)
            assert result.dtype == np.complex128
            assert_equal(result, left @ right)
            assert engine.last_report.bytes_from_device == result.nbytes
        small = a.astype(np.complex64), b.astype(np.complex64)
        assert engine.matmul(*small).dtype == np.complex64
        assert engine.last_report is None
        with pytest.raises(TypeError, match="cast"):
            engine.matmul(a, b, out=np.empty((30, 20)))


def test_a_strict_error_state_sees_either_part_of_a_complex_number():
    with opencl_engine() as engine, np.errstate(over="raise"), pytest.raises(FloatingPointError):
        engine.matmul(np.full((4, 4), 1e200j), np.full((4, 4), 1e200j))
