"""The solvers beneath SciPy's signatures, on windows of larger arrays, against LAPACK."""

import itertools
from functools import partial

import numpy as np
import pytest
from scipy.linalg import blas, lapack
from support import ROOT, integers, opencl_engine, require_device
from support.solvers import definite, device_flops, random

from caldgemm import Config, ConfigError, Engine
from caldgemm.execution.watch import Watch, watching
from caldgemm.on_device import factoring, in_place
from caldgemm.routines import condition, device_site, factors
from caldgemm.routines import lapack as host_lapack
from caldgemm.routines.arguments import Argument
from caldgemm.routines.call import run
from caldgemm.routines.factors import LU, Cholesky, Triangular

close = partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-10)
# With this much memory, a matrix of order 200 takes three block columns.
SITES = {
    "whole": {},
    "block columns": {"device_memory": 310_000},
    "tiled": {"tile": 70, "k_tile": 50},
}


@pytest.fixture(
    scope="module", params=["host", *itertools.product(["cpu:0", "gpu:0"], SITES)], ids=str
)
def engine(request):
    if request.param == "host":
        engine = Engine(Config(devices="none"))
    else:
        engine = opencl_engine(request.param[0], **SITES[request.param[1]])
    with engine, pytest.MonkeyPatch.context() as patches:
        # So that small matrices arrive, leave and are solved in several parts.
        patches.setattr(device_site, "_UPLOAD_COLUMNS", 64)
        patches.setattr("caldgemm.execution.resident_run._DOWNLOAD_COLUMNS", 48)
        patches.setattr(factors, "_NARROWEST_PART", 16)
        patches.setattr(factoring, "_CHECKED_COLUMNS", 64)
        yield engine


class Framed(Argument):
    """A result that goes to a window of a larger array, whose border must not change."""

    def __init__(self, matrix, order="F", in_place=True):
        self._whole = np.full(np.add(matrix.shape, (3, 5)), 7.0, order=order)
        window = self._whole[1:-2, 2:-3]
        window[:] = matrix if in_place else -9.0
        super().__init__("a", window if in_place else matrix, window)

    def result(self):
        result = self.target.copy()
        self.target[:] = 7.0
        assert (self._whole == 7.0).all()
        return result


def solve(engine, *arguments, **options):
    return run(engine, lambda call: call.solve(*arguments, **options))


@pytest.mark.parametrize(("order", "sides"), [(1, 1), (7, 3), (200, 1), (131, 70), (5, 0), (0, 5)])
def test_a_triangle_is_all_that_is_read_in_any_layout(engine, order, sides):
    full, b = random(order, order) / max(order, 1) + 2 * np.eye(order), random(order, sides)
    for lower, unit, t_order, b_order in itertools.product((0, 1), (0, 1), "CF", "CF"):
        read = np.tri(order, k=-unit, dtype=bool)
        t = Framed(np.where(read if lower else read.T, full, np.nan), t_order).target
        x = Framed(b, b_order, in_place=unit)
        solve(engine, Triangular(t, lower, unit, alpha=-0.5), x)
        close(x.result(), blas.dtrsm(-0.5, full, b, lower=lower, diag=unit) if b.size else b)
        assert bool(device_flops(engine)) == (b.size > 0 and engine.config.devices != "none")


def test_with_alpha_zero_nothing_is_read(engine):
    t, b = np.full((2, 9, 9), np.nan)
    solve(engine, Triangular(t, lower=True, alpha=0.0), Argument("b", b, b))
    assert (b == 0).all()


@pytest.fixture
def always_estimating(monkeypatch):
    monkeypatch.setattr(condition, "LEAST_RCOND", 1.0)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_one_solve_clears_a_sound_matrix_and_never_an_ill_one(scale):
    left, right = (np.linalg.qr(random(60, 60 + seed)[:, :60])[0] for seed in (0, 1))
    for digits in range(21):
        a = scale * left * np.append(np.ones(59), 10.0**-digits) @ right
        packed, pivots, _ = lapack.dgetrf(a)
        norm, solves = np.linalg.norm(a, 1), []

        def divide(x, transposed, factors=(packed, pivots), solves=solves):
            x[:] = lapack.dgetrs(*factors, x, trans=transposed)[0]
            solves.append(transposed)

        rcond, expected = (
            condition.reciprocal_condition(60, norm, divide),
            lapack.dgecon(packed, norm)[0],
        )
        assert rcond <= 1.001 * expected
        assert (rcond < 2.0**-52) == (expected < 2.0**-52)
        assert len(solves) == 1 or digits > 11


