"""A stack is one job: it is planned once, grouped, shared out, and stopped as a whole."""

import itertools
import re
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from support import ROOT, integers, opencl_engine, require_device
from support.faults import Saboteur, counted_commands, interrupted_after_a_tile

from caldgemm import Config, Engine, PartialResultError
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.engine.engine import TrialEngine
from caldgemm.engine.profiles import Profile
from caldgemm.execution.watch import Watch, watching
from caldgemm.families.cpu import Cpu
from caldgemm.families.portable import Portable
from caldgemm.families.tensor_core import TensorCore


def stack(*shape, seed=0):
    return integers(int(np.prod(shape[:-1])), shape[-1], seed).reshape(shape)


def transposed(array):
    return np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2)


def framed(array):
    frame = np.full((*array.shape[:-2], array.shape[-2] + 2, array.shape[-1] + 3), np.nan)
    frame[..., 1:-1, 2:-1] = array
    return frame[..., 1:-1, 2:-1]


EXAMPLE_PLUGIN = ROOT / "thirdparty_plugins" / "python_example.py"
LAYOUTS = [
    np.array,
    transposed,
    framed,
    np.asfortranarray,
    lambda array: np.array(array[::-1])[::-1],
    lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    lambda array: np.concatenate([array, array], axis=-1)[..., : array.shape[-1]],
    lambda array: array.astype(">f8"),
]


def checked(engine, a, b, out=None):
    """Multiply, assert the value, and return the plans."""
    with watching(Watch()) as watch:
        np.testing.assert_array_equal(engine.matmul(a, b, out), a @ b)
    return watch.plans


def test_every_layout_and_broadcast_is_exact(settings):
    sizes, layouts = st.sampled_from([1, 2, 7, 33]), st.sampled_from(LAYOUTS)
    axes = st.sampled_from([(), (1,), (5,), (3, 1), (1, 5), (3, 5)])

    @hypothesis_settings(max_examples=150)
    @given(axes, axes, sizes, sizes, sizes, layouts, layouts, layouts)
    def check(a_axes, b_axes, m, n, k, a_layout, b_layout, c_layout):
        a, b = a_layout(stack(*a_axes, m, k)), b_layout(stack(*b_axes, k, n, seed=1))
        out = c_layout(np.full((a @ b).shape, np.nan))
        checked(engine, a, b, out)
        assert engine.last_report.flops == 2 * out.size * k

    with Engine(Config(**settings, blas_threads=1)) as engine:
        check()


@pytest.mark.parametrize("convert", [np.float32, np.asfortranarray, np.complex64])
def test_blas_adds_up_the_slices_of_deep_matrices_that_it_has_to_copy(convert):
    a, b = convert(stack(4, 3, 5000)), stack(4, 5000, 2, seed=1)
    gram = np.asfortranarray(a, np.result_type(a, b))
    with Engine(Config(devices="none", tile=64, blas_threads=1)) as engine:
        for left, right in (a, b), (a, b[0]), (a[0], b), (gram, gram.swapaxes(1, 2)):
            assert checked(engine, left, right)


@pytest.mark.parametrize("rounding", ["on", "off"])
@pytest.mark.parametrize(
    "variant",
    [None, Cpu(), Portable(), Portable(8, 4, 4, 2, 1, 3), TensorCore("STAND_IN", 2, 2, 2)],
    ids=str,
)
def test_each_kernel_takes_groups(device, variant, rounding):
    config = Config(devices=device, use_blas=False, range_rounding=rounding)
    a, b = stack(11, 131, 9), stack(11, 9, 67, seed=1)
    with TrialEngine(config, Profile(kernel=variant)) as engine:
        for left, right in (a, b), (transposed(a), b[0]), (a[0], transposed(b)):
            (plan,) = checked(engine, left, right)
            assert plan.tiling.group > 1
        assert variant is None or engine.last_report.workers[0].kernel == variant.facts.name


