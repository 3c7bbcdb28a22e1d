"""Panels and tiles in host memory, as the rows in which they are stored.

The planner groups the matrices of a stack only where those rows join up.

A complex product is one real product, as in BLIS's 1m method. A and C are read with the real and
the imaginary part of each element side by side, and each element of B becomes a block:

    [ar  ai] @ [ br  bi] = [cr  ci]
               [-bi  br]

A real A needs only the block's first row. The blocks are made only as a panel is staged.
"""

from dataclasses import replace
from typing import cast

import numpy as np

from caldgemm.arrays import Matrix, Triangle, as_stored, runs_along_rows
from caldgemm.cpu.views import Destination, Interleaved, Sink, Source, real_view
from caldgemm.execution.problem import Problem
from caldgemm.interfaces.kernel import Side
from caldgemm.planning.plan import Plan
from caldgemm.planning.tiling import Tile


def panel_window(
    problem: Problem, plan: Plan, side: Side, tile: Tile, slice_index: int
) -> tuple[Source, bool]:
    """Return a panel's rows, and whether they run along k."""
    whole, storage = (problem.a, plan.shape.a) if side == "a" else (problem.b, plan.shape.b)
    _, count = plan.tiling.panel_of(side, tile)
    if count > 1:
        stored = cast(
            Matrix, as_stored(whole[tile.matrix : tile.matrix + count], storage.row_major)
        )
        along_k = storage.row_major == (side == "a")
        if not problem.is_complex:
            return stored, along_k
        real = _real_form(problem, side, stored if storage.row_major else stored.T)
        return real if storage.row_major else real.T, along_k
    whole = whole[tile.matrix] if whole.ndim > 2 else whole
    along_k = runs_along_rows(whole if side == "a" else whole.T)
    real = _real_form(problem, side, whole) if problem.is_complex else whole
    real, cut = (real, tile.block[0]) if side == "a" else (real.T, tile.block[1])
    first = slice_index * plan.tiling.k_tile
    panel = real[cut, first : first + plan.tiling.depth_of(slice_index)]
    return panel if along_k else panel.T, along_k


def tile_window(problem: Problem, tile: Tile) -> Sink:
    if tile.matrices == 1 and (
        problem.is_complex or problem.triangle or problem.mirror is not None
    ):
        return _destination(problem.part_for(tile))
    if problem.c.ndim == 2:
        return problem.c[tile.block]
    # A group of Gram matrices needs no mirror: a built-in kernel sums (i, j) as it does (j, i).
    part = problem.c[tile.matrix : tile.matrix + tile.matrices, tile.block[0], tile.block[1]]
    stored = cast(Matrix, as_stored(part, row_major=True))
    return _destination(replace(problem, c=stored)) if problem.is_complex else stored


def _real_form(problem: Problem, side: Side, operand: Matrix) -> Source:
    is_complex = operand.dtype.kind == "c"
    real = operand.real
    imaginary = operand.imag if is_complex else np.broadcast_to(0.0, operand.shape)
    if side == "a" and not is_complex:
        return operand
    if side == "a":
        view = real_view(operand)
        return Interleaved([[real, imaginary]], np.ones((1, 2))) if view is None else view
    # B's signs conjugate both operands, so that A is copied as it is.
    a_sign, b_sign = (-1.0 if conjugate else 1.0 for conjugate in problem.conjugates)
    signs, rows = np.array([[1.0, b_sign], [-a_sign * b_sign, a_sign]]), problem.doubles[1]
    return Interleaved([[real, imaginary], [imaginary, real]][:rows], signs[:rows])


def _destination(part: Problem) -> Sink:
    is_plain = part.triangle is None and part.mirror is None and part.factors == (1, 1)
    if is_plain and (view := real_view(part.c) if part.is_complex else part.c) is not None:
        return view
    triangle = part.triangle and Triangle(part.triangle)
    return Destination(part.c, triangle, part.mirror, part.factors)
