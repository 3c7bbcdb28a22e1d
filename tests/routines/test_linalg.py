"""caldgemm.linalg gives SciPy's results, warnings and errors."""

import importlib.util
import inspect
import itertools
import re
import tracemalloc
import warnings
from functools import partial

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from scipy.linalg import LinAlgError, LinAlgWarning
from support import opencl_engine, require, run_python
from support.solvers import arrays_of, backward_errors, definite, device_flops, random, reference

import caldgemm
from caldgemm import Config, Engine, linalg
from caldgemm.arrays import Triangle
from caldgemm.families.ozaki import OzakiKernel
from caldgemm.routines import passes
from caldgemm.routines.factors import LU, Cholesky, Factors

N = 90
LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "big-endian": lambda a: a.astype(">f8"),
    "list": np.ndarray.tolist,
}
# Valid arguments for each function.
CALLS = {
    "solve_triangular": lambda: (definite(N), random(N, 7)),
    "cholesky": lambda: (definite(N),),
    "lu_factor": lambda: (random(N, N),),
    "solve": lambda: (random(N, N), random(N, 7)),
    "lu_solve": lambda: (scipy.linalg.lu_factor(random(N, N))[0], random(N, 7)),
    "cho_factor": lambda: (definite(N),),
    "cho_solve": lambda: (scipy.linalg.cholesky(definite(N)), random(N, 7)),
    "inv": lambda: (random(N, N),),
    "det": lambda: (random(N, N),),
    "slogdet": lambda: (random(N, N),),
}
# What goes with the factors, in the first argument of these.
COMPANIONS = {"lu_solve": scipy.linalg.lu_factor(random(N, N))[1], "cho_solve": False}
INV_TAKES_STRUCTURES = "assume_a" in inspect.signature(scipy.linalg.inv).parameters


@pytest.fixture(scope="module")
def engine():
    with opencl_engine() as engine:
        yield engine


def close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


def function(name, engine=None):
    """Return ours on an engine, or else the reference, as a function of the arrays in CALLS."""
    whole = partial(getattr(linalg, name), engine=engine) if engine else reference(name)

    def of_arrays(a, *rest, **options):
        first = (a, COMPANIONS[name]) if name in COMPANIONS else a
        return arrays_of(whole(first, *rest, **options))

    return of_arrays


def check(engine, name, *arguments, offloaded=True, **options):
    """Compare with SciPy, and see that the arguments are unchanged."""
    before = [np.array(argument) for argument in arguments]
    found = function(name, engine)(*arguments, **options)
    assert offloaded in (None, bool(device_flops(engine)))
    for argument, original in zip(arguments, before, strict=True):
        np.testing.assert_array_equal(argument, original)
    native = [one.astype(one.dtype.newbyteorder("=")) for one in before]
    expected = function(name)(*native, **options)
    if name == "cho_factor":  # whose other triangle may hold anything
        for result in found, expected:
            result[0] = np.tril(result[0]) if result[1] else np.triu(result[0])
    for pair in zip(found, expected, strict=True):
        close(*pair)


def outcome(function, *arguments, **options):
    with warnings.catch_warnings(), pytest.raises(Exception) as caught:
        warnings.simplefilter("error", LinAlgWarning)
        function(*arguments, **options)
    return caught.type, str(caught.value)


@pytest.mark.parametrize("name", CALLS)
def test_the_signature_is_scipys_plus_engine(name):
    ours, theirs = (
        inspect.signature(one).parameters for one in (getattr(linalg, name), reference(name))
    )
    newer = ["assume_a", "lower"] if name == "inv" and not INV_TAKES_STRUCTURES else []
    assert list(ours) == [*theirs, *newer, "engine"]
    assert all(ours[key].default == theirs[key].default for key in theirs if key != "assume_a")


def test_the_module_has_these_functions_and_no_others_of_scipys():
    assert set(linalg.__all__) == set(CALLS)
    assert set(dir(linalg)) & set(scipy.linalg.__all__) <= set(CALLS)


@pytest.mark.parametrize("order", "CF")
def test_the_memory_order_of_the_results(engine, order):
    orders = dict.fromkeys(["solve", "lu_factor", "lu_solve", "cho_factor", "cho_solve"], "F")
    for name, expected in (
        orders | {"inv": "C", "cholesky": order, "solve_triangular": order}
    ).items():
        result, *_ = function(name, engine)(*map(LAYOUTS[order], CALLS[name]()))
        assert result.flags[f"{expected}_CONTIGUOUS"], name


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CALLS)
def test_every_layout(engine, name, layout):
    check(engine, name, *map(LAYOUTS[layout], CALLS[name]()))


