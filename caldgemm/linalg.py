"""The dense solvers of scipy.linalg, with their float64 matrix on a device.

Each takes a call only if it is valid and expected to be faster. SciPy gets every other call as it
was given, so the errors for bad arguments are SciPy's own.

They take CuPy's arrays and PyTorch's tensors too, and return the same kind in the same place.
"""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike, NDArray

from caldgemm.api import default_engine
from caldgemm.arrays import Matrix
from caldgemm.engine import Engine
from caldgemm.engine.engine import run_on_card
from caldgemm.engine.kept_blocks import KEPT_BLOCKS
from caldgemm.engine.on_card import CardCall
from caldgemm.libraries import library_of
from caldgemm.libraries.base import parts_of
from caldgemm.routines.call import Call, run
from caldgemm.routines.card_driver import CardDriver
from caldgemm.routines.drivers import Driver

__all__ = [
    "cho_factor",
    "cho_solve",
    "cholesky",
    "det",
    "inv",
    "lu_factor",
    "lu_solve",
    "slogdet",
    "solve",
    "solve_triangular",
]

T = TypeVar("T")
_Outcome = tuple[object, str | None]  # the result, and any warning


def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Solve ``a @ x = b`` for a square `a`, as `scipy.linalg.solve` does.

    Parameters
    ----------
    a : (n, n) array_like
        The matrix.
    b : (n,) or (n, k) array_like
        The right-hand sides, of any real type.
    lower : bool, default False
        Whether to read the lower triangle, and not the upper, of a matrix declared symmetric.
    overwrite_a : bool, default False
        Whether factors that do not stay on a device may replace a writable `a`, which must have
        Fortran order unless it is declared symmetric.
    overwrite_b : bool, default False
        Whether the solution may replace a writable float64 `b` in Fortran order.
    check_finite : bool, default True
        Whether to refuse Inf and NaN.
    assume_a : str, optional
        The structure of `a`, by one of SciPy's names. "pos" takes Cholesky, and "gen", "sym" and
        "her" take LU. By default a symmetric matrix takes Cholesky if it proves to be definite.
    transposed : bool, default False
        Whether to solve ``a.T @ x = b``.
    engine : Engine, optional
        The engine to use, and whose `last_report` describes the call. By default, the shared one.

    Returns
    -------
    x : ndarray
        The solution, in the shape of `b`, and in Fortran order.

    Raises
    ------
    LinAlgError
        If `a` is singular, or is declared positive definite and is not.
    ValueError
        If a shape is wrong, or `check_finite` finds Inf or NaN.
    PartialResultError
        If the call failed after it had begun to overwrite `a` or `b`.

    Warns
    -----
    LinAlgWarning
        If the reciprocal condition number is below 2**-52.

    Examples
    --------
    >>> from caldgemm import linalg
    >>> linalg.solve([[2.0, 1.0], [0.5, 4.0]], [4.0, 8.5])
    array([1., 2.])
    """
    return _call(
        Driver.solve,
        engine,
        a=a,
        b=b,
        lower=lower,
        overwrite_a=overwrite_a,
        overwrite_b=overwrite_b,
        check_finite=check_finite,
        transposed=transposed,
        **({} if assume_a is None else {"assume_a": assume_a}),  # SciPy takes None from 1.15 on
    )


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Solve ``a @ x = b`` for a triangular `a`, as `scipy.linalg.solve_triangular` does.

    Parameters
    ----------
    a : (n, n) array_like
        The matrix, of which one triangle is read.
    b : (n,) or (n, k) array_like
        The right-hand sides, of any real type.
    trans : {0, 1, 2, "N", "T", "C"}, default 0
        Anything but 0 and "N" solves ``a.T @ x = b``.
    lower : bool, default False
        Whether to read the lower triangle, and not the upper.
    unit_diagonal : bool, default False
        Whether to take the diagonal as ones, without reading it.
    overwrite_b : bool, default False
        Whether the solution may replace a writable float64 `b` of either order.
    check_finite : bool, default True
        Whether to refuse Inf and NaN.
    engine : Engine, optional
        The engine to use, and whose `last_report` describes the call. By default, the shared one.

    Returns
    -------
    x : ndarray
        The solution, in the shape and memory order of `b`.

    Raises
    ------
    LinAlgError
        If there is a zero on the diagonal.
    ValueError
        If a shape is wrong, or `check_finite` finds Inf or NaN.
    PartialResultError
        If the call failed after it had begun to overwrite `b`.

    Examples
    --------
    >>> from caldgemm import linalg
    >>> linalg.solve_triangular([[2.0, 0.0], [1.0, 4.0]], [2.0, 9.0], lower=True)
    array([1., 2.])
    """
    return _call(
        Driver.solve_triangular,
        engine,
        a=a,
        b=b,
        trans=trans,
        lower=lower,
        unit_diagonal=unit_diagonal,
        overwrite_b=overwrite_b,
        check_finite=check_finite,
    )


