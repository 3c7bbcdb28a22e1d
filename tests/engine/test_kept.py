"""A kept array crosses the link once, and nothing but speed depends on it."""

import gc
import itertools
import sys
import warnings
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import ROOT, integers, opencl_engine, run_python
from support.faults import Saboteur, counted_commands, interrupted_after_a_tile

import caldgemm
from caldgemm import CaldgemmError, Config, Engine, linalg
from caldgemm.backends.opencl.link import OpenCLLink
from caldgemm.engine.engine import ImplicitEngine, device_states_of
from caldgemm.errors import OutOfDeviceMemoryError
from caldgemm.execution.kept import KeptArray
from caldgemm.families.tensor_core import TensorCore
from caldgemm.system.lifecycle import RUNTIME

MODES = {
    "default": {},
    "tiled": {"tile": 32, "k_tile": 16},
    "staged": {"gpu_c": False, "tile": 48, "simple_queuing": False},
    "tensor core": {"plugin": TensorCore("STAND_IN", 1, 2), "tile": 48},
    "plugin": {"plugin": ROOT / "thirdparty_plugins" / "python_example.py", "tile": 48},
    "emulated": {"emulation": True, "tile": 48},
}


def uploaded(engine, a, b):
    """Multiply, assert the value, and return the elements that were uploaded."""
    np.testing.assert_array_equal(engine.matmul(a, b), a @ b)
    return engine.last_report.bytes_to_device // 8


@pytest.mark.parametrize("mode", MODES)
def test_an_array_its_transpose_and_its_windows_go_up_once(device, mode):
    frame = integers(80, 100)
    with opencl_engine(device, **MODES[mode]) as engine:
        for a in frame[5:75, 3:93], np.asfortranarray(frame), frame.astype(np.float32):
            with engine.kept(a):
                first = integers(a.shape[1], 7)
                assert uploaded(engine, a, first) == a.size + first.size
                for view in a, a.T, a[3:60, 10:50], a[3:60, 10:50].T:
                    right, left = integers(view.shape[1], 5), integers(5, view.shape[0])
                    assert uploaded(engine, view, right) == right.size
                    assert uploaded(engine, left, view) == left.size
                if a.dtype == np.float64:
                    assert uploaded(engine, a.T, a) == uploaded(engine, a[7:8], a.T) == 0
            assert uploaded(engine, a, first) == a.size + first.size


@pytest.mark.parametrize("rounding", ["on", "off"])
def test_a_kept_panel_costs_no_copy(device, monkeypatch, rounding):
    a, b = integers(64, 32), integers(32, 8)
    with (
        opencl_engine(device, tile=16, k_tile=16, range_rounding=rounding) as engine,
        engine.kept(a),
    ):
        uploaded(engine, a, b)
        counts = counted_commands(monkeypatch)
        uploaded(engine, a, b)
        assert counts == Counter(upload=2, pack=10, multiply=8, download=4)
        assert engine.last_report.allocations == 0


def test_other_views_of_the_same_memory_are_right(device):
    frame = integers(40, 40)
    a = frame[4:30, 4:30]
    views = (
        frame,
        frame[4:30, 20:],
        a[::2],
        a[::-1],
        a[:, ::2],
        a.view(">f8"),
        a.view(np.int64) >> 60,
    )
    with opencl_engine(device, tile=16) as engine, engine.kept(a, a[::2], np.ones(3), a[:0]):
        for view in a, *views, as_strided(a, (9, 9), (8, 8)):
            uploaded(engine, view, np.eye(view.shape[1]))


def test_a_kept_stack_goes_up_once(device):
    a, b = integers(240, 10).reshape(20, 12, 10), integers(240, 12).reshape(20, 12, 12)
    with opencl_engine(device) as engine, engine.kept(a):
        assert uploaded(engine, b, a) == a.size + b.size
        assert uploaded(engine, a.swapaxes(1, 2), b) == b.size
        assert uploaded(engine, b[3:], a[3:, :, 2:9]) == b[3:].size
        assert uploaded(engine, b, a[5]) == b.size