def test_every_kind_of_worker(settings):
    with Engine(Config(tile=16, **settings)) as engine:
        for name, arguments in CALLS.items():
            check(engine, name, *arguments(), offloaded=None)


def test_matrices_of_several_strips_are_copied_mirrored_and_cleared(engine):
    check(engine, "lu_factor", random(530, 300))
    check(engine, "lu_factor", random(300, 530))
    check(engine, "cholesky", definite(530))
    check(engine, "solve", random(530, 530), random(530, 1), assume_a="sym")
    check(engine, "inv", definite(530))
    close(linalg.cholesky(a := definite(530), overwrite_a=True, engine=engine), np.triu(a))


def test_options_of_solve_triangular(engine):
    a = random(N, N) / N + np.eye(N)
    for trans, lower, unit in itertools.product((0, 1, 2, "N", "T", "C"), (0, 1), (0, 1)):
        options = {"trans": trans, "lower": lower, "unit_diagonal": unit}
        check(engine, "solve_triangular", a, random(N, 3), **options)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("lower", [False, True])
def test_only_the_named_triangle_is_read(engine, lower, order):
    read = np.tri(N, dtype=bool)
    a = np.array(np.where(read if lower else read.T, definite(N), 5.0), order=order)
    check(engine, "cholesky", a, lower=lower)
    check(engine, "cho_factor", a, lower=lower)
    factor, b = linalg.cho_factor(a.copy("F"), lower, True, engine=engine), random(N, 2)
    close(definite(N) @ linalg.cho_solve(factor, b, engine=engine), b)
    for assume_a in "pos", "sym", "her":
        options = {"lower": lower, "assume_a": assume_a}
        check(engine, "solve", a, b, **options)
        x = linalg.solve(a.copy(order), b, overwrite_a=True, **options, engine=engine)
        close(definite(N) @ x, b)
        close(linalg.inv(a, **options, engine=engine), np.linalg.inv(definite(N)))


@pytest.mark.parametrize("name", ["solve", "solve_triangular", "lu_solve", "cho_solve"])
def test_right_hand_sides_of_any_shape_and_real_type(engine, name):
    vectors = random(N, 1)[:, 0], random(N, 2)[:, 0]
    for b in random(N, 1), *vectors, np.arange(N), random(N, 4).astype(np.float32):
        check(engine, name, CALLS[name]()[0], b)


def test_solve_transposed(engine):
    check(engine, "solve", *CALLS["solve"](), transposed=True)
    for trans in 1, 2:
        check(engine, "lu_solve", *CALLS["lu_solve"](), trans=trans)


def test_lu_solve_leaves_scipy_the_pivots_that_no_factorisation_gives(engine):
    lu, b = CALLS["lu_solve"]()
    found = linalg.lu_solve(factors := (lu, np.zeros(N, np.int32)), b, engine=engine)
    assert not device_flops(engine)
    close(found, scipy.linalg.lu_solve(factors, b))


@pytest.mark.parametrize("name", ["solve", "inv"])
def test_a_symmetric_matrix_takes_cholesky_if_it_is_definite(engine, name, monkeypatch):
    def recording(factors, *rest, real=Factors.factor):
        used.append(type(factors))
        real(factors, *rest)

    used, (indefinite, lopsided), rest = [], (definite(N), definite(N)), CALLS[name]()[1:]
    monkeypatch.setattr(Factors, "factor", recording)
    indefinite[-1, -2] = indefinite[-2, -1] = 9.0
    lopsided[40, 41] += 1e-9
    cases = [(definite(N), [Cholesky]), (indefinite, [Cholesky, LU]), (-definite(N), [LU])]
    for a, expected in [*cases, (lopsided, [LU])]:
        used.clear()
        check(engine, name, a, *rest)
        assert [kind for kind in used if kind in (LU, Cholesky)] == expected
        with opencl_engine(device_memory=80_000, work_group=(2, 2)) as small:
            (found,) = function(name, small)(np.asfortranarray(a), *rest, overwrite_a=True)
        close(found, function(name)(a, *rest)[0])