@pytest.mark.parametrize("gpu_c", [True, False])
def test_small_matrices_share_their_commands(device, monkeypatch, gpu_c):
    a, b = stack(300, 16, 8), stack(300, 8, 24, seed=1)
    with opencl_engine(device, gpu_c=gpu_c) as engine:
        checked(engine, a, b)
        counts = counted_commands(monkeypatch)
        (plan,) = checked(engine, a, b)
        report = engine.last_report
    assert (tiles := plan.tiles) < 20
    assert counts == Counter(upload=2 * tiles, pack=2 * tiles, multiply=tiles, download=tiles)
    assert report.bytes_to_device == plan.bytes_to_device == a.nbytes + b.nbytes
    assert report.bytes_from_device == plan.bytes_from_device == 8 * 300 * 16 * 24
    assert report.allocations == 0


@pytest.mark.parametrize("tiling", [{}, {"tile": 16, "k_tile": 8}], ids=str)
@pytest.mark.parametrize("layout", [np.array, transposed, framed])
@pytest.mark.parametrize("axes", [((9,), ()), ((), (9,)), ((2, 4), (1, 1))], ids=str)
def test_a_broadcast_operand_goes_up_once(device, axes, layout, tiling):
    a, b = layout(stack(*axes[0], 40, 20)), layout(stack(*axes[1], 20, 50, seed=1))
    with opencl_engine(device, **tiling) as engine:
        assert len(checked(engine, a, b)) == 1
        assert engine.last_report.bytes_to_device == a.nbytes + b.nbytes


def test_a_limit_on_threads_leaves_a_small_stack_to_numpy(monkeypatch):
    limits, matmul = [], np.matmul
    spy = lambda *arrays: not limits.append(BLAS_THREADS._counts()) and matmul(*arrays)  # noqa: E731
    with Engine(Config(blas_threads=1)) as engine, monkeypatch.context() as patches:
        patches.setattr(np, "matmul", spy)
        assert not checked(engine, stack(300, 2, 3, 3), stack(300, 1, 3, 3))
    assert [set(counts) for counts in limits] == [{1}]


@pytest.mark.parametrize("layout", [np.array, transposed])
@pytest.mark.parametrize("kind", ["broadcast", "complex", "real by complex", "complex Gram"])
def test_many_small_matrices_take_few_launches(device, kind, layout):
    a, b = layout(stack(300, 2, 3, 4)), layout(stack(300, 2, 4, 5, seed=1))
    z = layout(a + 1j * a[::-1])
    a, b = {
        "broadcast": (a, b[:, :1]),
        "complex": (z, layout(b - 1j * b[::-1])),
        "real by complex": (a, layout(b * 1j)),
        "complex Gram": (z, z.swapaxes(-1, -2)),
    }[kind]
    with opencl_engine(device) as engine:
        (plan,) = checked(engine, a, b)
    assert plan.tiles < 40


def test_a_complex_stack_times_its_transposes_is_exactly_symmetric(device):
    z = np.random.default_rng(0).random((50, 6, 18)).view(complex)
    with opencl_engine(device) as engine:
        gram = engine.matmul(z, z.swapaxes(1, 2))
    np.testing.assert_allclose(gram, z @ z.swapaxes(1, 2))
    np.testing.assert_array_equal(gram, gram.swapaxes(1, 2))


def test_a_stack_times_one_matrix_is_a_plain_product(device):
    with opencl_engine(device) as engine:
        (tall,) = checked(engine, stack(200, 8, 64), stack(64, 32))
        (wide,) = checked(engine, stack(32, 64), stack(200, 64, 1))
    assert (tall.shape.count, tall.shape.m) == (1, 1600)
    assert (wide.shape.count, wide.shape.m * wide.shape.n) == (1, 200 * 32)


def test_a_stack_is_judged_by_its_total_flops():
    a = np.ones((80, 200, 200))
    with Engine(Config(devices=require_device("cpu:0"))) as engine:
        assert not checked(engine, a[:40], a[:40])
        assert len(checked(engine, a, a)) == 1 and engine.last_report.bytes_to_device


@pytest.mark.parametrize("tile", [None, 16])
def test_devices_and_blas_share_a_stack(tile):
    a, b = stack(64, 30, 20), stack(64, 20, 30, seed=1)
    shares = {"use_blas": True, "gpu_ratio": 0.5, "dynamic": False}
    with opencl_engine("cpu:0,1", tile=tile, device_memory=1 << 19, **shares) as engine:
        (plan,) = checked(engine, a, b)
        report = engine.last_report
    assert [worker.flops for worker in report.workers] == [one.flops for one in plan.workers]
    assert len(report.workers) == 3 and all(worker.flops for worker in report.workers)
    assert report.bytes_to_device == plan.bytes_to_device


