"""What a call's runs have left to compute, and the error that tells the caller."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from caldgemm.errors import Block, CaldgemmError, DeviceError, PartialResultError, PluginError
from caldgemm.execution.problem import Problem
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Tile


class Run(NamedTuple):
    """One attempt at a part of the product."""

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


def error_for(cause: Exception, problem: Problem, runs: Sequence[Run]) -> Exception:
    """Return the error that tells what has become of C, which is the cause itself if nothing."""
    parts, damaged = left_after(problem, runs)
    is_untouched = not damaged and len(parts) == 1 and parts[0] is problem
    # The caller never sees a new result, and may be waiting for its own kind of error.
    if problem.c_is_new and not isinstance(cause, CaldgemmError):
        return cause
    if problem.matrix_shape is not None and parts:
        if is_untouched and not problem.first and not isinstance(cause, DeviceError):
            return cause
        return _incomplete_stack_error(cause, parts, problem.matrix_shape)
    return cause if is_untouched else incomplete_error(cause, damaged, parts)


def _incomplete_stack_error(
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
    def named(blocks: Sequence[Block]) -> str:
        names = [f"C[{r.start}:{r.stop}, {c.start}:{c.stop}]" for r, c in blocks[:8]]
        return ", ".join(names) + (f" and {len(blocks) - 8} more" if len(blocks) > 8 else "")

    lost, left = _blocks_of(damaged), _blocks_of(untouched)
    states = [f"{named(lost)} cannot be recovered"] if lost else []
    states += [f"{named(left)} not computed"] if left else []
    reason = cause if isinstance(cause, CaldgemmError) else repr(cause)
    message = "; ".join(
        [str(reason), *states, f"{'the rest' if states else 'all'} of C is finished"]
    )
    if isinstance(cause, PluginError):
        return PluginError(message)
    return PartialResultError(message, lost, left)


def _blocks_of(parts: Sequence[Problem]) -> list[Block]:
    """Return where the parts lie in the caller's C, and then where their mirror images do."""
    mirrored = [part for part in parts if part.mirror is not None and not part.triangle]
    return [part.callers_block for part in parts] + [part.callers_block[::-1] for part in mirrored]