@pytest.mark.parametrize("order", "CF")
def test_one_element_anywhere_changes_the_structure(order):
    for row, column in (0, 1), (1, 2), (247, 248), (300, 599), (1, 598), (598, 599):
        a = np.eye(600, order=order)
        assert passes.is_symmetric(a, (0,))
        a[row, column] = 1.0
        assert not passes.is_symmetric(a, (0,))
        assert not passes.is_zero(a, Triangle("upper", column - row), (0,))
        assert passes.is_zero(a, Triangle("upper", column - row + 1), (0,))
        assert passes.is_zero(a, Triangle("lower", -1), (0,))


@pytest.mark.parametrize("name", ["solve", "det", "slogdet"])
@pytest.mark.parametrize("kind", [random, lambda order, _: definite(order)], ids=["LU", "definite"])
def test_a_matrix_that_fits_the_device_is_not_copied_on_the_host(engine, name, kind):
    a, rest = kind(900, 900), [np.ones(900)] * (name == "solve")
    function(name, engine)(a, *rest)  # which leaves the staging buffers
    tracemalloc.start()
    try:
        function(name, engine)(a, *rest)
        assert tracemalloc.get_traced_memory()[1] < a.nbytes / 2
    finally:
        tracemalloc.stop()
    assert engine.last_report.bytes_from_device < a.nbytes / 10


def test_solve_leaves_scipy_the_matrices_that_need_no_factoring(engine):
    full = definite(N)
    for a in np.triu(full), np.tril(full), np.triu(np.tril(full, 1), -1):
        check(engine, "solve", a, random(N, 2), offloaded=False)
        check(engine, "inv", a, offloaded=False)
    for a in np.triu(full, -1), np.triu(np.tril(full, 2), -1):
        check(engine, "solve", a, random(N, 2))


@pytest.mark.parametrize("name", CALLS)
def test_other_types_and_small_sizes_go_to_scipy(engine, name):
    for dtype in np.float32, np.complex128:
        check(engine, name, *(one.astype(dtype) for one in CALLS[name]()), offloaded=False)
    with Engine(Config(devices="cpu:0")) as unforced:
        check(unforced, name, *CALLS[name](), offloaded=False)
        assert unforced.last_report.flops > 0


def test_the_default_engine_gets_the_report():
    caldgemm.linalg.cholesky(definite(30))
    assert caldgemm.api.default_engine().last_report.flops == 30**3 // 3


@pytest.mark.parametrize(
    ("name", "flops"),
    [("solve_triangular", 7 * N**2), ("cholesky", N**3 / 3), ("lu_factor", 2 * N**3 / 3)],
)
def test_one_report_counts_all_the_work(engine, name, flops):
    getattr(linalg, name)(*CALLS[name](), engine=engine)
    report = engine.last_report
    assert [worker.kind for worker in report.workers] == ["opencl"]
    # A tile on the diagonal is computed whole.
    assert 0.95 <= report.flops / flops <= (1.4 if name == "cholesky" else 1.05)


@pytest.mark.parametrize(
    ("name", "option", "orders"),
    [
        ("solve_triangular", "overwrite_b", "CF"),
        ("cholesky", "overwrite_a", "CF"),
        ("lu_factor", "overwrite_a", "F"),
        ("solve", "overwrite_b", "F"),
        ("lu_solve", "overwrite_b", "F"),
        ("cho_solve", "overwrite_b", "F"),
        ("inv", "overwrite_a", "F"),
    ],
)
def test_overwriting_works_in_place_in_little_device_memory(name, option, orders):
    a, *rest = CALLS[name]()
    arguments = a, *[random(N, N)] * len(rest)
    expected = function(name)(*arguments)[0]
    with opencl_engine(device_memory=(limit := 75_000)) as engine:
        for order in orders:
            given = [np.array(argument, order=order) for argument in arguments]
            found = function(name, engine)(*given, **{option: True})[0]
            assert np.shares_memory(found, given[-1])
            close(given[-1], expected)
            assert 0 < engine.last_report.peak_device_bytes <= limit


def test_overwriting_spares_what_is_read_only_or_shared(engine):
    a = np.asfortranarray(definite(N))
    close(linalg.solve(a, a, overwrite_a=True, overwrite_b=True, engine=engine), np.eye(N))
    expected = scipy.linalg.solve_triangular(a, a)
    close(linalg.solve_triangular(a, a, overwrite_b=True, engine=engine), expected)
    a.flags.writeable = False
    linalg.cholesky(a, overwrite_a=True, engine=engine)
    linalg.lu_factor(a, overwrite_a=True, engine=engine)
    np.testing.assert_array_equal(a, definite(N))


