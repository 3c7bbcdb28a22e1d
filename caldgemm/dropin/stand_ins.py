"""Wrappers that offer the large calls of NumPy's and SciPy's solvers to the engine.

The import hook runs this file by its path, so it imports only what NumPy has imported.
"""

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

Function = Callable[..., Any]

# Each function, and the routine that it is judged and counted as. python_calls.py runs the calls.
FUNCTIONS = {
    "numpy.linalg": {
        "solve": "dgesv",
        "inv": "dgesv",
        "cholesky": "dpotrf",
        "det": "dgetrf",
        "slogdet": "dgetrf",
    },
    "scipy.linalg": {
        "solve": "dgesv",
        "solve_triangular": "dtrtrs",
        "lu_factor": "dgetrf",
        "lu_solve": "dgetrs",
        "cholesky": "dpotrf",
        "cho_factor": "dpotrf",
        "cho_solve": "dpotrs",
        "inv": "dgetri",
        "det": "dgetrf",
    },
}
PLAIN_ARRAYS = np.ndarray, np.memmap
# `warnings` skips the frames of a file with such a name, so a warning still names the caller.
_UNSEEN_FILE = "<caldgemm's stand-in, which is skipped like importlib._bootstrap>"


class PythonCall:
    """A call of the program's. The engine replaces `finish`, which gives the result."""

    def __init__(
        self, package: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.package, self.function, self.args, self.kwargs = package, function, args, kwargs
        self.finish: Callable[[], Any] = functools.partial(function, *args, **kwargs)


def adapt(package: ModuleType) -> None:
    """Replace each function wherever the package has it, which includes where pickle looks."""
    inside = f"{package.__name__}."
    modules = [
        package,
        *(one for name, one in sys.modules.copy().items() if name.startswith(inside)),
    ]
    for name, routine in FUNCTIONS[package.__name__].items():
        function = getattr(package, name)
        replacement = _replacement(package.__name__, function, routine)
        for names in map(vars, modules):
            if names.get(name) is function:
                names[name] = replacement


def _replacement(package: str, function: Any, routine: str) -> Function:
    if not hasattr(function, "_implementation"):
        return _stand_in(package, function, routine)
    # Other arrays' __array_function__ must get the very object that NumPy's name stands for.
    dispatcher: Function = type(function)(
        lambda *args, **kwargs: (*args, *kwargs.values()),
        _stand_in(package, function._implementation, routine),
    )
    vars(dispatcher).update(vars(function))
    overrides = sys.modules.get("numpy._core.overrides") or sys.modules["numpy.core.overrides"]
    vars(overrides).get("ARRAY_FUNCTIONS", set()).add(dispatcher)
    return dispatcher


def _stand_in(package: str, function: Function, routine: str) -> Function:
    shim = ctypes.CDLL(None)
    shim.caldgemm_least_order.restype = ctypes.c_double
    shim.caldgemm_offer.restype = ctypes.c_bool
    shim.caldgemm_offer.argtypes = ctypes.py_object, ctypes.c_char_p, *[ctypes.c_ssize_t] * 3
    least_order = max(2, shim.caldgemm_least_order())  # the libraries treat scalars apart
    first_name = getattr(function, "__wrapped__", function).__code__.co_varnames[0]
    takes_factors = routine in ("dgetrs", "dpotrs")

    @functools.wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        a: Any = args[0] if args else kwargs.get(first_name)
        a = a[0] if takes_factors and type(a) is tuple and a else a
        if type(a) not in PLAIN_ARRAYS or a.ndim != 2 or len(a) < least_order or a.dtype != "d":
            return function(*args, **kwargs)
        b: Any = args[1] if len(args) > 1 else kwargs.get("b")
        right_sides = b.shape[1] if type(b) in PLAIN_ARRAYS and b.ndim == 2 else 1
        is_dposv = routine == "dgesv" and str(kwargs.get("assume_a")).startswith("pos")
        call = PythonCall(package, function, args, kwargs)
        shim.caldgemm_offer(call, b"dposv" if is_dposv else routine.encode(), *a.shape, right_sides)
        return call.finish()

    vars(stand_in)["__signature__"] = inspect.signature(function)
    assert isinstance(stand_in, FunctionType)
    stand_in.__code__ = stand_in.__code__.replace(co_filename=_UNSEEN_FILE)
    return stand_in
