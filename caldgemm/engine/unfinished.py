"""This module finds what a call's runs have left to compute, and tells the caller of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from caldgemm.errors import (
    CaldgemmError,
    PartialResultError,
    PluginError,
)
from caldgemm.execution.problem import Problem
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Tile


class Run(NamedTuple):
    """A run is one attempt at a part of the product."""

    problem: Problem
    plan: Plan
    incomplete: Callable[[], tuple[list[Tile], list[Tile]]]  # the unfinished and damaged tiles


def left_by(run: Run) -> tuple[list[Problem], list[Problem]]:
    """Return the parts that a run left to compute, and those that it damaged."""
    unfinished, damaged = (
        [run.problem.part_for(tile) for tile in tiles] for tiles in run.incomplete()
    )
    is_whole = len(unfinished) == run.plan.tiles
    return [run.problem] if is_whole else unfinished, damaged


def left_after(problem: Problem, runs: Sequence[Run]) -> tuple[list[Problem], list[Problem]]:
    """Do as `left_by` does for a whole call, in which each run took the last part left."""
    parts, damaged = [problem], []
    for run in runs:
        parts[-1:], lost = left_by(run)
        damaged += lost
    return parts, damaged


def incomplete_stack_error(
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


def incomplete_error(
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
