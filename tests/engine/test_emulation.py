"""The engine emulates what is certified, and runs the rest natively in the same call."""

import json
from dataclasses import fields, replace

import numpy as np
import pytest
from support import ROOT, checked_run, opencl_engine, require_device, run_python
from support.bench import on_pocl
from support.ozaki import candidates_on, native_on

from benchmarks.accuracy_lu import lu_residual
from caldgemm import Config, ConfigError, Engine
from caldgemm.backends.discovery import context_of
from caldgemm.backends.opencl.link import OpenCLLink
from caldgemm.engine import calibration
from caldgemm.engine.engine import device_states_of
from caldgemm.errors import BuildError, OutOfDeviceMemoryError
from caldgemm.families import ozaki
from caldgemm.families.cpu import Cpu
from caldgemm.plugins import KernelFacts
from caldgemm.tuning import Workload, load_sweep, sweep


def normal(m, n, k):
    random = np.random.default_rng([m, n, k])
    return [random.standard_normal(size) for size in ((m, k), (k, n), (m, n))]


def as_integers(matrix):
    """Exactly, in units of 2**-200."""
    return np.vectorize(int, otypes=[object])(np.ldexp(matrix, 200))


def assert_within_bound(found, alpha, a, b, beta, c):
    exact = alpha * (as_integers(a) @ as_integers(b)) + beta * as_integers(c) * 2**200
    error = np.ldexp(abs(as_integers(found) * 2**200 - exact).astype(float), -400)
    scale = abs(alpha) * abs(a) @ abs(b) + abs(beta * c)
    assert (error <= (a.shape[1] + 2) * 2.0**-53 * scale).all()


def emulated_share(engine):
    report = engine.last_report
    return sum(worker.emulated_flops for worker in report.workers) / report.flops


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tile": 32, "k_tile": 128, "gpu_c": True},
        {"tile": 32, "k_tile": 128, "gpu_c": False, "bbuffers": 1},
        {"tile": 32, "k_tile": 192, "simple_queuing": False, "output": "host"},
        {"tile": 48, "k_tile": 128, "overlap": False},
        {"tile": 32, "k_tile": 128, "preallocate": 2},
    ],
    ids=str,
)
def test_every_mode_emulates_within_the_bound(device, settings):
    a, b, c = normal(70, 50, 384)
    with opencl_engine(device, emulation=True, **settings) as engine:
        assert_within_bound(engine.dgemm(-3.0, a, b, 2.0, c), -3, a, b, 2, c)
        assert emulated_share(engine) == 1
        assert engine.last_report.workers[0].kernel.startswith("int8")
        fortran = [np.asfortranarray(matrix) for matrix in (a, b, c)]
        assert_within_bound(engine.dgemm(1.0, *fortran[:2], 0.0, fortran[2]), 1, a, b, 0, c)


def test_small_integers_and_the_identity_are_exact(device):
    a = normal(40, 1, 300)[0]
    with opencl_engine(device, emulation=True, tile=32, k_tile=128) as engine:
        checked_run(engine, 70, 50, 300)
        assert emulated_share(engine) == 1
        np.testing.assert_array_equal(engine.matmul(a, np.eye(300)), a)


def test_a_users_own_lu_has_the_native_residual(device):
    with opencl_engine(device, emulation=True) as emulating:
        emulated = lu_residual(emulating, 1024)
        assert emulated_share(emulating) == 1
    with opencl_engine(device, emulation=False) as native:
        assert emulated < 1.15 * lu_residual(native, 1024) < 0.02


@pytest.mark.parametrize(
    ("value", "reason"), [(np.nan, "Inf or NaN"), (np.inf, "Inf or NaN"), (1e12, "too widely")]
)
def test_a_bad_row_spoils_only_its_own_steps(device, value, reason):
    a, b, c = normal(96, 64, 512)
    a[40, 300], b[300, 7] = value, 0.0
    with opencl_engine(device, emulation=True, tile=32, k_tile=256, gpu_c=True) as engine:
        found = engine.dgemm(2.0, a, b, -3.0, c)
        assert 5 / 6 <= emulated_share(engine) <= 11 / 12
        (note,) = engine.last_report.notes
    assert reason in note
    finite = np.isfinite(a).all(axis=1)
    assert_within_bound(found[finite], 2, a[finite], b, -3, c[finite])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found[~finite], 2 * (a[~finite, 300, None] * b[300]))


def test_repeatable_runs_repeat(device):
    a, b, _ = normal(100, 90, 400)
    a[3] *= np.exp(4 * b[:, 0])
    results = []
    for _ in range(2):
        with opencl_engine(device, emulation=True, dynamic=False, tile=32) as engine:
            results += [engine.matmul(a, b).tobytes() for _ in range(2)]
    assert len(set(results)) == 1


