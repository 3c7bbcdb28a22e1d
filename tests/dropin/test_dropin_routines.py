"""The routines beyond DGEMM under `caldgemm run`: who calls them, by which names, and faults."""

import importlib.util
import platform
import signal
from functools import partial

import pytest
from support import ROOT, dropin, require, require_device
from support.dropin import (
    BLAS,
    LAPACK,
    LEFT_BY_DEVICES,
    NO_CORE_FILE,
    NO_GAIN,
    compiled,
    counts,
    device_percent,
    netlib_file,
    on_opencl,
    outcomes,
    routine_counts,
    warnings,
)
from threadpoolctl import threadpool_info

run_script = partial(dropin.run_script, stand_ins=False)

OPERANDS = """
        import numpy as np, scipy.linalg as sl
        from functools import partial
        from scipy.linalg import blas, lapack

        same = partial(np.testing.assert_allclose, rtol=0, atol=1e-9)
        product = partial(np.einsum, "ik,kj->ij")  # which calls no BLAS
        rng = np.random.default_rng(0)
        a, b, tall = (rng.standard_normal(shape) for shape in [(80, 80), (80, 70), (200, 80)])
        definite = product(tall.T, tall)
"""


def test_numpy():
    script = """
        centred = tall - tall.mean(axis=0)
        same(np.cov(tall, rowvar=False), product(centred.T, centred) / 199)
        same(product(a, np.linalg.solve(a, b[:, :1])), b[:, :1])
        same(product(a, np.linalg.inv(a)), np.eye(80))
        factor = np.linalg.cholesky(definite)
        same(product(factor, factor.T), definite)
        same(np.linalg.slogdet(definite)[1], 2 * np.log(factor.diagonal()).sum())
        z = a + 1j * a[::-1]
        same(z @ z.conj().T, product(z, z.conj().T))
        same(np.linalg.solve(np.eye(8), b[:8]), b[:8])

        a[:, 50] = 0
        with np.testing.assert_raises_regex(np.linalg.LinAlgError, "Singular"):
            np.linalg.solve(a, b)
        with np.testing.assert_raises_regex(np.linalg.LinAlgError, "not positive definite"):
            np.linalg.cholesky(definite - 200 * np.eye(80))
    """
    result = run_script(on_opencl(64), OPERANDS + script)
    expected = {"zgemm": (1, 1), "dsyrk": (1, 1), "dpotrf": (2, 2), "dgetrf": (1, 1)}
    assert routine_counts(result) == {"dgemm": (0, 0), "dgesv": (3, 4), **expected}
    assert all(device_percent(result, routine) > 0 for routine in ["dgesv", *expected])
    assert warnings(result) == []


def test_scipy():
    script = """
        lu, pivots = sl.lu_factor(a)
        same(product(a.T, sl.lu_solve((lu, pivots), b, trans=1)), b)
        same(product(definite, sl.cho_solve(sl.cho_factor(definite), b)), b)
        same(product(definite, lapack.dposv(definite, b)[1]), b)
        t = np.tril(definite)
        same(product(t, sl.solve_triangular(definite, b, lower=True)), b)
        same(product(blas.dtrsm(2.0, definite, b.T, side=1, lower=1), t), 2 * b.T)
        same(blas.dsyrk(1.0, tall, 1.0, a, trans=1, lower=1), a + t)
        same(blas.zgemm(1j, 1j * a, b, trans_a=2), product(a.T, b))

        same(product(lapack.dgetri(lu, pivots)[0], a), np.eye(80))
        inverse = lapack.dpotri(np.triu(definite) + np.tril(a, -1))[0]
        same(product(product(t, t.T), np.triu(inverse) + np.triu(inverse, 1).T), np.eye(80))
        assert (np.tril(inverse, -1) == np.tril(a, -1)).all()

        a[:, 50] = t[60, 60] = definite[70, 70] = lu[30, 30] = lu[40, 40] = 0
        for (unchanged, info), given, expected in [
            (lapack.dgetri(lu, pivots), lu, 31), (lapack.dpotri(t, lower=1), t, 61)
        ]:
            assert info == expected and (unchanged == given).all()
        *_, unsolved, info = lapack.dgesv(a, b)
        assert info == 51 and (unsolved == b).all()
        _, unsolved, info = lapack.dposv(definite, b, lower=1)
        assert info == 71 and (unsolved == b).all()
        assert lapack.dtrtrs(t, b, lower=1)[1] == 61 and lapack.dpotrf(definite)[1] == 71
    """
    result = run_script(on_opencl(64), OPERANDS + script)
    others = [routine for routine in (*BLAS, *LAPACK) if routine != "dgemm"]
    expected = dict.fromkeys(others, (1, 1)) | dict.fromkeys(["dpotrf", "dposv"], (2, 2))
    expected |= dict.fromkeys(["dtrtrs", "dpotri", "dgetri"], (1, 2))  # a singular triangle stays
    assert routine_counts(result) == {"dgemm": (0, 0), **expected}
    assert all(device_percent(result, routine) > 0 for routine in others)


