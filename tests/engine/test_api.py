"""The public functions: NumPy's and SciPy's meanings, BLAS's semantics, and clear refusals."""

import json
import threading
import tracemalloc
from itertools import product

import numpy as np
import pytest
import scipy.linalg.blas
from numpy.lib.stride_tricks import as_strided
from support import checked_run, integers, opencl_engine, operands, require_device, run_python

import caldgemm
from caldgemm import CaldgemmError, Config, ConfigError, Engine
from caldgemm.diagnostics.verification import check_elements
from caldgemm.execution.watch import Watch, watching
from caldgemm.planning import blas_pieces


@pytest.fixture(scope="module", params=["blas", "cpu:0", "gpu:0", "mixed"])
def engine(request):
    """Each kind of worker, with tiles forced small."""
    settings = {
        "blas": {"devices": "none"},
        "mixed": {"devices": "cpu:0,1", "gpu_ratio": 0.6, "dynamic": False},
    }.get(request.param, {"devices": request.param, "use_blas": False})
    require_device(settings["devices"])
    with Engine(Config(tile=16, k_tile=16, **settings)) as engine:
        yield engine


@pytest.mark.parametrize(("trans_a", "trans_b"), list(product([False, True], repeat=2)))
def test_beta_zero_never_reads_c(engine, trans_a, trans_b):
    a, b = np.ones((3, 5) if trans_a else (5, 3)), np.ones((5, 3) if trans_b else (3, 5))
    c = np.full((5, 5), np.nan)
    assert (engine.dgemm(1.0, a, b, 0.0, c, trans_a, trans_b, overwrite_c=True) == 3).all()


def test_alpha_zero_reads_neither_a_nor_b(engine):
    nan = np.full((20, 20), np.nan)
    assert (engine.dgemm(0.0, nan, nan, 2.0, np.full((20, 20), 3.0)) == 6).all()
    assert (engine.dgemm(0.0, nan, nan, 0.0, nan) == 0).all()


def test_empty_dimensions(engine):
    a, b = np.ones((3, 0)), np.ones((0, 4))
    assert (engine.dgemm(1.0, a, b, 2.0, np.full((3, 4), 3.0)) == 6).all()
    assert (engine.dgemm(1.0, a, b, 0.0, np.full((3, 4), np.nan)) == 0).all()
    assert engine.matmul(np.ones((0, 5)), np.ones((5, 4))).shape == (0, 4)
    assert engine.last_report.bytes_to_device == 0
    assert engine.plan(0, 4, 5).tiles == 0


def test_scaling_a_large_c():
    c = np.full((3000, 1000), 2.0)
    caldgemm.dgemm(1.0, np.ones((3000, 0)), np.ones((0, 1000)), 4.0, c, overwrite_c=True)
    assert (c == 8).all()


def test_sizes_around_the_tile(engine):
    for sizes in product((15, 16, 17, 33), repeat=3):
        checked_run(engine, *sizes)


def test_random_data_meets_the_componentwise_bound(engine):
    random = np.random.default_rng(1)
    a, b, c = random.standard_normal((3, 70, 70)) * 10.0 ** random.integers(-8, 9, (3, 70, 70))
    assert check_elements(0.3, a, b, -1.7, c, engine.dgemm(0.3, a, b, -1.7, c)).passed


def test_an_output_that_is_also_the_input(engine):
    x = np.ones((65, 65))
    assert engine.matmul(x, x, out=x) is x
    assert (x == 65).all()
    y = integers(66, 65)
    expected = y[:-1] @ y[:-1].T + y[1:]
    engine.dgemm(1.0, y[:-1], y[:-1], 1.0, y[1:], trans_b=True, overwrite_c=True)
    np.testing.assert_array_equal(y[1:], expected)


