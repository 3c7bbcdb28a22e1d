"""Processes under `caldgemm run` that use one device."""

import importlib.util
import math
import sys
from subprocess import PIPE, Popen

import pytest
from support import ROOT, require, require_device
from support.dropin import FROM_PYTHON, on_opencl, outcomes, run_script, warnings

from caldgemm import Config
from caldgemm.backends.selection import chosen_devices
from caldgemm.dropin import sharing
from caldgemm.execution.device_state import memory_budget

WORKERS = """
    import multiprocessing, joblib, numpy as np

    def work(seed, barrier):
        import gc, caldgemm
        a = np.random.default_rng(seed).integers(-9, 10, (200, 200))
        for _ in range(2):
            assert (a * 1.0 @ (a + 1.0) == a @ (a + 1)).all()
            assert np.allclose(np.linalg.solve(a * 1.0, a[:, 3]), np.arange(200) == 3)
            barrier.wait(200)
            a * 1.0 @ (a + 1.0)  # all four are at work by now
            barrier.wait(200)
        [engine] = [one for one in gc.get_objects() if issubclass(type(one), caldgemm.Engine)]
        return engine.config.device_memory

    with multiprocessing.Manager() as manager:
        barrier = manager.Barrier(4)
        print(*joblib.Parallel(4)(joblib.delayed(work)(seed, barrier) for seed in range(4)))
"""


def whole_budget(config):
    return memory_budget(chosen_devices(config)[0], config)


def test_four_joblib_workers_get_right_results_and_equal_parts(device):
    require(importlib.util.find_spec("joblib"), "joblib")
    result = run_script(["--min-size", 64, "--no-blas", "--devices", device], WORKERS)
    assert result.stdout.split() == [str(whole_budget(Config(devices=device)) // 4)] * 4
    assert outcomes(result) == {("dgemm", "offloaded"): 16, ("dgesv", FROM_PYTHON): 8}
    assert warnings(result) == []


def test_device_memory_limits_a_program():
    script = """
        import numpy as np
        from caldgemm.dropin import offload

        offload._count = lambda request, report: print(report.peak_device_bytes)
        a = np.eye(400) + 1
        assert np.allclose(np.linalg.inv(a) @ a, np.eye(400))
    """
    result = run_script([*on_opencl(64), "--device-memory", "1MiB"], script)
    assert [0 < int(peak) <= 1 << 20 for peak in result.stdout.split()] == [True, True]


@pytest.fixture
def neighbour(tmp_path, monkeypatch):
    """Another process, and what has it want its part for some seconds."""
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    code = """if True:
        import sys
        from caldgemm.dropin.sharing import _Seat
        seat = _Seat("cpu:0")
        for line in sys.stdin:
            print(seat.stay(float(line)), flush=True)
    """
    with Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE, text=True, cwd=ROOT) as child:

        def stay(seconds):
            print(seconds, file=child.stdin, flush=True)
            assert child.stdout.readline()

        stay(math.inf)
        yield child, stay


def part(devices):
    with devices.engine() as engine:
        return engine.config.device_memory


def test_a_process_that_idles_or_dies_gives_up_its_part(neighbour):
    (child, stay), config = neighbour, Config(devices=require_device("cpu:0"))
    devices, half = sharing.SharedDevices(config), whole_budget(config) // 2
    assert part(devices) == half
    stay(0)
    assert part(devices) is None
    stay(math.inf)
    assert part(devices) == half
    child.kill(), child.wait()
    assert part(devices) is None


def test_other_devices_and_a_given_limit_are_not_divided(neighbour):
    assert part(sharing.SharedDevices(Config(devices=require_device("cpu:1")))) is None
    assert part(sharing.SharedDevices(Config(devices="cpu:0", device_memory=1 << 20))) == 1 << 20


def test_a_process_without_a_cache_folder_still_has_an_engine(monkeypatch):
    config = Config(devices=require_device("cpu:0"))
    monkeypatch.setattr(sharing, "cache_folder", lambda: ROOT / "README.md")
    assert part(sharing.SharedDevices(config)) is None
