"""The in-place routines, on windows of larger arrays, against LAPACK."""

import itertools
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from scipy.linalg import blas, lapack
from support import integers, opencl_engine, require_device
from support.solvers import definite, device_flops, random

from caldgemm import Config, Engine
from caldgemm.routines import host, lu_panel
from caldgemm.routines import lapack as panels
from caldgemm.routines.call import run
from caldgemm.routines.cholesky import potrf, potrs
from caldgemm.routines.lu import getrf, getrs
from caldgemm.routines.triangular import trsm, trtrs

close = partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-10)


@pytest.fixture(scope="module")
def engine():
    with opencl_engine() as engine:
        yield engine


class Framed:
    """A matrix as a window of a larger array, whose border must not change."""

    def __init__(self, matrix, order="F"):
        self._whole = np.full(np.add(matrix.shape, (3, 5)), 7.0, order=order)
        self.window = self._whole[1:-2, 2:-3]
        self.window[:] = matrix

    def result(self):
        result = self.window.copy()
        self.window[:] = 7.0
        assert (self._whole == 7.0).all()
        return result


@pytest.mark.parametrize(("order", "sides"), [(1, 1), (2, 1), (7, 3), (131, 40), (5, 0), (0, 5)])
def test_trsm_reads_one_triangle_in_any_layout(engine, order, sides):
    full, b = random(order, order) / max(order, 1) + 2 * np.eye(order), random(order, sides)
    for lower, unit, t_order, b_order in itertools.product((0, 1), (0, 1), "CF", "CF"):
        read = np.tri(order, k=-unit, dtype=bool)
        t = Framed(np.where(read if lower else read.T, full, np.nan), t_order).window
        x = Framed(b, b_order)
        run(engine, partial(trsm, t=t, b=x.window, lower=lower, unit=unit, alpha=-0.5))
        close(x.result(), blas.dtrsm(-0.5, full, b, lower=lower, diag=unit) if b.size else b)
        assert bool(device_flops(engine)) == (order > 1 and sides > 0)


def test_trsm_with_alpha_zero_reads_nothing(engine):
    t, b = np.full((2, 9, 9), np.nan)
    run(engine, partial(trsm, t=t, b=b, lower=True, alpha=0.0))
    assert (b == 0).all()


def test_trtrs_names_the_first_zero_and_leaves_b(engine):
    t, b = np.triu(random(50, 50)), random(50, 2)
    t[[20, 44], [20, 44]] = 0
    assert run(engine, partial(trtrs, t=t, b=b, lower=False)) == 21
    np.testing.assert_array_equal(b, random(50, 2))
    assert run(engine, partial(trtrs, t=t, b=b, lower=False, unit=True)) == 0


@pytest.mark.parametrize("layout", "CF")
@pytest.mark.parametrize("order", [1, 2, 3, 50, 131])
def test_potrf_and_potrs_keep_to_the_lower_triangle(engine, order, layout):
    a, b, lower = definite(order), random(order, 3), np.tri(order, dtype=bool)
    factor, x = Framed(np.where(lower, a, -9.0), layout), Framed(b)
    assert run(engine, partial(potrf, a=factor.window)) == 0
    assert bool(device_flops(engine)) == (order > 1)
    run(engine, partial(potrs, factor=factor.window, b=x.window))
    close(factor.result(), np.where(lower, np.linalg.cholesky(a), -9.0))
    close(a @ x.result(), b)


@pytest.mark.parametrize("place", [0, 32, 33, 70, 130])
def test_potrf_stops_at_the_minor_that_lapack_names(engine, place):
    a = definite(131)
    a[place, place] = -1
    expected = lapack.dpotrf(a, lower=True)[1]
    assert run(engine, partial(potrf, a=a)) == expected == place + 1


@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 2), (1, 9), (9, 1), (131, 131), (200, 67), (67, 200), (130, 131)]
)
def test_getrf_has_lapacks_pivots_and_factors(engine, shape):
    a = Framed(random(*shape))
    pivots, info = run(engine, partial(getrf, a=a.window))
    factors, expected_pivots, _ = lapack.dgetrf(random(*shape))
    np.testing.assert_array_equal(pivots, expected_pivots)
    close(a.result(), factors)
    assert info == 0
    assert bool(device_flops(engine)) == (min(shape) > 1)


@pytest.mark.parametrize("zeros", [[0], [33], [70, 100], [130]])
def test_getrf_goes_on_past_a_zero_pivot(engine, zeros):
    a = np.asfortranarray(random(131, 131))
    a[:, zeros] = 0
    factors, expected_pivots, expected_info = lapack.dgetrf(a)
    pivots, info = run(engine, partial(getrf, a=a))
    assert info == expected_info == zeros[0] + 1
    np.testing.assert_array_equal(pivots, expected_pivots)
    close(a, factors)


@pytest.mark.parametrize("transposed", [False, True])
def test_getrs_solves_with_lapacks_factors(engine, transposed):
    a, b = random(131, 131), random(131, 5)
    factors, pivots, _ = lapack.dgetrf(a)
    x = Framed(b)
    run(engine, partial(getrs, lu=factors, pivots=pivots, b=x.window, transposed=transposed))
    close((a.T if transposed else a) @ x.result(), b)


def test_empty_matrices_are_done_at_once(engine):
    assert run(engine, partial(potrf, a=np.empty((0, 0)))) == 0
    for shape in (0, 0), (0, 3), (3, 0):
        pivots, info = run(engine, partial(getrf, a=np.empty(shape, order="F")))
        assert (len(pivots), info) == (0, 0)
    run(engine, partial(getrs, lu=np.empty((0, 0)), pivots=pivots, b=np.empty((0, 2))))


