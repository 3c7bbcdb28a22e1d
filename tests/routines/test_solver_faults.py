"""A solver's device fails or runs short, its caller interrupts it, or its process forks."""

import itertools
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import scipy.linalg
from support import eventually, opencl_engine, require_device, run_python
from support.faults import COMMANDS, Saboteur, interrupted_after_a_tile, wrap_command
from support.solvers import arrays_of, definite, device_flops, random, reference

from caldgemm import (
    CaldgemmError,
    CaldgemmWarning,
    ConfigError,
    DeviceError,
    PartialResultError,
    linalg,
)
from caldgemm.engine.scheduler import Scheduler
from caldgemm.errors import OutOfDeviceMemoryError
from caldgemm.execution.watch import Watch, watching
from caldgemm.routines import passes
from caldgemm.routines.arguments import Argument
from caldgemm.routines.call import run
from caldgemm.routines.factors import LU

N = 70
# The budget cuts A into three block columns and B into two. Small groups let a product fit it.
SITES = {"whole": {}, "block columns": {"device_memory": 57_000, "work_group": (2, 2)}}
HEIRS = {
    "device": {"devices": "cpu:0,1"},
    "host": {"use_blas": None, "gpu_ratio": 1.0},
    "nobody": {},
}
A, POSITIVE, B = random(N, N), definite(N), random(N, 40)
PIVOTED, PIVOTS = scipy.linalg.lu_factor(A)
# Each call's function, and the matrices that it may overwrite, with what comes before them.
CALLS = {
    "lu_factor": ("lu_factor", (), {"a": A}),
    "cholesky": ("cholesky", (), {"a": POSITIVE}),
    "solve_triangular": ("solve_triangular", (POSITIVE,), {"b": B}),
    "lu_solve": ("lu_solve", ((PIVOTED, PIVOTS),), {"b": B}),
    "det": ("det", (), {"a": A}),
    "solve": ("solve", (), {"a": A, "b": B}),
    "solve definite": ("solve", (), {"a": POSITIVE, "b": B}),
    "inv": ("inv", (), {"a": A}),
    "inv definite": ("inv", (), {"a": POSITIVE}),
}
close = np.testing.assert_allclose