def lu_factor(
    a: ArrayLike,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    engine: Engine | None = None,
) -> tuple[Matrix, NDArray[np.int32]]:
    """Factor ``a = P @ L @ U`` with partial pivoting, as `scipy.linalg.lu_factor` does.

    Parameters
    ----------
    a : (m, n) array_like
        The matrix.
    overwrite_a : bool, default False
        Whether the factors may replace a writable `a` in Fortran order.
    check_finite : bool, default True
        Whether to refuse Inf and NaN.
    engine : Engine, optional
        The engine to use, and whose `last_report` describes the call. By default, the shared one.

    Returns
    -------
    lu : (m, n) ndarray
        U, and below it L without its unit diagonal, in Fortran order.
    piv : (min(m, n),) ndarray of int32
        Row i was swapped with row ``piv[i]``.

    Raises
    ------
    ValueError
        If a shape is wrong, or `check_finite` finds Inf or NaN.
    PartialResultError
        If the call failed after it had begun to overwrite `a`.

    Warns
    -----
    LinAlgWarning
        If there is a zero on U's diagonal.

    Examples
    --------
    >>> from caldgemm import linalg
    >>> lu, piv = linalg.lu_factor([[1.0, 3.0], [2.0, 4.0]])
    >>> lu.tolist(), piv.tolist()
    ([[2.0, 4.0], [0.5, 1.0]], [1, 1])
    """
    return _call(Driver.lu_factor, engine, a=a, overwrite_a=overwrite_a, check_finite=check_finite)


def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Solve ``a @ x = b`` from the LU factors of `a`, as `scipy.linalg.lu_solve` does.

    Parameters
    ----------
    lu_and_piv : tuple
        The result of `lu_factor`, or of SciPy's, for a square matrix.
    b : (n,) or (n, k) array_like
        The right-hand sides, of any real type.
    trans : {0, 1, 2}, default 0
        1 and 2 solve ``a.T @ x = b``.
    overwrite_b : bool, default False
        Whether the solution may replace a writable float64 `b` in Fortran order.
    check_finite : bool, default True
        Whether to refuse Inf and NaN in `b`.
    engine : Engine, optional
        The engine to use, and whose `last_report` describes the call. By default, the shared one.

    Returns
    -------
    x : ndarray
        The solution, in the shape of `b`, and in Fortran order.

    Raises
    ------
    ValueError
        If a shape is wrong, or `check_finite` finds Inf or NaN.
    PartialResultError
        If the call failed after it had begun to overwrite `b`.

    Examples
    --------
    >>> from caldgemm import linalg
    >>> factors = linalg.lu_factor([[1.0, 3.0], [2.0, 4.0]])
    >>> linalg.lu_solve(factors, [7.0, 10.0])
    array([1., 2.])
    """
    return _call(
        Driver.lu_solve,
        engine,
        lu_and_piv=lu_and_piv,
        b=b,
        trans=trans,
        overwrite_b=overwrite_b,
        check_finite=check_finite,
    )


def cholesky(
    a: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Return the Cholesky factor of `a`, as `scipy.linalg.cholesky` does.

    Parameters
    ----------
    a : (n, n) array_like
        A symmetric positive definite matrix, of which one triangle is read.
    lower : bool, default False
        Whether to find L with ``a = L @ L.T`` from the lower triangle, and not U with
        ``a = U.T @ U`` from the upper one.
    overwrite_a : bool, default False
        Whether the factor may replace a writable `a` of either order.
    check_finite : bool, default True
        Whether to refuse Inf and NaN.
    engine : Engine, optional
        The engine to use, and whose `last_report` describes the call. By default, the shared one.

    Returns
    -------
    c : (n, n) ndarray
        The factor, in the memory order of `a`, with zeros in its other triangle.

    Raises
    ------
    LinAlgError
        If `a` is not positive definite.
    ValueError
        If a shape is wrong, or `check_finite` finds Inf or NaN.
    PartialResultError
        If the call failed after it had begun to overwrite `a`.

    Examples
    --------
    >>> from caldgemm import linalg
    >>> linalg.cholesky([[4.0, 2.0], [2.0, 10.0]], lower=True)
    array([[2., 0.],
           [1., 3.]])
    """
    return _call(
        Driver.cholesky,
        engine,
        a=a,
        lower=lower,
        overwrite_a=overwrite_a,
        check_finite=check_finite,
    )


