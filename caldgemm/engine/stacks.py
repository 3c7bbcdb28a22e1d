"""The float64 and complex128 products among numpy.matmul's many inputs.

A stack becomes one problem with three axes. Where its axes cannot be merged without copying, each
index of the outer ones is a problem of its own, unless copying the operands takes less time.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from caldgemm.arrays import Matrix, cuts, is_transpose, joined
from caldgemm.execution.problem import Problem, apart_from, is_double, overlaps_itself

# Any other subclass may have its own idea of a product.
_PLAIN_TYPES = (np.ndarray, np.memmap)
# A problem costs about as much as copying this many elements, which matters once there are several.
_SMALL_ELEMENTS, _FEW_PROBLEMS = 1 << 16, 16
_COPIED_ELEMENTS = 1 << 22  # at a time


def matrix_flops(a: Any, b: Any) -> int | None:
    """Return the flops of each product, for matrices or stacks whose result the engine has."""
    if not (_is_stack(a) and _is_stack(b)) or a.shape[-1] != b.shape[-2]:
        return None
    flops: int = 2 * a.shape[-2] * a.shape[-1] * b.shape[-1]
    if (is_double(a) and is_double(b)) or (dtype := _result_type(a, b)) is np.float64:
        return flops
    return 4 * flops if dtype is np.complex128 else None


def result_for(a: Matrix, b: Matrix, out: Any) -> Matrix | None:
    """Return the array to fill, or None if NumPy has to cast, broadcast or refuse this call."""
    try:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
    except ValueError:
        return None
    shape, dtype = (*stack, a.shape[-2], b.shape[-1]), _result_type(a, b)
    if out is None:
        return np.empty(shape, dtype)
    fits = _is_stack(out) and out.dtype.type is dtype and out.shape == shape
    return out if fits and out.flags.writeable and not overlaps_itself(out) else None


def products(a: Matrix, b: Matrix, result: Matrix, is_new: bool) -> Iterator[Problem]:
    a, b, result = np.asarray(a), np.asarray(b), np.asarray(result)
    stack = result.shape[:-2]
    if not stack:
        yield _product(a, b, result, is_new)
        return
    if not result.size:
        return
    first = 0
    for a_part, b_part, c_part in _merged((*_stacked(a, b, result), result)):
        count, rows, columns = c_part.shape
        # The imaginary parts of (i, j) and (j, i) add up in different orders, and a group of
        # matrices has no mirror image.
        is_gram = is_transpose(a_part, b_part)
        mirrors_here = is_gram and np.iscomplexobj(c_part) and _is_many_and_small(count, a_part)
        problem = _product(*_simplest(a_part, b_part, c_part), is_new, not mirrors_here)
        each = (columns, rows) if problem.swapped else (rows, columns)
        yield replace(problem, first=first, matrix_shape=each)
        if mirrors_here:
            mirror(c_part)
        first += count


def mirror(c: Matrix) -> None:
    """Make small matrices exactly symmetric."""
    np.copyto(c, c.swapaxes(-1, -2), where=np.tri(c.shape[-1], dtype=bool).T)


def matrices_at_once(a: Matrix, b: Matrix, result: Matrix) -> int:
    """Count the matrices in each of the problems that a call becomes."""
    stack = result.shape[:-2]
    a, b = (np.broadcast_to(operand, stack + operand.shape[-2:]) for operand in (a, b))
    return math.prod(stack[_outer_axes((a, b, result)) :])


def most_matrices(a: Matrix, b: Matrix) -> int:
    """Return a quick upper bound on the matrices in a result, which is high where axes pair up."""
    left, right = a.shape[:-2], b.shape[:-2]
    return math.prod(left) if left == right else math.prod(left + right)


def portions(a: Matrix, b: Matrix, result: Matrix, most: int) -> Iterator[tuple[Matrix, ...]]:
    """Cut a stack of small products into parts of at most `most`, so that Ctrl-C is prompt."""
    result = np.asarray(result)
    return _portions((*_stacked(a, b, result), result), most)


def _product(a: Matrix, b: Matrix, c: Matrix, is_new: bool, may_mirror: bool = True) -> Problem:
    """Return c = a @ b. A matrix times its own transpose is one triangle and its mirror image."""
    if may_mirror and c.size and is_transpose(a, b):
        return Problem.of(1.0, a, b, 0.0, c, is_new, triangle="lower").mirrored()
    return Problem.of(1.0, a, b, 0.0, c, is_new)


def _merged(arrays: tuple[Matrix, ...]) -> Iterator[tuple[Matrix, ...]]:
    """Cut the stacks of A, B and C into parts with three axes. Only C's are always views."""
    result = arrays[-1]
    stack, axes = result.shape[:-2], _outer_axes(arrays)
    outer = stack[:axes]
    parts: Iterator[tuple[Matrix, ...]]
    if _is_many_and_small(math.prod(outer), *arrays[:2]):
        each = max(math.prod(array.shape[-2:]) for array in arrays)
        most = min(_COPIED_ELEMENTS // each, math.prod(stack[_outer_axes((result,)) :]))
        parts = _portions(arrays, max(1, most))
    else:
        parts = (tuple(array[index] for array in arrays) for index in np.ndindex(outer))
    for part in parts:
        count = math.prod(part[-1].shape[:-2])
        a, b, c = (array.reshape(count, *array.shape[-2:]) for array in part)
        yield a, a.swapaxes(1, 2) if is_transpose(*part[:2]) else b, c


def _is_many_and_small(problems: int, *operands: Matrix) -> bool:
    elements = max(operand.size for operand in operands)
    return problems > _FEW_PROBLEMS and elements < problems * _SMALL_ELEMENTS


def _portions(arrays: tuple[Matrix, ...], most: int) -> Iterator[tuple[Matrix, ...]]:
    stack = arrays[-1].shape[:-2]
    # Cut the outermost axis whose inner axes fit whole.
    axis = next(axis for axis in range(len(stack)) if math.prod(stack[axis + 1 :]) <= most)
    for outer in np.ndindex(stack[:axis]):
        for cut in cuts(stack[axis], most // max(1, math.prod(stack[axis + 1 :]))):
            yield tuple(array[outer][cut] for array in arrays)


def _outer_axes(arrays: tuple[Matrix, ...]) -> int:
    """Count the stack's leading axes that do not merge with the later ones in every array."""
    stack = arrays[0].shape[:-2]
    axes = [axis for axis, length in enumerate(stack) if length > 1]
    for outer, inner in reversed(list(pairwise(axes))):
        if any(one.strides[outer] != stack[inner] * one.strides[inner] for one in arrays):
            return outer + 1
    return 0


def _simplest(a: Matrix, b: Matrix, c: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """View a stack as one plain product, where a broadcast operand and the layout allow it."""
    if len(c) > 1 and is_transpose(a, b):
        return a, b, c
    if len(c) == 1 or not b.strides[0]:
        tall_a, tall_c = joined(a), joined(c)
        if tall_a is not None and tall_c is not None:
            return tall_a, b[0], tall_c
    if not a.strides[0]:
        tall_b, tall_c = joined(b.swapaxes(1, 2)), joined(c.swapaxes(1, 2))
        if tall_b is not None and tall_c is not None:
            return a[0], tall_b.T, tall_c.T
    return a, b, c


def _stacked(a: Matrix, b: Matrix, result: Matrix) -> tuple[Matrix, Matrix]:
    # One matrix of the result may lie on another's input.
    left = apart_from(result, a)
    right = left.swapaxes(-1, -2) if is_transpose(a, b) else apart_from(result, b)
    a, b = (np.broadcast_to(one, result.shape[:-2] + one.shape[-2:]) for one in (left, right))
    return a, b


def _is_stack(value: Any) -> bool:
    return type(value) in _PLAIN_TYPES and value.ndim >= 2


def _result_type(a: Matrix, b: Matrix) -> type | None:
    are_numbers = a.dtype.kind in "biufc" and b.dtype.kind in "biufc"
    return np.promote_types(a.dtype, b.dtype).type if are_numbers else None