@pytest.mark.parametrize("use_blas", [False, True])
def test_devices_emulate_beside_each_other_and_blas(use_blas):
    a, b, c = normal(130, 100, 256)
    settings = {
        "use_blas": use_blas,
        "gpu_ratio": 0.6 if use_blas else None,
        "dynamic": not use_blas,
    }
    with opencl_engine("cpu:0,1", emulation=True, tile=32, k_tile=128, **settings) as engine:
        assert_within_bound(engine.dgemm(2.0, a, b, -1.0, c), 2, a, b, -1, c)
        workers = engine.last_report.workers
    assert len(workers) == 2 + use_blas
    assert all(one.emulated_flops == one.flops * (one.kind != "blas") for one in workers)


@pytest.fixture
def small_padding(monkeypatch):
    """Emulated tiles are padded to 64x64 on every CPU, so that a budget in bytes means the same."""
    kernel = Cpu(item_rows=4, item_columns=8, width=2)
    monkeypatch.setattr(Cpu, "defaults_for", lambda device: [kernel])


def test_a_small_budget_holds_the_scratch_and_the_larger_panels(small_padding):
    with opencl_engine(emulation=True, device_memory=700_000) as engine:
        report = checked_run(engine, 130, 100, 300)
        assert emulated_share(engine) == 1
        assert report.peak_device_bytes <= device_states_of(engine)[0].held_bytes <= 700_000


@pytest.fixture
def seems_fast(monkeypatch):
    """The model expects much of emulation on any device. Returns the variants that get built."""
    built, build = [], ozaki.Ozaki.build
    nominal = calibration.nominal_emulation_rates

    def rates(device, kernel_flops):
        return replace(nominal(device, 1e15), packed_elements=1e13)

    monkeypatch.setattr(calibration, "nominal_emulation_rates", rates)
    monkeypatch.setattr(Cpu, "nominal_flops_per_unit", 1e9)
    monkeypatch.setattr(
        ozaki.Ozaki, "build", lambda *given: built.append(given[0]) or build(*given)
    )
    return built


def test_the_kernel_is_built_only_when_a_plan_uses_it(seems_fast):
    with opencl_engine() as engine:
        assert "would not be faster" in checked_run(engine, 8, 8, 8).notes[0]
        assert not seems_fast
        for _ in range(2):  # each kernel has its own panels, whose elements differ in size
            checked_run(engine, 128, 128, 256)
            assert emulated_share(engine) == 1
            checked_run(engine, 8, 8, 8)
    assert len(seems_fast) == 1


def test_data_that_samples_reject_is_planned_natively(seems_fast):
    a, b, c = normal(128, 128, 256)
    scale = 1e6 ** np.random.default_rng(0).random(256)
    with opencl_engine() as engine:
        graded = a * scale, b / scale[:, None]
        assert_within_bound(engine.matmul(*graded)[:8], 1, graded[0][:8], graded[1], 0, c[:8])
        assert "samples fail" in engine.last_report.notes[0] and not seems_fast
        a[0, 0] = a[-1, -1] = 1e12  # as in the boundary rows of a penalty method
        engine.matmul(a, b)
        assert engine.last_report.workers[0].kernel.startswith("int8")


@pytest.mark.parametrize(
    "settings",
    [
        {"emulation": False},
        {"work_group": (2, 2)},
        {"preallocate": 1, "tile": 128, "k_tile": 256},
        {"plugin": ROOT / "thirdparty_plugins/python_example.py", "emulation": True},
    ],
    ids=["off", "work_group", "preallocate", "plugin"],
)
def test_these_settings_keep_the_native_kernel(seems_fast, settings):
    with opencl_engine(**settings) as engine:
        notes = checked_run(engine, 128, 128, 256).notes
        assert emulated_share(engine) == 0 and not seems_fast
    assert notes == ("emulation has no effect with a plugin",) * ("plugin" in settings)


def test_measured_rates_overrule_the_guess(seems_fast, monkeypatch, tmp_path):
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    for builds in (1, 1):  # the second engine finds the rates stored, and builds nothing
        monkeypatch.setattr(calibration, "_known", {})
        with opencl_engine() as engine:
            assert not engine.plan(4096, 4096, 4096).devices[0].emulates
        assert len(seems_fast) == builds


def test_rates_that_were_stored_for_other_moduli_are_not_taken():
    target, native = native_on("cpu:0")
    facts, device = candidates_on(target)[0].facts_for(native.facts), context_of(target).device
    released = KernelFacts(**{one.name: getattr(facts, one.name) for one in fields(KernelFacts)})
    keys = facts, released, replace(facts, usual_moduli=14)
    assert len({calibration.device_record(device, key).path for key in keys}) == 3


