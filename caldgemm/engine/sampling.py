"""A few samples that foretell whether emulation's certificate would reject a whole product.

They only steer the plan, since rejected steps run faster in a native plan than in an emulated one.
The certificate on the device alone decides what is emulated.
"""

import numpy as np

from caldgemm.arrays import Matrix

_PLACES = (0.1, 0.3, 0.5, 0.7, 0.9)  # away from the edges, whose rows are often special
_DEPTH = 4096
# With the most moduli, a vector is rounded to integers whose 2-norm is at most this.
_INTEGER_NORM = 2.0**62
_EPSILON = 2.0**-52


def defies_emulation(a: Matrix, b: Matrix) -> bool:
    """Tell whether most of a few elements inside C fail, each over its own part of k."""
    (m, k), n = a.shape, b.shape[1]
    depth = min(k, _DEPTH)
    places = np.outer(_PLACES, (m, n, k - depth)).astype(int)
    places[:, 1] = np.roll(places[:, 1], 1)  # a Gram matrix's diagonal would always pass
    # The device waits meanwhile, so sampling stops as soon as one verdict has the majority.
    verdicts = []
    for i, j, p in places:
        verdicts.append(_passes(a[i, p : p + depth], b[p : p + depth, j]))
        if 2 * verdicts.count(verdicts[-1]) > len(places):
            break
    return not verdicts[-1]


def _passes(row: Matrix, column: Matrix) -> bool:
    """Apply the product bound of docs/accuracy.md to one element. NaN and Inf fail it."""
    if np.iscomplexobj(row) or np.iscomplexobj(column):  # its real part stands for both
        row, column = (np.concatenate([one.real, one.imag]) for one in (row, column))
    with np.errstate(all="ignore"):
        given = np.abs([row, column], dtype=np.float64)
        terms = np.count_nonzero(given, axis=1, keepdims=True)
        if not terms.all():
            return True
        given /= np.exp2(np.floor(np.log2(given.max(axis=1, keepdims=True))))
        scaled = given * np.exp2(np.floor(np.log2(_INTEGER_NORM / _norms(given, 2))))
        errors = (scaled != np.rint(scaled)).any(axis=1) * _norms(scaled, 1)[::-1, 0]
        unit = np.exp2(np.floor(np.log2(_norms(scaled, 1) / terms)) - 4)  # the mean is 16 to 32
        x, y = np.minimum(np.floor(scaled / unit), 255) * unit
        additions = terms.min() - 1
        tau = min(np.sqrt(additions), additions / 4)
        return bool(errors.sum() <= tau * _EPSILON * (x * y).sum())


def _norms(vectors: Matrix, order: int) -> Matrix:
    norms: Matrix = np.linalg.norm(vectors, order, axis=1, keepdims=True)
    return norms
