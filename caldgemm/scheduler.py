"""One product from plan to result, whatever the devices do on the way."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from caldgemm.config import Config
from caldgemm.errors import (
    CaldgemmError,
    ConfigError,
    DeviceError,
    OutOfDeviceMemoryError,
    PartialResultError,
)
from caldgemm.execution.blas_library import BLAS_THREADS
from caldgemm.execution.blas_worker import BlasWorker
from caldgemm.execution.run import Worker, paging_in, run_workers, scale
from caldgemm.execution.threads import Pool
from caldgemm.execution.tile_queue import TileQueue
from caldgemm.execution.watch import current_watch
from caldgemm.fleet import Fleet
from caldgemm.planning.facts import DeviceFacts, Shape
from caldgemm.planning.plan import Plan
from caldgemm.problem import Problem
from caldgemm.runtime import RUNTIME
from caldgemm.strategy import Strategy, shape_of
from caldgemm.tally import Tally

if TYPE_CHECKING:
    from caldgemm.execution.station import Equipment, Station

# The stations that a plan uses, in the order of its workers, and what each has made ready.
Outfit = dict["Station", "Equipment"]


class Scheduler:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.strategy = Strategy(config)
        self.fleet = Fleet(config)
        self._blas_thread = Pool("caldgemm-blas", cores=self.strategy.cores)
        self._pagers = Pool(
            "caldgemm-page", max(1, self.strategy.threads // 3), self.strategy.cores
        )
        self._devices_free = threading.RLock()  # one run at a time has the devices' buffers
        self._running: set[TileQueue] = set()
        self._aborted = False

    def build(self, tally: Tally, measured: bool = False) -> list[DeviceFacts]:
        """Build the kernels, setting aside the devices that turn out not to work."""
        while True:
            stations, devices = self._healthy(tally), []
            for station in stations:
                with self._surviving(station, tally, self.fleet.budget_bytes(station)):
                    devices.append(self.fleet.facts(station, measured))
            if len(devices) == len(stations):
                return devices

    def plan(self, shape: Shape, tally: Tally, everywhere: bool = False) -> Plan:
        if not shape.flops or (self.strategy.is_small(shape.flops) and not everywhere):
            return self.strategy.plan(shape, [], self.fleet.profile)
        while True:
            devices = self.build(tally, self.strategy.wants_measured_rates(shape))
            try:
                return self.strategy.plan(shape, devices, self.fleet.profile, everywhere)
            except ConfigError as error:
                stations = self._healthy(tally)
                short = [one for one in stations if self.fleet.budget_bytes(one) < one.budget_bytes]
                if not short:
                    raise
                self._lose(short[0], tally, DeviceError(f"it is out of memory: {error}"))

    def reserve(self, shape: Shape, tally: Tally, everywhere: bool = False) -> None:
        with self._devices_free:
            _, outfit = self._equipped_plan(shape, tally, everywhere)
            for station in outfit:
                with self._surviving(station, tally, station.held_bytes):
                    station.call(station.warm_up)

    def preallocate(self, tally: Tally) -> None:
        if devices := self.build(tally):
            self.reserve(self.strategy.preallocated_shape(devices), tally, everywhere=True)

    def compute(self, problem: Problem, tally: Tally) -> None:
        if problem.alpha == 0 or not problem.flops:
            scale(problem.c, problem.beta, self.strategy.threads)
            return
        parts = [problem]
        damaged: list[Problem] = []
        while parts:
            try:
                unfinished, spoilt = self._attempt(parts[-1], tally)
            except DeviceError as error:
                if parts[-1] is problem:
                    raise
                raise _partial_result(str(error), damaged, parts) from error
            parts[-1:] = unfinished
            damaged += spoilt
        if damaged:
            raise _partial_result("; ".join(tally.troubles), damaged, [])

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
            self._pagers.close(timeout)
        finally:
            if had_lock:
                self._devices_free.release()

    def _attempt(self, problem: Problem, tally: Tally) -> tuple[list[Problem], list[Problem]]:
        """Run once. Returns the parts that are still to do, and those that were damaged."""
        with ExitStack() as held:
            with tally.setting_up():
                # Holding the pins keeps another thread from unpinning in the middle of a copy.
                small = self.strategy.is_small(problem.flops)
                arrays = problem.a, problem.b, problem.c
                pins = [None if small else self.fleet.pin_of(array) for array in arrays]
                shape = shape_of(problem, [pin is not None for pin in pins])
                plan = self.plan(shape, tally)
            outfit: Outfit = {}
            if plan.devices:
                held.enter_context(self._devices_free)
                with tally.setting_up():
                    plan, outfit = self._equipped_plan(shape, tally, plan=plan)
            queue = self._run(problem, plan, outfit, tally)
            self._account_for_failures(plan, outfit, queue, tally)
        if len(queue.unfinished) == plan.tiles:
            return [problem], []
        unfinished = [problem.part(*tile.block) for tile in queue.unfinished]
        return unfinished, [problem.part(*tile.block) for tile in queue.damaged]

    def _equipped_plan(
        self, shape: Shape, tally: Tally, everywhere: bool = False, plan: Plan | None = None
    ) -> tuple[Plan, Outfit]:
        """A plan whose memory is all in hand, so that a shortage comes before any write."""
        watch = current_watch()
        timed = watch is not None and watch.timed
        while True:
            plan = plan or self.plan(shape, tally, everywhere)
            stations = (
                {station.name: station for station in self.fleet.stations()} if plan.devices else {}
            )
            outfit: Outfit = {}
            for worker in plan.workers:
                if worker.device is None or worker.name not in stations:
                    continue
                station = stations[worker.name]
                made, held_bytes = station.allocations, station.held_bytes
                with self._surviving(station, tally, worker.device.peak_device_bytes):
                    outfit[station] = station.equip(worker, worker.device, timed)
                tally.allocations += station.allocations - made
                if held_bytes and station.allocations > made and station in outfit:
                    tally.notes.append(
                        f"the pools of {station.name} grew by {station.allocations - made} "
                        f"buffers, from {held_bytes} to {station.held_bytes} bytes"
                    )
            if len(outfit) == len(plan.devices):
                return plan, outfit
            plan = None

    def _run(self, problem: Problem, plan: Plan, outfit: Outfit, tally: Tally) -> TileQueue:
        watch = current_watch()
        queue = TileQueue(plan, watch.progress if watch else None)
        if watch is not None:
            watch.plans.append(plan)
        crew = _device_crew(problem, plan, outfit, queue)
        self._running.add(queue)
        try:
            with ExitStack() as limits:
                if self._aborted:
                    queue.cancel()
                if (account := queue.accounts[-1]).plan.kind == "blas":
                    limits.enter_context(BLAS_THREADS.at(account.plan.threads))
                    blas = BlasWorker(problem, plan.shape, queue, account, watch)
                    crew.append((blas, self._blas_thread))
                if outfit and problem.c_is_new:
                    limits.enter_context(paging_in(problem.c, self._pagers))
                if outfit:
                    run_workers(queue, crew)
                else:
                    blas.run()  # on the caller's thread, where Ctrl-C arrives between pieces
        finally:
            self._running.discard(queue)
        reports = [worker.report() for worker, _ in crew]
        tally.workers += reports
        tally.notes += plan.notes
        if not queue.failures and not queue.cancelled:
            self.strategy.learn(plan, reports)
        return queue

    def _account_for_failures(
        self, plan: Plan, outfit: Outfit, queue: TileQueue, tally: Tally
    ) -> None:
        failures = {account.plan.name: failure for account, failure in queue.failures}
        for station, device in zip(outfit, plan.devices, strict=True):
            failure = failures.get(station.name)
            if failure is None:
                self.fleet.record_success(station)
            elif isinstance(failure, DeviceError):
                with self._surviving(station, tally, device.peak_device_bytes):
                    raise failures.pop(station.name)
        for failure in failures.values():
            raise failure
        if queue.cancelled:
            # SystemExit ends a daemon thread quietly.
            raise SystemExit if RUNTIME.exiting else CaldgemmError("the engine was closed mid-call")

    def _healthy(self, tally: Tally) -> list[Station]:
        if not (stations := self.fleet.stations()):
            self.strategy.note_no_devices()
        stations = [station for station in stations if station.name not in tally.lost]
        if tally.lost and not stations and self._config.use_blas is False:
            causes = "; ".join(f"{name}: {error}" for name, error in tally.lost.items())
            cause = next(iter(tally.lost.values()))
            raise DeviceError(f"no device is left and use_blas is False ({causes})") from cause
        return stations

    @contextmanager
    def _surviving(self, station: Station, tally: Tally, wanted_bytes: int) -> Iterator[None]:
        """Turn a device's failure into a smaller budget, or into its absence from this call."""
        try:
            yield
        except OutOfDeviceMemoryError as error:
            if budget := self.fleet.shrink(station, wanted_bytes):
                tally.trouble(f"{station.name} ran out of memory, so it gets {budget} bytes")
            else:
                self._lose(station, tally, error)
        except DeviceError as error:
            self._lose(station, tally, error)

    def _lose(self, station: Station, tally: Tally, error: DeviceError) -> None:
        self.fleet.record_failure(station)
        tally.lost[station.name] = error
        tally.trouble(f"{station.name} failed, and its tiles went to the other workers: {error}")