@pytest.mark.usefixtures("always_estimating")
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("layout", "CF")
@pytest.mark.parametrize("order", [1, 3, 64, 65, 200])
def test_cholesky_keeps_to_the_lower_triangle(engine, order, layout, in_place):
    a, b, lower = definite(order), random(order, 3), np.tri(order, dtype=bool)
    factor, x = Framed(np.where(lower, a, -9.0), layout, in_place), Framed(b)
    cholesky = Cholesky(factor, with_norms=True)
    rcond = solve(engine, cholesky, x, with_condition=True)
    close(a @ x.result(), b)
    solve(engine, Cholesky.given(factor.target), x := Framed(b, "C"))
    close(a @ x.result(), b)
    close(found := factor.result(), np.where(lower, np.linalg.cholesky(a), -9.0))
    close(cholesky.norm(), norm := np.linalg.norm(a, 1))
    close(rcond, lapack.dpocon(found, norm, "L")[0])
    assert cholesky.info == 0


@pytest.mark.parametrize("pivot", [-1.0, 0.0])
@pytest.mark.parametrize("place", [0, 32, 33, 70, 199])
def test_cholesky_stops_at_the_minor_that_lapack_names(engine, place, pivot):
    a = definite(200)
    a[place], a[:, place], a[place, place] = 0, 0, pivot
    factor, b = Framed(a), Framed(np.ones((200, 1)))
    solve(engine, cholesky := Cholesky(factor), b)
    assert cholesky.info == lapack.dpotrf(a, lower=True)[1] == place + 1
    close(np.tril(factor.result()[:place, :place]), np.linalg.cholesky(a[:place, :place]))
    assert (b.result() == 1).all()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 2), (1, 9), (9, 1), (200, 200), (200, 67), (67, 200), (128, 161), (3, 99)]
)
def test_lu_has_lapacks_pivots_and_factors(engine, shape, in_place):
    a = Framed(random(*shape), in_place=in_place)
    solve(engine, lu := LU(a, with_norms=True))
    expected, expected_pivots, _ = lapack.dgetrf(random(*shape))
    np.testing.assert_array_equal(lu.pivots, expected_pivots)
    close(a.result(), expected)
    close(lu.diagonal, expected.diagonal())
    close([lu.norm(), lu.norm(True)], [np.linalg.norm(random(*shape), p) for p in (1, np.inf)])
    assert lu.info == 0


def test_ties_go_to_the_first_row(engine):
    a = np.sign(random(200, 200))[:, :3]  # whose elimination is exact
    solve(engine, lu := LU(result := Framed(a)))
    expected, expected_pivots, _ = lapack.dgetrf(a)
    np.testing.assert_array_equal(lu.pivots, expected_pivots)
    np.testing.assert_array_equal(result.result(), expected)


@pytest.mark.parametrize("zeros", [[0], [33], [70, 100], [199]])
def test_lu_goes_on_past_a_zero_pivot(engine, zeros):
    a = random(200, 200)
    a[:, zeros] = 0
    expected, expected_pivots, expected_info = lapack.dgetrf(a)
    solve(engine, lu := LU(result := Framed(a)), b := Framed(np.ones((200, 1))))
    assert lu.info == expected_info == zeros[0] + 1
    np.testing.assert_array_equal(lu.pivots, expected_pivots)
    close(result.result(), expected)
    assert (b.result() == 1).all()


def test_a_nan_is_a_pivot_only_on_the_diagonal(device):
    with opencl_engine(device) as engine:
        solve(engine, lu := LU(Framed(np.full((600, 20), np.nan))))
        np.testing.assert_array_equal(lu.pivots, np.arange(20))
        solve(engine, lu := LU(Framed(np.array([[1.0], [np.nan], [-2.0], [np.nan]]))))
        assert lu.pivots.tolist() == [2]


@pytest.mark.usefixtures("always_estimating")
@pytest.mark.parametrize("transposed", [False, True])
def test_lu_solves_with_its_own_factors_or_with_lapacks(engine, transposed):
    a, b = random(200, 200), random(200, 45)
    packed, pivots, _ = lapack.dgetrf(a)
    own = LU(Argument("a", a), are_wanted=False, with_norms=True)
    for lu, order in (own, "F"), (LU.given(packed, pivots), "C"):
        rcond = solve(engine, lu, x := Framed(b, order), transposed, with_condition=lu is own)
        close((a.T if transposed else a) @ x.result(), b)
        if lu is own:
            close(rcond, lapack.dgecon(packed, own.norm(transposed), "I" if transposed else "1")[0])
    np.testing.assert_array_equal(a, random(200, 200))


def test_factors_that_are_not_wanted_stay_on_the_device(device):
    a, b = random(200, 200), random(200, 1)
    with opencl_engine(device) as engine:
        solve(engine, LU(Argument("a", a, a), are_wanted=False), Framed(b))
        report = engine.last_report
    assert (report.bytes_to_device, report.bytes_from_device) == (a.nbytes + b.nbytes, b.nbytes)
    np.testing.assert_array_equal(a, random(200, 200))