def test_scipys_lapack_stands_in_for_a_numpy_without_one(monkeypatch):
    monkeypatch.setattr(panels, "_LINKED_MODULES", ("_ctypes", "scipy.linalg.cython_lapack"))
    monkeypatch.setattr(panels, "library", panels.functools.cache(panels.library.__wrapped__))
    a = np.asfortranarray(integers(70, 70))
    factors, expected_pivots, _ = lapack.dgetrf(a)
    with Engine(Config(devices="none")) as engine:
        pivots, _ = run(engine, partial(getrf, a=a))
    np.testing.assert_array_equal(pivots, expected_pivots)
    close(a, factors)


@pytest.mark.parametrize("devices", ["none", "cpu:0"])
def test_panels_are_shared_between_threads(monkeypatch, devices):
    """Without a device, the host also takes the updates."""
    monkeypatch.setattr(lu_panel, "_SMALLEST_SHARED_FLOPS", 0)
    monkeypatch.setattr(host, "_SMALLEST_PIECE_FLOPS", 1)
    monkeypatch.setattr(host, "_LARGEST_PIECE_FLOPS", 20_000)
    settings = {
        "devices": require_device(devices),
        "use_blas": devices == "none",
        "blas_threads": 3,
    }
    with Engine(Config(**settings)) as engine:
        for shape in (150, 131), (131, 150):
            a = np.asfortranarray(random(*shape))
            a[:, 77] = 0
            factors, expected_pivots, _ = lapack.dgetrf(a)
            pivots, info = run(engine, partial(getrf, a=a))
            np.testing.assert_array_equal(pivots, expected_pivots)
            close(a, factors)
            assert info == 78
        for layout in "CF":
            a, b = np.array(definite(131), order=layout), np.array(random(131, 50), order=layout)
            assert run(engine, partial(potrf, a=a)) == 0
            close(a, np.linalg.cholesky(definite(131)) + np.triu(definite(131), 1))
            run(engine, partial(potrs, factor=a, b=b))
            close(definite(131) @ b, random(131, 50))
        a = definite(131)
        a[77, 77] = -1
        assert run(engine, partial(potrf, a=a)) == 78


def factored_panel(a, threads):
    with closing(host.Host(threads, ())) as team:
        return (*lu_panel.factor(team, a), team.notes)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_team_factors_a_panel_as_lapack_does(monkeypatch, threads):
    monkeypatch.setattr(lu_panel, "_SMALLEST_SHARED_FLOPS", 0)
    ties = np.sign(random(900, 5))  # whose elimination is exact
    with_zeros = random(700, 40) * (np.arange(40) % 19 != 18)
    shapes = (1, 1), (8, 8), (9, 9), (300, 1), (257, 257), (1000, 100), (9000, 17)
    for matrix in ties[:, :3], with_zeros, *itertools.starmap(random, shapes):
        a = Framed(matrix)
        factors, expected_pivots, expected_info = lapack.dgetrf(matrix)
        pivots, info, notes = factored_panel(a.window, threads)
        np.testing.assert_array_equal(pivots, expected_pivots)
        close(a.result(), factors)
        assert (info, notes) == (expected_info, set())


def test_a_team_survives_nan_and_pivots_too_small_to_invert(monkeypatch):
    monkeypatch.setattr(lu_panel, "_SMALLEST_SHARED_FLOPS", 0)
    pivots, _, _ = factored_panel(np.full((600, 20), np.nan, order="F"), 3)
    np.testing.assert_array_equal(pivots, np.arange(20))
    a = np.array([[1.0], [-4.0], [2.0]]) * 2.0**-1070
    factored_panel(a, 3)
    np.testing.assert_array_equal(a[:, 0], [-(2.0**-1068), -0.25, -0.5])


def test_without_a_compiler_lapack_takes_the_panels_and_the_report_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    monkeypatch.setattr(lu_panel, "_compiled", lu_panel._compiled.__wrapped__)
    monkeypatch.setattr(lu_panel, "_SMALLEST_SHARED_FLOPS", 0)
    a = np.asfortranarray(random(131, 131))
    with Engine(Config(devices="none")) as engine:
        run(engine, partial(getrf, a=a))
        assert "LU's panels are factored more slowly" in engine.last_report.notes[0]
    close(a, lapack.dgetrf(random(131, 131))[0])


def test_only_a_large_factorisation_pays_unless_planning_is_forced(engine):
    def verdicts(call):
        return [call.pays_to_factor(order, order) for order in (1, 2, 6000, 8000)]

    assert run(engine, verdicts) == [False, True, True, True]
    with Engine(Config(devices="cpu:0", dynamic=False)) as unforced:
        assert run(unforced, verdicts) == [False, False, False, True]
    with Engine(Config(devices="none")) as without_devices:
        assert not any(run(without_devices, verdicts))


def test_a_team_stops_when_its_call_ends(monkeypatch):
    """The stop comes as the team enters C, and the last columns are then never reached."""
    library, a = lu_panel._compiled(), np.asfortranarray(random(2000, 256))
    with closing(host.Host(1, ())) as team:

        def join(memory, real_join=library.team_join):
            team.stop.value = True
            real_join(memory)

        monkeypatch.setattr(library, "team_join", join)
        lu_panel.factor(team, a)
    assert (a == random(2000, 256)).all(axis=0).tolist() == [False] * 8 + [True] * 248