def cho_factor(
    a: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    engine: Engine | None = None,
) -> tuple[Matrix, bool]:
    """Factor `a` for `cho_solve`, as `scipy.linalg.cho_factor` does.

    Parameters
    ----------
    a : (n, n) array_like
        A symmetric positive definite matrix, of which one triangle is read.
    lower : bool, default False
        Whether to find L with ``a = L @ L.T`` from the lower triangle, and not U with
        ``a = U.T @ U`` from the upper one.
    overwrite_a : bool, default False
        Whether the factor may replace a writable `a`.
    check_finite : bool, default True
        Whether to refuse Inf and NaN.
    engine : Engine, optional
        The engine to use, and whose `last_report` describes the call. By default, the shared one.

    Returns
    -------
    c : (n, n) ndarray
        The factor, in Fortran order unless it replaces `a`. Its other triangle may hold anything.
    lower : bool
        The argument of that name.

    Raises
    ------
    LinAlgError
        If `a` is not positive definite.
    ValueError
        If a shape is wrong, or `check_finite` finds Inf or NaN.
    PartialResultError
        If the call failed after it had begun to overwrite `a`.

    Examples
    --------
    >>> from caldgemm import linalg
    >>> c, lower = linalg.cho_factor([[4.0, 2.0], [2.0, 10.0]])
    >>> c.diagonal()
    array([2., 3.])
    """
    return _call(
        Driver.cho_factor,
        engine,
        a=a,
        lower=lower,
        overwrite_a=overwrite_a,
        check_finite=check_finite,
    )


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """Solve ``a @ x = b`` from the Cholesky factor of `a`, as `scipy.linalg.cho_solve` does.

    Parameters
    ----------
    c_and_lower : tuple
        The result of `cho_factor`, or of SciPy's.
    b : (n,) or (n, k) array_like
        The right-hand sides, of any real type.
    overwrite_b : bool, default False
        Whether the solution may replace a writable float64 `b` in Fortran order.
    check_finite : bool, default True
        Whether to refuse Inf and NaN.
    engine : Engine, optional
        The engine to use, and whose `last_report` describes the call. By default, the shared one.

    Returns
    -------
    x : ndarray
        The solution, in the shape of `b`, and in Fortran order.

    Raises
    ------
    ValueError
        If a shape is wrong, or `check_finite` finds Inf or NaN.
    PartialResultError
        If the call failed after it had begun to overwrite `b`.

    Examples
    --------
    >>> from caldgemm import linalg
    >>> factor = linalg.cho_factor([[4.0, 2.0], [2.0, 10.0]])
    >>> linalg.cho_solve(factor, [8.0, 22.0])
    array([1., 2.])
    """
    return _call(
        Driver.cho_solve,
        engine,
        c_and_lower=c_and_lower,
        b=b,
        overwrite_b=overwrite_b,
        check_finite=check_finite,
    )


def inv(
    a: ArrayLike,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
    engine: Engine | None = None,
) -> Matrix:
    """Return the inverse of `a`, as `scipy.linalg.inv` does.

    Parameters
    ----------
    a : (n, n) array_like
        The matrix.
    overwrite_a : bool, default False
        Whether the inverse may replace a writable `a` in Fortran order.
    check_finite : bool, default True
        Whether to refuse Inf and NaN.
    assume_a : str, optional
        The structure of `a`, as for `solve`. It needs SciPy 1.17.
    lower : bool, default False
        Whether to read the lower triangle, and not the upper, of a matrix declared symmetric.
    engine : Engine, optional
        The engine to use, and whose `last_report` describes the call. By default, the shared one.

    Returns
    -------
    ainv : (n, n) ndarray
        The inverse, in C order unless it replaces `a`.

    Raises
    ------
    LinAlgError
        If `a` is singular, or is declared positive definite and is not.
    ValueError
        If a shape is wrong, or `check_finite` finds Inf or NaN.
    PartialResultError
        If the call failed after it had begun to overwrite `a`.

    Warns
    -----
    LinAlgWarning
        If the reciprocal condition number is below 2**-52.

    Examples
    --------
    >>> from caldgemm import linalg
    >>> linalg.inv([[1.0, 3.0], [2.0, 4.0]])
    array([[-2. ,  1.5],
           [ 1. , -0.5]])
    """
    structure = {} if assume_a is None else {"assume_a": assume_a, "lower": lower}
    return _call(
        Driver.inv, engine, a=a, overwrite_a=overwrite_a, check_finite=check_finite, **structure
    )


