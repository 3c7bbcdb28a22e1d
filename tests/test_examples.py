"""The programs in examples/ run at a small size."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import scipy
from support import ROOT, require_device
from support.dropin import on_opencl

CHOLESKY = "dposv" if np.lib.NumpyVersion(scipy.__version__) < "1.17.0" else "dpotrf"


def run(*command, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, command)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path} | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("name", "routines"),
    [
        ("covariance", {"dsyrk"}),
        ("ridge_regression", {"dsyrk", CHOLESKY}),
        ("linear_system", {"dgesv"}),
    ],
)
def test_an_unchanged_script_gives_the_same_results_on_a_device(name, routines):
    """The benchmark compares the results, and fails unless a device took part."""
    output = run("benchmarks/whole_programs.py", "--size", 150, "--only", name, *on_opencl(32))
    assert routines <= set(re.findall(r"offloaded [1-9]\d* of \d+ (\w+) calls", output))


def test_the_gaussian_process_predicts_the_same_with_both_modules():
    output = run("examples/gaussian_process.py", 400, CALDGEMM_DEVICES=require_device("cpu:0"))
    ours, scipys = re.findall(r"error (\S+), expected (\S+),", output)
    assert ours == scipys
    assert float(ours[0]) < 0.1
