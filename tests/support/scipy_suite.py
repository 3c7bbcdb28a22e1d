"""SciPy's own tests of its solvers, run on caldgemm.linalg. This needs a process to itself."""

import os
import re
from collections import Counter
from functools import wraps

import pytest

from caldgemm import linalg
from support import opencl_engine
from support.solvers import device_flops

MODULES = [f"scipy.linalg.tests.test_{name}" for name in ("basic", "decomp_lu", "decomp_cholesky")]
CLASSES = {"TestSolve", "TestSolveTriangular", "TestInv", "TestDet", "TestOverwrite", "TestDTypes"}
CLASSES |= {"TestLUFactor", "TestLUSolve", "TestCholesky", "TestChoFactor"}


def run(device):
    with opencl_engine(device) as engine:
        plugin, options = _OnEngine(engine), ["-q", "-c", os.devnull, "-p", "no:cacheprovider"]
        assert pytest.main([*options, "--pyargs", *MODULES], plugins=[plugin]) == 0
    print(plugin.on_device)
    assert set(+plugin.on_device) == set(linalg.__all__) - {"slogdet"}


def _concerns_us(item):
    if not item.cls or item.cls.__name__ not in CLASSES or re.search("float32|complex", item.name):
        return False
    # That case demands that solve spoil a, but factors that fit a device never come back.
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    spoils_a = (
        parameters.get("overwrite_kw", {}).get("overwrite_a") and parameters.get("a_order") == "F"
    )
    return not (spoils_a and item.cls.__name__ == "TestSolve")


class _OnEngine:
    def __init__(self, engine):
        self._engine, self.on_device = engine, Counter()

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if _concerns_us(item)]
        for names in (vars(module) for module in {item.module for item in items}):
            names.update({name: self._bound(name) for name in linalg.__all__ if name in names})

    def _bound(self, name):
        @wraps(function := getattr(linalg, name))
        def bound(*arguments, **options):
            result = function(*arguments, engine=self._engine, **options)
            self.on_device[name] += bool(device_flops(self._engine))
            return result

        return bound
