"""Awkward callers and homes: threads, Ctrl-C, fork, exit, leaks, huge strides, no OpenCL."""

import gc
import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import checked_run, integers, opencl_engine, require_device, run_python

import caldgemm
from caldgemm import Config, Engine
from caldgemm.cpu.blas import gemm
from caldgemm.execution.watch import Watch, watching
from caldgemm.planning.blas_pieces import piece_for
from caldgemm.planning.facts import Shape
from caldgemm.system.threads import ThreadPool

WORKERS = {
    "blas": {"devices": "none"},
    "direct": {"devices": "cpu:0", "use_blas": False, "gpu_c": True},
    "staged": {"devices": "cpu:0", "use_blas": False, "gpu_c": False},
    "mixed": {"devices": "cpu:0,1", "gpu_ratio": 0.6},
    "gpu": {"devices": "gpu:0", "use_blas": False},
}


@pytest.fixture(params=WORKERS)
def settings(request):
    require_device(WORKERS[request.param]["devices"])
    return WORKERS[request.param]


def test_threads_share_an_engine(settings):
    def multiply(t):
        results = [engine.matmul(np.full((200, 3), float(t)), np.eye(3).T) for _ in range(50)]
        return all((result == t).all() for result in results)

    with Engine(Config(tile=64, **settings)) as engine, ThreadPoolExecutor(8) as pool:
        assert all(pool.map(multiply, range(8)))


def test_threads_with_an_engine_each():
    def multiply(size):
        with opencl_engine(tile=16) as engine:
            return checked_run(engine, size, size, size).flops

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(multiply, range(30, 38))) == [2 * size**3 for size in range(30, 38)]


def test_ctrl_c_stops_all_writing_and_the_engine_works_again(settings):
    """The signal comes with the first tile of a long product."""
    run_python(f"""
        import os, signal, time, numpy as np
        from support import *
        from caldgemm.execution.watch import Watch, watching

        a, c = np.broadcast_to(1.0, (6000, 4000)), np.zeros((6000, 6000))
        first = iter([True])
        interrupt = lambda flops: next(first, False) and os.kill(os.getpid(), signal.SIGINT)
        with Engine(Config(tile=48, k_tile=4000, **{settings})) as engine:
            try:
                with watching(Watch(progress=interrupt)):
                    engine.dgemm(1.0, a, a.T, 1.0, c, overwrite_c=True)
            except KeyboardInterrupt:
                written = np.count_nonzero(c)
            checked_run(engine, 100, 100, 100)  # which first outlasts what was still queued
            assert 0 < np.count_nonzero(c) == written < c.size / 20
    """)


def test_ctrl_c_does_not_wait_for_a_running_kernel():
    require_device("cpu:0")
    run_python("""
        import os, signal, threading, numpy as np, pyopencl as cl
        from support import *
        from caldgemm.engine.engine import device_states_of
        from caldgemm.backends.opencl.link import Link

        with opencl_engine() as engine:
            checked_run(engine, 50, 50, 50)
            hold = cl.UserEvent(device_states_of(engine)[0].target.context)
            multiply = Link.multiply

            def stuck(link, lane, product, wait_for):
                os.kill(os.getpid(), signal.SIGINT)
                return multiply(link, lane, product, [*wait_for, hold])

            Link.multiply, c = stuck, np.zeros((50, 50))
            with pytest.raises(KeyboardInterrupt):
                engine.matmul(np.ones((50, 50)), np.ones((50, 50)), c)
            Link.multiply = multiply
            hold.set_status(cl.command_execution_status.COMPLETE)
            checked_run(engine, 50, 50, 50)
            assert not c.any()
    """)


@pytest.mark.parametrize("worker", ["blas", "mixed"])
def test_ctrl_c_at_any_moment_leaves_nothing_held(worker):
    require_device(WORKERS[worker]["devices"])
    run_python(
        f"""
        import os, random, signal, threading
        from support import *
        from caldgemm.cpu.blas import BLAS_THREADS

        engine = Engine(Config(tile=16, blas_threads=1, **{WORKERS[worker]}))
        checked_run(engine, 20, 20, 20)
        threads, ones = BLAS_THREADS._counts(), np.ones((20, 20))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                for _ in range(100):
                    engine.dgemm(2.0, ones, ones)
            except KeyboardInterrupt:
                assert BLAS_THREADS._counts() == threads
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert (engine.submit(1.0, ones, ones).result() == 20).all()
        assert BLAS_THREADS._counts() == threads
        other = threading.Thread(target=lambda: os.wait() if os.fork() else os._exit(0))
        other.start()
        other.join()
        """,
        timeout=60,
    )


def test_ctrl_c_while_a_thread_starts_keeps_jobs_in_order(monkeypatch):
    def interrupted(thread):
        monkeypatch.undo()
        thread.start()
        raise KeyboardInterrupt

    pool, ran = ThreadPool("in-order"), []
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pool.start([list])
    for _ in range(20):
        pool.start([lambda: (time.sleep(0.001), ran.append(threading.current_thread()))])
    pool.close()
    assert len(ran) == 20 and len(set(ran)) == 1