@pytest.mark.parametrize("working", [0, 1])
def test_a_variant_that_fails_gives_way_to_the_next(monkeypatch, working):
    class Broken(ozaki.PortableInt8):
        def build(self, target, native):
            raise BuildError("injected")

    candidates = ozaki.candidates
    monkeypatch.setattr(ozaki, "candidates", lambda one: [Broken(), *candidates(one)[:working]])
    with opencl_engine(emulation=True) as engine:
        notes = checked_run(engine, 40, 40, 40).notes
        assert emulated_share(engine) == working
    assert notes == ("nothing is emulated, since injected",) * (1 - working)


def test_a_shortage_during_the_self_check_does_not_drop_the_variant(monkeypatch):
    def short(kernel, target):
        monkeypatch.undo()
        raise OutOfDeviceMemoryError("injected")

    monkeypatch.setattr(ozaki.variants, "self_check", short)
    with opencl_engine(emulation=True) as engine:
        assert "ran out of memory" in checked_run(engine, 40, 40, 40).notes[0]
        assert emulated_share(engine) == 1


def test_a_card_that_others_fill_gives_a_smaller_plan_and_no_warning(monkeypatch, small_padding):
    commit = OpenCLLink.commit

    def scarce(link, buffers):
        if sum(buffer.size for buffer in buffers) > 1_500_000:
            raise OutOfDeviceMemoryError("injected")
        commit(link, buffers)

    monkeypatch.setattr(OpenCLLink, "commit", scarce)
    with opencl_engine(emulation=True) as engine:
        assert "ran out of memory" in checked_run(engine, 130, 100, 300).notes[0]


@pytest.mark.parametrize(
    ("variable", "argument", "share"),
    [("1", None, 1), (" On ", None, 1), ("1", False, 0), ("off", True, 1), ("auto", None, 0)],
)
def test_the_argument_beats_the_variable(monkeypatch, variable, argument, share):
    monkeypatch.setenv("CALDGEMM_EMULATION", variable)
    with opencl_engine(emulation=argument) as engine:
        checked_run(engine, 9, 9, 9)
        assert (emulated_share(engine), engine.config.emulation) == (share, argument)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("CALDGEMM_EMULATION", "fast")
    with pytest.raises(ConfigError, match=r"CALDGEMM_EMULATION must be one of .*, not 'fast'"):
        Engine()


def test_blas_alone_says_that_it_cannot_emulate():
    with Engine(Config(devices="none", emulation=True)) as engine:
        assert checked_run(engine, 9, 9, 9).notes == ("emulation has no effect on BLAS alone",)


def test_an_interrupted_call_leaves_no_panel_to_outlast_the_idle_time(device):
    """An interactive session keeps its last exception, and an idle one collects no garbage."""
    run_python(f"""
        import gc, os, signal, time, numpy as np
        from support import *
        from caldgemm.engine.engine import ImplicitEngine
        from caldgemm.execution import device_state
        from caldgemm.execution.watch import Watch, watching

        signal.signal(signal.SIGINT, signal.default_int_handler)
        device_state._IDLE_SECONDS = 0.05
        engine = ImplicitEngine(Config(devices="{device}", use_blas=False, emulation=True, tile=32))
        a, first = np.ones((2000, 64)), iter([True])
        checked_run(engine, 9, 9, 9)
        gc.collect(), gc.disable()
        interrupt = lambda flops: next(first, False) and os.kill(os.getpid(), signal.SIGINT)
        with pytest.raises(KeyboardInterrupt) as kept, watching(Watch(progress=interrupt)):
            engine.matmul(a, a.T)
        eventually(lambda: all(type(one).__name__ != "PanelMemory" for one in gc.get_objects()))
    """)


def test_the_driver_explains_and_traces_emulation(tmp_path):
    trace = tmp_path / "trace.json"
    run = on_pocl(f"-m 64 -n 64 -w 256 -e --emulation on --explain --trace {trace}")
    assert "Emulated: 100% of the flops" in run.out and "Passed!" in run.out
    spans = [
        one for one in json.loads(trace.read_text())["traceEvents"] if one["name"] == "emulate"
    ]
    assert sum(span["args"]["flops"] for span in spans) == 2 * 64 * 64 * 256


def test_a_sweep_records_how_much_each_point_emulated(tmp_path):
    config, csv = Config(devices=require_device("cpu:0"), use_blas=False), tmp_path / "sweep.csv"
    sweep({"emulation": [False, True]}, Workload(m=32, n=32, k=256), config, repeats=1, csv=csv)
    assert [point.emulated_flops for point in load_sweep(csv).points] == [0, 2 * 32 * 32 * 256]
