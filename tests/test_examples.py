"""The programs in examples/ run at a small size."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT
from support.dropin import on_opencl


def run(*command):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, command)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("name", "routines"),
    [
        ("covariance", {"dsyrk"}),
        ("ridge_regression", {"dsyrk", "dposv"}),
        ("linear_system", {"dgesv"}),
        ("gaussian_process", {"dpotrf", "dtrtrs"}),
    ],
)
def test_an_unchanged_script_gives_the_same_results_on_a_device(name, routines):
    """The benchmark compares the results, and fails unless a device took part."""
    output = run("benchmarks/whole_programs.py", "--size", 150, "--only", name, *on_opencl(32))
    assert routines <= set(re.findall(r"offloaded [1-9]\d* of \d+ (\w+) calls", output))


def test_the_gaussian_process_finds_the_truth():
    output = run("examples/gaussian_process.py", 400)
    assert float(re.search(r"error of the mean: (\S+)", output)[1]) < 0.1


def test_the_benchmark_of_single_calls_verifies_each():
    output = run("benchmarks/drop_in.py", "--size", 100, "--repeats", 1, *on_opencl(32))
    assert len(re.findall(r"^\| (?:numpy\.|scipy\.|the solvers').*× \|$", output, re.M)) == 8
