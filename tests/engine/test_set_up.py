"""Calls work while the devices are set up, and hand over to them."""

import json
import os
import signal
import threading
import time
import warnings
from unittest.mock import Mock

import numpy as np
import pytest
from support import checked_run, eventually, integers, operands, posing, require_device, run_python
from support.posing import settle

from caldgemm import CaldgemmWarning, Config, ConfigError, DeviceError, Engine, linalg
from caldgemm.engine import calibration, device_set, set_up
from caldgemm.engine.engine import device_states_of
from caldgemm.engine.set_up import awaiting_set_up
from caldgemm.errors import ThreadStartError
from caldgemm.execution.watch import Watch, watching
from caldgemm.families.defaults import Builtin

SETS_UP_BESIDE = True


@pytest.fixture
def gate(monkeypatch, tmp_path):
    gate = posing.install(monkeypatch, tmp_path)
    yield gate
    gate.set()
    eventually(lambda: all(one.name != "caldgemm-set-up" for one in threading.enumerate()))


def kinds(engine):
    return [worker.kind for worker in engine.last_report.workers if worker.flops]


def test_blas_multiplies_until_the_device_is_ready(gate):
    with Engine() as engine:
        for _ in range(2):
            assert "did not wait" in checked_run(engine, 100, 90, 80).notes[0]
            assert kinds(engine) == ["blas"]
        gate.set()
        settle(engine)
        checked_run(engine, 100, 90, 80)
        assert kinds(engine) == ["opencl"]


def update(engine):
    a, b, c = operands(150, 130, 40)
    return engine.dgemm(2.0, a, b, -3.0, np.asfortranarray(c), overwrite_c=True), 2 * a @ b - 3 * c


def triangle(engine, lower):
    a, c = integers(150, 40), integers(150, 150)
    mask = np.tri(150, dtype=bool) if lower else np.tri(150, dtype=bool).T
    return engine.dsyrk(2.0, a, -3.0, c, lower=lower), np.where(mask, 2 * a @ a.T - 3 * c, c)


def gram(engine):
    a = integers(40, 150)
    return engine.matmul(a.T, a), a.T @ a


def complex_gram(engine):
    a = integers(90, 20) + 1j * integers(90, 20, 1)
    return engine.matmul(a, a.T), a @ a.T


def complex_update(engine):
    a, b, c = (one + 1j * one[::-1] for one in operands(75, 65, 21))
    return engine.zgemm(1j, a, b, 2.0, c), 1j * a @ b + 2 * c


def stack(engine, count, edge):
    a, b = (integers(count * edge, edge, seed).reshape(count, edge, edge) for seed in (1, 2))
    return engine.matmul(a, b), a @ b


@pytest.mark.parametrize(
    ("product", "arguments"),
    [
        *[(update, ()), (triangle, (True,)), (triangle, (False,)), (gram, ())],
        *[(complex_gram, ()), (complex_update, ()), (stack, (900, 8)), (stack, (9, 70))],
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_device_takes_over_in_the_middle_of_a_call(gate, product, arguments):
    tiles = []

    def progress(flops):
        tiles.append(flops)
        if len(tiles) == 3:
            gate.set()
            settle(engine)

    with Engine(Config(blas_threads=1)) as engine, watching(Watch(progress=progress)) as watch:
        np.testing.assert_array_equal(*product(engine, *arguments))
        blas, device = engine.last_report.workers
    assert (blas.kind, blas.tiles, device.kind) == ("blas", 3, "opencl")
    assert len(watch.plans) <= 4  # the rest goes over in a few large blocks


def test_a_call_of_one_piece_starts_the_set_up_only_as_it_ends(gate):
    seen = []
    with Engine() as engine:
        background = engine._resources.scheduler.set_up
        with watching(Watch(progress=lambda flops: seen.append(background.is_running))):
            checked_run(engine, 20, 20, 20)
        assert (seen, background.is_running) == ([False], True)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_blas": False},
        {"dynamic": False, "gpu_ratio": 1.0},
        {"tile": 64},
        {"k_tile": 32},
        {"device_memory": 8 << 20},
    ],
    ids=str,
)
def test_these_settings_wait_for_the_device(gate, settings):
    gate.set()
    with Engine(Config(**settings)) as engine:
        checked_run(engine, 100, 90, 80)
        assert kinds(engine) == ["opencl"]


