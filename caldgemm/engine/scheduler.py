"""The way of one product, or of a solver's job, from its plan to its result."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import zip_longest

from caldgemm.config import Config, is_repeatable
from caldgemm.engine.adaptive_planner import AdaptivePlanner, layout_of, shape_of
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.device_set import DeviceSet, Internals
from caldgemm.engine.kept_blocks import KEPT_BLOCKS
from caldgemm.engine.preparation import Preparation, ReadyDevices, retrying
from caldgemm.engine.set_up import SetUp, awaiting_set_up
from caldgemm.engine.unfinished import Run, error_for, incomplete_error, left_by
from caldgemm.errors import CaldgemmError, DeviceError, ThreadStartError, TooManyTilesError
from caldgemm.execution.blas_worker import BlasWorker
from caldgemm.execution.device_state import DeviceState
from caldgemm.execution.device_worker import DeviceWorker
from caldgemm.execution.kept import KeptArray
from caldgemm.execution.problem import Problem
from caldgemm.execution.resident_run import ResidentRun
from caldgemm.execution.short_worker import ShortWorker
from caldgemm.execution.tile_queue import TileQueue, Worker, start_workers
from caldgemm.execution.watch import current_watch
from caldgemm.planning import unused_settings
from caldgemm.planning.facts import Shape
from caldgemm.planning.on_card import CardWork
from caldgemm.planning.plan import Plan
from caldgemm.planning.resident import ResidentPlan
from caldgemm.planning.solvers import SolverPlan, System
from caldgemm.report import WorkerReport
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.locks import SignalSafeLock
from caldgemm.system.threads import ThreadPool

KeptOperands = Mapping[str, KeptArray]  # by side


class Scheduler:
    """One engine's planning and running, and its planning again for what a failed device leaves."""

    def __init__(self, config: Config, internals: Internals) -> None:
        self._config = config
        self.planner = planner = AdaptivePlanner(config)
        self.device_set = DeviceSet(config, internals)
        self.set_up = SetUp(config, internals.always_waits)
        self._blas_thread = ThreadPool("caldgemm-blas", cores=planner.cores)
        self._devices_free = SignalSafeLock()  # one run at a time allocates and enqueues
        self._running: set[TileQueue | ResidentRun] = set()
        # Finding a short plan again would take a fifth of its run.
        self._last_short: dict[object, Plan] = {}  # by the layout that it serves
        self._aborted = False

    def compute(self, problem: Problem, log: CallLog) -> None:
        """Compute the product. An error, even a signal handler's, tells what has become of C."""
        if problem.alpha == 0 or not problem.flops:
            for index in range(problem.count):
                self._scale(problem.matrices(index, 1))
        elif not self._multiply(problem, log):
            half = problem.count // 2
            self.compute(problem.matrices(0, half), log)
            self.compute(problem.matrices(half, problem.count - half), log)

    def plan(self, shape: Shape, log: CallLog) -> Plan:
        with self._preparation(log) as preparation:
            return retrying(partial(preparation.plan, shape))

    def solve(
        self, what_is_left: Callable[[], System], job: Callable[[ResidentRun], None], log: CallLog
    ) -> bool:
        """Run a solver's job on a device, again if that fails, or return False if none takes it."""
        with self._preparation(log) as preparation:
            return self._reside(
                preparation, lambda: preparation.plan_solver(what_is_left()), job, log
            )

    def work_on_card(
        self, card: int, work: CardWork, job: Callable[[ResidentRun], None], log: CallLog
    ) -> bool:
        """Do likewise for arrays that are on this card already."""
        with self._preparation(log, card) as preparation:
            return self._reside(preparation, partial(preparation.plan_on_card, work), job, log)

    def plan_solver(self, system: System, log: CallLog) -> SolverPlan | None:
        with self._preparation(log) as preparation:
            return retrying(partial(preparation.plan_solver, system))

    def plan_on_card(self, card: int, work: CardWork, log: CallLog) -> ResidentPlan | None:
        with self._preparation(log, card) as preparation:
            return retrying(partial(preparation.plan_on_card, work))

    def build(self, log: CallLog) -> None:
        """Build the kernels now, and make the buffers that `preallocate` asks for."""
        if (devices := retrying(self._preparation(log).build)) and self._config.preallocate:
            self.reserve(self.planner.preallocated_shape(devices), log, devices_only=True)

    def reserve(self, shape: Shape, log: CallLog, devices_only: bool = False) -> None:
        with awaiting_set_up():
            preparation = self._preparation(log)

        def attempt() -> None:
            plan = preparation.plan(shape, devices_only)
            for state in preparation.allocate(plan, worst_case=True):
                with preparation.guarding(state, state.held_bytes):
                    state.feeder.call(state.warm_up)

        with self._devices_free:
            retrying(attempt)

    def abort(self) -> None:
        """Have every run stop, now and from now on."""
        self._aborted = True
        for run in list(self._running):
            run.cancel()

    def await_writes(self) -> None:
        """After `abort`, wait until nothing writes to a caller's memory."""
        for run in list(self._running):
            run.stop()

    def close(self) -> None:
        self.device_set.close()
        self._blas_thread.close()

    def _preparation(self, log: CallLog, card: int | None = None) -> Preparation:
        may_use_blas = self._config.use_blas is not False
        return Preparation(self.device_set, self.planner, self.set_up, log, may_use_blas, card)

    def _scale(self, problem: Problem) -> None:
        try:
            KEPT_BLOCKS.note_write(problem.c)
            problem.scale(self.planner.cores)
        except Exception as error:
            if problem.scalars[1] in (0, 1):
                raise
            raise incomplete_error(error, [problem], []) from error

    def _multiply(self, problem: Problem, log: CallLog) -> bool:
        """Compute the product, or return False for a stack that is too long to plan at once."""
        parts, is_damaged = [problem], False
        runs: list[Run] = []
        try:
            with self._preparation(log) as preparation:
                while parts:
                    if not retrying(partial(self._attempt, parts.pop(), preparation, log, runs)):
                        unfinished, damaged = left_by(runs[-1])
                        parts += unfinished
                        is_damaged |= bool(damaged)
            if is_damaged:
                raise DeviceError("; ".join(log.warnings))
        except Exception as error:
            if isinstance(error, TooManyTilesError) and problem.count > 1:
                return False  # a stack's beta is 0, so what BLAS has begun can be done again
            if (told := error_for(error, problem, runs)) is error:
                raise
            raise told from error
        return True

    def _attempt(
        self, problem: Problem, preparation: Preparation, log: CallLog, runs: list[Run]
    ) -> bool:
        """Plan, execute and report one run, and say whether that has finished the problem."""
        with log.setting_up():
            meanwhile = preparation.plan_meanwhile(problem)
        if meanwhile is not None:
            return self._until_ready(problem, meanwhile, preparation, log, runs)
        with log.setting_up():
            # Holding the pins keeps another thread from unpinning in the middle of a copy.
            pins, kept = self._places(problem, preparation.may_keep)
            layout = None if kept else layout_of(problem, pins)
            plan = self._last_short.pop(layout, None)
            if self._devices_free.is_mine:  # a signal handler calls, in the middle of a run
                plan = self.planner.plan(shape_of(problem), [], self.device_set.profile)
            elif plan is None:
                shares = [self.device_set.kept_share(kept.get(side)) for side in "ab"]
                shape = shape_of(problem, [pin is not None for pin in pins], shares)
                plan = preparation.plan(shape, data=problem)
        states, queue, workers = self._execute(problem, plan, kept, preparation, log, runs)

        reports = [worker.report() for worker in workers]
        log.workers += reports
        log.notes += plan.notes
        log.notes += [n for one in workers if isinstance(one, DeviceWorker) for n in one.notes()]
        if self._take_failures(plan, states, queue, preparation):
            return False
        if plan.is_short:
            self._last_short = {} if kept or preparation.patience.has_put_off else {layout: plan}
        elif not ((watch := current_watch()) and watch.is_warm_up):
            self.planner.learn(plan, reports)
            if not kept:  # whose upload comes before a worker's clock starts
                self._correct_rates(plan, states, reports)
        return True

    def _until_ready(
        self, problem: Problem, plan: Plan, preparation: Preparation, log: CallLog, runs: list[Run]
    ) -> bool:
        """Multiply on BLAS until the devices are ready, and say whether that was all."""
        is_ready = self.device_set.is_ready
        _, queue, (worker,) = self._execute(problem, plan, {}, preparation, log, runs, is_ready)
        log.workers.append(worker.report())
        self._take_failures(plan, [], queue, preparation)
        return queue.is_finished

    def _correct_rates(
        self, plan: Plan, states: Sequence[DeviceState], reports: Sequence[WorkerReport]
    ) -> None:
        if is_repeatable(self._config):
            return
        for seen, state, device in zip_longest(reports, states, plan.devices):
            if seen.seconds:
                self.planner.correct(seen)
                if state and device:
                    self.device_set.correct(state, device, seen)

    def _reside(
        self,
        preparation: Preparation,
        planning: Callable[[], ResidentPlan | None],
        job: Callable[[ResidentRun], None],
        log: CallLog,
    ) -> bool:
        def attempt() -> bool:
            with log.setting_up():
                if (plan := planning()) is None:
                    return False
            with self._devices_free:
                with log.setting_up():
                    state, resources = preparation.allocate_resident(plan)
                run = ResidentRun(plan, resources, state, current_watch())
                with preparation.guarding(state, plan.peak_device_bytes):
                    self._run_resident(state, run, job)
            state.failures = 0
            log.workers.append(run.report())
            log.notes += [*unused_settings.notes_on_resident(self._config), *run.notes()]
            return True

        # A signal handler may call, in the middle of a run.
        return not self._devices_free.is_mine and retrying(attempt)

    def _run_resident(
        self, state: DeviceState, run: ResidentRun, job: Callable[[ResidentRun], None]
    ) -> None:
        try:
            self._running.add(run)
            if self._aborted:
                run.cancel()
            state.feeder.call(partial(run.run, job))
        except BaseException as error:
            was_aborted = self._aborted and isinstance(error, InterruptedError)
            run.stop()
            if was_aborted:
                raise _closed_mid_call() from None
            raise
        finally:
            self._running.discard(run)

    def _places(self, problem: Problem, may_keep: bool) -> tuple[list[object], KeptOperands]:
        """Return the pins of A, B and C, and the kept arrays that hold the operands."""
        if self.planner.is_small(problem.flops):  # no device is to be opened for it
            return [None] * 3, {}
        pins = self.device_set.pins_of(problem.a, problem.b, problem.c)
        kept = self.device_set.kept_arrays(problem) if may_keep else {}
        if problem.is_complex:
            kept.pop("b", None)  # the device needs it expanded
        for side, one in kept.items():  # all of it goes up, by its operand's route
            index = "ab".index(side)
            pins[index] = pins[index] and self.device_set.pins_of(one.rows)[0]
        return pins, kept

    def _execute(
        self,
        problem: Problem,
        plan: Plan,
        kept: KeptOperands,
        preparation: Preparation,
        log: CallLog,
        runs: list[Run],
        is_outdated: Callable[[], bool] = lambda: False,
    ) -> tuple[list[DeviceState], TileQueue, list[Worker]]:
        ready: ReadyDevices = {}
        queue, watch = None, current_watch()
        try:
            with self._devices_free if plan.devices else nullcontext():
                with log.setting_up():
                    ready = preparation.allocate(plan, list(kept.values()))
                states = list(ready)
                queue = TileQueue(plan, watch.progress if watch else None, is_outdated)
                runs.append(Run(problem, plan, queue.incomplete))
                workers = self._workers(problem, plan, ready, queue, kept)
                self._running.add(queue)
                if self._aborted:
                    queue.cancel()
                # A short worker acts in the feeder's place, so that a kernel has one user.
                with states[0].feeder.turn if plan.is_short else nullcontext():
                    start_workers(list(workers.items()))
            queue.ended.wait()
        except BaseException:
            if queue is not None:
                queue.stop()  # the devices may still drain afterwards
            raise
        finally:
            self._running.discard(queue)
            KEPT_BLOCKS.note_write(problem.c)
        return states, queue, list(workers)

    def _workers(
        self,
        problem: Problem,
        plan: Plan,
        ready: ReadyDevices,
        queue: TileQueue,
        kept: KeptOperands,
    ) -> dict[Worker, ThreadPool | None]:
        """Make the workers, each with its thread, or with None for the calling one."""
        if (watch := current_watch()) is not None:
            watch.plans.append(plan)
        if plan.is_short:
            return {ShortWorker(problem, plan, one, queue, watch): None for one in ready.values()}
        workers: dict[Worker, ThreadPool | None] = {}
        for state, device, load in zip(ready, plan.devices, queue.loads, strict=False):
            copies = {side: copy for side, one in kept.items() if (copy := state.kept.get(one))}
            worker = DeviceWorker(problem, plan, device, ready[state], queue, load, watch, copies)
            workers[worker] = state.feeder
        if not (load := queue.loads[-1]).plan.device:
            # BLAS alone needs no thread: Ctrl-C arrives between its pieces.
            pool = self._started_blas_thread() if ready else None
            workers[BlasWorker(problem, plan.shape, queue, load, watch)] = pool
        return workers

    def _started_blas_thread(self) -> ThreadPool | None:
        try:
            self._blas_thread.start_threads()
        except ThreadStartError:
            return None
        return self._blas_thread

    def _take_failures(
        self, plan: Plan, states: Sequence[DeviceState], queue: TileQueue, preparation: Preparation
    ) -> bool:
        """Record the devices' failures, and tell if there were any. Raise any other."""
        failures, has_failed = queue.failures, bool(queue.failures)
        for state, device in zip(states, plan.devices, strict=True):
            if (failure := failures.get(state.name)) is None:
                state.failures = 0
            elif isinstance(failure, DeviceError):
                preparation.take_failure(state, failure, device.peak_device_bytes)
                del failures[state.name]
        if failures:
            raise next(iter(failures.values()))
        if queue.cancelled:
            raise _closed_mid_call()
        return has_failed


def _closed_mid_call() -> BaseException:
    # SystemExit ends a daemon thread quietly.
    return SystemExit() if RUNTIME.exiting else CaldgemmError("the engine was closed mid-call")
