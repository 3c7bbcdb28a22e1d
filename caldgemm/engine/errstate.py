"""The products that NumPy must compute, so that `numpy.errstate` holds.

Devices and BLAS's threads report no floating-point exceptions. So the operands' magnitudes decide
whether one can occur, and are read only if the program has changed NumPy's default treatment.
"""

import sys

import numpy as np

from caldgemm.arrays import Matrix, runs_along_rows
from caldgemm.cpu.elementwise import for_row_chunks

# The last bit of any larger product is a normal number, so that no sum of them underflows.
_SMALLEST_SAFE_PRODUCT = sys.float_info.min / sys.float_info.epsilon**2


def may_signal(a: Matrix, b: Matrix) -> bool:
    """Say whether a @ b could cause a floating-point exception that the program asked to see."""
    modes = np.geterr()
    sees_underflow = modes["under"] != "ignore"
    if not sees_underflow and {modes["over"], modes["invalid"]} <= {"ignore", "warn"}:
        return False
    (a_least, a_most), (b_least, b_most) = _magnitudes(a), _magnitudes(b)
    terms = a.shape[-1] * (1 + np.iscomplexobj(a))
    stays_finite = a_most * b_most * terms < sys.float_info.max / 2  # not if either is NaN
    return not stays_finite or (sees_underflow and a_least * b_least < _SMALLEST_SAFE_PRODUCT)


def _magnitudes(stack: Matrix) -> tuple[float, float]:
    """Return the least magnitude that is not zero, and the greatest."""
    least, most = [np.inf], [0.0]

    def scan(matrix: Matrix) -> None:
        def scan_rows(rows: slice) -> None:
            part = matrix[rows]
            values = np.abs([part.real, part.imag] if np.iscomplexobj(part) else part, dtype=float)
            most.append(values.max(initial=0.0))
            values[values == 0] = np.inf
            least.append(values.min(initial=np.inf))

        for_row_chunks(matrix, scan_rows)

    if stack.ndim > 2 and stack.size and stack.flags.c_contiguous:
        stack = stack.reshape(-1, stack.shape[-1])
    for index in np.ndindex(stack.shape[:-2]):
        scan(stack[index] if runs_along_rows(stack[index]) else stack[index].T)
    return float(np.min(least)), float(np.max(most))
