"""This module takes one product from its plan to its result."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

from caldgemm.config import Config
from caldgemm.engine.adaptive_planner import AdaptivePlanner, shape_of
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.device_set import DeviceSet, Internals
from caldgemm.engine.kept_blocks import KEPT_BLOCKS
from caldgemm.engine.preparation import Preparation, ReadyDevices
from caldgemm.engine.short_plans import ShortPlan, ShortPlans, layout_of
from caldgemm.engine.unfinished import (
    Run,
    incomplete_error,
    incomplete_stack_error,
    left_after,
    left_by,
)
from caldgemm.errors import (
    CaldgemmError,
    DeviceError,
    ThreadStartError,
    TooManyTilesError,
)
from caldgemm.execution.blas_worker import BlasWorker
from caldgemm.execution.device_state import DeviceState
from caldgemm.execution.device_worker import DeviceWorker
from caldgemm.execution.kept import KeptArray
from caldgemm.execution.problem import Problem
from caldgemm.execution.tile_queue import TileQueue, Worker, start_workers
from caldgemm.execution.watch import current_watch
from caldgemm.planning.facts import Shape
from caldgemm.planning.plan import Plan
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock
from caldgemm.system.threads import ThreadPool


class Scheduler:
    """The scheduler plans and runs a GEMM, and replans unfinished tiles after a device fails."""

    def __init__(self, config: Config, internals: Internals) -> None:
        self._may_use_blas = config.use_blas is not False
        self._may_overlap = config.overlap is not False and not config.preallocate
        self.planner = planner = AdaptivePlanner(config)
        self.device_set = DeviceSet(config, internals)
        self._blas_thread = ThreadPool("caldgemm-blas", cores=planner.cores)
        self._devices_free = SignalSafeLock()  # one run at a time allocates and enqueues
        self._running: set[TileQueue] = set()
        self._short_plans = ShortPlans()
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
        """Compute the product. An error, even a signal handler's, tells what has become of C.

        With `on_queued`, it may overlap the last product, and calls that when the next one may too.
        """
        try:
            self._compute(problem, log, on_queued)
        finally:
            KEPT_BLOCKS.note_write(problem.c)

    def _compute(
        self, problem: Problem, log: CallLog, on_queued: Callable[[], None] | None
    ) -> None:
        if problem.alpha == 0 or not problem.flops:
            for index in range(problem.count):
                self._scale(problem.matrices(index, 1))
            return
        runs: list[Run] = []
        parts, is_damaged = [problem], False
        try:
            while parts:
                if not self._attempt(parts.pop(), log, runs, on_queued):
                    unfinished, damaged = left_by(runs[-1])
                    parts += unfinished
                    is_damaged |= bool(damaged)
            if is_damaged:
                raise DeviceError("; ".join(log.warnings))
        except Exception as error:
            parts, damaged = left_after(problem, runs)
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
                raise incomplete_stack_error(error, parts, problem.matrix_shape) from error
            if is_untouched:
                raise
            raise incomplete_error(error, damaged, parts) from error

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
            problem.scale(self.planner.cores)
        except Exception as error:
            if problem.scalars[1] in (0, 1):
                raise
            raise incomplete_error(error, [problem], []) from error

    def _attempt(
        self, problem: Problem, log: CallLog, runs: list[Run], on_queued: Callable[[], None] | None
    ) -> bool:
        """Add one run to `runs`, and say whether every worker got through it."""
        with log.setting_up():
            # Holding the pins keeps another thread from unpinning in the middle of a copy.
            small, arrays = self.planner.is_small(problem.flops), (problem.a, problem.b, problem.c)
            pins = [None if small else self.device_set.pin_of(array) for array in arrays]
            kept = {} if small else self.device_set.kept_arrays(problem)
            if problem.is_complex:
                kept.pop("b", None)  # the device needs it expanded
            for side, one in kept.items():  # all of it goes up, by its operand's route
                index = "ab".index(side)
                pins[index] = pins[index] and self.device_set.pin_of(one.rows)
        shorts, layout = self._short_plans, layout_of(problem, pins)
        is_nested = shorts.is_interrupted
        may_be_short = not (kept or on_queued or is_nested or self._aborted or current_watch())
        short = shorts.plan_for(layout) if may_be_short else None
        if short and (succeeded := self._run_short(short, problem, log, runs)) is not None:
            return succeeded

        preparation = self.preparation(log)
        preparation.kept = list(kept.values())
        preparation.may_overlap = on_queued is not None and self._may_overlap
        with log.setting_up():
            shares = [self.device_set.kept_share(kept.get(side)) for side in "ab"]
            shape = shape_of(problem, [pin is not None for pin in pins], shares)
            if is_nested:
                plan = self.planner.plan(shape, [], self.device_set.profile)
            else:
                plan = preparation.plan(shape, data=problem.matrices(0, 1))
        if may_be_short and plan.is_short:
            with self._devices_free, log.setting_up():
                plan, (*states,) = preparation.allocate(plan)
            if plan.is_short:
                shorts.last = short = ShortPlan(layout, plan, *states)
                if (succeeded := self._run_short(short, problem, log, runs)) is not None:
                    return succeeded
        return self._run(problem, plan, preparation, log, runs, kept, on_queued)

    def _run_short(
        self, short: ShortPlan, problem: Problem, log: CallLog, runs: list[Run]
    ) -> bool | None:
        """Do as `_attempt` does, or return None if the device is not ready for this plan."""
        try:
            return self._short_plans.run(short, problem, log, runs) or None
        except DeviceError as error:
            self.preparation(log).take_failure(short.state, error, short.plan.peak_device_bytes)
            return False

    def _run(
        self,
        problem: Problem,
        plan: Plan,
        preparation: Preparation,
        log: CallLog,
        runs: list[Run],
        kept: Mapping[str, KeptArray],
        on_queued: Callable[[], None] | None,
    ) -> bool:
        ready: ReadyDevices = {}
        queue, watch = None, current_watch()
        try:
            with self._devices_free if plan.devices else nullcontext():
                if plan.devices:
                    with log.setting_up():
                        plan, ready = preparation.allocate(plan)
                states, queue = list(ready), TileQueue(plan, watch.progress if watch else None)
                runs.append(Run(problem, plan, queue.incomplete))
                workers = self._start(problem, plan, ready, queue, kept)
            if ready and on_queued is not None and preparation.may_overlap:
                on_queued()
            queue.ended.wait()
        except BaseException:
            if queue is not None:
                queue.stop()  # the devices may still drain afterwards
            raise
        finally:
            self._running.discard(queue)
            ready.clear()  # a traceback that the caller keeps must not keep the buffers

        reports = [worker.report() for worker in workers]
        log.workers += reports
        log.notes += plan.notes
        log.notes += [n for one in workers if isinstance(one, DeviceWorker) for n in one.notes()]
        self._take_failures(plan, states, queue, log)
        if not queue.failures and not (watch and watch.is_warm_up):
            self.planner.learn(plan, reports)
        return not queue.failures

    def _start(
        self,
        problem: Problem,
        plan: Plan,
        ready: ReadyDevices,
        queue: TileQueue,
        kept: Mapping[str, KeptArray],
    ) -> list[Worker]:
        """Make the workers, and return them once every tile is claimed and enqueued."""
        if (watch := current_watch()) is not None:
            watch.plans.append(plan)
        workers: dict[Worker, ThreadPool | None] = {}
        for state, device, load in zip(ready, plan.devices, queue.loads, strict=False):
            copies = {side: copy for side, one in kept.items() if (copy := state.kept.get(one))}
            worker = DeviceWorker(problem, plan, device, ready[state], queue, load, watch, copies)
            workers[worker] = state.feeder
        if (load := queue.loads[-1]).plan.kind == "blas":
            # BLAS alone needs no thread: Ctrl-C arrives between its pieces.
            pool = self._started_blas_thread() if ready else None
            workers[BlasWorker(problem, plan.shape, queue, load, watch)] = pool
        self._running.add(queue)
        if self._aborted:
            queue.cancel()
        start_workers(list(workers.items()))
        return list(workers)

    def _started_blas_thread(self) -> ThreadPool | None:
        try:
            self._blas_thread.start_threads()
        except ThreadStartError:
            return None
        return self._blas_thread

    def _take_failures(
        self, plan: Plan, states: Sequence[DeviceState], queue: TileQueue, log: CallLog
    ) -> None:
        """Record each device's failure, and raise any that no other worker can make good."""
        failures = {load.plan.name: failure for load, failure in queue.failures}
        for state, device in zip(states, plan.devices, strict=True):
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