def _device_crew(
    problem: Problem, plan: Plan, outfit: Outfit, queue: TileQueue
) -> list[tuple[Worker, Pool]]:
    if not outfit:
        return []
    from caldgemm.execution.device_worker import DeviceWorker

    watch = current_watch()
    return [
        (
            DeviceWorker(problem, plan.tiling, device, equipment, queue, account, watch),
            station.feeder,
        )
        for (station, equipment), device, account in zip(
            outfit.items(), plan.devices, queue.accounts, strict=False
        )
    ]


def _partial_result(
    cause: str, damaged: Sequence[Problem], untouched: Sequence[Problem]
) -> PartialResultError:
    def named(parts: Sequence[Problem]) -> str:
        blocks = [part.callers_block for part in parts[:8]]
        names = [f"C[{r.start}:{r.stop}, {c.start}:{c.stop}]" for r, c in blocks]
        return ", ".join(names) + (f" and {len(parts) - 8} more" if len(parts) > 8 else "")

    states = [f"{named(damaged)} cannot be recovered"] if damaged else []
    states += [f"{named(untouched)} not computed"] if untouched else []
    return PartialResultError(
        f"{cause}; {'; '.join(states)}; the rest of C is finished",
        [part.callers_block for part in damaged],
        [part.callers_block for part in untouched],
    )
