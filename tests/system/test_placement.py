"""Cores, thread limits, host memory policy and contexts."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library

import numpy as np
import pytest
from support import (
    checked_run,
    mixed_engine,
    opencl_engine,
    require,
    require_device,
    run_python,
)
from threadpoolctl import threadpool_info

from caldgemm import Config, ConfigError, Engine, Placement
from caldgemm.backends import selection
from caldgemm.backends.opencl import devices
from caldgemm.cpu import blas
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.engine.engine import device_states_of
from caldgemm.execution import blas_worker
from caldgemm.system import topology


def test_blas_threads_are_limited_and_restored(monkeypatch):
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen, gemm = set(), blas_worker.gemm
    monkeypatch.setattr(blas_worker, "gemm", lambda *args: (seen.update(counts()), gemm(*args)))
    with mixed_engine(gpu_ratio=0.5, blas_threads=1) as engine:
        engine.plan(64, 64, 8)
        before = counts()
        assert checked_run(engine, 64, 64, 8).workers[-1].threads == 1
    assert (seen, counts()) == ({1}, before)


def test_a_call_leaves_other_threads_free_to_limit_blas():
    run_python(
        """
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import threadpool_limits
        from support import *
        from caldgemm.cpu.blas import BLAS_THREADS

        def limited():
            with threadpool_limits(1):
                return BLAS_THREADS.current()

        checked_run(Engine(Config(devices="none", blas_threads=1)), 20, 20, 20)
        assert ThreadPoolExecutor().submit(limited).result() == 1
        """,
        env={"OPENBLAS_NUM_THREADS": "2"},
    )


def test_one_calls_thread_limit_does_not_steer_anothers_plan():
    seen = []
    with ThreadPoolExecutor() as other:
        BLAS_THREADS.call_with(1, lambda: seen.append(other.submit(BLAS_THREADS.current).result()))
    assert seen == [BLAS_THREADS.current()]


class MadeUpMkl(threading.local):
    """Like MKL, this has a limit for each thread, where 0 stands for the process's 4."""

    internal_api, own = "mkl", 0
    dynlib = property(lambda self: self)
    num_threads = property(lambda self: self.own or 4)

    def MKL_Set_Num_Threads_Local(self, threads):  # noqa: N802
        before, self.own = self.own, threads
        return before


@pytest.mark.parametrize("gpu_ratio", [0.0, 0.5])
def test_a_limit_for_each_thread_is_set_where_blas_runs(monkeypatch, gpu_ratio):
    mkl, seen, gemm = MadeUpMkl(), set(), blas_worker.gemm
    monkeypatch.setattr(BLAS_THREADS, "_known_libraries", [mkl])
    monkeypatch.setattr(blas_worker, "gemm", lambda *args: (seen.add(mkl.own), gemm(*args)))
    with mixed_engine(gpu_ratio=gpu_ratio, blas_threads=3) as engine:
        checked_run(engine, 64, 64, 8)
    assert (seen, mkl.own) == ({3}, 0)


def test_a_numpy_without_a_known_blas_still_multiplies(monkeypatch):
    monkeypatch.setattr(blas, "_numpy_routine", lambda name: None)
    assert checked_run(Engine(Config(devices="none")), 20, 30, 10).flops == 12000


@pytest.mark.skipif(len(topology.allowed_cores()) < 2, reason="needs two cores")
def test_openmps_binding_of_the_main_thread_is_not_the_processs():
    require(find_library("gomp"), "GNU OpenMP", "gcc")
    code = """
        import ctypes, os
        cores = os.sched_getaffinity(0)
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
        assert os.sched_getaffinity(0) < cores
        from caldgemm.system import topology
        assert set(topology.allowed_cores()) == cores
    """
    run_python(code, env={"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"})


@pytest.mark.parametrize(("exclude", "members"), [(None, 1), (True, 1), (False, None)])
def test_exclude_cpu_from_context(exclude, members):
    with opencl_engine(exclude_cpu_from_context=exclude) as engine:
        checked_run(engine, 20, 20, 20)
        context = device_states_of(engine)[0].target.context
    assert len(context.devices) == (members or len(selection.select("cpu")))


@pytest.mark.skipif(len(topology.allowed_cores()) < 2, reason="needs two cores")
def test_placement_binds_threads_and_first_touch(monkeypatch):
    first, second, *rest = topology.allowed_cores()
    touched_on, allocate = [], devices.OpenCLDevice.pinned_doubles
    before = set(threading.enumerate())  # other tests' engines may still have theirs

    def spy(device, count, target, interleave):
        touched_on.append((os.sched_getaffinity(0), interleave))
        return allocate(device, count, target, interleave)

    def affinities(name):
        started = set(threading.enumerate()) - before
        return [os.sched_getaffinity(t.native_id) for t in started if t.name == name]

    monkeypatch.setattr(devices.OpenCLDevice, "pinned_doubles", spy)
    placement = Placement(
        feed_cores=[first], merge_cores=[second], allocation_cores=[second], interleave=True
    )
    with opencl_engine(gpu_c=False, copy_threads=1, placement=placement) as engine:
        checked_run(engine, 50, 50, 50)
        assert affinities("caldgemm-feed") == [{first}]
        assert affinities("caldgemm-upload") == affinities("caldgemm-download") == [{second}] * 3
    assert touched_on == [({second}, True)]

    with mixed_engine("cpu:0", gpu_ratio=0.5, placement=Placement(avoid_cores=[first])) as engine:
        checked_run(engine, 64, 64, 8)
        assert affinities("caldgemm-feed") == affinities("caldgemm-blas") == [{second, *rest}]
    assert os.sched_getaffinity(0) == {first, second, *rest}


@pytest.mark.skipif(len(topology.allowed_cores()) < 2, reason="needs two cores")
def test_background_calls_and_passes_over_c_keep_off_avoided_cores(monkeypatch):
    first, *others = topology.allowed_cores()
    bound, bind = {}, topology.bind_thread

    def spy(cores):
        bind(cores)
        bound[threading.current_thread().name] = os.sched_getaffinity(0)

    monkeypatch.setattr(topology, "bind_thread", spy)
    a, c = np.ones((2100, 1)), np.ones((2100, 2100))
    with Engine(Config(devices="none", placement=Placement(avoid_cores=[first]))) as engine:
        assert (engine.submit(1.0, a, a.T, 2.0, c).result() == 3).all()
    assert bound == {"caldgemm-submit": set(others), "caldgemm-pass": set(others)}


def test_interleaving_sets_the_memory_policy():
    array = np.empty(1 << 23)
    if not topology.interleave(array):
        pytest.skip("this kernel has no NUMA policy")
    with open("/proc/self/numa_maps") as maps:  # noqa: PTH123
        assert "interleave" in maps.read()


def test_placement_outside_the_process_affinity_is_refused():
    with pytest.raises(ConfigError, match="names core 9999"):
        Engine(Config(placement=Placement(feed_cores=[9999])))
    with pytest.raises(ConfigError, match="avoids every core"):
        Engine(Config(placement=Placement(avoid_cores=topology.allowed_cores())))


@pytest.mark.parametrize(("quota", "threads"), [("150000 100000", 2), ("max 100000", 8)])
def test_the_cpu_quota_limits_threads(monkeypatch, tmp_path, quota, threads):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(topology, "CGROUP_ROOT", tmp_path)
    assert topology.thread_budget(range(8)) == threads


def test_engines_share_their_context():
    chosen = selection.select(require_device("cpu:0"))
    assert chosen[0].target(chosen).context is chosen[0].target(chosen).context
