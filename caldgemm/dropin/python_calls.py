"""The engine's answers to the calls that `stand_ins` offers.

Only a call that succeeds in silence, into new arrays, is answered here. For any other, the
program's function starts afresh, so its errors and warnings are those of its own version. The same
function, on a miniature of the arguments, shows what form the result must have.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from caldgemm.arrays import Matrix, Triangle
from caldgemm.dropin.stand_ins import PLAIN_ARRAYS, PythonCall
from caldgemm.errors import CaldgemmError
from caldgemm.routines import passes
from caldgemm.routines.arguments import Argument
from caldgemm.routines.call import Call
from caldgemm.routines.drivers import Driver
from caldgemm.routines.factors import LU, Cholesky
from caldgemm.system.threads import run_in_parallel

_MINIATURE_ORDER = 3
_PERMISSIONS = "overwrite_a", "overwrite_b"
_LOG_OF_RANGE = 700.0  # the exponential of any less, or of its negative, is a normal number
_LOG_BEYOND_RANGE = 1500.0


class _DeclinedError(Exception):
    pass


class _NotANumberError(Exception):
    """A Cholesky factorisation met NaN, which some LAPACKs report and others pass on."""


def answer(python_call: PythonCall, call: Call) -> bool:
    """Give the call its result, or return False with its arguments as they were."""
    try:
        python_call.finish = _finish(python_call, call)
    except CaldgemmError:
        raise
    except (_DeclinedError, ValueError):  # such as LinAlgError
        return False
    return True


def _finish(python_call: PythonCall, call: Call) -> Callable[[], Any]:
    function, arguments = python_call.function, _bound(python_call)
    model, overwrites_b = _rehearsed(function, arguments.arguments)
    try:
        with np.errstate(all="ignore"):
            result = _SOLVERS[python_call.package](call, arguments, model).run(function.__name__)
    except _NotANumberError:  # on this thread, the program's own LAPACK gets the call
        result = call.on_host(len(arguments.arguments["a"]) ** 3 // 3, python_call.finish)
    if isinstance(result, _OutOfRange):
        return partial(function, result.matrix)
    if overwrites_b:
        (formed := arguments.arguments["b"][:])[:] = result
    else:
        formed = _formed_like(model, result, call)
    return lambda: formed


def _require(condition: object) -> None:
    if not condition:
        raise _DeclinedError


# --- What the program's function would do ---


def _bound(python_call: PythonCall) -> inspect.BoundArguments:
    try:
        return inspect.signature(python_call.function).bind(*python_call.args, **python_call.kwargs)
    except TypeError:
        raise _DeclinedError from None


def _rehearsed(function: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Any, bool]:
    """Return the result for miniatures of the arguments, and whether it replaces a vector b."""
    first, *_ = small = {name: _miniature(value) for name, value in arguments.items()}
    arrays = {name: (one, one.copy()) for name, one in small.items() if isinstance(one, np.ndarray)}
    try:
        model = function(small.pop(first), **small)  # which NumPy may not take by name
    except Exception:
        raise _DeclinedError from None
    changed = [name for name, (now, before) in arrays.items() if (now != before).any()]
    # A matrix that can be overwritten is not copied on its way to LAPACK, where the shim takes it.
    _require(not changed or (changed == ["b"] and model.ndim == 1 and arguments["b"].flags.carray))
    return model, bool(changed)


def _miniature(value: Any) -> Any:
    """Return a definite matrix, or ones, in an array's own type and layout."""
    if type(value) is tuple:
        return tuple(map(_miniature, value))
    if type(value) not in PLAIN_ARRAYS or not value.ndim:  # SciPy's `lower` may be such an array
        _require(isinstance(value, int | str | np.bool_ | None) or type(value) in PLAIN_ARRAYS)
        return value
    _require(value.ndim <= 2 and value.size and value.dtype.char in "dfilq")
    small = np.ones_like(value, shape=np.minimum(value.shape, _MINIATURE_ORDER))
    if small.ndim == 2:
        np.fill_diagonal(small, _MINIATURE_ORDER + 1)
    return small


def _formed_like(model: Any, result: Any, call: Call) -> Any:
    if type(model) is tuple:
        return tuple(_formed_like(*pair, call) for pair in zip(model, result, strict=True))
    if not isinstance(model, np.ndarray):
        return result
    if model.ndim == 2 and model.flags.c_contiguous != result.flags.c_contiguous:
        passes.copy(formed := np.empty_like(model, shape=result.shape), result, call.cores)
        return formed
    return np.asarray(result, model.dtype)


