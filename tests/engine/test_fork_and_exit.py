"""A process forks, exits or runs for a long time with engines in it."""

import pytest
from support import require_device, run_python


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


def test_fork_waits_while_another_thread_sets_or_restores_the_blas_limit():
    run_python(
        """
        import os, threading, time, warnings
        from caldgemm.cpu.blas import BLAS_THREADS
        warnings.simplefilter("ignore")

        class SlowBlas:
            internal_api, num_threads, changing = "openblas", 2, False

            def set_num_threads(self, count):
                if os.getpid() == parent:
                    self.changing = True
                    started.release()
                    time.sleep(0.2)
                    self.num_threads, self.changing = count, False

        parent, started, forked = os.getpid(), threading.Semaphore(0), threading.Event()
        BLAS_THREADS._known_libraries = [blas := SlowBlas()]
        threading.Thread(target=BLAS_THREADS.call_with, args=(1, forked.wait), daemon=True).start()
        for change in ("set", "restore"):
            started.acquire()
            if not (child := os.fork()):
                os._exit(blas.changing)
            assert os.waitpid(child, 0)[1] == 0, change
            forked.set()
        """,
        timeout=60,
    )


def test_fork_during_another_threads_first_call():
    child = run_python(
        """
        import os, sys, threading, time, warnings, numpy as np, caldgemm
        warnings.simplefilter("ignore")

        def pause_in_an_import(event, arguments):
            if event == "import" and arguments[0].startswith("pyopencl.") and not paused.is_set():
                paused.set()
                time.sleep(0.2)

        a, paused = np.ones((1000, 1000)), threading.Event()
        sys.addaudithook(pause_in_an_import)
        threading.Thread(target=lambda: (caldgemm.matmul(a, a), paused.set())).start()
        paused.wait()
        if not (child := os.fork()):
            os._exit(int((caldgemm.dgemm(2.0, a, a) != 2000).any()))
        assert os.waitpid(child, 0)[1] == 0
        """,
        timeout=60,
    )
    assert child.stderr == ""


def test_a_first_call_imports_only_while_fork_would_wait(device, tmp_path):
    child = run_python(
        f"""
        import sys, threading, numpy as np, caldgemm
        import gc  # which weakref.finalize imports at exit
        from caldgemm.system.lifecycle import RUNTIME

        def note_import(event, arguments):
            if event == "import" and threading.get_ident() not in RUNTIME._blocking_fork:
                print(arguments[0])

        sys.addaudithook(note_import)
        a = caldgemm.empty((800, 800))
        a[...] = 1
        with caldgemm.Engine(caldgemm.Config(devices="{device}", gpu_ratio=0.5)) as engine:
            engine.submit(2.0, a, a).result()
        with caldgemm.Engine(caldgemm.Config(devices="{device}", emulation=True)) as engine:
            engine.matmul(a[:9, :9], a[:9, :9])
        """,
        env={"CALDGEMM_CACHE_DIR": str(tmp_path)},  # so that it calibrates
    )
    assert child.stdout == ""


def test_all_engines_stop_at_exit_and_then_share_one_deadline():
    run_python(
        """
        import atexit, threading
        atexit.register(lambda: None if all(f.cancelled() for f in queued) else os._exit(1))
        import os, numpy as np
        from caldgemm import Config, Engine
        from caldgemm.execution.watch import Watch, watching
        from caldgemm.system import lifecycle

        lifecycle._EXIT_SECONDS, hung, queued = 1.0, threading.Semaphore(0), []
        a, engines = np.ones((4, 4)), [Engine(Config(devices="none")) for _ in range(100)]
        with watching(Watch(progress=lambda flops: (hung.release(), threading.Event().wait()))):
            for engine in engines:
                engine.submit(1.0, a, a)
                queued.append(engine.submit(1.0, a, a))
                hung.acquire()
        """,
        timeout=60,  # less than a deadline for each engine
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
        from caldgemm.backends import pinning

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
