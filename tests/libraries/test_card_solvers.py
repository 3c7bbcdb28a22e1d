"""`caldgemm.linalg` on CuPy's arrays and PyTorch's tensors, beside SciPy on the same data."""

import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import LinAlgWarning
from support.faults import Saboteur
from support.libraries import was_ours

from caldgemm import CaldgemmWarning, Config, Engine, linalg

ORDER = 180


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def calls(dtype=np.float64, stack=()):
    """Yield each function's name, arguments and options. An unread triangle holds other numbers."""

    def matrix(*shape):
        real = random(*stack, *shape)
        return (real + 1j * real[..., ::-1] if dtype is np.complex128 else real).astype(dtype)

    a, b = matrix(ORDER, ORDER) / 4, matrix(ORDER, 3)
    gram = a @ a.swapaxes(-1, -2).conj() + np.eye(ORDER, dtype=dtype)
    strong = a / 4 + 2 * np.eye(ORDER, dtype=dtype)
    yield "solve", (a, b), {}
    yield "solve", (a, random(ORDER).astype(dtype)), {}
    yield "inv", (a,), {}
    yield "det", (a / 2,), {}
    yield "slogdet", (a,), {}
    yield "lu_factor", (a[..., :70],), {}
    yield "lu_factor", (a[..., :70, :],), {}
    for lower in (False, True):
        half = np.tril(gram) + np.triu(a, 1) if lower else np.triu(gram) + np.tril(a, -1)
        yield "cholesky", (half,), {"lower": lower}
        for structure in ("pos", "sym", "her"):
            yield "solve", (half, b), {"lower": lower, "assume_a": structure}
        yield "cho_solve", ((strong, lower), b), {}
        for trans in (0, 1, 2):
            options = {"lower": lower, "trans": trans, "unit_diagonal": trans == 1}
            yield "solve_triangular", (strong, b), options
    if not stack:
        for trans in (0, 1, 2):
            yield "lu_solve", (scipy.linalg.lu_factor(a), b), {"trans": trans}
    if dtype is not np.complex128:
        yield "solve", (a, b), {"transposed": True}


def put_all(place, value):
    if isinstance(value, tuple):
        return tuple(put_all(place, one) for one in value)
    return place.put(value) if isinstance(value, np.ndarray) else value


def on_host(name, arguments, options, stack):
    function = np.linalg.slogdet if name == "slogdet" else getattr(scipy.linalg, name)

    def at(index, value):
        if isinstance(value, tuple):
            return tuple(at(index, one) for one in value)
        return value[index] if np.ndim(value) > 2 else value

    results = [function(*at(index, arguments), **options) for index in np.ndindex(stack)]
    parts = zip(*results, strict=True) if isinstance(results[0], tuple) else [results]
    return [np.reshape(part, stack + np.shape(part[0])) for part in parts]


def compare(place, engine, dtype=np.float64, stack=()):
    """Run every call, and yield after each."""
    for name, arguments, options in calls(dtype, stack):
        given = put_all(place, arguments)
        result = getattr(linalg, name)(*given, **options, engine=engine)
        results = result if isinstance(result, tuple) else [result]
        for found, expected in zip(results, on_host(name, arguments, options, stack), strict=True):
            tolerance = 1e5 * np.finfo(dtype).eps * np.abs(expected).max()
            assert_allclose(place.get(found), expected, atol=tolerance, err_msg=f"{name} {options}")
            assert place.get(found).dtype == expected.dtype or name == "det", name
        if not isinstance(given[0], tuple):
            assert_array_equal(place.get(given[0]), arguments[0])
        yield name


@pytest.mark.parametrize("settings", [{}, {"emulation": True}], ids=["in place", "emulated"])
def test_every_function_on_our_kernels(place, settings):
    with place.engine(**settings) as engine:
        for name in compare(place, engine):
            assert was_ours(engine), name
            assert bool(engine.last_report.workers[0].emulated_flops) == bool(settings), name


@pytest.mark.parametrize(
    ("dtype", "stack"),
    [(np.float64, ()), (np.float32, ()), (np.complex128, ()), (np.float64, (2,))],
    ids=["small", "float32", "complex", "stack"],
)
def test_every_function_in_the_library(place, dtype, stack):
    with Engine() if dtype is np.float64 and not stack else place.engine() as engine:
        for name in compare(place, engine, dtype, stack):
            assert not any(worker.backend for worker in engine.last_report.workers), name


@pytest.mark.parametrize("is_ours", [True, False])
def test_errors_and_warnings_are_scipys(place, is_ours):
    a, b = random(40, 40), place.put(np.ones(40))
    singular, ill, nan = a.copy(), a.copy(), a.copy()
    singular[:, 7], nan[3, 4] = 0, np.nan
    ill[:, 7] *= 1e-18
    a, singular, ill, nan = map(place.put, (a, singular, ill, nan))
    with place.engine() if is_ours else Engine(Config()) as engine:
        for error, message, function, *arguments in [
            (LinAlgError, "singular", linalg.solve, singular, b),
            (LinAlgError, "singular", linalg.inv, singular),
            (LinAlgError, None, linalg.inv, place.xp.stack([a, singular])),
            (LinAlgError, "at diagonal 7", linalg.solve_triangular, singular, b),
            (LinAlgError, "not positive definite", linalg.cholesky, a),
            (ValueError, "infs or NaNs", linalg.lu_factor, nan),
            (ValueError, "square", linalg.det, a[1:]),
            (ValueError, "expected a matrix", linalg.lu_factor, b),
            (ValueError, "incompatible", linalg.solve, a, b[1:]),
            (ValueError, "trans must be", linalg.solve_triangular, a, b, 3),
            (ValueError, "piv must hold 40", linalg.lu_solve, (a, np.arange(1, 41)), b),
            (ValueError, "assume_a must", linalg.solve, a, b, False, False, False, True, "banded"),
        ]:
            with pytest.raises(error, match=message):
                function(*arguments, engine=engine)
        for message, function, *arguments in [
            ("number 8 is exactly zero", linalg.lu_factor, singular),
            ("ill-conditioned", linalg.solve, ill, b),
            ("ill-conditioned", linalg.inv, ill),
        ]:
            with pytest.warns(LinAlgWarning, match=message) as caught:
                function(*arguments, engine=engine)
            assert [warning.filename for warning in caught] == [__file__]
        assert place.get(linalg.det(singular, engine=engine)) == 0
        assert tuple(map(place.get, linalg.slogdet(singular, engine=engine))) == (0, -np.inf)


def test_the_library_takes_over_from_a_failed_device(place, monkeypatch):
    a, b = random(ORDER, ORDER), random(ORDER)
    with place.engine(use_blas=None, tile=64) as engine:
        Saboteur(monkeypatch, ["launch"]).arm(5)
        with pytest.warns(CaldgemmWarning, match="failed"):
            x = linalg.solve(place.put(a), b, engine=engine)
    assert_allclose(place.get(x), np.linalg.solve(a, b), atol=1e-10)


def test_stacks_broadcast_and_integers_become_float64(place):
    a, b = np.array([[1, 2], [2, 1]], np.int8), random(3, 2, 4)
    x = linalg.lu_solve(linalg.lu_factor(place.put(a)), b)
    assert_allclose(place.get(x), np.linalg.solve(a[None], b), atol=1e-14)
    with pytest.raises(LinAlgError):
        linalg.solve(place.put(a[None]), b, assume_a="pos")