@pytest.mark.parametrize("dtype", [np.float64, np.float32], ids=["device", "SciPy"])
def test_a_kept_array_that_is_overwritten_through_a_view_is_uploaded_again(engine, dtype):
    for name in "lu_factor", "cholesky", "inv":
        a = np.array(definite(N), dtype, order="F")
        view = a[:]
        with engine.kept(a):
            engine.dgemm(1.0, a, np.eye(N))
            function(name, engine)(view, overwrite_a=True)
            close(engine.dgemm(1.0, a, np.eye(N)), a.astype(np.float64))


@pytest.mark.parametrize("name", CALLS)
def test_bad_arguments_get_scipys_errors(engine, name):
    ours, theirs = function(name, engine), function(name)
    a, *rest = good = CALLS[name]()
    cases = [(scipy.sparse.csr_matrix(a), *rest)]
    # In SciPy 1.15 and 1.16, solve accepts Inf and NaN in b, so it has no error to compare with.
    accepts_any_b = name == "solve" and scipy.__version__.startswith(("1.15.", "1.16."))
    checked = range(name in ("lu_solve", "slogdet"), len(good) - accepts_any_b)
    for index, bad in itertools.product(checked, (np.nan, np.inf)):
        cases.append([argument.copy() for argument in good])
        cases[-1][index][-1, 0] = bad
    cases += [(a[1:], *rest)] if name != "lu_factor" else []
    cases += [(a, rest[0][1:])] if rest else []
    refuses_masks = name == "solve" and not scipy.__version__.startswith("1.16.")
    cases += [(np.ma.masked_less(a, 0), *rest)] if refuses_masks else []
    for arguments in cases:
        assert outcome(ours, *arguments) == outcome(theirs, *arguments)
    for option in {"solve": ["assume_a"], "solve_triangular": ["trans"], "lu_solve": ["trans"]}.get(
        name, []
    ):
        unknown = {option: "x"}
        assert outcome(ours, a.T, *rest, **unknown) == outcome(theirs, a.T, *rest, **unknown)
    with pytest.raises(TypeError, match=r"engine must be a caldgemm\.Engine"):
        function(name, Config())(*good)


@pytest.mark.parametrize("budget", [None, 75_000])
@pytest.mark.parametrize("name", ["solve", "lu_factor", "inv", "det", "cholesky"])
def test_inf_is_refused_before_anything_is_overwritten(name, budget):
    with opencl_engine(device_memory=budget) as engine:
        for order, is_symmetric in itertools.product("CF", (False, True)):
            a, b = np.array(definite(N), order=order), np.ones((N, 2), order="F")
            a[-1, -2], a[-2, -1] = np.inf, np.inf if is_symmetric else 1.0
            before, rest = a.copy(), {"b": b, "overwrite_b": True} if name == "solve" else {}
            with pytest.raises(ValueError, match="must not contain infs or NaNs"):
                function(name, engine)(a, overwrite_a=True, **rest)
            np.testing.assert_array_equal(a, before)
            assert (b == 1).all()


@pytest.mark.parametrize("name", ["solve_triangular", "cholesky", "cho_factor", "lu_factor"])
def test_a_singular_matrix_gets_scipys_error_with_the_same_place(engine, name):
    """SciPy's wording differs between its versions."""
    a, *rest = CALLS[name]()
    a[:, 60] = a[60] = 0
    kind, message = outcome(getattr(linalg, name), a, *rest, engine=engine)
    their_kind, their_message = outcome(getattr(scipy.linalg, name), a, *rest)
    assert kind is their_kind
    assert re.findall(r"\b6[01]\b", their_message) == [re.search(r"\d+", message)[0]]


def test_solve_refuses_a_singular_or_indefinite_matrix(engine):
    a = definite(N)
    a[:, 60] = a[60] = 0
    for assume_a in None, "gen", "sym", "pos":
        with pytest.raises(LinAlgError, match="singular"):
            linalg.solve(a, np.ones(N), assume_a=assume_a, engine=engine)
        with pytest.raises(LinAlgError, match="singular"):
            linalg.inv(a, assume_a=assume_a, engine=engine)
    assert linalg.det(a, engine=engine) == 0
    assert linalg.slogdet(a, engine=engine)._asdict() == {"sign": 0, "logabsdet": -np.inf}