def test_the_workspace_of_dgetri_is_the_librarys_matter():
    library = netlib_file("liblapack.so.3", "lapack")
    script = f"""
        import ctypes

        own, program = ctypes.CDLL("{library}", ctypes.RTLD_GLOBAL), ctypes.CDLL(None)
        lu, pivots = sl.lu_factor(a)

        def dgetri(library, lwork):
            x, work, info = lu.copy("F"), np.zeros(80), np.ones(1, np.int32)
            n, lwork = np.array([80], np.int32), np.array([lwork], np.int32)
            arguments = n, x, n, pivots + 1, work, lwork, info
            library.dgetri_(*(ctypes.c_void_p(one.ctypes.data) for one in arguments))
            assert info == 0
            return x, work[0]

        best = dgetri(own, -1)[1]
        unchanged, queried = dgetri(program, -1)
        inverse, left = dgetri(program, 80)
        assert queried == left == best > 80 and (unchanged == lu).all()
        same(product(inverse, a), np.eye(80))
    """
    result = run_script(on_opencl(64), OPERANDS + script)
    assert counts(result, "dgetri") == [(1, 2)]


def test_scikit_learn():
    require(importlib.util.find_spec("sklearn"), "scikit-learn")
    script = """
        from sklearn.linear_model import Ridge

        targets = rng.standard_normal((200, 1))
        weights = Ridge(alpha=2.0, fit_intercept=False).fit(tall, targets).coef_.reshape(80, 1)
        same(product(definite, weights) + 2 * weights, product(tall.T, targets))
    """
    result = run_script(on_opencl(64), OPERANDS + script)
    assert counts(result, "dsyrk") == [(1, 1)]
    assert device_percent(result, "dsyrk") == 100
    assert counts(result, "dpotrf") + counts(result, "dposv") == [(1, 1)]  # by SciPy's version


def test_by_default_the_model_decides_for_each_routine():
    script = """
        import numpy as np
        for n in (500, 1200):
            a = np.eye(n) + 1
            assert np.allclose(np.linalg.solve(a, np.ones(n)), 1 / (n + 1))
            assert (a.T @ a == a + n + 1).all()
    """
    result = run_script(["--no-blas", "--devices", require_device("cpu:0")], script)
    assert counts(result, "dgesv") == counts(result, "dsyrk") == [(1, 2)]


def test_a_call_that_no_device_would_speed_up_stays():
    script = """
        import numpy as np
        from caldgemm.engine.adaptive_planner import AdaptivePlanner
        from scipy.linalg import lapack

        AdaptivePlanner.is_small = lambda planner, flops: True
        a = np.eye(1200) + 1
        assert (lapack.dgetri(np.eye(1200), range(1200))[0] == np.eye(1200)).all()
        assert (lapack.dpotri(np.eye(1200))[0] == np.eye(1200)).all()
        assert np.allclose(np.linalg.solve(a, np.ones(1200)), 1 / 1201)
        assert (a.T @ a == a + 1201).all()
    """
    result = run_script(["--devices", require_device("cpu:0")], script)
    for routine in "dgesv", "dgetri", "dpotri", "dsyrk":
        assert outcomes(result)[routine, NO_GAIN] == 1
    assert warnings(result) == []


