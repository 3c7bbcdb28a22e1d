"""This module takes one product from its plan to its result."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from caldgemm.config import Config
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.cpu.elementwise import scale
from caldgemm.engine.adaptive_planner import AdaptivePlanner, shape_of
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.device_set import DeviceSet, Internals
from caldgemm.engine.preparation import Preparation, ReadyDevices
from caldgemm.errors import CaldgemmError, DeviceError, PartialResultError, PluginError
from caldgemm.execution.blas_worker import BlasWorker
from caldgemm.execution.device_worker import DeviceWorker
from caldgemm.execution.problem import Problem
from caldgemm.execution.tile_queue import TileQueue, Worker, run_workers
from caldgemm.execution.watch import current_watch
from caldgemm.planning.facts import Shape
from caldgemm.planning.plan import Plan
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.threads import ThreadPool


class _Outcome(NamedTuple):
    unfinished: list[Problem]
    damaged: list[Problem]
    fatal: BaseException | None = None  # a failure that no other worker can make good


class Scheduler:
    """The scheduler plans and runs a GEMM, and replans unfinished tiles after a device fails."""

    def __init__(self, config: Config, internals: Internals) -> None:
        self._may_use_blas = config.use_blas is not False
        self.planner = planner = AdaptivePlanner(config)
        self.device_set = DeviceSet(config, internals)
        self._blas_thread = ThreadPool("caldgemm-blas", cores=planner.cores)
        self._devices_free = threading.RLock()  # one run at a time has the devices' buffers
        self._running: set[TileQueue] = set()
        self._aborted = False

    def preparation(self, log: CallLog) -> Preparation:
        return Preparation(self.device_set, self.planner, log, self._may_use_blas)

    def reserve(self, shape: Shape, log: CallLog, devices_only: bool = False) -> None:
        preparation = self.preparation(log)
        with self._devices_free:
            plan = preparation.plan(shape, devices_only)
            _, ready = preparation.allocate(plan, devices_only, worst_case=True)
            for state in ready:
                with preparation.catching_device_errors(state, state.held_bytes):
                    state.feeder.call(state.warm_up)

    def preallocate(self, log: CallLog) -> None:
        if devices := self.preparation(log).build():
            self.reserve(self.planner.preallocated_shape(devices), log, devices_only=True)

    def compute(self, problem: Problem, log: CallLog) -> None:
        if problem.alpha == 0 or not problem.flops:
            scale(problem.c, problem.beta, self.planner.cores)
            return
        parts = [problem]
        damaged: list[Problem] = []
        while parts:
            try:
                outcome = self._attempt(parts[-1], log)
            except (DeviceError, PluginError) as error:
                outcome = _Outcome([parts[-1]], [], error)
            parts[-1:] = outcome.unfinished
            damaged += outcome.damaged
            if (fatal := outcome.fatal) is not None:
                if not damaged and len(parts) == 1 and parts[0] is problem:
                    raise fatal  # nothing is finished, so there is nothing more to tell
                raise _incomplete(fatal, damaged, parts) from fatal
        if damaged:
            raise _incomplete(DeviceError("; ".join(log.warnings)), damaged, [])

    def abort(self) -> None:
        """Stop every run, now and from now on."""
        self._aborted = True
        for queue in list(self._running):
            queue.cancel()

    def close(self, timeout: float | None = None) -> None:
        had_lock = self._devices_free.acquire(timeout=-1 if timeout is None else timeout)
        try:
            self._aborted = True
            self.device_set.close(timeout)
            self._blas_thread.close(timeout)
        finally:
            if had_lock:
                self._devices_free.release()

    def _attempt(self, problem: Problem, log: CallLog) -> _Outcome:
        preparation = self.preparation(log)
        with log.setting_up():
            # Holding the pins keeps another thread from unpinning in the middle of a copy.
            small, arrays = self.planner.is_small(problem.flops), (problem.a, problem.b, problem.c)
            pins = [None if small else self.device_set.pin_of(array) for array in arrays]
            plan = preparation.plan(
                shape_of(problem, [pin is not None for pin in pins]), data=problem
            )
        if not plan.devices:
            return self._run(problem, plan, {}, log)
        with self._devices_free:
            with log.setting_up():
                plan, ready = preparation.allocate(plan)
            return self._run(problem, plan, ready, log)

    def _run(self, problem: Problem, plan: Plan, ready: ReadyDevices, log: CallLog) -> _Outcome:
        watch = current_watch()
        queue = TileQueue(plan, watch.progress if watch else None)
        if watch is not None:
            watch.plans.append(plan)
        workers: list[tuple[Worker, ThreadPool]] = []
        for state, device, load in zip(ready, plan.devices, queue.loads, strict=False):
            worker = DeviceWorker(problem, plan.tiling, device, ready[state], queue, load, watch)
            workers.append((worker, state.feeder))
        work = partial(self._work, queue, workers)
        if (load := queue.loads[-1]).plan.kind == "blas":
            workers.append((BlasWorker(problem, plan.shape, queue, load, watch), self._blas_thread))
            work = partial(BLAS_THREADS.call_with, load.plan.threads, work)
        try:
            self._running.add(queue)
            if self._aborted:
                queue.cancel()
            work()
        finally:
            self._running.discard(queue)

        reports = [worker.report() for worker, _ in workers]
        log.workers += reports
        log.notes += plan.notes
        log.notes += [n for one, _ in workers if isinstance(one, DeviceWorker) for n in one.notes()]
        if not queue.failures and not queue.cancelled and not (watch and watch.is_warm_up):
            self.planner.learn(plan, reports)
        fatal = self._take_failures(plan, ready, queue, log)
        if len(queue.unfinished) == plan.tiles:
            return _Outcome([problem], [], fatal)
        unfinished = [problem.part(*tile.block) for tile in queue.unfinished]
        return _Outcome(unfinished, [problem.part(*tile.block) for tile in queue.damaged], fatal)

    def _work(self, queue: TileQueue, workers: Sequence[tuple[Worker, ThreadPool]]) -> None:
        if workers[0][1] is self._blas_thread:
            workers[0][0].run()  # BLAS alone needs no thread: Ctrl-C arrives between its pieces
        else:
            run_workers(queue, workers)

    def _take_failures(
        self, plan: Plan, ready: ReadyDevices, queue: TileQueue, log: CallLog
    ) -> BaseException | None:
        """Record each device's failure, and return any failure of another kind."""
        failures = {load.plan.name: failure for load, failure in queue.failures}
        for state, device in zip(ready, plan.devices, strict=True):
            if (failure := failures.get(state.name)) is None:
                state.failures = 0
            elif isinstance(failure, DeviceError):
                self.preparation(log).take_failure(state, failure, device.peak_device_bytes)
                del failures[state.name]
        if queue.cancelled and not failures:
            # SystemExit ends a daemon thread quietly.
            raise SystemExit if RUNTIME.exiting else CaldgemmError("the engine was closed mid-call")
        return next(iter(failures.values()), None)


def _incomplete(
    cause: BaseException, damaged: Sequence[Problem], untouched: Sequence[Problem]
) -> CaldgemmError:
    def named(parts: Sequence[Problem]) -> str:
        blocks = [part.callers_block for part in parts[:8]]
        names = [f"C[{r.start}:{r.stop}, {c.start}:{c.stop}]" for r, c in blocks]
        return ", ".join(names) + (f" and {len(parts) - 8} more" if len(parts) > 8 else "")

    states = [f"{named(damaged)} cannot be recovered"] if damaged else []
    states += [f"{named(untouched)} not computed"] if untouched else []
    reason = cause if isinstance(cause, CaldgemmError) else repr(cause)
    message = f"{reason}; {'; '.join(states)}; the rest of C is finished"
    if isinstance(cause, PluginError):
        return PluginError(message)
    blocks = ([part.callers_block for part in parts] for parts in (damaged, untouched))
    return PartialResultError(message, *blocks)