# --- The work ---


class _OutOfRange:
    """A determinant whose overflow or underflow NumPy must signal, in the program's errstate."""

    def __init__(self, sign: float, logarithm: float) -> None:
        edge = math.exp(np.clip(logarithm, -_LOG_BEYOND_RANGE, _LOG_BEYOND_RANGE) / 3)
        self.matrix = np.diag([sign * edge, edge, edge])  # has the same fate


class _Solvers:
    def __init__(self, call: Call, arguments: inspect.BoundArguments, model: Any) -> None:
        self._call, self._model, self._given = call, model, set(arguments.arguments)
        arguments.apply_defaults()
        self._arguments = arguments.arguments | dict.fromkeys(_PERMISSIONS, False)
        self._check_finite = bool(self._arguments.get("check_finite"))
        self._driver = Driver(call, self._check_finite)

    def run(self, name: str) -> Any:
        """Call our method of this name, or else the driver's, and let it overwrite nothing."""
        method = getattr(self, name, None) or getattr(self._driver, name)
        known = inspect.signature(method).parameters.keys()
        _require(self._given <= {*known, *_PERMISSIONS, "check_finite"})  # later versions add more
        result = method(**{key: self._arguments[key] for key in known & self._arguments.keys()})
        _require(result is not None and not self._driver.warning)
        return result

    def _cholesky(self, a: Matrix, lower: bool, model: Matrix) -> Matrix:
        _require(a.shape[0] == a.shape[1] and self._call.pays_to_solve(Cholesky(Argument("a", a))))
        factor = np.zeros(a.shape, order="C" if model.flags.c_contiguous else "F")
        source, target = (a, factor) if lower else (a.T, factor.T)
        cores, is_refused = self._call.cores, False

        def on_host() -> None:
            nonlocal is_refused  # an exception from a pool would keep the arrays in a cycle
            is_refused = self._check_finite and not passes.is_finite(a, cores)
            if model.all():  # some versions of cho_factor leave a's other triangle there
                passes.copy(target, source, cores, Triangle("upper", 1))

        # These passes take half as long as the device does, which mostly leaves the cores idle.
        cholesky = Cholesky(Argument("a", source, target))
        run_in_parallel([on_host], 1, cores, meanwhile=lambda: self._call.solve(cholesky))
        _require(not is_refused)
        if cholesky.info:
            raise _DeclinedError if passes.is_finite(a, cores) else _NotANumberError
        return factor


class _NumPy(_Solvers):
    """Unlike SciPy, it looks neither for structure nor at the condition number."""

    def solve(self, a: Matrix, b: Matrix) -> Matrix:
        _require(len(b) == len(a))
        sides = b if b.ndim == 2 else b[:, np.newaxis]
        self._divide(a, sides, (x := np.empty(b.shape)).reshape(sides.shape))
        return x

    def inv(self, a: Matrix) -> Matrix:
        self._divide(a, None, inverse := np.empty(a.shape))
        return inverse

    def cholesky(self, a: Matrix, upper: bool = False) -> Matrix:
        return self._cholesky(a, not upper, self._model)

    def slogdet(self, a: Matrix) -> tuple[np.float64, np.float64]:
        result = self._driver.slogdet(a)
        if result is None or not result[1] < math.inf:  # NumPy warns of a NaN
            raise _DeclinedError
        return result

    def det(self, a: Matrix) -> np.float64 | _OutOfRange:
        sign, logarithm = self.slogdet(a)
        if sign and abs(logarithm) > _LOG_OF_RANGE:
            return _OutOfRange(sign, logarithm)
        return np.float64(sign * np.exp(logarithm))

    def _divide(self, a: Matrix, b: Matrix | None, x: Matrix) -> None:
        lu = LU(Argument("a", a), are_wanted=False)
        _require(a.shape[0] == a.shape[1] and self._call.pays_to_solve(lu, x.shape[1]))
        self._call.solve(lu, Argument("b", b, x))
        _require(not lu.info)


class _SciPy(_Solvers):
    def cholesky(self, a: Matrix, lower: bool) -> Matrix:
        return self._cholesky(a, lower, self._model)

    def cho_factor(self, a: Matrix, lower: bool) -> tuple[Matrix, bool]:
        return self._cholesky(a, lower, self._model[0]), lower


_SOLVERS = {"numpy.linalg": _NumPy, "scipy.linalg": _SciPy}