def test_the_inverses(engine):
    a, inverse = random(200, 200), np.full((200, 200), np.nan)
    solve(engine, LU(Argument("a", a), are_wanted=False), Argument("x", None, inverse.T), True)
    close(inverse @ a, np.eye(200))
    factor = np.linalg.cholesky(definite(200)) + np.triu(a, 1)
    run(engine, lambda call: call.invert_definite(factor, factor))
    close(factor, np.tril(np.linalg.inv(definite(200))) + np.triu(a, 1))


def test_empty_matrices_are_done_at_once(engine):
    solve(engine, Cholesky(Framed(np.empty((0, 0)))), Framed(np.empty((0, 2))))
    for shape in (0, 0), (0, 3), (3, 0):
        solve(engine, lu := LU(Framed(np.empty(shape))))
        assert (len(lu.pivots), lu.info) == (0, 0)


@pytest.mark.parametrize("budget", [None, 4 << 20])
@pytest.mark.parametrize(
    "kernel",
    [{"plugin": ROOT / "thirdparty_plugins/python_example.py"}, {"emulation": True}],
    ids=str,
)
def test_a_named_kernel_takes_the_deep_products(device, kernel, budget):
    order = 800 if budget else 300
    if budget and "emulation" in kernel:  # a GPU's smallest step is large, and a CPU's is slow
        order, budget = (2000, 5 * budget) if "gpu" in device else (500, budget // 2)
    a, positive = random(order, order), definite(order)
    with opencl_engine(device, device_memory=budget, **kernel) as engine:
        for kind, matrix in (LU, a), (Cholesky, positive):
            solve(engine, kind(Framed(matrix)), x := Framed(a[:, :2]))
            close(matrix @ x.result(), a[:, :2], atol=1e-8)
            (worker,) = engine.last_report.workers
            assert worker.tiles and worker.peak_device_bytes <= (budget or np.inf)
            assert (worker.emulated_flops > worker.flops / 3) == ("emulation" in kernel)


@pytest.mark.parametrize("backend", ["cuda", "opencl"])
@pytest.mark.parametrize("height", [3000, 100_000, 200_000, 400_000])
def test_a_leaf_of_any_height_on_a_gpu(backend, height):
    a = random(height, 75)
    with opencl_engine(require_device("nvidia:gpu:0", backend), backend=backend) as engine:
        solve(engine, lu := LU(result := Framed(a)))
    expected, expected_pivots, _ = lapack.dgetrf(a)
    np.testing.assert_array_equal(lu.pivots, expected_pivots)
    close(result.result(), expected)


def test_an_item_takes_several_rows_where_the_board_is_full(monkeypatch):
    monkeypatch.setattr(in_place, "_BOARD_GROUPS", 2)
    with opencl_engine() as engine:
        solve(engine, lu := LU(Framed(random(900, 40))))
    np.testing.assert_array_equal(lu.pivots, lapack.dgetrf(random(900, 40))[1])


def test_a_watch_follows_all_the_flops(device):
    finished = []
    with opencl_engine(device) as engine, watching(Watch(True, progress=finished.append)) as watch:
        solve(engine, LU(Framed(random(200, 200))))
    assert sum(finished) == engine.last_report.flops == pytest.approx(2 / 3 * 200**3, rel=0.01)
    assert {"stage", "upload", "multiply", "download", "merge"} <= {
        one.stage for one in watch.spans
    }


def test_the_report_names_the_one_device_and_the_settings_without_effect():
    with opencl_engine("cpu:0,1", bbuffers=2) as engine:
        solve(engine, LU(Framed(random(9, 9))))
        (worker,), notes = engine.last_report.workers, engine.last_report.notes
    assert notes == (
        f"a solver uses one device, and the fastest is {worker.name}",
        "bbuffers has no effect on matrices that stay on a device",
    )


def test_a_budget_too_small_says_what_is_needed():
    with opencl_engine(device_memory=100_000) as engine:
        with pytest.raises(ConfigError, match=r"200 rows needs \d+ bytes.*allows 100000 bytes"):
            solve(engine, LU(a := Framed(random(200, 200))))
    np.testing.assert_array_equal(a.result(), random(200, 200))


def test_scipys_lapack_stands_in_for_a_numpy_without_one(monkeypatch):
    monkeypatch.setattr(host_lapack, "_LINKED_MODULES", ("_ctypes", "scipy.linalg.cython_lapack"))
    cached = host_lapack.functools.cache(host_lapack.library.__wrapped__)
    monkeypatch.setattr(host_lapack, "library", cached)
    with Engine(Config(devices="none")) as engine:
        solve(engine, lu := LU(a := Framed(integers(70, 70))))
    expected, expected_pivots, _ = lapack.dgetrf(integers(70, 70))
    np.testing.assert_array_equal(lu.pivots, expected_pivots)
    close(a.result(), expected)
