"""caldgemm.linalg gives SciPy's results, warnings and errors."""

import inspect
import itertools
import re
import warnings
from functools import partial

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from scipy.linalg import LinAlgError, LinAlgWarning
from support import opencl_engine
from support.solvers import definite, device_flops, random

import caldgemm
from caldgemm import Config, Engine, linalg
from caldgemm.families.ozaki import OzakiKernel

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
}


@pytest.fixture(scope="module")
def engine():
    with opencl_engine() as engine:
        yield engine


def close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


def check(engine, name, *arguments, offloaded=True, **options):
    """Compare with SciPy, and see that the arguments are unchanged."""
    before = [np.array(argument) for argument in arguments]
    found = getattr(linalg, name)(*arguments, engine=engine, **options)
    assert offloaded in (None, bool(device_flops(engine)))
    for argument, original in zip(arguments, before, strict=True):
        np.testing.assert_array_equal(argument, original)
    native = [one.astype(one.dtype.newbyteorder("=")) for one in before]
    expected = getattr(scipy.linalg, name)(*native, **options)
    for pair in zip(found, expected, strict=True) if name == "lu_factor" else [(found, expected)]:
        close(*pair)


def outcome(function, *arguments, **options):
    with warnings.catch_warnings(), pytest.raises(Exception) as caught:
        warnings.simplefilter("error", LinAlgWarning)
        function(*arguments, **options)
    return caught.type, str(caught.value)


@pytest.mark.parametrize("name", CALLS)
def test_the_signature_is_scipys_plus_engine(name):
    ours, theirs = (
        inspect.signature(getattr(one, name)).parameters for one in (linalg, scipy.linalg)
    )
    assert list(ours) == [*theirs, "engine"]
    assert all(ours[key].default == theirs[key].default for key in theirs if key != "assume_a")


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
    for assume_a in "pos", "sym", "her":
        check(engine, "solve", a, random(N, 2), lower=lower, assume_a=assume_a)


@pytest.mark.parametrize("name", ["solve", "solve_triangular"])
def test_right_hand_sides_of_any_shape_and_real_type(engine, name):
    vectors = random(N, 1)[:, 0], random(N, 2)[:, 0]
    for b in random(N, 1), *vectors, np.arange(N), random(N, 4).astype(np.float32):
        check(engine, name, definite(N), b)


def test_solve_transposed(engine):
    check(engine, "solve", *CALLS["solve"](), transposed=True)


def test_solve_leaves_scipy_the_matrices_that_need_no_factoring(engine):
    full = definite(N)
    for a in np.triu(full), np.tril(full), np.triu(np.tril(full, 1), -1):
        check(engine, "solve", a, random(N, 2), offloaded=False)
    check(engine, "solve", np.triu(full, -1), random(N, 2))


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
def test_one_report_counts_the_updates_and_the_panels(engine, name, flops):
    getattr(linalg, name)(*CALLS[name](), engine=engine)
    report = engine.last_report
    assert sorted(worker.kind for worker in report.workers) == ["blas", "opencl"]
    # A tile on the diagonal is computed whole.
    assert 0.95 <= report.flops / flops <= (1.4 if name == "cholesky" else 1.05)


