"""The public names are documented, with examples that run."""

import doctest
import inspect

import numpy as np
import pytest
from support import require_device

import caldgemm
from caldgemm import linalg, plugins, tuning

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (caldgemm, linalg, plugins, tuning)
    for name in module.__all__
}
COMPLETE = [f"{module.__name__}.{name}" for module in (caldgemm, linalg) for name in module.__all__]


def examples(name):
    found = doctest.DocTestFinder().find(PUBLIC[name], name, globs={"np": np, "caldgemm": caldgemm})
    return [test for test in found if test.examples]


@pytest.mark.parametrize("name", COMPLETE)
def test_every_name_of_the_package_has_an_example(name):
    assert name in [test.name for test in examples(name)]


@pytest.mark.parametrize("name", COMPLETE)
def test_every_parameter_is_documented(name):
    public = PUBLIC[name]
    if isinstance(public, type) and not inspect.isfunction(public.__init__):
        return  # an error that takes only its message
    headings = [line.split(" : ")[0] for line in inspect.getdoc(public).splitlines()]
    documented = {word.lstrip("*") for heading in headings for word in heading.split(", ")}
    assert set(inspect.signature(public).parameters) <= documented


@pytest.mark.parametrize(
    "test", [test for name in PUBLIC for test in examples(name)], ids=lambda test: test.name
)
def test_the_example_runs(test, tmp_path, monkeypatch):
    require_device("cpu")
    monkeypatch.chdir(tmp_path)
    assert doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test).failed == 0
