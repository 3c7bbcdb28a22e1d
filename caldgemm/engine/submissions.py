"""Submitted products start in order and end in order, and two may be under way at once.

A product starts as soon as the devices have all of the last one's work in their queues. If either
writes memory that the other uses, it waits for the last one's end instead.
"""

import contextvars
import threading
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from caldgemm.arrays import Matrix, may_overlap
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.scheduler import Scheduler
from caldgemm.errors import CaldgemmError, ThreadStartError
from caldgemm.execution.arguments import DgemmCall
from caldgemm.report import Report
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.threads import Latch, ThreadPool


class DgemmFuture(Future[Matrix]):
    """This future stands for a submitted product. `report` is set before its result is."""

    report: Report | None = None


class _Submission(NamedTuple):
    call: DgemmCall
    future: DgemmFuture
    context: contextvars.Context
    queued: Latch  # the next product may start
    ended: Latch


class Submissions:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.threads = ThreadPool("caldgemm-submit", 2, scheduler.planner.cores)
        self.pending: dict[DgemmFuture, DgemmCall] = {}
        self._waiting: deque[_Submission] = deque()
        self._taking = threading.Lock()
        self._last: _Submission | None = None  # that has been taken, until it ends

    def add(self, call: DgemmCall) -> DgemmFuture:
        """Queue a product. If no thread can start, run it now."""
        future = DgemmFuture()
        try:
            self.pending[future] = call
            self._waiting.append(
                _Submission(call, future, contextvars.copy_context(), Latch(), Latch())
            )
            self.threads.start([self._run_waiting])
        except ThreadStartError:
            self._run_waiting()
        except BaseException:
            future.cancel()
            raise
        return future

    def await_writes(self, array: Matrix) -> None:
        """Wait for the products that may still write to an array which is about to be kept."""
        for future, call in self.pending.copy().items():
            if not future.done() and _writes(call, array):
                if self.threads.is_current:  # later products end only after this callback
                    raise CaldgemmError(
                        "a callback cannot keep an array that a later product writes"
                    )
                RUNTIME.wait_until(future.done)

    def _run_waiting(self) -> None:
        while True:
            with self._taking:
                if not self._waiting:
                    return
                last, this = self._last, self._waiting.popleft()
                self._last = this
            try:
                this.context.run(self._fulfil, this, last)
            finally:
                self.pending.pop(this.future, None)
                this.queued.set()
                this.ended.set()
                with self._taking:
                    self._last = None if self._last is this else self._last

    def _fulfil(self, this: _Submission, last: _Submission | None) -> None:
        call, future, scheduler = this.call, this.future, self._scheduler
        await_last = last.ended.wait if last else lambda: None
        if last:
            (last.ended if _conflict(last.call, call) else last.queued).wait()
        if not future.set_running_or_notify_cancel():
            await_last()
            return
        try:
            try:
                log = CallLog()
                problem, result = call.start(scheduler.planner.cores)
                scheduler.compute(problem, log, on_queued=this.queued.set)
                future.report = log.finish()
            finally:
                await_last()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


def _conflict(one: DgemmCall, other: DgemmCall) -> bool:
    """Tell whether either product may write memory that the other reads or writes."""
    return any(
        _writes(writer, array)
        for writer, user in ((one, other), (other, one))
        for array in (user.a, user.b, user.c)
        if array is not None
    )


def _writes(call: DgemmCall, array: Matrix) -> bool:
    return call.overwrite_c and call.c is not None and may_overlap(call.c, array)