@pytest.mark.parametrize(
    ("name", "option", "orders"),
    [
        ("solve_triangular", "overwrite_b", "CF"),
        ("cholesky", "overwrite_a", "CF"),
        ("lu_factor", "overwrite_a", "F"),
        ("solve", "overwrite_b", "F"),
    ],
)
def test_overwriting_works_in_place_in_little_device_memory(name, option, orders):
    arguments = (definite(200), random(200, 200))[: len(CALLS[name]())]
    expected = getattr(scipy.linalg, name)(*arguments)
    with opencl_engine(device_memory=(limit := arguments[0].nbytes // 2)) as engine:
        for order in orders:
            given = [np.array(argument, order=order) for argument in arguments]
            found = getattr(linalg, name)(*given, engine=engine, **{option: True})
            assert np.shares_memory(found[0] if name == "lu_factor" else found, given[-1])
            close(given[-1], expected[0] if name == "lu_factor" else expected)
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


@pytest.mark.parametrize("name", CALLS)
def test_bad_arguments_get_scipys_errors(engine, name):
    ours, theirs = partial(getattr(linalg, name), engine=engine), getattr(scipy.linalg, name)
    a, *rest = good = CALLS[name]()
    cases = [(scipy.sparse.csr_matrix(a), *rest)]
    # In SciPy 1.15 and 1.16, solve accepts Inf and NaN in b, so it has no error to compare with.
    accepts_any_b = name == "solve" and scipy.__version__.startswith(("1.15.", "1.16."))
    checked = len(good) - accepts_any_b
    for index, bad in itertools.product(range(checked), (np.nan, np.inf)):
        cases.append([argument.copy() for argument in good])
        cases[-1][index][-1, 0] = bad
    cases += [(a[1:], *rest)] if name != "lu_factor" else []
    cases += [(a, rest[0][1:])] if rest else []
    refuses_masks = name == "solve" and not scipy.__version__.startswith("1.16.")
    cases += [(np.ma.masked_less(a, 0), *rest)] if refuses_masks else []
    for arguments in cases:
        assert outcome(ours, *arguments) == outcome(theirs, *arguments)
    for option in {"solve": ["assume_a"], "solve_triangular": ["trans"]}.get(name, []):
        unknown = {option: "x"}
        assert outcome(ours, a.T, *rest, **unknown) == outcome(theirs, a.T, *rest, **unknown)
    with pytest.raises(TypeError, match=r"engine must be a caldgemm\.Engine"):
        ours(*good, engine=Config())


@pytest.mark.parametrize("name", ["solve_triangular", "cholesky", "lu_factor"])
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


@pytest.mark.parametrize("options", [{}, {"transposed": True}, {"assume_a": "pos"}], ids=str)
def test_solve_warns_of_an_ill_conditioned_matrix(engine, options):
    scales = np.logspace(0, -9, N)
    a = scales[:, None] * (definite(N) if "assume_a" in options else random(N, N)) * scales
    with pytest.warns(LinAlgWarning, match="ill-conditioned") as caught:
        linalg.solve(a, np.ones(N), engine=engine, **options)
    assert caught[0].filename == __file__
    rcond = float(re.search(r"rcond = (.*)\.", str(caught[0].message))[1])
    assert 0.99 < rcond * np.linalg.cond(a.T if "transposed" in options else a, 1) < 2


def test_without_the_check_nan_spreads_as_in_scipy(engine):
    a, b = definite(N), random(N, 3)
    b[-1, 1] = np.nan
    check(engine, "solve_triangular", a, b, check_finite=False)
    a[5, 5] = np.nan
    with pytest.warns(LinAlgWarning, match="rcond = 0.0"):
        assert np.isnan(linalg.solve(a, b, check_finite=False, engine=engine)[:, 0]).any()


def residuals(module, matrices, **options):
    """Return each function's backward error, computed in extended precision."""
    general, positive, b = matrices

    def times(x, y):
        return np.einsum("ik,kj->ij", x.astype(np.longdouble), y.astype(np.longdouble))

    packed, pivots = module.lu_factor(general, **options)
    rows = np.arange(len(general))
    for row, pivot in enumerate(pivots):
        rows[[row, pivot]] = rows[[pivot, row]]
    factor = module.cholesky(positive, **options)
    differences = (
        times(np.tril(packed, -1) + np.eye(len(packed)), np.triu(packed)) - general[rows],
        times(factor.T, factor) - positive,
        times(np.triu(positive), module.solve_triangular(positive, b, **options)) - b,
        times(general, module.solve(general, b, **options)) - b,
    )
    return np.array([np.linalg.norm(difference) for difference in differences])


@pytest.mark.parametrize("emulation", [False, True])
def test_residuals_are_within_twice_lapacks(device, emulation):
    size = 320
    left, right = np.linalg.qr(random(2 * size, size).reshape(2, size, size))[0]
    spectrum = np.logspace(0, -10, size)
    ill_conditioned = left * spectrum @ right, left * spectrum @ left.T, random(size, 16)
    with opencl_engine(device, emulation=emulation) as engine:
        for matrices in ill_conditioned, (random(size, size), definite(size), random(size, 16)):
            found = residuals(linalg, matrices, engine=engine)
            np.testing.assert_array_less(found, 2 * residuals(scipy.linalg, matrices))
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
