"""The solvers meet extreme values, arrays that they must not write, and failures at any moment."""

import itertools
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
import scipy.linalg
from support import integers, opencl_engine, require_device
from support.faults import Saboteur
from support.solvers import definite, device_flops, random

from caldgemm import Config, DeviceError, Engine, PartialResultError, linalg


@pytest.mark.parametrize("place", [0, 40, 1023])
@pytest.mark.parametrize("pivot", [np.nan, np.inf, -np.inf, 5e-324, 1e-310, 1.7e308], ids=str)
def test_an_extreme_pivot_is_not_taken_for_zero(device, pivot, place):
    a = np.eye(1024)
    a[place, place] = pivot
    with opencl_engine(device) as engine, warnings.catch_warnings():
        warnings.simplefilter("error")
        factors, pivots = linalg.lu_factor(a, check_finite=False, engine=engine)
        assert device_flops(engine)
    expected, expected_pivots = scipy.linalg.lu_factor(a, check_finite=False)
    np.testing.assert_array_equal(pivots[: place + 1], expected_pivots[: place + 1])
    np.testing.assert_array_equal(factors[place, place], pivot)
    np.testing.assert_array_equal(factors.diagonal().prod(), expected.diagonal().prod())


@pytest.mark.parametrize("scale", [2.0**-1040, 2.0**1015])
def test_the_multipliers_of_a_subnormal_or_huge_column_are_right(device, scale):
    a = np.round(random(1024, 1024) * 8)
    a[0, 0] = 256
    a[:, 0] *= scale
    with opencl_engine(device) as engine:
        factors, _ = linalg.lu_factor(a, engine=engine)
    np.testing.assert_array_equal(np.sort(factors[1:, 0]), np.sort(a[1:, 0] / a[0, 0]))


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("place", [0, 17, 98])
def test_a_pivot_whose_reciprocal_overflows_is_divided_by(device, place, lower):
    t = np.tril(np.sign(integers(99, 99)), -1) + np.eye(99)
    t, x = t if lower else t.T, integers(99, 35)
    t[place] *= 2.0**-1040
    with opencl_engine(device) as engine:
        found = linalg.solve_triangular(t, t @ x, lower=lower, engine=engine)
        assert device_flops(engine)
    np.testing.assert_array_equal(found, x)


def test_a_norm_that_overflows_is_not_taken_for_inf(device):
    a = np.tri(40) * 1e308
    with opencl_engine(device) as engine:
        factors, _ = linalg.lu_factor(a, engine=engine)
    np.testing.assert_allclose(factors, scipy.linalg.lu_factor(a)[0])


@pytest.mark.parametrize(
    ("diagonal", "expected"),
    [
        ([2.0**600] * 3 + [-(2.0**-600)] * 3, -1.0),
        ([2.0**-600] * 3 + [2.0**600] * 3, 1.0),
        ([1.0] * 1100, 1.0),
        ([2.0**-1000, 2.0**-74], 5e-324),
        ([-1e200, 1e200], -np.inf),
        ([1e-200, 1e-200], 0.0),
        ([1e200, 1e200, 0.0], 0.0),
    ],
)
def test_only_a_determinant_itself_can_leave_the_range(device, diagonal, expected):
    with opencl_engine(device) as engine, np.errstate(all="raise"):
        assert linalg.det(np.diag(diagonal), engine=engine) == expected
        found = linalg.slogdet(np.diag(diagonal), engine=engine)
        assert device_flops(engine)
    np.testing.assert_allclose(found, np.linalg.slogdet(np.diag(diagonal)), atol=1e-12)


def test_determinants_survive_the_scalings_that_the_references_do(device):
    a, scales = random(6, 6), np.array([2.0**600, 2.0**-600] * 3)
    with opencl_engine(device) as engine:
        found = linalg.det(scales[:, np.newaxis] * a, engine=engine)
        sign, logarithm = linalg.slogdet(a * scales, engine=engine)
    np.testing.assert_allclose([found, sign * np.exp(logarithm)], np.linalg.det(a), rtol=1e-10)


@pytest.mark.parametrize("settings", [{"devices": "none"}, {"devices": "cpu:0", "use_blas": False}])
def test_a_read_only_array_is_never_overwritten(settings):
    a, b = np.asfortranarray(definite(50)), np.asfortranarray(random(50, 3))
    a.flags.writeable = b.flags.writeable = False
    require_device(settings["devices"])
    with Engine(Config(**settings)) as engine:
        linalg.lu_factor(a, overwrite_a=True, engine=engine)
        linalg.cholesky(a, overwrite_a=True, engine=engine)
        linalg.solve(a, b, overwrite_a=True, overwrite_b=True, engine=engine)
        linalg.solve_triangular(a, b, overwrite_b=True, engine=engine)
        linalg.lu_solve((a, np.arange(50)), b, overwrite_b=True, engine=engine)
        linalg.cho_solve((a, True), b, overwrite_b=True, engine=engine)
        linalg.cho_factor(a, overwrite_a=True, engine=engine)
        linalg.inv(a, overwrite_a=True, engine=engine)
        linalg.det(a.T, overwrite_a=True, engine=engine)
    np.testing.assert_array_equal(a, definite(50))
    np.testing.assert_array_equal(b, random(50, 3))


@pytest.mark.parametrize("overwrites", [(True, False), (False, True), (True, True)], ids=str)
def test_only_partial_result_error_comes_after_an_input_was_written(monkeypatch, overwrites):
    saboteur, options = Saboteur(monkeypatch), dict(zip("ab", overwrites, strict=True))
    options = {f"overwrite_{name}": overwrite for name, overwrite in options.items()}
    with opencl_engine() as engine:
        for position in itertools.count(0, 7):
            a, b = np.asfortranarray(random(40, 40)), np.asfortranarray(random(40, 50))
            saboteur.arm(position)
            try:
                x = linalg.solve(a, b, **options, engine=engine)
            except PartialResultError:
                continue
            except DeviceError:
                np.testing.assert_array_equal(a, random(40, 40))
                np.testing.assert_array_equal(b, random(40, 50))
                continue
            np.testing.assert_allclose(random(40, 40) @ x, random(40, 50), atol=1e-10)
            if not saboteur.failed:
                break
    assert position > 7


def test_ctrl_c_while_any_thread_starts_is_raised():
    def aim(frame, event, _):
        is_starting = event == "call" and frame.f_code.co_name == "_acquire_restore"
        if is_starting and frame.f_back.f_back.f_back.f_code is threading.Thread.start.__code__:
            starts.append(1)
            if len(starts) == position:
                signal.raise_signal(signal.SIGINT)

    for position in itertools.count(1):
        starts, was_raised = [], False
        with opencl_engine() as engine:
            sys.setprofile(aim)
            try:
                linalg.lu_factor(random(100, 100), engine=engine)
            except KeyboardInterrupt:
                was_raised = True
            finally:
                sys.setprofile(None)
        assert was_raised == (len(starts) >= position)
        if not was_raised:
            break
    assert position > 1
