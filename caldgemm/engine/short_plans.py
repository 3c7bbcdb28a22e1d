"""An engine remembers its last short plan, since finding it would take a fifth of its run."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from caldgemm.engine.call_log import CallLog
from caldgemm.engine.unfinished import Run
from caldgemm.execution.device_state import DeviceState
from caldgemm.execution.problem import Problem
from caldgemm.planning.plan import Plan


class ShortPlan(NamedTuple):
    layout: object  # of the problems that it serves
    plan: Plan
    state: DeviceState


class ShortPlans:
    def __init__(self) -> None:
        self.last: ShortPlan | None = None
        self._callers: set[int] = set()  # the threads that are in a short run

    @property
    def is_interrupted(self) -> bool:
        """This says that a signal handler calls in the middle of a run, which has the device."""
        return threading.get_ident() in self._callers

    def plan_for(self, layout: object) -> ShortPlan | None:
        last = self.last
        return last if last and last.layout == layout else None

    def run(self, short: ShortPlan, problem: Problem, log: CallLog, runs: list[Run]) -> bool:
        """Add a run to `runs`, or return False if the device is not ready for this plan."""
        plan, state, thread = short.plan, short.state, threading.get_ident()
        try:
            self._callers.add(thread)
            with state.feeder.turn:  # so that its kernel and its buffers have one user
                if (run := state.short_run(plan)) is None:
                    return False
                unfinished = list(run.tiles)
                runs.append(Run(problem, plan, lambda: (unfinished, [])))
                log.workers.append(run.run(problem, unfinished))
        finally:
            self._callers.discard(thread)
        state.failures = 0
        log.notes += plan.notes
        return True


def layout_of(problem: Problem, pins: Sequence[object]) -> object:
    """Return a value that is equal for problems of one Shape, and quicker to find."""
    arrays = zip((problem.a, problem.b, problem.c), pins, strict=True)
    storage = [
        (one.shape, one.strides, one.dtype, one.flags.aligned, not pin) for one, pin in arrays
    ]
    return storage, problem.beta == 0, problem.triangle, problem.mirror is None
