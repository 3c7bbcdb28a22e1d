"""This module takes one product from its plan to its result."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from caldgemm.config import Config
from caldgemm.cpu.elementwise import scale
from caldgemm.engine.adaptive_planner import AdaptivePlanner, shape_of
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.device_set import DeviceSet, Internals
from caldgemm.engine.preparation import Preparation, ReadyDevices
from caldgemm.errors import (
    CaldgemmError,
    DeviceError,
    PartialResultError,
    PluginError,
    ThreadStartError,
    TooManyTilesError,
)
from caldgemm.execution.blas_worker import BlasWorker
from caldgemm.execution.device_worker import DeviceWorker
from caldgemm.execution.kept import KeptArray
from caldgemm.execution.problem import Problem
from caldgemm.execution.tile_queue import TileQueue, Worker, run_workers
from caldgemm.execution.watch import current_watch
from caldgemm.planning.facts import Shape
from caldgemm.planning.plan import Plan
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock
from caldgemm.system.threads import ThreadPool


class _Run(NamedTuple):
    """A run is one attempt at a part of the product. Its queue knows what became of each tile."""

    problem: Problem
    queue: TileQueue


class Scheduler:
    """The scheduler plans and runs a GEMM, and replans unfinished tiles after a device fails."""

    def __init__(self, config: Config, internals: Internals) -> None:
        self._may_use_blas = config.use_blas is not False
        self.planner = planner = AdaptivePlanner(config)
        self.device_set = DeviceSet(config, internals)
        self._blas_thread = ThreadPool("caldgemm-blas", cores=planner.cores)
        self._devices_free = SignalSafeLock()  # one run at a time has the devices' buffers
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

    def compute(
        self, problem: Problem, log: CallLog, on_queued: Callable[[], None] | None = None
    ) -> None:
        """Compute the product. An error, even a signal handler's, tells what has become of C."""
        if problem.alpha == 0 or not problem.flops:
            for index in range(problem.count):
                self._scale(problem.matrices(index, 1))
            return
        runs: list[_Run] = []
        parts, is_damaged = [problem], False
        try:
            while parts:
                if not self._attempt(parts.pop(), log, runs):
                    unfinished, damaged = _left_by(runs[-1])
                    parts += unfinished
                    is_damaged |= bool(damaged)
            if is_damaged:
                raise DeviceError("; ".join(log.warnings))
        except Exception as error:
            parts, damaged = _left_after(problem, runs)
            is_untouched = not damaged and len(parts) == 1 and parts[0] is problem
            if is_untouched and problem.count > 1 and isinstance(error, TooManyTilesError):
                half = problem.count // 2
                self.compute(problem.matrices(0, half), log)
                self.compute(problem.matrices(half, problem.count - half), log)
                return
            # The caller never sees a new result, and may be waiting for its own kind of error.
            if problem.c_is_new and not isinstance(error, CaldgemmError):
                raise
            if problem.matrix_shape is not None and parts:
                if is_untouched and not problem.first and not isinstance(error, DeviceError):
                    raise
                raise _incomplete_stack(error, parts, problem.matrix_shape) from error
            if is_untouched:
                raise
            raise _incomplete(error, damaged, parts) from error

    def abort(self) -> None:
        """Have every run stop, now and from now on."""
        self._aborted = True
        for queue in list(self._running):
            queue.cancel()

    def await_writes(self) -> None:
        """After `abort`, wait until nothing writes to a caller's memory."""
        for queue in list(self._running):
            queue.stop()

    def close(self) -> None:
        self.device_set.close()
        self._blas_thread.close()

    def _scale(self, problem: Problem) -> None:
        try:
            scale(problem.c, problem.beta, self.planner.cores)
        except Exception as error:
            if problem.beta in (0, 1):
                raise
            raise _incomplete(error, [problem], []) from error

    def _attempt(self, problem: Problem, log: CallLog, runs: list[_Run]) -> bool:
        """Add one run to `runs`, and say whether every worker got through it."""
        preparation = self.preparation(log)
        with log.setting_up():
            # Holding the pins keeps another thread from unpinning in the middle of a copy.
            small, arrays = self.planner.is_small(problem.flops), (problem.a, problem.b, problem.c)
            pins = [None if small else self.device_set.pin_of(array) for array in arrays]
            kept = {} if small else self.device_set.kept_arrays(problem)
            shares = [self.device_set.kept_share(kept.get(side)) for side in "ab"]
            shape = shape_of(problem, [pin is not None for pin in pins], shares)
            preparation.kept = list(kept.values())
            plan = preparation.plan(shape, data=problem.matrices(0, 1))
        if not plan.devices:
            return self._run(problem, plan, {}, log, runs, {})
        with self._devices_free:
            with log.setting_up():
                plan, ready = preparation.allocate(plan)
            try:
                return self._run(problem, plan, ready, log, runs, kept)
            finally:
                ready.clear()  # a traceback that the caller keeps must not keep the buffers

    def _run(
        self,
        problem: Problem,
        plan: Plan,
        ready: ReadyDevices,
        log: CallLog,
        runs: list[_Run],
        kept: Mapping[str, KeptArray],
    ) -> bool:
        watch = current_watch()
        queue = TileQueue(plan, watch.progress if watch else None)
        runs.append(_Run(problem, queue))
        if watch is not None:
            watch.plans.append(plan)
        workers: list[tuple[Worker, ThreadPool | None]] = []
        for state, device, load in zip(ready, plan.devices, queue.loads, strict=False):
            copies = {side: copy for side, one in kept.items() if (copy := state.kept.get(one))}
            worker = DeviceWorker(problem, plan, device, ready[state], queue, load, watch, copies)
            workers.append((worker, state.feeder))
        if (load := queue.loads[-1]).plan.kind == "blas":
            # BLAS alone needs no thread: Ctrl-C arrives between its pieces.
            pool = self._started_blas_thread() if ready else None
            workers.append((BlasWorker(problem, plan.shape, queue, load, watch), pool))
        try:
            self._running.add(queue)
            if self._aborted:
                queue.cancel()
            run_workers(queue, workers)
        finally:
            self._running.discard(queue)

        reports = [worker.report() for worker, _ in workers]
        log.workers += reports
        log.notes += plan.notes
        log.notes += [n for one, _ in workers if isinstance(one, DeviceWorker) for n in one.notes()]
        self._take_failures(plan, ready, queue, log)
        if not queue.failures and not (watch and watch.is_warm_up):
            self.planner.learn(plan, reports)
        return not queue.failures

    def _started_blas_thread(self) -> ThreadPool | None:
        try:
            self._blas_thread.start_threads()
        except ThreadStartError:
            return None
        return self._blas_thread

    def _take_failures(
        self, plan: Plan, ready: ReadyDevices, queue: TileQueue, log: CallLog
    ) -> None:
        """Record each device's failure, and raise any that no other worker can make good."""
        failures = {load.plan.name: failure for load, failure in queue.failures}
        for state, device in zip(ready, plan.devices, strict=True):
            if (failure := failures.get(state.name)) is None:
                state.failures = 0
            elif isinstance(failure, DeviceError):
                self.preparation(log).take_failure(state, failure, device.peak_device_bytes)
                del failures[state.name]
        if failures:
            raise next(iter(failures.values()))
        if queue.cancelled:
            # SystemExit ends a daemon thread quietly.
            raise SystemExit if RUNTIME.exiting else CaldgemmError("the engine was closed mid-call")


