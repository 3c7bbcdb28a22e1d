"""A public module has no stray name that a user could take for one of its functions."""

import importlib

import numpy as np
import pytest
import scipy.linalg

MODELS = np, np.linalg, scipy.linalg, scipy.linalg.blas, scipy.linalg.lapack


@pytest.mark.parametrize("name", ["", ".linalg", ".plugins", ".tuning"])
def test_a_function_of_numpy_or_scipy_that_we_lack_is_an_attribute_error(name):
    module = importlib.import_module(f"caldgemm{name}")
    strays = [
        attribute
        for attribute, ours in vars(module).items()
        if not attribute.startswith("_") and attribute not in module.__all__
        for model in MODELS
        if callable(theirs := vars(model).get(attribute)) and theirs is not ours
    ]
    assert strays == []
    assert all(callable(getattr(module, public)) for public in module.__all__)