class Trial:
    """One call on fresh copies of its arguments."""

    def __init__(self, call, in_place):
        self._name, self._given, self._originals = CALLS[call]
        order = "C" if call == "det" else "F"
        self.copies = {key: np.array(one, order=order) for key, one in self._originals.items()}
        self._flags = {f"overwrite_{key}": in_place for key in self.copies}

    def run(self, engine):
        function = getattr(linalg, self._name)
        found = function(*self._given, *self.copies.values(), **self._flags, engine=engine)
        expected = reference(self._name)(*self._given, *self._originals.values())
        for pair in zip(arrays_of(found), arrays_of(expected), strict=True):
            close(*pair, rtol=1e-9, atol=1e-10)

    def written(self):
        return {key for key, one in self.copies.items() if (one != self._originals[key]).any()}

    def outcome(self, engine):
        """Check the result or the error, and say which it was."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.run(engine)
            except PartialResultError as error:
                lost = str(error).split(" partly overwritten")[0].split()[::2]
                assert self.written() <= set(lost)
                assert error.damaged == (tuple(map(slice, (0, 0), self.copies[lost[0]].shape)),)
                assert not isinstance(error.__cause__, PartialResultError)
                return "lost"
            except DeviceError:
                assert not self.written()
                return "refused"
        assert {one.category for one in caught} <= {CaldgemmWarning}
        return "made good" if caught else "undisturbed"


@pytest.fixture(scope="module", params=SITES)
def engines(request):
    """An engine for each kind of worker that can take over."""
    with ExitStack() as stack:
        settings = {heir: SITES[request.param] | HEIRS[heir] for heir in HEIRS}
        yield {heir: stack.enter_context(opencl_engine(**settings[heir])) for heir in HEIRS}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_each_command_fails_in_turn(monkeypatch, engines, call, in_place):
    # Leaves launch the same kernel many times over, and so do the triangular solves.
    step = {"solve": 13, "inv": 13, "det": 5, "lu_solve": 5}.get(CALLS[call][0], 1)
    sweeps = {
        Saboteur(monkeypatch, [name for name in COMMANDS if name != "launch"]): step,
        Saboteur(monkeypatch, ["launch"]): step + 16,
    }
    outcomes, heirs = set(), itertools.cycle(HEIRS)
    for saboteur, step in sweeps.items():
        for position in itertools.count(0, step):
            trial, heir = Trial(call, in_place), next(heirs)
            saboteur.arm(position)
            outcome = trial.outcome(engines[heir])
            assert (outcome == "undisturbed") == (not saboteur.failed), position
            assert in_place or not trial.written()
            if not saboteur.failed:
                break
            outcomes.add((heir, outcome))
            if heir == "host":  # whose device would be retired after three failures in a row
                linalg.det([[1.0]], engine=engines[heir])
        saboteur.arm(-1)
        assert position
    recoveries = {("device", "made good"), ("host", "made good")}
    errors = {("nobody", "refused")} | {(heir, "lost") for heir in HEIRS if in_place}
    assert recoveries < outcomes <= recoveries | errors


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("call", ["lu_factor", "cholesky", "solve"])
def test_a_shortage_turns_to_block_columns(monkeypatch, call, in_place):
    larger = {"a": definite(200), "b": random(200, 40)}
    monkeypatch.setitem(CALLS, call, (call, (), {key: larger[key] for key in CALLS[call][2]}))
    saboteur = Saboteur(monkeypatch, ["allocate", "commit"], OutOfDeviceMemoryError)
    for position in itertools.count():
        with opencl_engine() as engine:
            engine.plan(9, 9, 9)
            saboteur.arm(position)
            outcome = Trial(call, in_place).outcome(engine)
            if not saboteur.failed:
                break
            assert outcome == "made good"
            assert "ran out of memory" in " ".join(engine.last_report.notes)
            assert device_flops(engine) == engine.last_report.flops
    assert position > 1


@pytest.mark.parametrize(("heir", "outcome"), [("host", "made good"), ("nobody", "refused")])
def test_a_device_without_any_memory(monkeypatch, heir, outcome):
    def refuse(*arguments, **options):
        raise OutOfDeviceMemoryError("injected")

    with opencl_engine(**HEIRS[heir]) as engine:
        wrap_command(monkeypatch, "allocate", lambda _: refuse)
        assert Trial("solve", in_place=True).outcome(engine) == outcome


def test_a_recovered_failure_lets_the_host_go_on(monkeypatch):
    def fail(*arguments):
        raise DeviceError("injected")

    a, recovered = np.asfortranarray(A), []
    monkeypatch.setattr(Scheduler, "solve", fail)
    with opencl_engine() as engine:
        lu = LU(Argument("a", a, a))
        run(engine, lambda call: call.solve(lu), lambda error, _: recovered.append(str(error)))
    assert recovered == ["injected"]
    close(a, PIVOTED, atol=1e-10)


def test_bad_settings_and_a_closed_engine_are_refused_before_any_write():
    a = definite(N)
    with opencl_engine(device_memory=8) as engine, pytest.raises(ConfigError):
        linalg.cholesky(a, overwrite_a=True, engine=engine)
    with pytest.raises(CaldgemmError, match="closed"):
        linalg.cholesky(a, overwrite_a=True, engine=engine)
    np.testing.assert_array_equal(a, definite(N))


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("command", ["launch", "download"])
@pytest.mark.parametrize("call", ["lu_factor", "cholesky", "solve"])
def test_nothing_is_written_after_ctrl_c(monkeypatch, call, command, site):
    """The signal comes during a slow command, which goes on when the caller has got it."""

    def interrupting(real):
        def slow(*arguments, **options):
            if next(counter) == position:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.02)
            return real(*arguments, **options)

        return slow

    counter, position = itertools.count(), -1
    wrap_command(monkeypatch, command, interrupting)
    with opencl_engine(**SITES[site]) as engine:
        Trial(call, True).run(engine)
        count = next(counter)
        for position in {0, count // 3, count // 2, count - 1}:  # noqa: B007 - `slow` reads it
            trial, counter = Trial(call, True), itertools.count()
            with pytest.raises(KeyboardInterrupt):
                trial.run(engine)
            for copy in trial.copies.values():
                copy[:] = 7.0
            Trial(call, True).run(engine)  # which waits for the device
            assert all((copy == 7.0).all() for copy in trial.copies.values())


@pytest.mark.parametrize("in_place", [False, True])
def test_a_signal_handlers_error_says_whether_a_is_lost(monkeypatch, in_place):
    def handle(number, frame):
        raised.set()
        raise error

    def end_write(argument, done, real=Argument.end_write):
        real(argument, done)
        if not raised.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            raised.wait(60)

    error, raised = TimeoutError(), threading.Event()
    monkeypatch.setattr(Argument, "end_write", end_write)
    before = signal.signal(signal.SIGUSR1, handle)
    try:
        with opencl_engine(**SITES["block columns"]) as engine:
            with pytest.raises(PartialResultError if in_place else TimeoutError) as caught:
                Trial("cholesky", in_place).run(engine)
            assert (caught.value.__cause__ if in_place else caught.value) is error
            Trial("cholesky", in_place).run(engine)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("assume_a", ["gen", "sym"])
def test_an_error_in_a_pass_that_overwrites_a_says_so(monkeypatch, assume_a):
    def copy(target, *arguments):
        target[0] = 0.0
        raise TimeoutError

    monkeypatch.setattr(passes, "copy", copy)
    with opencl_engine() as engine, pytest.raises(PartialResultError, match="a is partly"):
        linalg.inv(np.asfortranarray(A), overwrite_a=True, assume_a=assume_a, engine=engine)


def test_an_error_before_the_first_write_arrives_as_it_is():
    trial, error = Trial("cholesky", in_place=True), TimeoutError()
    with opencl_engine() as engine:
        with pytest.raises(TimeoutError), interrupted_after_a_tile(error):
            trial.run(engine)
    assert not trial.written()


@pytest.mark.parametrize("site", SITES)
def test_close_waits_for_a_running_solver(site):
    def progress(flops):
        has_begun.set()
        eventually(lambda: engine._resources.closed)

    def factor():
        with watching(Watch(progress=progress)):
            return Trial("solve definite", in_place=True).outcome(engine)

    engine, has_begun = opencl_engine(**SITES[site]), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(factor)
        assert has_begun.wait(60)
        engine.close()
        assert future.result() == "undisturbed"


def test_threads_take_turns_on_an_engine():
    with opencl_engine() as engine, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda call: Trial(call, in_place=True).run(engine), CALLS))


@pytest.mark.parametrize("thread", ["caldgemm-pass", "caldgemm"])
def test_the_work_is_done_if_threads_cannot_start(monkeypatch, thread):
    def start(one, real_start=threading.Thread.start):
        if one.name.startswith(thread):
            refused.append(one.name)
            raise RuntimeError("can't start new thread")
        real_start(one)

    refused = []
    with opencl_engine(**HEIRS["host"]) as engine:
        monkeypatch.setattr(threading.Thread, "start", start)
        assert Trial("inv definite", in_place=False).outcome(engine) in ("made good", "undisturbed")
        monkeypatch.undo()
    assert refused


@pytest.mark.parametrize("budget", [None, 2 << 20])
def test_fork_and_exit_while_another_thread_factors(budget):
    require_device("cpu:0")
    run_python(
        f"""
        import os, threading, warnings
        from support import *
        from support.solvers import random
        from caldgemm import linalg
        warnings.simplefilter("ignore")

        engine, a = opencl_engine(device_memory={budget}), random(600, 600)
        def is_right():
            return np.allclose(linalg.solve(a, a[:, 0], engine=engine), np.eye(600)[0])

        def solve():
            while is_right():
                pass
            os._exit(1)

        assert is_right()
        threading.Thread(target=solve, daemon=True).start()
        for _ in range(5):
            if not (child := os.fork()):
                os._exit(int(not is_right()))
            assert os.waitpid(child, 0)[1] == 0
        """,
        timeout=90,
    )
