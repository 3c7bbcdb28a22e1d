"""Callers share an engine between threads, and interrupt it."""

import inspect
import itertools
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from traceback import walk_stack

import numpy as np
import pytest
from support import WORKERS, checked_run, opencl_engine, operands, require_device, run_python

import caldgemm
from caldgemm import Config, Engine, PartialResultError
from caldgemm.engine.scheduler import Scheduler
from caldgemm.execution.watch import Watch, watching
from caldgemm.system.threads import ThreadPool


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


def test_ctrl_c_stops_an_emulated_run(device):
    run_python(f"""
        import os, signal, numpy as np
        from support import *
        from caldgemm.execution.watch import Watch, watching

        a, c = np.broadcast_to(1.0, (3000, 128)), np.zeros((3000, 3000))
        first = iter([True])
        interrupt = lambda flops: next(first, False) and os.kill(os.getpid(), signal.SIGINT)
        with opencl_engine("{device}", emulation=True, tile=32) as engine:
            with pytest.raises(KeyboardInterrupt), watching(Watch(progress=interrupt)):
                engine.dgemm(1.0, a, a.T, 1.0, c, overwrite_c=True)
            written = np.count_nonzero(c)
            assert checked_run(engine, 50, 50, 50).workers[0].emulated_flops
            assert 0 < np.count_nonzero(c) == written < c.size / 4
    """)


def test_ctrl_c_does_not_wait_for_a_running_kernel():
    require_device("cpu:0")
    run_python("""
        import os, signal, threading, numpy as np, pyopencl as cl
        from support import *
        from caldgemm.engine.engine import device_states_of
        from caldgemm.backends.opencl.link import OpenCLLink

        with opencl_engine(tile=50) as engine:  # a short run would wait for its few commands
            checked_run(engine, 50, 50, 50)
            hold = cl.UserEvent(device_states_of(engine)[0].target.context)
            multiply = OpenCLLink.multiply

            def stuck(link, kernel, lane, product, wait_for):
                os.kill(os.getpid(), signal.SIGINT)
                return multiply(link, kernel, lane, product, [*wait_for, hold])

            OpenCLLink.multiply, c = stuck, np.zeros((50, 50))
            with pytest.raises(KeyboardInterrupt):
                engine.matmul(np.ones((50, 50)), np.ones((50, 50)), c)
            OpenCLLink.multiply = multiply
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


def test_a_signal_never_leaves_the_lock_held():
    run_python("""
        import signal
        from caldgemm.system.locks import SignalSafeLock

        lock = SignalSafeLock()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    with lock:
                        pass
            except KeyboardInterrupt:
                assert not lock._is_owned()
    """)


def test_a_second_ctrl_c_leaves_a_download_that_never_ends():
    require_device("cpu:0")
    child = run_python(
        """
        import logging, os, signal, threading
        from support import *
        from caldgemm.backends.opencl.link import OpenCLLink
        from caldgemm.execution.tile_queue import TileQueue
        from caldgemm.system import lifecycle

        def hang(*arguments):
            os.kill(os.getpid(), signal.SIGINT)
            cancelled.wait()
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait()

        logging.basicConfig()
        cancelled, cancel = threading.Event(), TileQueue.cancel
        TileQueue.cancel = lambda queue: (cancel(queue), cancelled.set())
        OpenCLLink.download, lifecycle._EXIT_SECONDS = hang, 0.1
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt), opencl_engine(gpu_c=True) as engine:
            checked_run(engine, 20, 20, 20)
        """,
        timeout=60,
    )
    assert "still busy" in child.stderr


def timing_out_at(position):
    """Return a profile function that raises at one of the places where a signal handler can."""
    events = itertools.count()

    def profile(frame, event, argument):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # an error is ignored in one that is being dropped
        is_inside = any(f.f_code is Scheduler.compute.__code__ for f, _ in walk_stack(frame))
        if is_inside and event in ("call", "c_return") and next(events) == position:
            raise TimeoutError

    return profile


def assert_error_describes(c, error, before, expected):
    wanted = (expected if isinstance(error, PartialResultError) else before).copy()
    for block in getattr(error, "untouched", ()):
        wanted[block] = before[block]
    for block in getattr(error, "damaged", ()):
        wanted[block] = c[block]
    np.testing.assert_array_equal(c, wanted)


@pytest.mark.parametrize(("alpha", "order"), [(2.0, "C"), (2.0, "F"), (0.0, "C")])
def test_a_timeout_at_any_moment_says_what_c_holds(alpha, order):
    (a, b, before), kinds = operands(8, 4, 3), set()
    expected = alpha * a @ b + 3 * before
    with Engine(Config(devices="none", tile=4)) as engine:
        checked_run(engine, 8, 4, 3)
        for position in itertools.count():
            c = before.copy(order)
            try:
                sys.setprofile(timing_out_at(position))
                engine.dgemm(alpha, a, b, 3.0, c, overwrite_c=True)
                break
            except (TimeoutError, PartialResultError) as error:
                kinds.add(type(error.__cause__))
                assert_error_describes(c, error, before, expected)
            finally:
                sys.setprofile(None)
    assert TimeoutError in kinds


def test_a_timeout_while_devices_work_says_what_c_holds(settings):
    run_python(f"""
        import os, signal
        from support import *
        from caldgemm.execution.watch import Watch, watching

        def time_out(number, frame):
            raise TimeoutError

        signal.signal(signal.SIGALRM, time_out)
        a = np.broadcast_to(1.0, (3000, 500))
        alarm = lambda flops: next(first, False) and os.kill(os.getpid(), signal.SIGALRM)
        with Engine(Config(tile=48, **{settings})) as engine, watching(Watch(progress=alarm)):
            first, c = iter([True]), np.zeros((3000, 3000))
            with pytest.raises(caldgemm.PartialResultError) as raised:
                engine.dgemm(1.0, a, a.T, 1.0, c, overwrite_c=True)
            first = iter([True])
            with pytest.raises(TimeoutError):  # nobody can see a new result
                engine.matmul(a, a.T)
        assert type(raised.value.__cause__) is TimeoutError
        for block in raised.value.untouched:
            c[block] += 500
        for block in raised.value.damaged:
            c[block] = 500
        assert (c == 500).all()
    """)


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


@pytest.mark.parametrize("gpu_c", [False, True])
@pytest.mark.parametrize("spare", range(7))
def test_blas_takes_over_when_threads_run_out(monkeypatch, spare, gpu_c):
    start, started = threading.Thread.start, itertools.count()

    def start_if_spare(thread):
        if next(started) >= spare:
            raise RuntimeError("can't start new thread")
        start(thread)

    a, b, c = operands(64, 64, 8)
    with opencl_engine(use_blas=True, gpu_ratio=0.5, dynamic=False, tile=16, gpu_c=gpu_c) as engine:
        monkeypatch.setattr(threading.Thread, "start", start_if_spare)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", caldgemm.CaldgemmWarning)
            checked_run(engine, 64, 64, 8)
            np.testing.assert_array_equal(engine.submit(1.0, a, b, 1.0, c).result(), a @ b + c)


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