@pytest.mark.parametrize("gpu_c", [True, False])
@pytest.mark.parametrize("bands", [1, 3])
def test_the_part_that_fits_stays(device, monkeypatch, gpu_c, bands):
    a, budget = integers(1000, 600), 4 << 20
    rows = budget * 3 // 4 // (600 * 8)
    settings = {"device_memory": budget, "gpu_c": gpu_c, "tile": 100, "k_tile": 64}
    with opencl_engine(device, **settings) as engine, engine.kept(a):
        (state,) = device_states_of(engine)
        monkeypatch.setitem(vars(state.device), "max_allocation_bytes", budget // bands)
        uploaded(engine, a[:100], np.ones((600, 1)))
        for view in a, a.T:
            b = integers(view.shape[1], 4)
            assert 0 <= uploaded(engine, view, b) - a[rows:].size - b.size <= 9 * b.size
            assert engine.last_report.peak_device_bytes <= budget
            assert state.held_bytes + state.kept_bytes <= budget
        assert state.kept_bytes == a[:rows].nbytes


def test_pools_and_plans_make_room_for_it(device):
    a, budget = integers(600, 600), 4 << 20
    with opencl_engine(device, device_memory=budget) as engine:
        (state,) = device_states_of(engine)
        uploaded(engine, a, a)
        with engine.kept(a):
            assert uploaded(engine, a, a) == a.size
            assert state.held_bytes + state.kept_bytes <= budget
        assert state.budget_bytes == budget


def test_a_product_that_needs_the_room_evicts_it(device):
    a = integers(256, 256)
    settings = {"device_memory": 3 << 20, "tile": 256, "k_tile": 256}
    large = integers(1000, 256)
    with opencl_engine(device, **settings) as engine, engine.kept(large):
        assert uploaded(engine, large[:256], a) == 2 * a.size
        assert "dropped its kept arrays" in " ".join(engine.last_report.notes)


def test_leaving_the_block_frees_the_memory_at_once(device, monkeypatch):
    buffers, allocate = [], OpenCLLink.allocate
    a = integers(300, 301)

    def recording(link, size_bytes, *others):
        buffer = allocate(link, size_bytes, *others)
        if size_bytes == a.nbytes:
            buffers.append(type(buffer).from_int_ptr(buffer.int_ptr))
        return buffer

    monkeypatch.setattr(OpenCLLink, "allocate", recording)
    gc.disable()
    try:
        with opencl_engine(device, tile=128, backend="opencl") as engine:
            with engine.kept(a):
                uploaded(engine, a, a.T)
                held = buffers[0].reference_count
            assert len(buffers) == 1 and buffers[0].reference_count < held
    finally:
        gc.enable()


def test_it_outlasts_an_idle_engines_buffers(device, monkeypatch):
    monkeypatch.setattr("caldgemm.execution.device_state._IDLE_SECONDS", 0.05)
    a = integers(50, 50)
    with ImplicitEngine(Config(devices=device, use_blas=False)) as engine, engine.kept(a):
        uploaded(engine, a, a)
        RUNTIME.wait_until(lambda: not device_states_of(engine)[0].held_bytes)
        assert uploaded(engine, a, a) == 0


def test_each_device_has_a_copy():
    a = integers(64, 64)
    with opencl_engine("cpu:0,1", tile=16, dynamic=False) as engine, engine.kept(a):
        assert [uploaded(engine, a, a) for _ in range(2)] == [2 * a.size, 0]


@pytest.mark.parametrize("make", [np.empty, caldgemm.empty])
def test_it_is_read_only_until_the_last_block_ends(make):
    a, frozen = make((4, 4)), np.broadcast_to(1.0, (4, 4))
    view = a[1:]
    blocks = [caldgemm.kept(view, frozen), caldgemm.kept(a), caldgemm.kept(a)]
    for block in blocks:
        block.__enter__()
    for block in blocks:
        with pytest.raises(ValueError, match="read-only"):
            caldgemm.dgemm(1.0, frozen, frozen, c=a, overwrite_c=True)
        block.__exit__(None, None, None)
    assert (a.flags.writeable, view.flags.writeable, frozen.flags.writeable) == (True, True, False)


def test_foreign_memory_is_never_left_read_only():
    a = as_strided(np.ones(16), (4, 4), (32, 8))
    with caldgemm.kept(a):
        pass
    assert a.flags.writeable


def test_a_change_between_blocks_is_seen(device):
    a = integers(30, 30)
    with opencl_engine(device) as engine:
        for _ in range(2):
            with engine.kept(a):
                assert uploaded(engine, a, a) == a.size
            a += 1


WRITES = {
    "matmul": lambda engine, w, x: engine.matmul(x[:1], x, out=w[5:6]),
    "matmul with keywords": lambda engine, w, x: engine.matmul(x, x, (w,), casting="unsafe"),
    "dgemm": lambda engine, w, x: engine.dgemm(1, x, x, 1, w, overwrite_c=True),
    "scaling": lambda engine, w, x: engine.dgemm(0, x, x, 2, w, overwrite_c=True),
    "dsyrk": lambda engine, w, x: engine.dsyrk(1, x, 1, w, overwrite_c=True),
    "submit": lambda engine, w, x: engine.submit(1, x, x, 1, w, overwrite_c=True).result(),
    "lu_factor": lambda engine, w, x: linalg.lu_factor(w.T, overwrite_a=True, engine=engine),
    "solve": lambda engine, w, x: linalg.solve(x, w.T, overwrite_b=True, engine=engine),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("writer", ["the keeper", "another engine"])
def test_our_own_write_through_any_view_is_seen_without_a_sample(monkeypatch, write, writer):
    monkeypatch.setattr(KeptArray, "look_for_changes", lambda kept: None)
    a, x = integers(40, 40), integers(40, 40, 1)
    older_view = a[:]
    with opencl_engine() as engine, Engine(Config(devices="none")) as other, engine.kept(a):
        uploaded(engine, a, x)
        WRITES[write](engine if writer == "the keeper" else other, older_view, x)
        assert (a != integers(40, 40)).any()
        assert uploaded(engine, a, np.eye(40)) == 2 * a.size
        assert uploaded(engine, a, np.eye(40)) == a.size


def test_a_write_beside_it_leaves_the_copy(device):
    frame, x = integers(40, 80), integers(40, 40, 1)
    with opencl_engine(device) as engine, engine.kept(frame[:, :40]):
        engine.matmul(frame[:, :40], x, out=frame[:, 40:])
        assert uploaded(engine, frame[:, :40], x) == x.size


@pytest.mark.parametrize("view", [np.transpose, lambda w: w.reshape(2, 4, 8), lambda w: w[:].T])
def test_an_array_that_is_kept_whole_through_a_view_is_read_only_too(view):
    w = np.ones((8, 8))
    with caldgemm.kept(view(w)), pytest.raises(ValueError, match="read-only"):
        w -= 1
    w -= 1


def test_a_change_of_any_row_or_column_behind_its_back_is_seen(tmp_path):
    np.save(path := tmp_path / "a.npy", integers(30, 300))
    whole, mapped = integers(40, 300), np.load(path, "r")
    with opencl_engine() as engine:
        for a, other in (whole[:30], whole), (mapped, np.load(path, "r+")):
            with engine.kept(a):
                for place in np.s_[:], np.s_[0], np.s_[29], np.s_[:, 7], np.s_[:, 299]:
                    assert uploaded(engine, a, a.T) in (0, a.size)
                    other[place] += 1
                    assert uploaded(engine, a, a.T) == a.size


def test_a_product_looks_only_at_the_arrays_near_its_operands(monkeypatch):
    arrays, looks, holds = list(np.ones((1000, 8, 8))), [], KeptArray.holds
    monkeypatch.setattr(KeptArray, "holds", lambda *both: not looks.append(1) and holds(*both))
    with opencl_engine() as engine, engine.kept(*arrays):
        assert [uploaded(engine, arrays[500], arrays[999]) for _ in range(2)] == [128, 0]
    assert len(looks) == 4


def test_a_child_is_not_bound_by_the_blocks_of_other_threads():
    run_python("""
        import os, threading, numpy as np, caldgemm
        a, inside, done = np.ones((8, 8)), threading.Event(), threading.Event()
        def hold():
            with caldgemm.kept(a):
                inside.set(), done.wait()
        threading.Thread(target=hold, daemon=True).start()
        inside.wait()
        if not (child := os.fork()):
            os._exit(not a.flags.writeable)
        assert os.waitpid(child, 0)[1] == 0 and not a.flags.writeable
    """)


def test_bad_arguments_change_nothing():
    a = np.ones((2, 2))
    with Engine() as engine, pytest.raises(TypeError, match="not list"), engine.kept(a, [[1.0]]):
        pass
    with pytest.raises(CaldgemmError, match="closed"), engine.kept(a):
        pass
    assert a.flags.writeable


@pytest.mark.parametrize("error", [caldgemm.DeviceError, OutOfDeviceMemoryError])
@pytest.mark.parametrize("mode", ["tiled", "staged", "plugin"])
def test_a_fault_at_any_command_loses_only_speed(monkeypatch, mode, error):
    a, b = integers(50, 20), integers(20, 9)
    saboteur = Saboteur(monkeypatch, error=error)
    for position in itertools.count():
        with opencl_engine(use_blas=None, **MODES[mode]) as engine, engine.kept(a):
            saboteur.arm(position)
            with warnings.catch_warnings(record=True):
                warnings.simplefilter("always")
                uploaded(engine, a, b)
                failed = saboteur.failed
                saboteur.arm(-1)
                uploaded(engine, a.T, a)
        if failed is None:
            break
    assert position > 10


def test_ctrl_c_leaves_it_usable_and_then_writable(device):
    a = integers(200, 200)
    with opencl_engine(device, tile=8) as engine, engine.kept(a):
        with pytest.raises(KeyboardInterrupt), interrupted_after_a_tile(KeyboardInterrupt):
            engine.matmul(a, a)
        assert uploaded(engine, a[:20], a[:, :20]) == 0
    assert a.flags.writeable


def test_ctrl_c_at_any_moment_of_leaving_leaves_it_writable_and_no_stale_copy():
    def interrupt(frame, event, argument):
        if sys.version_info < (3, 11) and event == "call" and frame.f_lasti >= 0:
            return  # unlike a signal, this would leave a resuming generator without its `finally`
        if event in ("call", "c_return") and next(events) == position:
            raise KeyboardInterrupt

    with opencl_engine() as engine:
        for position in itertools.count():
            a, events = integers(8, 8), itertools.count()
            with suppress(KeyboardInterrupt):
                with engine.kept(a):
                    uploaded(engine, a, a)
                    sys.setprofile(interrupt)
                sys.setprofile(None)
            a += 1
            assert uploaded(engine, a, a) == 2 * a.size
            if next(events) <= position:
                break
    assert position > 10


def test_a_forked_child_multiplies_and_leaves_the_block(device):
    run_python(f"""
        import os, warnings
        from support import integers, opencl_engine
        warnings.simplefilter("ignore")
        a, engine = integers(50, 50), opencl_engine({device!r})
        with engine.kept(a):
            engine.matmul(a, a)
            child = os.fork()
            is_right = (engine.matmul(a, a) == a @ a).all()
        if not child:
            os._exit(0 if is_right and a.flags.writeable else 1)
        assert is_right and engine.last_report.bytes_to_device == 0
        assert os.waitpid(child, 0)[1] == 0
    """)
