"""An engine is closed while other threads use it: each call completes or is refused."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from caldgemm import CaldgemmError, Config, Engine
from caldgemm.execution.watch import Watch, watching
from caldgemm.system.threads import ThreadPool

ONES = np.ones((8, 8))


def blas_engine():
    return Engine(Config(devices="none", tile=4))


def test_close_waits_for_a_submit_that_has_begun(monkeypatch):
    engine, start, closing = blas_engine(), ThreadPool.start, []

    def close_first(*arguments, **options):
        closing.append(others.submit(engine.close))
        assert not wait(closing, timeout=0.1).done
        return start(*arguments, **options)

    monkeypatch.setattr(ThreadPool, "start", close_first)
    with ThreadPoolExecutor() as others:
        future = engine.submit(1.0, ONES, ONES)
        closing[0].result()
        assert (future.result(timeout=0) == 8).all()
    with pytest.raises(CaldgemmError, match="this engine is closed"):
        engine.submit(1.0, ONES, ONES)


@pytest.mark.parametrize("method", ["dgemm", "submit"])
def test_every_close_waits_for_a_running_product(settings, method):
    threads, c = set(threading.enumerate()), np.zeros((8, 8))
    engine, running, gate = Engine(Config(tile=4, **settings)), threading.Event(), threading.Event()

    def multiply():
        with watching(Watch(progress=lambda flops: (running.set(), gate.wait()))):
            getattr(engine, method)(1.0, ONES, ONES, 1.0, c, overwrite_c=True)

    with ThreadPoolExecutor(3) as others:
        call = others.submit(multiply)
        running.wait()
        closed_early, _ = wait([others.submit(engine.close) for _ in range(2)], timeout=0.1)
        gate.set()
        call.result()
    assert not closed_early and (c == 8).all()
    assert set(threading.enumerate()) <= threads


def test_a_signal_handler_may_close_the_engine_in_the_middle_of_a_call():
    engine = blas_engine()
    previous = signal.signal(signal.SIGUSR2, lambda number, frame: engine.close())
    try:
        with watching(Watch(progress=lambda flops: signal.raise_signal(signal.SIGUSR2))):
            assert (engine.dgemm(1.0, ONES, ONES) == 8).all()
    finally:
        signal.signal(signal.SIGUSR2, previous)
    with pytest.raises(CaldgemmError, match="this engine is closed"):
        engine.dgemm(1.0, ONES, ONES)


def test_a_closed_pool_starts_no_more_threads():
    pool = ThreadPool("closed")
    assert pool.call(lambda: 1) == 1
    pool.close()
    with pytest.raises(CaldgemmError, match="closed"):
        pool.start([list])