def test_a_program_that_embeds_python_waits(gate, monkeypatch):
    monkeypatch.setattr("sys.orig_argv", [])
    gate.set()
    with Engine() as engine:
        checked_run(engine, 100, 90, 80)
        assert kinds(engine) == ["opencl"]


def test_a_cpu_device_that_is_named_is_awaited(monkeypatch):
    monkeypatch.setattr(set_up, "_taken", set())
    monkeypatch.setenv("CALDGEMM_DEVICES", require_device("cpu:0"))
    with Engine() as engine:
        checked_run(engine, 800, 800, 800)
        assert kinds(engine) == ["opencl"]


def test_a_filter_that_matches_nothing_is_refused_by_the_first_call(monkeypatch):
    monkeypatch.setenv("CALDGEMM_DEVICES", "gpu:99")
    with Engine() as engine, pytest.raises(DeviceError, match="CALDGEMM_DEVICES asks for"):
        checked_run(engine, 800, 800, 800)


def test_plans_reservations_and_measurements_wait(gate):
    gate.set()
    with Engine() as engine:
        assert engine.plan(100, 90, 80).devices
    set_up._taken.clear()
    with Engine() as engine:
        engine.reserve(100, 90, 80, beta=-3.0)
        assert checked_run(engine, 100, 90, 80).allocations == 0 and kinds(engine) == ["opencl"]
    set_up._taken.clear()
    with Engine() as engine, awaiting_set_up():
        checked_run(engine, 100, 90, 80)
        assert kinds(engine) == ["opencl"]


def test_a_product_that_wins_the_wait_back_waits(gate, monkeypatch):
    gate.set()
    slow = calibration.HostRates(blas_flops_per_thread=1e3, copy_per_thread=1e9, copy_total=1e9)
    monkeypatch.setattr(calibration, "NOMINAL_HOST_RATES", slow)
    with Engine() as engine:
        checked_run(engine, 100, 90, 80)
        assert kinds(engine) == ["opencl"]


def emulated_share(engine):
    report = engine.last_report
    return sum(worker.emulated_flops for worker in report.workers) / report.flops


@pytest.mark.parametrize("native", [1e9, 2e9], ids=["streamed", "short"])
def test_the_native_kernel_multiplies_until_the_emulating_one_is_ready(gate, monkeypatch, native):
    posing.measure(monkeypatch, native, emulated=1e13, blas=1e6)
    gate.set()
    with Engine() as engine:
        engine.plan(8, 8, 8)
        assert "emulating kernel" in checked_run(engine, 256, 256, 256, beta=0.0).notes[0]
        assert kinds(engine) == ["opencl"] and not emulated_share(engine)
        settle(engine)
        checked_run(engine, 256, 256, 256, beta=0.0)
        assert emulated_share(engine) == 1


def test_blas_multiplies_while_the_emulating_kernel_is_measured(gate, monkeypatch):
    posing.measure(monkeypatch, native=1e9, emulated=1e13, blas=1e8)
    measure, began, may_end = calibration.measure_emulation, threading.Event(), threading.Event()
    monkeypatch.setattr(
        calibration, "measure_emulation", lambda *_: (began.set(), may_end.wait(60)) and measure()
    )
    gate.set()
    with Engine() as engine:
        engine.plan(8, 8, 8)
        checked_run(engine, 256, 256, 256)
        assert began.wait(60)
        checked_run(engine, 256, 256, 256)
        may_end.set()
        assert kinds(engine) == ["blas"]