def test_a_programs_own_solver_stays_on_its_lapack():
    script = """
        from caldgemm import Config, Engine
        from caldgemm.routines import arguments, call, factors

        lu = factors.LU(arguments.Argument("a", a), are_wanted=False)
        x = arguments.Argument("b", b, b)
        call.run(Engine(Config(devices="none")), lambda one: one.solve(lu, x))
    """
    result = run_script(on_opencl(1), OPERANDS + script)
    assert {offloaded for offloaded, _ in routine_counts(result).values()} == {0}


EVERY_NAME = """
    import ctypes, numpy as np

    ctypes.CDLL({library!r}, ctypes.RTLD_GLOBAL)
    program = ctypes.CDLL(None)
    a, t, lu = [[2, 1], [4, 10]], [[2, 4], [0, 1]], [[4, 10], [0.5, -4]]
    x, b, ones = [[1], [2]], [[4], [24]], np.ones((2, 2))
    inverse = [[0.625, -0.0625], [-0.25, 0.125]]
    calls = {{  # the arguments, with each array before and after
        "dgemm": ["N", "N", 2, 1, 2, 1.0, (a, a), 2, (x, x), 2, 0.0, (x, b), 2],
        "zgemm": ["N", "N", 2, 1, 2, 1 + 0j, (a, a), 2, (x, x), 2, 0j, (x, b), 2],
        "dsyrk": ["U", "N", 2, 1, 1.0, (x, x), 2, 1.0, (ones, [[2, 3], [1, 5]]), 2],
        "dtrsm": ["L", "U", "N", "N", 2, 1, 1.0, (t, t), 2, ([[10], [2]], x), 2],
        "dtrtrs": ["U", "N", "N", 2, 1, (t, t), 2, ([[10], [2]], x), 2, ([-1], [0])],
        "dpotrf": ["U", 2, ([[4, 8], [0, 17]], t), 2, ([-1], [0])],
        "dpotrs": ["U", 2, 1, (t, t), 2, ([[20], [42]], x), 2, ([-1], [0])],
        "dpotri": ["U", 2, (t, [[4.25, -2], [0, 1]]), 2, ([-1], [0])],
        "dposv": ["U", 2, 1, ([[4, 8], [0, 17]], t), 2, ([[20], [42]], x), 2, ([-1], [0])],
        "dgetrf": [2, 2, (a, lu), 2, ([-1, -1], [2, 2]), ([-1], [0])],
        "dgetrs": ["N", 2, 1, (lu, lu), 2, ([2, 2], [2, 2]), (b, x), 2, ([-1], [0])],
        "dgetri": [2, (lu, inverse), 2, ([2, 2], [2, 2]), 0j, 2, ([-1], [0])],  # 0j is work
        "dgesv": [2, 1, (a, lu), 2, ([-1, -1], [2, 2]), (b, x), 2, ([-1], [0])],
    }}

    def check(name, routine, integer):
        real = complex if routine == "zgemm" else float
        passed, results = [], []
        for value in calls[routine]:
            if isinstance(value, tuple):
                array = np.array(value[0], integer if np.ndim(value[0]) == 1 else real, order="F")
                results.append((array, value[1]))
            else:
                array = np.array(value, {{str: "S", int: integer}}.get(type(value)))
            passed.append(array.ctypes.data_as(ctypes.c_void_p))
        if "cblas" in name:
            codes = {{"dsyrk": [121, 111], "dtrsm": [141, 121, 111, 131]}}.get(routine, [111, 111])
            by_value = {{int: ctypes.c_ssize_t, float: ctypes.c_double}}
            rest = zip(calls[routine][len(codes):], passed[len(codes):])
            passed = [102, *codes, *(by_value.get(type(v), lambda _: p)(v) for v, p in rest)]
        assert program[name](*passed) == 0 or "cblas" in name
        for array, expected in results:
            np.testing.assert_array_equal(array, expected, name)

    for routine in calls:
        for form in {forms!r}:
            if "cblas" not in form or routine in {blas!r}:
                name = form.format(routine, routine.upper())
                check(name, routine, np.int64 if "64" in name or {wide} else np.int32)
"""