@pytest.mark.parametrize("order", "CF")
def test_disjoint_blocks_of_one_array_are_not_copied(order):
    x = np.asarray(integers(900, 900), order=order)
    expected = x[300:, 300:] - x[300:, :300] @ x[:300, 300:]
    caldgemm.dgemm(-1.0, [[1.0]], [[1.0]])  # loads BLAS
    tracemalloc.start()
    caldgemm.dgemm(-1.0, x[300:, :300], x[:300, 300:], 1.0, x[300:, 300:], overwrite_c=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(x[300:, 300:], expected)
    assert peak < 100_000


def test_strided_views(engine):
    a = np.arange(12.0).reshape(3, 4)[::-1, ::2]
    assert engine.matmul(a, np.array([[1.0, 2], [3, 4]])).tolist() == [[38, 56], [22, 32], [6, 8]]
    broadcast = np.broadcast_to(np.arange(20.0), (30, 20))
    np.testing.assert_array_equal(engine.matmul(broadcast, broadcast.T), np.full((30, 30), 2470.0))


def test_blas_cuts_long_work_in_m_n_and_k(monkeypatch):
    monkeypatch.setattr(blas_pieces, "PIECE_FLOPS_PER_THREAD", 3000)
    monkeypatch.setattr(blas_pieces, "_THINNEST_EDGE", 16)
    with Engine(Config(devices="none", tile=100, blas_threads=1)) as engine:
        assert checked_run(engine, 70, 90, 50).peak_host_bytes > 0


def test_overwrite_c_is_a_promise(engine):
    a, frame = np.array([[1.0, 2], [3, 4]]), np.full((4, 5), -7.0)
    engine.dgemm(1.0, a, np.eye(2), 0.0, frame[1:3, 2:4], overwrite_c=True)
    assert frame[1:3, 2:4].tolist() == a.tolist()
    assert (frame == -7).sum() == 16


def test_dgemm_takes_what_scipy_takes(engine):
    a, b, c = [[1, 2, 3], [4, 5, 6]], np.ones((4, 3), np.float32), np.arange(8).reshape(2, 4)
    result = engine.dgemm(2, a, b, beta=np.float32(0.5), c=c, trans_b=2)
    assert result.dtype == np.float64
    np.testing.assert_array_equal(result, scipy.linalg.blas.dgemm(2, a, b, 0.5, c, trans_b=2))
    assert c.tolist() == np.arange(8).reshape(2, 4).tolist()
    assert (engine.dgemm(1.0, np.ones((2, 2)), np.ones((2, 2)), beta=5.0) == 2).all()


ONES = np.ones((2, 2))
READ_ONLY = np.broadcast_to(ONES, (2, 2))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": ONES * 1j}, TypeError, "a must hold real numbers"),
        ({"b": [["x"]]}, TypeError, "b must hold real numbers"),
        ({"alpha": 1j}, TypeError, "alpha must be a real number"),
        ({"beta": "1"}, TypeError, "beta must be a real number"),
        ({"a": np.ones(2)}, ValueError, "a must be a matrix"),
        ({"b": np.ones((3, 2))}, ValueError, "inner sizes differ"),
        ({"c": np.ones((2, 3))}, ValueError, r"c is \(2, 3\)"),
        ({"trans_a": "N"}, ValueError, "trans_a must be"),
        ({"c": ONES.astype(np.float32)}, TypeError, "float64 array, not float32"),
        ({"c": ONES.tolist()}, TypeError, "float64 array, not list"),
        ({"c": READ_ONLY}, ValueError, "read-only"),
        ({"c": as_strided(np.ones(3), (2, 2), (8, 8))}, ValueError, "overlaps itself"),
        ({"c": as_strided(np.ones(2), (2, 2), (0, 8))}, ValueError, "overlaps itself"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(changes, error, message):
    arguments = {"alpha": 3.0, "a": ONES, "b": ONES, "beta": 1.0, "c": ONES.copy()} | changes
    with Engine() as engine:
        for call in (engine.dgemm, engine.submit):
            with pytest.raises(error, match=message):
                call(**arguments, overwrite_c=True)
    assert (np.asarray(arguments["c"]) == 1).all()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.arange(3.0), np.arange(3.0)),
        (integers(4, 3), np.arange(3.0)),
        (integers(4, 3).astype(np.float32), integers(3, 2).astype(np.float32)),
        (integers(4, 3).astype(int), integers(3, 2)),
        (integers(4, 3) * 1j, integers(3, 2)),
        ([[1, 2]], [[3], [4]]),
        (integers(4, 3).view(np.recarray), integers(3, 2)),
        (integers(4, 3).astype(">f8"), integers(3, 2)),
        (integers(60, 20).reshape(3, 1, 20, 20), integers(40, 20).reshape(2, 20, 20)),
        (np.ones((0, 4, 3)), integers(3, 2)),
    ],
)
def test_matmul_means_what_numpy_means(engine, a, b):
    result, expected = engine.matmul(a, b), np.matmul(a, b)
    assert (type(result), result.dtype, result.shape) == (
        type(expected),
        expected.dtype,
        expected.shape,
    )
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("types", ["f8 f4", "i8 f8", "? >f8", "i4 f4", "u8 i1", "f2 f8"])
def test_mixed_types_with_a_float64_result_are_offloaded(device, types):
    a, b = (
        abs(x).astype(kind) for x, kind in zip(operands(30, 20, 10), types.split(), strict=False)
    )
    with opencl_engine(device) as engine, np.errstate(all="raise"):
        result = engine.matmul(a, b)
        assert engine.last_report.bytes_to_device == 8 * (a.size + b.size)
    assert result.dtype == (a @ b).dtype
    np.testing.assert_array_equal(result, a @ b)