@pytest.mark.parametrize("beta", [0.0, -3.0])
@pytest.mark.parametrize("column", [0, -1])
def test_blas_joins_in_once_a_step_is_rejected(gate, monkeypatch, beta, column):
    posing.measure(monkeypatch, native=2e8, emulated=1e13, blas=2e8)
    monkeypatch.setattr("caldgemm.planning.search._LONGEST_EDGE", 128)
    gate.set()
    a, b, c = operands(500, 400, 256)
    b[7, column] = np.nan  # where no sample looks
    with Engine(Config(blas_threads=1)) as engine, awaiting_set_up(), watching(Watch()) as watch:
        np.testing.assert_array_equal(engine.dgemm(2.0, a, b, beta, c), 2 * a @ b + beta * c)
        assert "planned again" in engine.last_report.notes[0]
        first, *later = watch.plans
        assert first.emulates and not first.has_blas and any(plan.has_blas for plan in later)
        checked_run(engine, 500, 400, 256)
        assert emulated_share(engine) == 1  # the device is not blamed for it


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_real_call_raises_the_stored_rates_that_it_beats(gate, monkeypatch, tmp_path, is_kept):
    posing.measure(monkeypatch, native=1e3, emulated=1.0, blas=1.0)
    gate.set()
    a, b, _ = operands(64, 64, 64)
    with Engine(Config(use_blas=False, emulation=False)) as engine, engine.kept(*[a] * is_kept):
        engine.matmul(a, b)
    stored = [json.loads(path.read_text()) for path in tmp_path.glob("calibration/*")]
    (kernel_flops,) = (rates["kernel_flops"] for rates in stored if "kernel_flops" in rates)
    assert (kernel_flops > 1e3) is not is_kept


def test_the_host_is_measured_once_the_devices_have_won_the_time_for_it(gate, monkeypatch):
    measure, calls = calibration.measure_host, []
    monkeypatch.setattr(calibration, "measure_host", lambda *_: calls.append(1) or measure())
    monkeypatch.setattr("caldgemm.engine.adaptive_planner.blas_seconds", lambda *_: 1.5)
    gate.set()
    with Engine() as engine:
        checked_run(engine, 20, 20, 20)
        settle(engine)
        counts = [checked_run(engine, 20, 20, 20) and len(calls) for _ in range(4)]
    assert counts == [0, 0, 1, 1]


def test_a_solver_runs_on_the_host_until_its_kernels_are_ready(gate, monkeypatch):
    monkeypatch.setattr("caldgemm.engine.adaptive_planner.host_seconds", lambda *_: 0.05)
    a = integers(70, 70) + 1000 * np.eye(70)
    with Engine() as engine:
        for expected in "blas", "opencl":
            np.testing.assert_allclose(a @ linalg.solve(a, a[0], engine=engine), a[0], atol=1e-9)
            assert kinds(engine) == [expected]
            gate.set()
            settle(engine)


def test_a_failure_in_the_background_reaches_the_next_call(gate, monkeypatch):
    def fail(*_):
        raise DeviceError("injected")

    monkeypatch.setattr(Builtin, "build", fail)
    gate.set()
    with Engine() as engine:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            checked_run(engine, 100, 90, 80)
        settle(engine)
        with pytest.warns(CaldgemmWarning, match="injected"):
            checked_run(engine, 100, 90, 80)


def test_a_bad_setting_that_the_background_meets_is_raised_by_the_next_call(gate, monkeypatch):
    def refuse(config):
        raise ConfigError("injected")

    monkeypatch.setattr(device_set, "chosen_devices", refuse)
    with Engine() as engine:
        checked_run(engine, 100, 90, 80)
        settle(engine)
        with pytest.raises(ConfigError, match="injected"):
            checked_run(engine, 100, 90, 80)


def test_without_a_thread_the_next_call_sets_up(gate, monkeypatch):
    def refuse(thread):
        raise ThreadStartError("injected")

    monkeypatch.setattr(set_up, "start", refuse)
    gate.set()
    with Engine() as engine:
        for expected in "blas", "opencl":
            checked_run(engine, 100, 90, 80)
            assert kinds(engine) == [expected]


def test_closing_does_not_wait_for_the_drivers_and_leaves_no_thread(gate):
    before = set(threading.enumerate())
    with Engine() as engine:
        checked_run(engine, 100, 90, 80)
    assert engine._resources.scheduler.set_up.is_running
    gate.set()
    eventually(lambda: set(threading.enumerate()) <= before)


def test_ctrl_c_ends_the_call_and_the_set_up_goes_on(gate):
    interrupt = Watch(progress=lambda flops: os.kill(os.getpid(), signal.SIGINT))
    with Engine(Config(blas_threads=1)) as engine:
        with pytest.raises(KeyboardInterrupt), watching(interrupt):
            checked_run(engine, 100, 90, 80)
        gate.set()
        settle(engine)
        checked_run(engine, 100, 90, 80)
        assert kinds(engine) == ["opencl"]


POSING = """
    import os, sys, tempfile, threading, time, warnings
    from support import *
    from support import posing
    from caldgemm.system.lifecycle import RUNTIME

    gate = posing.install(patch := pytest.MonkeyPatch(), os.environ["CALDGEMM_CACHE_DIR"])
    engine = Engine()
"""