def test_without_threads_blas_still_multiplies(monkeypatch):
    """As in an exit handler on Python 3.12."""

    def refuse(thread):
        raise RuntimeError("can't create new thread")

    c = np.ones((3000, 1000))
    with opencl_engine(use_blas=None, tile=16) as engine:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        with pytest.warns(caldgemm.CaldgemmWarning, match="can't create new thread"):
            checked_run(engine, 20, 20, 20)
        assert (engine.dgemm(0.0, c[:, :1], c[:1], 2.0, c, overwrite_c=True) == 2).all()


def test_a_future_cancelled_before_it_starts_writes_nothing():
    ones, c, gate = np.ones((9, 9)), np.zeros((9, 9)), threading.Event()
    with Engine(Config(devices="none")) as engine:
        with watching(Watch(progress=lambda flops: gate.wait())):
            first = engine.submit(1.0, ones, ones)
        second = engine.submit(1.0, ones, ones, 0.0, c, overwrite_c=True)
        assert second.cancel()
        gate.set()
    assert (first.result() == 9).all()
    assert not c.any()


def test_fork_gives_blas_with_one_warning_and_spawn_gets_the_device(device, tmp_path):
    script = tmp_path / "pools.py"
    script.write_text(f"""
import multiprocessing, os, sys, warnings, numpy as np, caldgemm

engine = caldgemm.Engine(caldgemm.Config(devices="{device}", use_blas=False))

def multiply(_):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert (engine.matmul(np.ones((64, 64)), np.ones((64, 64))) == 64).all()
    return engine.last_report.workers[0].kind, len(caught)

if __name__ == "__main__":
    kept = caldgemm.empty((600, 600))
    assert multiply(0) == ("opencl", 0)
    for method, expected in (("fork", ("blas", 1)), ("spawn", ("opencl", 0))):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(multiply, [0]) == [expected]
    if not (child := os.fork()):
        del kept
        sys.exit(multiply(0) != ("blas", 1))  # a whole shutdown, which a pool's worker skips
    assert os.waitpid(child, 0)[1] == 0
    assert multiply(0) == ("opencl", 0)
""")
    run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')", timeout=60)


@pytest.mark.parametrize(
    "engine", ["Engine()", "opencl_engine(use_blas=True, gpu_ratio=0.5, tile=200)"]
)
def test_fork_while_another_thread_multiplies(engine):
    require_device("cpu:0")
    run_python(
        f"""
        import os, threading, warnings
        from support import *
        warnings.simplefilter("ignore")

        engine, stop = {engine}, threading.Event()
        a = np.ones((600, 600))

        def multiply():
            while not stop.is_set():
                assert (engine.matmul(a, a) == 600).all()

        engine.matmul(a, a)
        (thread := threading.Thread(target=multiply)).start()
        for _ in range(10):
            if not (child := os.fork()):
                os._exit(int((engine.matmul(a, a) != 600).any()))
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        """,
        timeout=60,
    )


def test_exit_with_work_in_flight_is_clean(settings):
    """What is submitted would take hours."""
    child = run_python(
        f"""
        import atexit, threading, numpy as np
        atexit.register(lambda: print(engine.matmul(np.ones((9, 9)), np.ones((9, 9)))[0, 0]))
        from caldgemm import Config, Engine
        from caldgemm.execution.watch import Watch, watching

        engine, started = Engine(Config(tile=256, **{settings})), threading.Event()
        a = np.broadcast_to(1.0, (8000, 8000))
        with watching(Watch(progress=lambda flops: started.set())):
            futures = [engine.submit(1.0, a, a) for _ in range(1000)]
        started.wait()
        """,
        timeout=60,
    )
    assert (child.stdout, child.stderr) == ("9.0\n", "")


def test_ctrl_c_does_not_cut_the_exit_short():
    child = run_python(
        """
        import signal
        from caldgemm.system.lifecycle import RUNTIME

        class Draining:
            def before_exit(self):
                signal.raise_signal(signal.SIGINT)
                print("drained")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        RUNTIME.register(resident := Draining())
        """
    )
    assert (child.stdout, child.stderr) == ("drained\n", "")