def _left_by(run: _Run) -> tuple[list[Problem], list[Problem]]:
    """Return the parts that a run left to compute, and those that it damaged."""
    unfinished, damaged = (
        [run.problem.part_for(tile) for tile in tiles] for tiles in run.queue.incomplete()
    )
    is_whole = sum(part.c.size for part in unfinished) == run.problem.c.size
    return [run.problem] if is_whole else unfinished, damaged


def _left_after(problem: Problem, runs: Sequence[_Run]) -> tuple[list[Problem], list[Problem]]:
    """Do as `_left_by` does for a whole call, in which each run took the last part left."""
    parts, damaged = [problem], []
    for run in runs:
        parts[-1:], lost = _left_by(run)
        damaged += lost
    return parts, damaged


def _incomplete_stack(
    cause: BaseException, parts: Sequence[Problem], matrix_shape: tuple[int, int]
) -> CaldgemmError:
    """Name the first matrix that is not finished. Beta is 0, so all of it can be computed again."""
    rows, columns = matrix_shape
    index = min(part.first + part.origin[0] // rows + part.origin[1] // columns for part in parts)
    reason = cause if isinstance(cause, CaldgemmError) else repr(cause)
    message = f"in matrix {index} of the stack, from which on all need computing: {reason}"
    if isinstance(cause, PluginError):
        return PluginError(message)
    block = slice(0, rows), slice(0, columns)
    return PartialResultError(message, untouched=[block[::-1] if parts[0].swapped else block])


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
    message = "; ".join(
        [str(reason), *states, f"{'the rest' if states else 'all'} of C is finished"]
    )
    if isinstance(cause, PluginError):
        return PluginError(message)
    blocks = ([part.callers_block for part in parts] for parts in (damaged, untouched))
    return PartialResultError(message, *blocks)