@pytest.mark.parametrize("bits", [32, 64])
def test_every_name_with_the_librarys_own_width_of_integers(tmp_path, bits):
    forms = ["{0}_", "scipy_{0}_", "{0}_64_", "scipy_{0}_64_"]
    forms += ["{0}", "{1}", "{0}_64", "{1}_64"] if platform.machine() == "x86_64" else []
    if bits == 64 and any(one["internal_api"] == "mkl" for one in threadpool_info()):
        # NumPy makes MKL global, so the plain names are its own and have 32 bits.
        forms = [form for form in forms if "scipy" in form or "64" in form]
    cblas = ["cblas_{0}", "scipy_cblas_{0}", "cblas_{0}_64", "cblas_{0}64_", "scipy_cblas_{0}64_"]
    flags = "-shared", "-fPIC", f"-DINTEGER=int{bits}_t"
    library = str(compiled(tmp_path / "libidle.so", "idle_lapack.c", *flags))
    script = EVERY_NAME.format(library=library, forms=forms + cblas, blas=BLAS, wide=bits == 64)
    assert routine_counts(run_script(on_opencl(1), script)) == {
        **dict.fromkeys(BLAS, (len(forms + cblas),) * 2),
        **dict.fromkeys(LAPACK, (len(forms),) * 2),
    }


FAILING_DEVICE = """
        from caldgemm import PartialResultError
        from caldgemm.engine.scheduler import Scheduler

        def fail_halfway(scheduler, problem, log):
            if scheduler is not failing.setdefault("scheduler", scheduler):
                return working(scheduler, problem, log)
            rows, columns = (slice(0, size) for size in problem.c.shape)
            top, bottom = slice(0, rows.stop // 2), slice(rows.stop // 2, rows.stop)
            done, left = [(top, columns)], [(bottom, columns)]
            if problem.triangle:
                beside = (bottom, top) if problem.triangle == "lower" else (top, bottom)
                done, left = [(top, top)], [beside, (bottom, bottom)]
            working(scheduler, problem.part(*done[0]), log)
            blocks = [problem.part(*block).callers_block for block in left]
            raise PartialResultError("the device fell over", {}=blocks)

        failing, working, Scheduler.compute = dict(), Scheduler.compute, fail_halfway
        for _ in range(2):
            {}
"""


@pytest.mark.parametrize(
    ("routine", "statement"),
    [
        ("dgemm", "same(blas.dgemm(1.0, a, b, 3.0, b), product(a, b) + 3 * b)"),
        ("zgemm", "same(blas.zgemm(1j, a, b, 2j, b), 1j * product(a, b) + 2j * b)"),
        ("dsyrk", "same(blas.dsyrk(1.0, tall.T, 1.0, a), a + np.triu(definite))"),
    ],
)
def test_what_a_failed_device_leaves_is_finished_on_the_cpu(routine, statement):
    result = run_script(on_opencl(64), OPERANDS + FAILING_DEVICE.format("untouched", statement))
    assert counts(result, routine) == [(1, 2)]
    assert warnings(result) == ["using the program's own BLAS: the device fell over"]


FAILING_SOLVER = """
        from caldgemm import DeviceError
        from caldgemm.execution.transfers import Transfers
        from caldgemm.routines import call, passes

        def fail(*arguments, **options):
            raise {}("the device fell over")

        {} = fail
        for _ in range(2):
            {}
"""
SOLVERS = {
    "dgesv": "same(product(a, np.linalg.solve(a, b)), b)",
    "dpotrf": "u = sl.cholesky(definite); same(product(u.T, u), definite)",
    "dgetri": "u = np.triu(definite); same(product(lapack.dgetri(u, range(80))[0], u), np.eye(80))",
    "dpotri": "same(lapack.dpotri(2 * np.eye(80))[0], np.eye(80) / 4)",
}
AT_UPLOAD, AT_WRITE = "Transfers.upload", "Transfers.download_and_merge"


