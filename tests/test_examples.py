"""The programs in examples/ run at a small size."""

import re
import sys

import pytest
from support import ROOT, dropin

from benchmarks.drop_in import require_same_results
from benchmarks.harness.processes import run_python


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
    program = ROOT / "examples" / f"{name}.py", 150
    offloaded = dropin.run(dropin.on_opencl(32), sys.executable, *program)
    require_same_results(offloaded.stdout, run_python(*program).stdout)
    assert routines <= set(re.findall(r"offloaded [1-9]\d* of \d+ (\w+) calls", offloaded.stderr))


def test_the_gaussian_process_finds_the_truth():
    output = run_python(ROOT / "examples" / "gaussian_process.py", 400).stdout
    assert float(re.search(r"error of the mean: (\S+)", output)[1]) < 0.1
