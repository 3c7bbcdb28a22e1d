"""The pieces in which BLAS multiplies a tile, so that Ctrl-C is prompt and copies stay small."""

from typing import NamedTuple

from caldgemm.arrays import DOUBLE_BYTES, ceil_div, round_up
from caldgemm.planning.facts import Shape

# A BLAS call cannot be interrupted. This is about a third of a second on a modern core.
PIECE_FLOPS_PER_THREAD = 10**10
# Thin products are bound by memory instead. This also keeps every size within 32 bits.
_PIECE_ELEMENTS = 1 << 28
_COPIED_EDGE = 2048
# Thinner pieces spend their time packing, so k is cut instead.
_THINNEST_EDGE = 1024


class Piece(NamedTuple):
    rows: int
    columns: int
    depth: int


def piece_for(shape: Shape, threads: int) -> Piece:
    sizes = [max(1, shape.m), max(1, shape.n), max(1, shape.k)]
    for operand, axes in ((shape.a, (0, 2)), (shape.b, (2, 1)), (shape.c, (0, 1))):
        for axis in () if operand.window else axes:
            sizes[axis] = min(sizes[axis], _COPIED_EDGE)
    while _is_long(Piece(*sizes), threads):
        longer = 0 if sizes[0] >= sizes[1] else 1
        axis = longer if sizes[longer] > _THINNEST_EDGE or sizes[2] == 1 else 2
        sizes[axis] = ceil_div(sizes[axis], 2)
    if needs_scratch(shape, Piece(*sizes)):
        sizes[:2] = (min(size, _COPIED_EDGE) for size in sizes[:2])
    if shape.is_complex:
        sizes[1:] = (round_up(size, 2) for size in sizes[1:])
    if shape.triangle:  # the diagonal runs from corner to corner of its pieces
        sizes[0] = min(sizes[0], sizes[1] * shape.m // shape.n)
        sizes[1] = sizes[0] * shape.n // shape.m
    return Piece(*sizes)


def matrices_per_piece(shape: Shape) -> int:
    """Count the matrices of a stack that go to NumPy at once. Small ones run on one thread."""
    m, n, k = max(1, shape.m), max(1, shape.n), max(1, shape.k)
    by_memory = _COPIED_EDGE**2 // max(m * k, k * n, m * n)
    return max(1, min(shape.count, by_memory, PIECE_FLOPS_PER_THREAD // (2 * m * n * k)))


def _is_long(piece: Piece, threads: int) -> bool:
    rows, columns, depth = piece
    touched = (rows + columns) * depth + rows * columns
    flops = 2 * rows * columns * depth
    return flops > PIECE_FLOPS_PER_THREAD * threads or touched > _PIECE_ELEMENTS


def needs_scratch(shape: Shape, piece: Piece) -> bool:
    """Say whether to sum in scratch.

    C takes no partial sums, and BLAS writes only windows, or the triangle of a Gram matrix.
    """
    is_masked = shape.triangle is not None and not shape.is_gram
    return piece.depth < shape.k or not shape.c.window or is_masked


def scratch_bytes(shape: Shape, threads: int) -> int:
    piece = piece_for(shape, threads)
    copies = piece.rows * (not shape.a.window) + piece.columns * (not shape.b.window)
    sums = piece.rows * piece.columns * needs_scratch(shape, piece)
    if (matrices := matrices_per_piece(shape)) > 1 and piece.depth < shape.k:
        sums *= 3  # NumPy makes and scales each slice's product before it is added
    return matrices * (copies * piece.depth + sums) * DOUBLE_BYTES
