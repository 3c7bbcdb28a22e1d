"""Submitted products, which one thread runs in order."""

import contextvars
from concurrent.futures import Future
from functools import partial

from caldgemm.arrays import Matrix, may_overlap
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.scheduler import Scheduler
from caldgemm.errors import CaldgemmError, ThreadStartError, drop_locals
from caldgemm.execution.arguments import DgemmCall
from caldgemm.report import Report
from caldgemm.system.lifecycle import RUNTIME
from caldgemm.system.threads import ThreadPool


class DgemmFuture(Future[Matrix]):
    """A submitted product. `report` is set before its result is."""

    report: Report | None = None


class Submissions:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.threads = ThreadPool("caldgemm-submit", cores=scheduler.planner.cores)
        self.pending: dict[DgemmFuture, DgemmCall] = {}

    def add(self, call: DgemmCall) -> DgemmFuture:
        """Queue a product. If no thread can start, run it now."""
        future = DgemmFuture()
        fulfil = partial(contextvars.copy_context().run, self._fulfil, call, future)
        try:
            self.pending[future] = call
            self.threads.start([fulfil])
        except ThreadStartError:
            fulfil()
        except BaseException:
            future.cancel()
            raise
        return future

    def await_writes(self, array: Matrix) -> None:
        """Wait for the products that may still write to an array which is about to be kept."""
        for future, call in self.pending.copy().items():
            writes = call.overwrite_c and call.c is not None and may_overlap(call.c, array)
            if writes and not future.done():
                if self.threads.is_current:  # later products end only after this callback
                    raise CaldgemmError(
                        "a callback cannot keep an array that a later product writes"
                    )
                RUNTIME.wait_until(future.done)

    def _fulfil(self, call: DgemmCall, future: DgemmFuture) -> None:
        try:
            if future.set_running_or_notify_cancel():
                log = CallLog()
                problem, result = call.start(self._scheduler.planner.cores)
                self._scheduler.compute(problem, log)
                future.report = log.finish()
                future.set_result(result)
        except BaseException as error:
            drop_locals(error)
            if not future.done():  # or else a callback raised it
                future.set_exception(error)
        finally:
            self.pending.pop(future, None)
