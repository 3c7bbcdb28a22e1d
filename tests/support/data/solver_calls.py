"""Calls of NumPy's and SciPy's solvers. It stores all that a program could see of each."""

import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import scipy.linalg as sl  # noqa: F401  (the lines below use it)
from numpy import linalg as nl

N = 40

TAKEN = """
    nl.solve(a, v)
    nl.solve(a.T, b=b.T.copy().T)
    nl.solve(b=b[:, :1].astype(int), a=a[::-1, ::-1])
    nl.solve(a, b.astype("f"))
    nl.solve(mapped(a), v)
    nl.solve(with_nan, v)
    nl.solve(nearly_singular, v)
    nl.solve(np.triu(a), v)
    nl.inv(a)
    nl.inv(a.T)
    nl.cholesky(definite + np.triu(a, 1))
    nl.cholesky((definite + np.triu(a, 1)).copy("F"))
    nl.det(a)
    nl.inv(a).resize(N * N)
    nl.det(singular)
    nl.det(a * 1e100)
    nl.det(a[::-1] * 1e-100)
    nl.det(np.diag([-1e153, 1e153, *[1] * (N - 2)]))
    under(nl.det, a * 1e100, over="raise")
    under(nl.det, a * 1e-100, under="raise")
    nl.slogdet(a * 1e100)
    nl.slogdet(singular)
    sl.solve(a, v)
    sl.solve(a, b, transposed=True)
    sl.solve(a, b, overwrite_a=True, overwrite_b=True)
    sl.solve(a, v, overwrite_b=True)
    sl.solve(definite, b)
    sl.solve(a + a.T, b)
    sl.solve(definite + np.triu(a, 1), b, lower=True, assume_a="pos")
    sl.solve(a, v, assume_a="sym")
    sl.solve_triangular(a, b, lower=True)
    sl.solve_triangular(a.T, b.copy("F"), "T", check_finite=False)
    sl.lu_factor(a)
    sl.lu_factor(b, overwrite_a=True)
    sl.lu_solve(lu, b, trans=1)
    sl.lu_solve(lu_and_piv=lu, b=b)
    sl.cholesky(definite)
    sl.cholesky(definite, lower=True)
    sl.cho_factor(definite + np.tril(a, -1))
    sl.cho_factor(definite.T, True)
    sl.cho_solve((np.triu(a), False), b)
    sl.cho_solve((a, np.array(True)), b)
    sl.inv(a)
    sl.inv(definite.T)
    sl.det(a)
    sl.det(singular)
"""
LEFT = """
    nl.solve(a[:8, :8], v[:8])
    nl.solve(singular, v)
    nl.solve(a, v[1:])
    nl.solve(b, v)
    nl.solve(a, v.astype("e"))
    nl.solve(a, v * 1j)
    nl.solve(a, list(v))
    nl.solve(a, b[:, :0])
    nl.solve(a, np.matrix(b))
    nl.solve(a, b[np.newaxis])
    nl.solve(a)
    nl.solve(a, v, v)
    nl.solve(a, Duck())
    nl.inv(Duck())
    nl.inv(np.matrix(a))
    nl.inv(np.ma.array(a))
    nl.inv(a.astype("f"))
    nl.inv(a.astype(">f8"))
    nl.inv(singular)
    nl.inv(a, check_finite=False)
    nl.cholesky(-definite)
    nl.cholesky(b)
    nl.det(with_nan)
    nl.det(b)
    sl.solve(singular, v)
    sl.solve(nearly_singular, v)
    sl.solve(nearly_singular[-8:, -8:], v[:8])
    sl.solve(with_nan, v)
    sl.solve(a, b * np.nan)
    sl.solve(np.triu(a), v, assume_a=None)
    sl.solve(a, v, assume_a="nonsense")
    sl.solve(-definite, v, assume_a="pos")
    sl.solve(a.T, b.copy("F"), overwrite_a=True, overwrite_b=True)
    sl.solve_triangular(singular, b)
    sl.solve_triangular(a, v)
    sl.lu_factor(singular)
    sl.lu_factor(with_nan)
    sl.lu_factor(a.T, overwrite_a=True)
    sl.lu_solve(lu, b[1:])
    sl.cholesky(definite + np.tril(with_nan, -1))
    sl.cho_factor(-definite)
    sl.cholesky(definite.T, overwrite_a=True)
    sl.cho_factor(definite.T, overwrite_a=True)
    sl.cho_solve((), b)
    sl.inv(nearly_singular)
    sl.det(with_nan)
"""
if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
    TAKEN += "nl.cholesky(definite + np.tril(a, -1), upper=True)"


class Duck:
    def __array_function__(self, function, types, args, kwargs):
        return function is getattr(nl, function.__name__)


def mapped(array):
    with tempfile.TemporaryFile() as file:
        copy = np.memmap(file, shape=array.shape, dtype=array.dtype)
    copy[:] = array
    return copy


def under(function, a, **errstate):
    with np.errstate(**errstate):
        return function(a)


def operands():
    rng = np.random.default_rng(0)
    a, b, v = rng.random((N, N)) + 9 * np.eye(N), rng.random((N, N - 7)) * 9, rng.random(N)
    singular, with_nan, nearly_singular = a * (np.arange(N) != 5), a.copy(), a.copy()
    with_nan[7, 3], nearly_singular[:, -1] = np.nan, a[:, -1] * 2.0**-70
    definite, lu = a + a.T + N * np.eye(N), (a.copy("F"), np.full(N, N - 1, np.int32))
    return locals()


def seen(value, arrays):
    if isinstance(value, tuple):
        return type(value).__name__, [seen(one, arrays) for one in value]
    if not isinstance(value, np.ndarray):
        return type(value).__name__, value
    flags = value.flags.c_contiguous, value.flags.f_contiguous
    lies_in = [name for name, array in arrays.items() if np.shares_memory(value, array)]
    return type(value).__name__, value.dtype.str, flags, lies_in, np.array(value)


def observe(line):
    names = operands()
    arrays = {name: one for name, one in names.items() if isinstance(one, np.ndarray)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = seen(eval(compile(line, "<program>", "eval"), globals(), names), arrays)
        except Exception as error:
            result = repr(error)
    told = [(one.category.__name__, str(one.message), one.filename, one.lineno) for one in caught]
    return result, told, arrays


if __name__ == "__main__":
    lines = map(str.strip, globals()[sys.argv[1]].strip().splitlines())
    Path(sys.argv[2]).write_bytes(pickle.dumps({line: observe(line) for line in lines}))
