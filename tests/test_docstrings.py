"""The public names are documented, with examples that run, and no docstring is wordy."""

import ast
import doctest
import inspect
import re

import numpy as np
import pytest
from support import ROOT, require_device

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


def test_no_docstring_opens_with_this_or_these():
    paths = sorted(ROOT.glob("caldgemm/**/*.py"))
    offenders = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if re.match(r"\s*(This|These)\b", str(node.value.value))
    ]
    assert paths and offenders == []