def test_an_exit_awaits_the_step_that_is_under_way_and_begins_no_other(tmp_path):
    require_device("cpu:0")
    code = """
    from caldgemm.backends.opencl import programs

    def build(*arguments):
        began.set()
        eventually(lambda: RUNTIME.exiting)
        program = real(*arguments)
        print("built")
        return program

    real, began = programs._build, threading.Event()
    patch.setattr(programs, "_build", build)
    gate.set()
    checked_run(engine, 20, 20, 20)
    began.wait()
    """
    child = run_python(POSING + code, env={"CALDGEMM_CACHE_DIR": str(tmp_path)})
    assert (child.stdout, child.stderr) == ("built\n", "")


def test_a_fork_waits_for_the_drivers_and_the_parent_still_gets_the_device(tmp_path):
    require_device("cpu:0")
    code = """
    from caldgemm.engine import device_set

    warnings.simplefilter("ignore")
    checked_run(engine, 20, 20, 20)
    eventually(lambda: RUNTIME._blocking_fork)
    threading.Thread(target=lambda: (eventually(lambda: RUNTIME._forking), gate.set())).start()
    if not (child := os.fork()):
        assert gate.is_set()
        patch.undo()
        sys.exit(checked_run(engine, 100, 90, 80).workers[0].kind != "blas")
    assert os.waitpid(child, 0)[1] == 0
    posing.settle(engine)
    assert checked_run(engine, 100, 90, 80).workers[0].kind == "opencl"
    """
    run_python(POSING + code, env={"CALDGEMM_CACHE_DIR": str(tmp_path)})


def test_a_build_keeps_the_warning_filters_that_the_program_sets_meanwhile(gate, monkeypatch):
    import pyopencl

    from caldgemm.backends.opencl import programs

    def build(*arguments, **keywords):
        warnings.filterwarnings("ignore", "set meanwhile")
        warnings.warn("a log", pyopencl.CompilerWarning, stacklevel=1)

    gate.set()
    monkeypatch.setattr(pyopencl.Program, "build", build)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        before = list(warnings.filters)
        programs.build_program(device_set.chosen_devices(Config())[0].target(), "// unique")
        assert warnings.filters[1:] == before


def test_a_stack_too_long_for_one_plan_is_handed_over(gate, monkeypatch):
    monkeypatch.setattr("caldgemm.planning.search.MAX_TILES", 10)
    a = integers(60 * 21, 20).reshape(60, 21, 20)[:, :20]
    with Engine(Config(blas_threads=1)) as engine:
        with watching(Watch(progress=lambda flops: gate.is_set() or gate.set() or settle(engine))):
            np.testing.assert_array_equal(engine.matmul(a, a.copy()), a @ a)
        assert kinds(engine) == ["blas", "opencl"]


def test_a_process_that_lives_on_measures_provisional_rates_again(gate, monkeypatch):
    gate.set()
    with Engine() as engine:
        for hours, flops in (0, 1e12), (3, 1e13):
            posing.measure(monkeypatch, native=flops, emulated=1.0)
            monkeypatch.setattr(time, "time", Mock(return_value=time.time() + 3600 * hours))
            engine.plan(100, 100, 100)
            assert device_states_of(engine)[0].measured_rates.kernel_flops == flops


def test_the_drivers_leave_what_the_program_sets_while_they_start():
    run_python("""
        import faulthandler, os, signal
        from caldgemm.backends.opencl.drivers import _environment
        from caldgemm.system.signals import keeping_handlers
        with _environment({"HWLOC_PLUGINS_PATH": None}), keeping_handlers():
            faulthandler.register(signal.SIGUSR1)
            os.environ["HWLOC_PLUGINS_PATH"] = "mine"
        signal.raise_signal(signal.SIGUSR1)
        assert os.environ["HWLOC_PLUGINS_PATH"] == "mine"
    """)


def test_a_wrong_driver_is_an_error_of_the_first_call():
    code = "import numpy as np, caldgemm; caldgemm.matmul(*np.ones((2, 800, 800)))"
    child = run_python(code, env={"CALDGEMM_DRIVERS": "bogus"}, check=False)
    assert "ConfigError" in child.stderr