@pytest.mark.parametrize("shapes", [((90, 20, 20),) * 2, ((3, 300, 200), (3, 200, 300))], ids=str)
@pytest.mark.parametrize("broadcast", [False, True])
def test_a_stack_keeps_to_device_memory(device, shapes, broadcast):
    a, b = stack(*shapes[0]), stack(*shapes[1], seed=1)
    with opencl_engine(device, device_memory=600_000) as engine:
        (plan,) = checked(engine, a[0] if broadcast else a, b)
        assert engine.last_report.peak_device_bytes <= plan.peak_device_bytes <= 600_000
        assert engine.last_report.bytes_to_device == plan.bytes_to_device


@pytest.mark.parametrize(
    "kernel", [{"plugin": EXAMPLE_PLUGIN}, {"emulation": True}], ids=["plugin", "emulation"]
)
def test_plugins_and_emulation_take_one_matrix_at_a_time(device, kernel):
    a, b = stack(5, 40, 30), stack(5, 30, 20, seed=1)
    with opencl_engine(device, **kernel) as engine:
        for left in a, a[0]:
            (plan,) = checked(engine, left, b)
            (worker,) = engine.last_report.workers
            assert (plan.tiling.group, worker.bytes_to_device) == (1, left.nbytes + b.nbytes)
            assert worker.emulated_flops == worker.flops * ("emulation" in kernel)


def test_a_stack_of_too_many_tiles_is_planned_in_parts(device, monkeypatch):
    monkeypatch.setattr("caldgemm.planning.search.MAX_TILES", 10)
    with opencl_engine(device, tile=4) as engine:
        plans = checked(engine, stack(7, 8, 3), stack(7, 3, 7, seed=1))
    assert [plan.shape.count for plan in plans] == [1, 2, 2, 2]


@pytest.mark.parametrize("use_blas", [None, False])
@pytest.mark.parametrize("case", ["grouped", "tiled", "joined", "transposed", "two axes"])
def test_a_fault_at_any_command_is_made_good_or_names_the_matrix(monkeypatch, case, use_blas):
    a, b = stack(6, 8, 4), stack(6, 4, 5, seed=1)
    a, b = {"joined": (a, b[0]), "two axes": (a[:2, None], b[:3])}.get(case, (a, b))
    expected, saboteur, named = (a @ b).reshape(6, 8, 5), Saboteur(monkeypatch), set()
    limits = {"device_memory": 100_000} if case == "grouped" else {"tile": 6}
    for position in itertools.count(0, 3):
        out = (transposed if case == "transposed" else np.array)(np.full_like(a @ b, np.nan))
        finished = 6
        with opencl_engine(use_blas=use_blas, simple_queuing=False, **limits) as engine:
            saboteur.arm(position)
            try:
                with warnings.catch_warnings(record=True):
                    warnings.simplefilter("always")
                    engine.matmul(a, b, out)
            except PartialResultError as error:
                named.add(finished := int(re.match(r"in matrix (\d+) ", str(error))[1]))
                blocks = error.untouched, error.damaged
                assert blocks == (((slice(0, 8), slice(0, 5)),), ())
        np.testing.assert_array_equal(out.reshape(6, 8, 5)[:finished], expected[:finished])
        if saboteur.failed is None:
            break
    # How far the stack gets before a given command fails depends on the threads' timing.
    assert named == set() if use_blas is None else 0 in named and (case == "grouped" or max(named))


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_interrupted_stack_stops_writing(settings, error):
    a, b = stack(100, 8, 4), stack(100, 4, 8, seed=1)
    out = np.full((100, 8, 8), np.nan)
    expected = PartialResultError if error is TimeoutError else error
    with Engine(Config(**settings, tile=4)) as engine:
        with pytest.raises(expected) as caught, interrupted_after_a_tile(error):
            engine.matmul(a, b, out)
        left = out.copy()
        checked(engine, a[:2], b[:2])
    np.testing.assert_array_equal(out, left)
    assert np.isnan(out).any()
    if error is TimeoutError:
        finished = int(re.match(r"in matrix (\d+) ", str(caught.value))[1])
        np.testing.assert_array_equal(out[:finished], (a @ b)[:finished])
