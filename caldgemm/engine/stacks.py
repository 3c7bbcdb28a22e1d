"""This module finds the float64 matrix products among numpy.matmul's many inputs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from caldgemm.arrays import Matrix, cuts
from caldgemm.execution.problem import Problem, apart_from, is_double, overlaps_itself

# Any other subclass may have its own idea of a product.
_PLAIN_TYPES = (np.ndarray, np.memmap)


def matrix_flops(a: Any, b: Any) -> int | None:
    """Return the flops of each product, for matrices or stacks whose result is float64."""
    if not (_is_stack(a) and _is_stack(b)) or a.shape[-1] != b.shape[-2]:
        return None
    if not (is_double(a) and is_double(b)) and not _promote_to_double(a.dtype, b.dtype):
        return None
    flops: int = 2 * a.shape[-2] * a.shape[-1] * b.shape[-1]
    return flops


def result_for(a: Matrix, b: Matrix, out: Any) -> Matrix | None:
    """Return the array to fill, or None if NumPy has to cast, broadcast or refuse this call."""
    try:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
    except ValueError:
        return None
    shape = (*stack, a.shape[-2], b.shape[-1])
    if out is None:
        return np.empty(shape)
    fits = _is_stack(out) and is_double(out) and out.shape == shape and out.flags.writeable
    return out if fits and not overlaps_itself(out) else None


def products(a: Matrix, b: Matrix, result: Matrix, is_new: bool) -> Iterator[Problem]:
    a, b, result = np.asarray(a), np.asarray(b), np.asarray(result)
    stack = result.shape[:-2]
    if not stack:
        yield Problem.of(1.0, a, b, 0.0, result, is_new)
        return
    a, b = _stacked(a, result), _stacked(b, result)
    for index in np.ndindex(stack):
        yield Problem.of(1.0, a[index], b[index], 0.0, result[index], is_new)


def portions(a: Matrix, b: Matrix, result: Matrix, most: int) -> Iterator[tuple[Matrix, ...]]:
    """Cut a stack of small products into parts of at most `most`, so that Ctrl-C is prompt."""
    result = np.asarray(result)
    a, b, stack = _stacked(a, result), _stacked(b, result), result.shape[:-2]
    # Cut the outermost axis whose inner axes fit whole.
    axis = next(axis for axis in range(len(stack)) if math.prod(stack[axis + 1 :]) <= most)
    for outer in np.ndindex(stack[:axis]):
        for cut in cuts(stack[axis], most // max(1, math.prod(stack[axis + 1 :]))):
            yield tuple(array[outer][cut] for array in (a, b, result))


def _stacked(operand: Matrix, result: Matrix) -> Matrix:
    # One matrix of the result may lie on another's input.
    return np.broadcast_to(apart_from(result, operand), result.shape[:-2] + operand.shape[-2:])


def _is_stack(value: Any) -> bool:
    return type(value) in _PLAIN_TYPES and value.ndim >= 2


def _promote_to_double(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    return a.kind in "biuf" and b.kind in "biuf" and np.promote_types(a, b).type is np.float64