@pytest.mark.parametrize("types", ["i2 f4", "i8 i8", "g f8", "c8 f4", "O f8"])
def test_mixed_types_with_another_result_go_to_numpy(types):
    a, b = (ONES.astype(kind) for kind in types.split())
    with opencl_engine() as engine:
        assert engine.matmul(a, b).dtype == (a @ b).dtype
        assert engine.last_report is None


def test_matmul_outputs_and_errors_are_numpys(engine):
    a, b, _ = operands(20, 20, 20)
    for out in (np.empty((20, 20), np.float32), np.empty((3, 20, 20))):
        np.testing.assert_array_equal(engine.matmul(a, b, out), np.broadcast_to(a @ b, out.shape))
    for arguments in (
        (a, b[1:]),
        (a, 2.0),
        (a, b, np.empty((20, 21))),
        (a, b, np.broadcast_to(a, a.shape)),
    ):
        with pytest.raises(ValueError, match=r"matmul|read-only"):
            engine.matmul(*arguments)


def test_stacks_go_through_the_engine_even_onto_their_inputs():
    stack = integers(60, 20).reshape(3, 20, 20)
    expected = stack[::-1] @ stack
    with opencl_engine() as engine:
        engine.matmul(stack[::-1], stack, out=stack)
        assert [worker.flops for worker in engine.last_report.workers] == [3 * 2 * 20**3]
    np.testing.assert_array_equal(stack, expected)


@pytest.mark.parametrize("view", [lambda a: a[:, ::2], lambda a: a.view(complex)])
def test_a_small_gram_matrix_is_exactly_symmetric_where_numpys_is_not(view):
    a = view(np.random.default_rng(0).standard_normal((131, 154)))
    gram = caldgemm.matmul(a, a.T)
    np.testing.assert_array_equal(gram, gram.T)
    np.testing.assert_allclose(gram, a @ a.T, atol=1e-12)