@pytest.mark.parametrize("options", [{}, {"transposed": True}, {"assume_a": "pos"}], ids=str)
def test_solve_warns_of_an_ill_conditioned_matrix(engine, options):
    scales = np.logspace(0, -9, N)
    a = scales[:, None] * (definite(N) if "assume_a" in options else random(N, N)) * scales
    with pytest.warns(LinAlgWarning, match="ill-conditioned") as caught:
        linalg.solve(a, np.ones(N), engine=engine, **options)
    assert caught[0].filename == __file__
    rcond = float(re.search(r"rcond = (.*)\.", str(caught[0].message))[1])
    assert 0.99 < rcond * np.linalg.cond(a.T if "transposed" in options else a, 1) < 2


@pytest.mark.parametrize("kind", [random(N, N), definite(N)], ids=["LU", "definite"])
def test_inv_warns_of_an_ill_conditioned_matrix(engine, kind):
    scales = 2.0 ** -(np.arange(N) // 3)
    with pytest.warns(LinAlgWarning, match="ill-conditioned") as caught:
        found = linalg.inv(scales[:, None] * kind * scales, engine=engine)
    assert caught[0].filename == __file__
    close(scales[:, None] * found * scales, np.linalg.inv(kind))


def test_without_the_check_nan_spreads_as_in_scipy(engine):
    a, b = definite(N), random(N, 3)
    b[-1, 1] = np.nan
    check(engine, "solve_triangular", a, b, check_finite=False)
    a[5, 5] = np.nan
    with pytest.warns(LinAlgWarning, match="rcond = 0.0"):
        assert np.isnan(linalg.solve(a, b, check_finite=False, engine=engine)[:, 0]).any()


def ordinary():
    yield random(320, 320), definite(320)


def ill_conditioned():
    left, right = np.linalg.qr(random(640, 320).reshape(2, 320, 320))[0]
    spectrum = np.logspace(0, -10, 320)
    positive = left * spectrum @ left.T
    yield left * spectrum @ right, (positive + positive.T) / 2


def large_growth():
    """A few rows make all of such a matrix's error, so it takes several to even out the luck."""
    for order in range(160, 170):
        # The first columns swap no rows, and make the last ones grow by a fifth at every step.
        growing = np.eye(order) - np.tri(order, k=-1) / 5
        growing[:, -40:] += random(order, 40)
        assert np.abs(scipy.linalg.lu_factor(growing)[0]).max() > 1e8
        yield growing, definite(order)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("emulation", [False, True])
def test_backward_errors_are_within_twice_lapacks_or_one_eps(device, emulation):
    with opencl_engine(device, emulation=emulation) as engine:
        for family in ordinary, ill_conditioned, large_growth:
            errors = [(backward_errors(*pair, engine), backward_errors(*pair)) for pair in family()]
            for name in errors[0][0]:
                excess = [ours[name] / max(2 * lapacks[name], 1) for ours, lapacks in errors]
                assert np.median(excess) <= 1 and max(excess) <= 2, (family.__name__, name)
        linalg.lu_factor(random(320, 320), engine=engine)
        assert any(worker.emulated_flops for worker in engine.last_report.workers) == emulation


def test_an_emulated_update_takes_a_spare_modulus(device, monkeypatch):
    """With the fewest moduli, LU's residual grows past twice LAPACK's at large orders."""
    used, integer_products = [], OzakiKernel.integer_products

    def recording(kernel, queue, a, b, moduli, *rest):
        used.append(moduli)
        return integer_products(kernel, queue, a, b, moduli, *rest)

    a = random(400, 400)
    with opencl_engine(device, emulation=True) as engine:
        engine.matmul(a, a)  # builds the kernel, whose self-check would be recorded
        monkeypatch.setattr(OzakiKernel, "integer_products", recording)
        engine.matmul(a, a)
        assert set(used) == {15}
        used.clear()
        linalg.lu_factor(a, engine=engine)
        assert min(used) == 15


def test_scipys_own_tests_pass_on_a_device(device):
    require(importlib.util.find_spec("scipy.linalg.tests"), "SciPy's tests")
    run_python(f"from support import scipy_suite; scipy_suite.run({device!r})", timeout=280)