def test_nothing_leaks(device):
    run_python(
        f"""
        import gc, linecache, os, random, threading, time
        from support import *
        from caldgemm.engine.engine import device_states_of
        from caldgemm.backends.opencl import pinning

        def churn(calls, engines):
            for _ in range(calls):
                sizes = [random.randint(1, 90) for _ in "mnk"]
                checked_run(shared, *sizes)
            for number in range(engines):
                engine = opencl_engine("{device}", tile=32, gpu_c=number % 3 == 0)
                checked_run(engine, 40, 40, 40)
                if number % 2:  # the others are only dropped
                    engine.close()
            del engine
            gc.collect()
            while any(thread.name == "caldgemm-close" for thread in threading.enumerate()):
                time.sleep(0.01)
            gc.collect()
            state = device_states_of(shared)[0]
            resident = int(open("/proc/self/statm").read().split()[1]) * 4096
            counts = threading.active_count(), len(os.listdir("/proc/self/fd")), len(pinning._pins)
            counts += (len(linecache.cache),)
            return counts, state.held_bytes, len(gc.get_objects()), resident

        random.seed(0)
        shared = opencl_engine("{device}", tile=64, gpu_c=False)
        before, after = churn(500, 40), churn(1500, 160)
        assert after[0] == before[0] and after[1] <= 1.2 * before[1], (before, after)
        assert after[2] < before[2] + 500 and after[3] < before[3] + (30 << 20), (before, after)
        """,
        env={"MALLOC_ARENA_MAX": "2"},  # or free memory gathers in up to eight arenas a core
        timeout=250,
    )


def sparse_doubles(count):
    """Address space without the memory: only the pages that are touched exist."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    return np.frombuffer(mmap.mmap(-1, 8 * count, flags), float)


@pytest.mark.parametrize("pitch", [2**28 - 8, 2**31 + 8])
@pytest.mark.parametrize("order", "CF")
def test_strides_and_offsets_past_32_bits(settings, pitch, order):
    size = 2**32 // pitch + 2
    strides = (8 * pitch, 8) if order == "C" else (8, 8 * pitch)
    memory = sparse_doubles(size * pitch)
    a, b, c = (as_strided(memory[100 * i :], (size, size), strides) for i in range(3))
    a[...], b[...], c[...] = values = [integers(size, size, seed) for seed in range(3)]
    with Engine(Config(tile=size - 1, **settings)) as engine:
        engine.dgemm(2.0, a, b, 3.0, c, overwrite_c=True)
    np.testing.assert_array_equal(c, 2 * values[0] @ values[1] + 3 * values[2])


@pytest.mark.parametrize("sizes", [(2**31 + 5, 1, 1), (1, 2**33, 1), (1, 1, 2**31 + 5)])
def test_a_dimension_past_32_bits_reaches_blas_in_pieces(sizes):
    assert max(piece_for(Shape(*sizes), threads=4096)) < 2**31


def test_blas_is_never_handed_a_pitch_that_would_wrap():
    wide = as_strided(sparse_doubles(2**31 + 10), (2, 2), (8 * (2**31 + 8), 8))
    with pytest.raises(ValueError, match="cannot take the size or pitch 2147483656"):
        gemm(2.0, wide, np.ones((2, 2)), 0.0, np.ones((2, 2)))


def test_importing_has_no_side_effect():
    child = run_python("""
        import os, sys, numpy
        state = lambda: (dict(os.environ), len(os.listdir("/proc/self/task")))
        before = state()
        import caldgemm
        assert state() == before
        assert not {"pyopencl", "scipy", "matplotlib", "mpi4py"} & set(sys.modules)
    """)
    assert child.stdout + child.stderr == ""


LARGE_PRODUCT = """
    import numpy as np, caldgemm
    x = caldgemm.empty((1200, 1200))
    x[...] = 1
    with caldgemm.pinned(x), caldgemm.Engine(caldgemm.Config({})) as engine:
        assert (engine.matmul(x, x) == 1200).all()
        print(engine.last_report.workers[0].kind, end="")
"""


def test_without_any_driver_blas_does_the_work_silently():
    child = run_python(LARGE_PRODUCT.format(""), env={"CALDGEMM_DRIVERS": "none"})
    assert (child.stdout, child.stderr) == ("blas", "")


def test_without_pyopencl_blas_does_the_work_silently(tmp_path):
    (tmp_path / "pyopencl.py").write_text("raise ImportError('libOpenCL.so.1 is missing')")
    code = f"\n    import sys; sys.path.insert(0, {str(tmp_path)!r})" + LARGE_PRODUCT.format("")
    child = run_python(code)
    assert (child.stdout, child.stderr) == ("blas", "")


def test_an_unwritable_cache_costs_only_time():
    require_device("cpu:0")
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "CALDGEMM_CACHE_DIR"), f"{os.devnull}/home")
    child = run_python(LARGE_PRODUCT.format("devices='cpu:0', use_blas=False"), env=homes)
    assert (child.stdout, child.stderr) == ("opencl", "")


def test_an_empty_array_outlives_every_engine(device):
    array = caldgemm.empty((40, 30), order="F")
    assert (array.dtype, array.flags.f_contiguous, type(array)) == (np.float64, True, np.ndarray)
    with opencl_engine(device) as engine:
        engine.matmul(np.ones((40, 5)), np.ones((5, 30)), array)
    view = array[3:]
    del engine, array
    gc.collect()
    assert (view == 5).all()