@pytest.mark.parametrize("most", [1, 2, 7])
def test_a_long_stack_of_small_matrices_goes_to_numpy_in_portions(monkeypatch, most):
    monkeypatch.setattr("caldgemm.engine.engine.PIECE_FLOPS_PER_THREAD", most * 2 * 4**3)
    a, b = integers(20, 4).reshape(5, 1, 4, 4), integers(12, 4).reshape(3, 4, 4)
    expected, sizes, matmul = a @ b, [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda a, b, out: sizes.append(matmul(a, b, out).size // 16))
    np.testing.assert_array_equal(caldgemm.matmul(a, b), expected)
    assert sum(sizes) == 15 and max(sizes) <= most


@pytest.mark.parametrize("keywords", [{"dtype": "f4"}, {"order": "F"}, {"axes": [(1, 0)] * 3}])
def test_other_keywords_go_to_numpy(engine, keywords):
    a, b, _ = operands(20, 20, 20)
    expected = np.matmul(a, b, **keywords)
    for found in (caldgemm.matmul(a, b, **keywords), engine.matmul(a, b, **keywords)):
        np.testing.assert_array_equal(found, expected)
        assert (found.dtype, found.strides) == (expected.dtype, expected.strides)
    assert engine.matmul(a, b, expected, **keywords) is expected
    with pytest.raises(TypeError, match="colour"):
        engine.matmul(a, b, colour="red")


@pytest.mark.parametrize(
    ("kind", "left", "right"),
    [
        ("over", 1e200, -1e200),
        ("over", 1e154, 1e154),
        ("under", 1e-200, 1e-200),
        ("invalid", np.inf, 0.0),
    ],
)
def test_matmul_obeys_errstate(kind, left, right):
    a, b = np.full((2, 20, 20), left), np.full((20, 20), right)
    with opencl_engine() as engine, np.errstate(**{kind: "raise"}):
        with pytest.raises(FloatingPointError, match=kind):
            engine.matmul(a, b)
        a, b, _ = operands(20, 20, 20)
        np.testing.assert_array_equal(engine.matmul(a, b), a @ b)
        assert engine.last_report.workers[0].kind == "opencl"


def test_scalars_may_be_integers_of_any_size():
    assert (caldgemm.dgemm(10**30, ONES, ONES, -(10**30), ONES) == 1e30).all()


def test_closing_from_a_callback_finishes_what_was_submitted():
    engine, gate = Engine(), threading.Event()
    with watching(Watch(progress=lambda flops: gate.wait())):
        futures = [engine.submit(1.0, ONES, ONES) for _ in range(4)]
    futures[0].add_done_callback(lambda _: engine.close())
    gate.set()
    assert all((future.result() == 2).all() for future in futures)


def test_a_large_new_result_is_right():
    a, b = integers(3000, 2), integers(2, 3000)
    with opencl_engine() as engine:
        np.testing.assert_array_equal(engine.matmul(a, b), a @ b)


def test_small_products_never_start_opencl():
    run_python("""
        import sys, numpy as np, caldgemm
        x = np.ones((300, 300))
        assert (caldgemm.matmul(x, x) == 300).all() and (caldgemm.dgemm(2.0, x, x) == 600).all()
        assert "pyopencl" not in sys.modules
    """)


def test_the_default_engine_multiplies_large_products():
    a, b = integers(1200, 1300), integers(1300, 1100)
    np.testing.assert_array_equal(caldgemm.matmul(a[::-1], b), a[::-1] @ b)


def test_reports_and_plans_are_strict_json(engine):
    report = json.loads(json.dumps(checked_run(engine, 40, 30, 20).to_dict(), allow_nan=False))
    assert report["gflops"] == pytest.approx(2 * 40 * 30 * 20 / report["seconds"] / 1e9)
    assert {"bytes_to_device", "bytes_from_device", "peak_device_bytes", "allocations"} < set(
        report
    )
    assert sum(worker["tiles"] for worker in report["workers"]) == 6
    assert json.loads(json.dumps(engine.plan(40, 30, 20).to_dict(), allow_nan=False))["tiles"] == 6


def test_last_report_belongs_to_the_thread():
    with Engine() as engine:
        engine.matmul(ONES, ONES)
        other = threading.Thread(target=engine.matmul, args=(np.ones((3, 3)), np.ones((3, 3))))
        other.start()
        other.join()
        assert engine.last_report.flops == 16


def test_submitted_products_run_in_order(engine):
    c = np.zeros((40, 40))
    futures = [
        engine.submit(1.0, np.eye(40), np.eye(40), 2.0, c, overwrite_c=True) for _ in range(5)
    ]
    copy = engine.submit(0.0, c, c, 1.0, c)
    np.testing.assert_array_equal(copy.result(), 31 * np.eye(40))
    assert futures[-1].result() is c
    assert futures[0].report.flops == 2 * 40**3


def test_a_closed_engine_says_so():
    engine = Engine()
    engine.close()
    engine.close()
    with pytest.raises(CaldgemmError, match="closed"):
        engine.matmul(ONES, ONES)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tile": 0}, "tile must be an integer of at least 1, not 0"),
        ({"tile": True}, "tile must be"),
        ({"bbuffers": 2.0}, "bbuffers must be"),
        ({"gpu_ratio": float("nan")}, "gpu_ratio must be a number from 0 to 1"),
        ({"dynamic": "no"}, "dynamic must be True or False"),
        ({"output": "g"}, "one of 'device', 'host'"),
        ({"work_group": (1, 2, 3)}, "work_group must be"),
        ({"devices": "gup"}, "'gup' is not a device filter"),
        ({"devices": "none", "use_blas": False}, "nothing to multiply"),
        ({"placement": {}}, "placement must be"),
    ],
)
def test_bad_settings_are_refused_when_made(settings, message):
    with pytest.raises(ConfigError, match=message):
        Config(**settings)


def test_settings_take_the_original_numbers():
    assert Config(small_tiles=2, balancing=1, gpu_c=0, tile=np.int64(8)) == Config(
        balancing="area", gpu_c=False, tile=8
    )


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, np.float32])
def test_a_large_c_is_copied_whole_and_left_alone(layout):
    a, b, c = operands(2300, 2100, 2)
    given = layout(c.copy())
    result = caldgemm.dgemm(2.0, a, b, -3.0, given)
    np.testing.assert_array_equal(result, 2 * a @ b - 3 * c)
    np.testing.assert_array_equal(given, c)
    assert result.flags.f_contiguous == given.flags.f_contiguous
