"""One product from plan to result, whatever the devices do on the way."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from caldgemm.config import Config
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.cpu.elementwise import scale
from caldgemm.engine.adaptive_planner import Strategy, shape_of
from caldgemm.engine.call_log import Tally
from caldgemm.engine.device_set import Fleet
from caldgemm.engine.preparation import Muster, Outfit
from caldgemm.errors import CaldgemmError, DeviceError, PartialResultError, PluginError
from caldgemm.execution.blas_worker import BlasWorker
from caldgemm.execution.problem import Problem
from caldgemm.execution.run import Worker, run_workers
from caldgemm.execution.tile_queue import TileQueue
from caldgemm.execution.watch import current_watch
from caldgemm.planning.facts import Shape
from caldgemm.planning.plan import Plan
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.threads import Pool


class _Outcome(NamedTuple):
    unfinished: list[Problem]
    damaged: list[Problem]
    fatal: BaseException | None = None  # a failure that no other worker can make good


class Scheduler:
    def __init__(self, config: Config) -> None:
        self._may_use_blas = config.use_blas is not False
        self.strategy = strategy = Strategy(config)
        self.fleet = Fleet(config)
        self._blas_thread = Pool("caldgemm-blas", cores=strategy.cores)
        self._devices_free = threading.RLock()  # one run at a time has the devices' buffers
        self._running: set[TileQueue] = set()
        self._aborted = False

    def muster(self, tally: Tally) -> Muster:
        return Muster(self.fleet, self.strategy, tally, self._may_use_blas)

    def reserve(self, shape: Shape, tally: Tally, everywhere: bool = False) -> None:
        muster = self.muster(tally)
        with self._devices_free:
            _, outfit = muster.equip(muster.plan(shape, everywhere), everywhere, ample=True)
            for station in outfit:
                with muster.surviving(station, station.held_bytes):
                    station.call(station.warm_up)

    def preallocate(self, tally: Tally) -> None:
        if devices := self.muster(tally).build():
            self.reserve(self.strategy.preallocated_shape(devices), tally, everywhere=True)

    def compute(self, problem: Problem, tally: Tally) -> None:
        if problem.alpha == 0 or not problem.flops:
            scale(problem.c, problem.beta, self.strategy.cores)
            return
        parts = [problem]
        damaged: list[Problem] = []
        while parts:
            try:
                outcome = self._attempt(parts[-1], tally)
            except (DeviceError, PluginError) as error:
                outcome = _Outcome([parts[-1]], [], error)
            parts[-1:] = outcome.unfinished
            damaged += outcome.damaged
            if (fatal := outcome.fatal) is not None:
                if not damaged and len(parts) == 1 and parts[0] is problem:
                    raise fatal  # nothing is finished, so there is nothing more to tell
                raise _incomplete(fatal, damaged, parts) from fatal
        if damaged:
            raise _incomplete(DeviceError("; ".join(tally.troubles)), damaged, [])

    def abort(self) -> None:
        """Stop every run, now and from now on."""
        self._aborted = True
        for queue in list(self._running):
            queue.cancel()

    def close(self, timeout: float | None = None) -> None:
        had_lock = self._devices_free.acquire(timeout=-1 if timeout is None else timeout)
        try:
            self._aborted = True
            self.fleet.close(timeout)
            self._blas_thread.close(timeout)
        finally:
            if had_lock:
                self._devices_free.release()

    def _attempt(self, problem: Problem, tally: Tally) -> _Outcome:
        muster = self.muster(tally)
        with tally.setting_up():
            # Holding the pins keeps another thread from unpinning in the middle of a copy.
            small = self.strategy.is_small(problem.flops)
            pins = [
                None if small else self.fleet.pin_of(x) for x in (problem.a, problem.b, problem.c)
            ]
            plan = muster.plan(shape_of(problem, [pin is not None for pin in pins]))
        if not plan.devices:
            return self._run(problem, plan, {}, tally)
        with self._devices_free:
            with tally.setting_up():
                plan, outfit = muster.equip(plan)
            return self._run(problem, plan, outfit, tally)

    def _run(self, problem: Problem, plan: Plan, outfit: Outfit, tally: Tally) -> _Outcome:
        watch = current_watch()
        queue = TileQueue(plan, watch.progress if watch else None)
        if watch is not None:
            watch.plans.append(plan)
        crew = _device_crew(problem, plan, outfit, queue)
        work = partial(self._work, queue, crew)
        if (account := queue.accounts[-1]).plan.kind == "blas":
            crew.append((BlasWorker(problem, plan.shape, queue, account, watch), self._blas_thread))
            work = partial(BLAS_THREADS.call_with, account.plan.threads, work)
        try:
            self._running.add(queue)
            if self._aborted:
                queue.cancel()
            work()
        finally:
            self._running.discard(queue)

        reports = [worker.report() for worker, _ in crew]
        tally.workers += reports
        tally.notes += plan.notes
        if not queue.failures and not queue.cancelled:
            self.strategy.learn(plan, reports)
        fatal = self._take_failures(plan, outfit, queue, tally)
        if len(queue.unfinished) == plan.tiles:
            return _Outcome([problem], [], fatal)
        unfinished = [problem.part(*tile.block) for tile in queue.unfinished]
        return _Outcome(unfinished, [problem.part(*tile.block) for tile in queue.damaged], fatal)

    def _work(self, queue: TileQueue, crew: Sequence[tuple[Worker, Pool]]) -> None:
        if crew[0][1] is self._blas_thread:
            crew[0][0].run()  # BLAS alone needs no thread: Ctrl-C arrives between its pieces
        else:
            run_workers(queue, crew)

    def _take_failures(
        self, plan: Plan, outfit: Outfit, queue: TileQueue, tally: Tally
    ) -> BaseException | None:
        """Hold each device's failure against it, and return any of another kind."""
        failures = {account.plan.name: failure for account, failure in queue.failures}
        for station, device in zip(outfit, plan.devices, strict=True):
            if (failure := failures.get(station.name)) is None:
                self.fleet.record_success(station)
            elif isinstance(failure, DeviceError):
                self.muster(tally).take_failure(station, failure, device.peak_device_bytes)
                del failures[station.name]
        if queue.cancelled and not failures:
            # SystemExit ends a daemon thread quietly.
            raise SystemExit if RUNTIME.exiting else CaldgemmError("the engine was closed mid-call")
        return next(iter(failures.values()), None)


def _device_crew(
    problem: Problem, plan: Plan, outfit: Outfit, queue: TileQueue
) -> list[tuple[Worker, Pool]]:
    if not outfit:
        return []
    from caldgemm.execution.device_worker import DeviceWorker

    watch, crew = current_watch(), []
    for station, device, account in zip(outfit, plan.devices, queue.accounts, strict=False):
        worker: Worker = DeviceWorker(
            problem, plan.tiling, device, outfit[station], queue, account, watch
        )
        crew.append((worker, station.feeder))
    return crew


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
