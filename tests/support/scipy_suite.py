"""SciPy's and NumPy's own tests of their solvers. Each run needs a process to itself."""

import os
import re
from collections import Counter
from functools import wraps

import pytest

from caldgemm import linalg
from caldgemm.dropin import python_calls
from caldgemm.dropin.stand_ins import FUNCTIONS
from support import opencl_engine
from support.solvers import device_flops

MODULES = [f"scipy.linalg.tests.test_{name}" for name in ("basic", "decomp_lu", "decomp_cholesky")]
CLASSES = {"TestSolve", "TestSolveTriangular", "TestInv", "TestDet", "TestOverwrite", "TestDTypes"}
CLASSES |= {"TestLUFactor", "TestLUSolve", "TestCholesky", "TestChoFactor"}
NUMPYS_MODULE = "numpy.linalg.tests.test_linalg"
OPTIONS = "-q", "-c", os.devnull, "-p", "no:cacheprovider", "--pyargs"


def run(device):
    """Run SciPy's on caldgemm.linalg."""
    with opencl_engine(device) as engine:
        plugin = _OnEngine(engine)
        assert pytest.main([*OPTIONS, *MODULES], plugins=[plugin]) == 0
    print(plugin.on_device)
    assert set(+plugin.on_device) == set(linalg.__all__) - {"slogdet"}


def run_unchanged():
    """Run both as they are, under `caldgemm run`, and see that every function was taken."""
    answer, taken = python_calls.answer, Counter()

    def counting(python_call, call):
        is_done = answer(python_call, call)
        taken[python_call.package, python_call.function.__name__] += is_done
        return is_done

    python_calls.answer = counting
    assert pytest.main([*OPTIONS, *MODULES, NUMPYS_MODULE], plugins=[_Unchanged()]) == 0
    print(taken)
    assert set(+taken) == {(package, name) for package in FUNCTIONS for name in FUNCTIONS[package]}


class _Unchanged:
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if _suits_the_drop_in(item)]


def _suits_the_drop_in(item):
    # NumPy's "generalized" cases are stacks, with tens of thousands of tiny calls of LAPACK.
    if not _is_about_us(item) or "generalized" in item.name:
        return False
    # That case wants the same bits from a call that overwrites, and so goes by way of LAPACK.
    parameters = _parameters(item)
    overwrites = parameters.get("overwrite") and parameters.get("fortran")
    return not (overwrites and "structure_detection" in item.name)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_about_us(item):
    is_real = not re.search("float32|complex", item.name)
    return item.cls and item.cls.__name__ in CLASSES and is_real


def _suits_linalg(item):
    if not _is_about_us(item):
        return False
    # That case demands that solve spoil a, but factors that fit a device never come back.
    parameters = _parameters(item)
    spoils_a = (
        parameters.get("overwrite_kw", {}).get("overwrite_a") and parameters.get("a_order") == "F"
    )
    return not (spoils_a and item.cls.__name__ == "TestSolve")


class _OnEngine:
    def __init__(self, engine):
        self._engine, self.on_device = engine, Counter()

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if _suits_linalg(item)]
        for names in (vars(module) for module in {item.module for item in items}):
            names.update({name: self._bound(name) for name in linalg.__all__ if name in names})

    def _bound(self, name):
        @wraps(function := getattr(linalg, name))
        def bound(*arguments, **options):
            result = function(*arguments, engine=self._engine, **options)
            self.on_device[name] += bool(device_flops(self._engine))
            return result

        return bound
