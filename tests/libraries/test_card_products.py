"""Products of CuPy's arrays and PyTorch's tensors, where they lie."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import integers, operands, run_python
from support.faults import Saboteur
from support.libraries import place_named, was_ours

import caldgemm
from caldgemm import CaldgemmWarning, Config, Engine, PartialResultError
from caldgemm.engine import adaptive_planner, on_card
from caldgemm.libraries import library_of

KERNELS = {
    "in place": {},
    "emulated": {"emulation": True},
    "emulated in tiles": {"emulation": True, "tile": 64, "k_tile": 64},
}


@pytest.fixture(params=KERNELS)
def engine(request, place):
    with place.engine(**KERNELS[request.param]) as engine:
        yield engine


def layouts(place, matrix):
    """Yield a matrix by rows, by columns, as an odd window, and with gaps in both directions."""
    rows, columns = matrix.shape
    yield place.put(matrix)
    yield place.put(matrix.T.copy()).T
    for step in (1, 2):
        view = place.put(np.full((2 * rows + 1, 2 * columns + 1), np.nan))[1::step, 1::step]
        view[:rows, :columns] = place.put(matrix)
        yield view[:rows, :columns]
    if place.xp.__name__ == "cupy":
        yield place.put(matrix[::-1, ::-1].copy())[::-1, ::-1]


@pytest.mark.parametrize("sizes", [(70, 131, 67), (1, 33, 5), (33, 1, 5), (9, 7, 1)], ids=str)
def test_any_strides_of_any_argument(place, engine, sizes):
    a, b, c = operands(*sizes)
    lefts, rights = list(layouts(place, a)), list(layouts(place, b))
    for number, out in enumerate(layouts(place, c)):
        left, right = lefts[number], rights[number - 1]
        assert engine.dgemm(2.0, left, right, -3.0, out, overwrite_c=True) is out
        assert_array_equal(place.get(out), 2 * a @ b - 3 * c)
        assert was_ours(engine) and engine.last_report.flops == 2 * np.prod(sizes)
        out[...] = np.nan
        assert engine.matmul(right.T, left.T, out=out.T).shape == c.T.shape and was_ours(engine)
        assert_array_equal(place.get(out), a @ b)


def test_a_window_is_written_and_nothing_beside_it(place, engine):
    (a, b, _), whole = operands(67, 69, 40), place.put(np.full((70, 73), 7.0))
    engine.matmul(place.put(a), place.put(b), out=whole[1:68, 3:72])
    assert_array_equal(place.get(whole), np.pad(a @ b, ((1, 2), (3, 1)), constant_values=7))
    emulated = engine.last_report.workers[0].emulated_flops
    assert emulated == engine.last_report.flops * bool(engine.config.emulation)


def test_data_that_cannot_be_emulated_runs_natively(place):
    a, b, c = operands(70, 70, 70)
    a[3, 4] = np.nan
    with place.engine(emulation=True, tile=64) as engine:
        result = engine.dgemm(1.0, place.put(a), place.put(b), 2.0, given := place.put(c))
        assert "Inf or NaN" in engine.last_report.notes[-1] and was_ours(engine)
    assert_array_equal(place.get(result), a @ b + 2 * c)
    assert_array_equal(place.get(given), c)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_dsyrk_leaves_the_other_triangle(place, engine, lower, dtype):
    a, inside = integers(131, 40), np.tri(131, dtype=bool) if lower else np.tri(131, dtype=bool).T
    given = place.put(a.astype(dtype))
    assert_array_equal(place.get(engine.dsyrk(2.0, given, lower=lower)), 2 * a @ a.T * inside)
    for c in layouts(place, old := np.where(inside, 1.0, np.nan)):
        engine.dsyrk(1.0, given.T, 3.0, c, trans=True, lower=lower, overwrite_c=True)
        assert was_ours(engine)
        assert_array_equal(place.get(c), a @ a.T + 3 * old)


def test_a_gram_matrix_takes_half_the_work_and_is_symmetric(place, engine):
    a = place.put(np.random.default_rng(0).standard_normal((50, 131)))
    for out in (None, *layouts(place, np.zeros((131, 131)))):
        gram = place.get(engine.matmul(a.T, a, out))
        assert engine.last_report.flops == 131 * 132 * 50
        assert_array_equal(gram, gram.T)
        np.testing.assert_allclose(gram, place.get(a).T @ place.get(a), atol=1e-12)


def test_a_result_may_lie_on_its_operands(place, engine):
    a = place.put(host := integers(130, 130))
    engine.matmul(a, a, out=a)
    assert_array_equal(place.get(a), host := host @ host)
    engine.dgemm(-1.0, a[60:, :60], a[:60, 60:], 1.0, a[60:, 60:], overwrite_c=True)
    assert_array_equal(place.get(a[60:, 60:]), host[60:, 60:] - host[60:, :60] @ host[:60, 60:])


def test_host_operands_go_to_the_card(place):
    a, b, c = operands(5, 6, 7)
    b.flags.writeable = False
    with place.engine() as engine:
        assert_array_equal(place.get(engine.matmul(place.put(a), b)), a @ b)
        assert_array_equal(place.get(engine.matmul(a[::-1], place.put(b))), a[::-1] @ b)
        assert_array_equal(place.get(engine.matmul(a.tolist(), place.put(b))), a @ b)
        assert_array_equal(place.get(engine.matmul(a, b, out=place.put(c))), a @ b)
        result = engine.dgemm(place.put(2.0), a.astype(">i4"), place.put(b), 1.0, c)
        assert_array_equal(place.get(result), 2 * a @ b + c)


def test_bad_arguments_are_named_before_anything_is_written(place):
    (a, b, c), host = map(place.put, operands(5, 6, 7)), np.zeros((5, 6))
    repeated, single = place.xp.broadcast_to(c[:1], (5, 6)), place.put(host.astype(np.float32))
    with place.engine() as engine:
        for error, message, call in [
            (ValueError, "but out is not there", lambda: engine.matmul(a, b, out=host)),
            (ValueError, "but c is not there", lambda: engine.dgemm(1, a, b, 1, host, 0, 0, 1)),
            (ValueError, "inner sizes differ", lambda: engine.dgemm(1, a, a, 1, c, 0, 0, 1)),
            (ValueError, r"c is \(6, 5\)", lambda: engine.dgemm(1, a, b, 1, c.T, 0, 0, 1)),
            (ValueError, "a must be a matrix", lambda: engine.dsyrk(1, a[0])),
            (ValueError, "overlaps itself", lambda: engine.dgemm(1, a, b, 1, repeated, 0, 0, 1)),
            (TypeError, "not float32", lambda: engine.dgemm(1, a, b, 1, single, 0, 0, 1)),
            (TypeError, "b must hold real", lambda: engine.dgemm(1, a, b * 1j, 1, c, 0, 0, 1)),
            (TypeError, "submit takes", lambda: engine.submit(1, a, b, 1, c, 0, 0, 1)),
        ]:
            with pytest.raises(error, match=message):
                call()
    assert_array_equal(place.get(c), operands(5, 6, 7)[2])
    assert not host.any()


@pytest.mark.parametrize(
    "change",
    [
        np.float32,
        lambda x: x * 1j,
        lambda x: np.stack([x, -x]),
        lambda x: x[0],
        lambda x: x[:0, :0],
    ],
    ids=["float32", "complex", "stack", "vector", "empty"],
)
def test_other_products_are_the_librarys(place, change):
    a, b = change(integers(6, 6, 1)), change(integers(6, 6, 2))
    with place.engine() as engine:
        product = place.get(engine.matmul(place.put(a), place.put(b)))
        assert engine.last_report is None
    assert_array_equal(product, a @ b, strict=True)


def test_an_edge_past_the_kernels_indices_goes_to_the_library(place, engine, monkeypatch):
    monkeypatch.setattr("caldgemm.engine.on_card.EVERYWHERE", 100)
    for rows in 99, 100:
        a, b, _ = operands(rows, 30, 40)
        assert_array_equal(place.get(engine.matmul(place.put(a), place.put(b))), a @ b)
        assert was_ours(engine) == (rows < 100)


def test_small_products_open_no_device(place, monkeypatch):
    monkeypatch.setattr("caldgemm.engine.device_set.chosen_devices", None)
    a, b, c = operands(9, 9, 9)
    x, y, z = map(place.put, (a, b, c))
    nan = place.put(a * np.nan)
    with Engine() as engine:
        for result, expected in [
            (engine.matmul(x, y), a @ b),
            (engine.dgemm(2.0, x, y, 3.0, z, trans_b=True), 2 * a @ b.T + 3 * c),
            (engine.dgemm(0.0, nan, y, 3.0, z), 3 * c),
            (engine.dgemm(1.0, x, y, 0.0, nan), a @ b),
            (engine.zgemm(1j, x * 1j, y, 2.0, z, trans_a=2), a.T @ b + 2 * c),
            (engine.dsyrk(1.0, x), np.triu(a @ a.T)),
            (engine.dsyrk(1.0, x, 2.0, z, lower=True, overwrite_c=True), c + np.tril(a @ a.T + c)),
            (z, c + np.tril(a @ a.T + c)),
        ]:
            assert_array_equal(place.get(result), expected)


def test_the_library_takes_what_would_be_no_faster_or_is_on_another_card(place, monkeypatch):
    monkeypatch.setattr(adaptive_planner, "FLOP_FLOOR", 0)
    a, b, _ = operands(20, 30, 40)
    with place.engine() as reaching:
        devices = reaching.config.devices
    for config, notes in [
        (Config(devices=devices), ()),
        (Config(devices="none"), ("card 0 is not among this engine's CUDA devices",)),
    ]:
        with Engine(config) as engine:
            assert_array_equal(place.get(engine.matmul(place.put(a), place.put(b))), a @ b)
            (worker,) = engine.last_report.workers
            assert worker.name in ("CuPy", "PyTorch") and engine.last_report.notes == notes


def test_a_product_that_needs_no_copy_is_planned_once(place, monkeypatch):
    (a, b, _), plans, plan = operands(20, 30, 40), [], adaptive_planner.plan_on_card
    with place.engine() as engine:
        engine.matmul(x := place.put(a), y := place.put(b))
        monkeypatch.setattr(
            adaptive_planner, "plan_on_card", lambda *w: plans.append(w) or plan(*w)
        )
        assert_array_equal(place.get(engine.matmul(x, y)), a @ b)
        assert was_ours(engine) and len(plans) == 1


def test_gradients_flow_through_a_product_that_its_plan_leaves_to_the_library(monkeypatch):
    monkeypatch.setattr(adaptive_planner, "FLOP_FLOOR", 0)
    place, (a, b, c) = place_named("stand-in", monkeypatch), operands(20, 30, 40)
    x, y = (place.put(one).requires_grad_() for one in (a, b))
    with Engine(Config(devices="cpu:0")) as engine:
        product = engine.matmul(x, y)
        assert engine.last_report.workers[0].name == "PyTorch"
        product.backward(place.put(c))
    assert_array_equal(place.get(x.grad), c @ b.T)
    assert_array_equal(place.get(y.grad), a.T @ c)


def test_the_library_takes_over_from_a_failed_device_unless_c_is_lost(place, monkeypatch):
    a, b, c = operands(130, 130, 130)
    x, y = place.put(a), place.put(b)
    saboteur = Saboteur(monkeypatch, ["multiply_certified"])
    with place.engine(use_blas=None, emulation=True, tile=64) as engine:
        for call, expected in [
            (lambda: engine.dgemm(1.0, x, y, 2.0, place.put(c)), a @ b + 2 * c),
            (lambda: engine.dgemm(1.0, x, y, 0.0, place.put(c), overwrite_c=True), a @ b),
            (lambda: engine.matmul(own := place.put(a), y, out=own), a @ b),
        ]:
            engine.matmul(x, y)
            saboteur.arm(3)
            with pytest.warns(CaldgemmWarning, match="failed"):
                assert_array_equal(place.get(call()), expected)
        saboteur.arm(3)
        with pytest.raises(PartialResultError, match="c is part"):
            engine.dgemm(1.0, x, y, 2.0, place.put(c), overwrite_c=True)


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_work_follows_a_slow_producer_on_another_stream(name, monkeypatch):
    place, (a, b, _) = place_named(name, monkeypatch), operands(300, 300, 300)
    xp, slow = place.xp, place.put(np.eye(8192))
    x, y, out = place.put(a * 0), place.put(b), place.put(a * 0)
    late, streams = place.put(a), xp.cuda
    side, reader = (
        streams.Stream(**({"non_blocking": True} if name == "cupy" else {})) for _ in range(2)
    )
    on = (lambda stream: stream) if name == "cupy" else streams.stream
    with place.engine() as engine:
        engine.matmul(x, y)
        with on(side):
            for _ in range(10):
                slow = slow @ slow
            x += late
            out += 1
        engine.matmul(x[:, ::2], y[::2], out=out)
        with on(reader):
            assert_array_equal(place.get(out), a[:, ::2] @ b[::2])


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_full_card_leaves_the_product_to_its_library(name, monkeypatch):
    place, a = place_named(name, monkeypatch), integers(8192, 8192)
    x, y, out = map(place.put, (a, a, a))
    expected = x @ y
    with Engine(Config(backend="cuda", device_memory=1 << 24)) as engine:
        engine.matmul(x, y, out=out)
        assert not was_ours(engine) and (out == expected).all()


def test_two_libraries_on_a_card_are_refused(monkeypatch):
    tensor, array = (place_named(name, monkeypatch).put(np.eye(2)) for name in ("torch", "cupy"))
    with pytest.raises(ValueError, match="two places: PyTorch on cuda:0, and CuPy on device 0"):
        caldgemm.matmul(tensor, array)
    assert type(caldgemm.matmul(tensor.cpu(), array)) is type(array)


def test_the_library_gets_no_result_that_it_would_spoil(place):
    a, b, _ = operands(50, 50, 50)
    x, whole = place.put(a), place.put(np.zeros((60, 60)))
    with Engine() as engine:
        engine.matmul(x, place.put(b), out=x)
        assert_array_equal(place.get(x), a @ b)
        with pytest.raises(ValueError, match=r"out is \(3, 3\), but the product is \(50, 50\)"):
            engine.matmul(x, x, out=whole[:3, :3])
    assert not place.get(whole).any()


@pytest.mark.parametrize("lower", [False, True])
def test_the_library_updates_c_in_bands(place, lower, monkeypatch):
    monkeypatch.setattr(on_card, "_BAND_ELEMENTS", 0)
    monkeypatch.setattr(on_card, "_LEAST_BAND_ROWS", 4)
    c = place.put(a := integers(10, 10))
    with Engine() as engine:
        engine.dsyrk(2.0, c, 1.0, c, lower=lower, overwrite_c=True)
    assert_array_equal(place.get(c), a + (np.tril if lower else np.triu)(2 * a @ a.T))


def test_an_operand_is_cast_only_after_its_producer_has_ended(monkeypatch):
    place, (a, b, _) = place_named("stand-in", monkeypatch), operands(9, 9, 9)
    x, y = place.put(np.float32(a)), place.put(b)
    monkeypatch.setattr(library_of(x), "synchronize", lambda: x.copy_(place.put(a)))
    with place.engine() as engine:
        for multiply in engine.matmul, lambda x, y: engine.dgemm(1.0, x, y):
            assert_array_equal(place.get(multiply(x.zero_(), y)), a @ b)


def test_set_up_leaves_the_capture_of_a_graph_alone(monkeypatch):
    place_named("torch", monkeypatch)
    run_python("""
        import caldgemm, torch
        a = torch.ones(2048, 2048, dtype=torch.float64, device="cuda")
        caldgemm.matmul(a, a)
        set_up = caldgemm.api.default_engine()._resources.scheduler.set_up
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            c = caldgemm.matmul(a, a)
            set_up._thread.join()
        graph.replay()
        assert (c == 2048).all()
    """)
