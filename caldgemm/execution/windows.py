"""These functions find panels and tiles in host memory, as the rows in which they are stored.

The planner groups the matrices of a stack only where those rows join up.
"""

from typing import cast

from caldgemm.arrays import Matrix, as_stored, runs_along_rows
from caldgemm.execution.problem import Problem
from caldgemm.interfaces.kernel import Side
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Tile


def panel_window(
    problem: Problem, plan: Plan, side: Side, tile: Tile, slice_index: int
) -> tuple[Matrix, bool]:
    """Return a panel's rows, and whether they run along k."""
    whole, storage = (problem.a, plan.shape.a) if side == "a" else (problem.b, plan.shape.b)
    _, count = plan.tiling.panel_of(side, tile)
    if count > 1:
        window = as_stored(whole[tile.matrix : tile.matrix + count], storage.row_major)
        return cast(Matrix, window), storage.row_major == (side == "a")
    whole = whole[tile.matrix] if whole.ndim > 2 else whole
    whole, cut = (whole, tile.block[0]) if side == "a" else (whole.T, tile.block[1])
    first = slice_index * plan.tiling.k_tile
    window = whole[cut, first : first + plan.tiling.depth_of(slice_index)]
    return (window, True) if runs_along_rows(whole) else (window.T, False)


def tile_window(problem: Problem, tile: Tile) -> Matrix:
    if problem.c.ndim == 2:
        return problem.c[tile.block]
    part = problem.c[tile.matrix : tile.matrix + tile.matrices, tile.block[0], tile.block[1]]
    return cast(Matrix, as_stored(part, row_major=True))
