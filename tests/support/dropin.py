"""Running programs under `caldgemm run`."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

from support import ROOT, require, require_device

PROGRAMS = Path(__file__).with_name("data")
CALDGEMM_RUN = (sys.executable, "-m", "caldgemm", "run")
NO_CORE_FILE = "sh", "-c", 'ulimit -c 0; exec "$@"', "sh"
BLAS = "dgemm", "zgemm", "dsyrk", "dtrsm"
LAPACK = "dtrtrs", "dpotrf", "dpotrs", "dpotri", "dposv", "dgetrf", "dgetrs", "dgetri", "dgesv"
ROW = re.compile(r"^caldgemm: +([\d.]+)% +([\d.]+) s  (\d+) (\w+) calls?, (.*)", re.M)
FROM_PYTHON = "offloaded before NumPy's or SciPy's copies"
TOO_SMALL = "on the CPU: too small"
NO_GAIN = "on the CPU: no device was ready that would be faster"
LEFT_BY_DEVICES = "on the CPU: the devices failed, or came too late"


def on_opencl(min_size):
    return ["--min-size", min_size, "--no-blas", "--devices", require_device("cpu:0")]


def python_path(*folders):
    return os.pathsep.join(map(str, filter(None, [ROOT, *folders, os.environ.get("PYTHONPATH")])))


def run(options, *command, status=0, env=None, launcher=(), **arguments):
    require(shutil.which("cc"), "a C compiler")
    result = subprocess.run(
        list(map(str, [*launcher, *CALDGEMM_RUN, "--stats", *options, "--", *command])),
        env=os.environ | {"PYTHONPATH": python_path()} | (env or {}),
        capture_output=True,
        text=True,
        timeout=240,
        **arguments,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def run_script(options, code, stand_ins=True, **arguments):
    """Without `stand_ins`, the calls of NumPy's and SciPy's solvers go on to LAPACK."""
    prefix = () if stand_ins else ("env", f"PYTHONPATH={python_path()}")
    return run(options, *prefix, sys.executable, "-c", textwrap.dedent(code), **arguments)


def counts(result, routine="dgemm"):
    """The calls that each process offloaded, and all that it made."""
    lines = re.findall(rf"^caldgemm: offloaded (\d+) of (\d+) {routine} calls", result.stderr, re.M)
    return [(int(offloaded), int(calls)) for offloaded, calls in lines]


def routine_counts(result):
    """The counts of a single process, for each routine that has a line."""
    return {name: found[0] for name in BLAS + LAPACK if (found := counts(result, name))}


def outcomes(result):
    """The calls of all processes, by their routine and by what became of them."""
    totals = Counter()
    for _, _, calls, routine, outcome in ROW.findall(result.stderr):
        totals[routine, outcome] += int(calls)
    return dict(totals)


def besides_statistics(result):
    statistics = re.compile(r"caldgemm: (offloaded \d|devices did|the [\d.]+ s of| *[\d.]+% )")
    return [line for line in result.stderr.splitlines() if not statistics.match(line)]


def warnings(result):
    return re.findall(r"^caldgemm: warning: (.*)", result.stderr, re.M)


def compiled(output, source, *flags, compiler="cc"):
    require(shutil.which(compiler), compiler, "gcc" if compiler == "cc" else compiler)
    subprocess.run([compiler, "-o", output, PROGRAMS / source, *flags], check=True)
    return output


def own_blas(folder, bias=0):
    return compiled(folder / f"libblas{bias}.so", "blas.c", "-shared", "-fPIC", f"-DBIAS={bias}")


def netlib_file(name, library="blas"):
    found = next(Path("/usr/lib").glob(f"*/{library}/{name}"), None)
    return require(found, f"netlib's {library.upper()}: {name} is missing", f"lib{library}-test")


def device_percent(result, routine=None):
    """The devices' share of one routine's offloaded flops, or of all."""
    pattern = rf"{routine} calls .* (\d+)% on devices" if routine else r"devices did (\d+)% of"
    return int(re.search(pattern, result.stderr)[1])