@pytest.mark.parametrize(
    ("routine", "step"),
    [("dgesv", AT_UPLOAD), ("dpotrf", AT_UPLOAD), ("dgetri", AT_WRITE), ("dpotri", AT_WRITE)],
)
def test_the_host_finishes_a_solver_whose_arguments_are_whole(routine, step):
    script = FAILING_SOLVER.format("DeviceError", step, SOLVERS[routine])
    result = run_script(on_opencl(64), OPERANDS + script)
    assert counts(result, routine) == [(0, 2)] and outcomes(result)[routine, LEFT_BY_DEVICES] == 1
    assert "the device fell over" in warnings(result)[0]


def test_a_solver_that_has_written_nothing_starts_again():
    script = FAILING_SOLVER.format("MemoryError", "call.Call.solve", SOLVERS["dgetri"])
    result = run_script(on_opencl(64), OPERANDS + script)
    assert counts(result, "dgetri") == [(0, 2)]
    assert warnings(result) == ["using the program's own BLAS: the device fell over"]


def test_the_damaged_product_of_dpotri_is_done_again():
    script = FAILING_DEVICE.format("damaged", SOLVERS["dpotri"])
    assert counts(run_script(on_opencl(64), OPERANDS + script), "dpotri") == [(1, 2)]


@pytest.mark.parametrize("action", ["default", "error"])
def test_a_factorisation_outlives_a_device(action):
    """The engine's warning comes after the result, even where the program makes it an error."""
    script = f"""
        import pytest, warnings
        from support.faults import Saboteur

        warnings.simplefilter({action!r})
        (saboteur := Saboteur(pytest.MonkeyPatch(), ["download"])).arm(0)
        same(product(a, np.linalg.solve(a, b)), b)
        assert saboteur.failed
    """
    devices = require_device("cpu:0,1" if action == "error" else "cpu:0")
    options = "--min-size", 64, "--no-blas", "--devices", devices
    result = run_script(options, OPERANDS + script, cwd=ROOT / "tests")
    assert counts(result, "dgesv") == [(int(action == "error"), 1)]  # by the other device
    assert ["injected" in warning for warning in warnings(result)] == [True] * (action != "error")


def test_a_damaged_product_starts_again_if_beta_is_0():
    script = FAILING_DEVICE.format("damaged", "same(a @ b, product(a, b))")
    result = run_script(on_opencl(64), OPERANDS + script)
    assert counts(result) == [(0, 2)]
    assert warnings(result) == ["using the program's own BLAS: the device fell over"]


GFORTRANS_CRASH_HANDLER = """
        import ctypes, signal

        @ctypes.CFUNCTYPE(None, ctypes.c_int)
        def handler(number):
            libc.signal(number, None)
            libc["raise"](number)

        (libc := ctypes.CDLL(None)).signal(signal.SIGABRT, handler)
"""
DAMAGING = {
    "dgemm": FAILING_DEVICE.format("damaged", "print(blas.dgemm(1.0, a, b, 3.0, b), flush=True)"),
    "dgetrf": FAILING_SOLVER.format("DeviceError", AT_WRITE, "print(sl.lu_factor(a), flush=True)"),
    "dgetri": FAILING_SOLVER.format(
        "MemoryError", "passes.copy", "print(lapack.dgetri(a, range(80)), flush=True)"
    ),
}


@pytest.mark.parametrize("routine", DAMAGING)
def test_a_result_that_cannot_be_recovered_ends_the_program(routine):
    script = OPERANDS + GFORTRANS_CRASH_HANDLER + DAMAGING[routine]
    result = run_script(on_opencl(64), script, status=-signal.SIGABRT, launcher=NO_CORE_FILE)
    assert result.stdout == ""
    assert f"aborting, since {routine} lost part of its result" in result.stderr