def det(
    a: ArrayLike,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    engine: Engine | None = None,
) -> np.float64:
    """Return the determinant of `a`, as `scipy.linalg.det` does.

    Parameters
    ----------
    a : (n, n) array_like
        The matrix.
    overwrite_a : bool, default False
        Whether factors that do not stay on a device may replace a writable `a` in C order.
    check_finite : bool, default True
        Whether to refuse Inf and NaN.
    engine : Engine, optional
        The engine to use, and whose `last_report` describes the call. By default, the shared one.

    Returns
    -------
    det : float
        The determinant. That of a large matrix is often out of range, and needs `slogdet`.

    Raises
    ------
    ValueError
        If a shape is wrong, or `check_finite` finds Inf or NaN.
    PartialResultError
        If the call failed after it had begun to overwrite `a`.

    Examples
    --------
    >>> from caldgemm import linalg
    >>> print(linalg.det([[2.0, 4.0], [1.0, 1.0]]))
    -2.0
    """
    return _call(Driver.det, engine, a=a, overwrite_a=overwrite_a, check_finite=check_finite)


def slogdet(a: ArrayLike, *, engine: Engine | None = None) -> tuple[np.float64, np.float64]:
    """Return the sign and logarithm of the determinant of `a`, as `numpy.linalg.slogdet` does.

    Parameters
    ----------
    a : (n, n) array_like
        The matrix.
    engine : Engine, optional
        The engine to use, and whose `last_report` describes the call. By default, the shared one.

    Returns
    -------
    sign : float
        1 or -1, or 0 for a singular matrix.
    logabsdet : float
        The natural logarithm of the determinant's magnitude, or -inf for a singular matrix.

    Raises
    ------
    LinAlgError
        If `a` is not square.

    Examples
    --------
    >>> from caldgemm import linalg
    >>> sign, logabsdet = linalg.slogdet([[0.0, 1e200], [1e200, 0.0]])
    >>> print(sign, round(logabsdet, 3))
    -1.0 921.034
    """
    return _call(Driver.slogdet, engine, a=a)


def _call(method: Callable[..., T | None], engine: Engine | None, **arguments: Any) -> T:
    """Run a driver's method, or else the library's function of the same name."""
    if not isinstance(engine, Engine | None):
        raise TypeError(f"engine must be a caldgemm.Engine, not {engine!r}")

    name, engine = method.__name__, engine or default_engine()
    library = library_of(*chain.from_iterable(map(parts_of, arguments.values())))
    if library is None:
        result, warning = _on_host(engine, method, **arguments)
    else:
        library.refuse_gradients(name, arguments)
        if library.is_host:
            result, warning = library.through_numpy(partial(_on_host, engine, method), **arguments)
        else:
            result, warning = run_on_card(engine, library, _on_card, name=name, **arguments)
    if warning:
        warnings.warn(warning, scipy.linalg.LinAlgWarning, stacklevel=3)
    return cast(T, result)


def _on_card(call: CardCall, name: str, check_finite: bool = False, **arguments: Any) -> _Outcome:
    driver = CardDriver(call, check_finite)
    return getattr(driver, name)(**arguments), driver.warning


def _on_host(engine: Engine, method: Callable[..., object], **arguments: Any) -> _Outcome:
    def routine(call: Call) -> _Outcome:
        own = dict(arguments)
        driver = Driver(call, bool(own.pop("check_finite", False)))
        if (result := method(driver, **own)) is None:
            result = call.on_host(driver.flops, partial(_in_library, method.__name__, arguments))
        return result, driver.warning

    return run(engine, routine)


def _in_library(name: str, arguments: dict[str, Any]) -> Any:
    offered = {
        flag: np.asarray(arguments[flag.removeprefix("overwrite_")])
        for flag in ("overwrite_a", "overwrite_b")
        if arguments.get(flag)
    }
    # SciPy would write to a read-only array too.
    flags = {flag: array.flags.writeable for flag, array in offered.items()}
    if isinstance(arguments.get("a"), list | tuple):  # which cho_factor refuses in SciPy 1.18
        arguments = arguments | {"a": np.asarray(arguments["a"])}
    try:
        return getattr(np.linalg if name == "slogdet" else scipy.linalg, name)(**arguments | flags)
    finally:
        for array in offered.values():
            KEPT_BLOCKS.note_write(array)
