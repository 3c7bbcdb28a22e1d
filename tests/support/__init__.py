"""What many tests need: exact operands, devices, and fresh processes."""

import functools
import importlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import caldgemm
from caldgemm import Config, Engine

ROOT = Path(__file__).parents[2]
# For a machine that should have everything but a GPU: a test that lacks something fails.
STRICT = bool(os.environ.get("CALDGEMM_TESTS_STRICT"))
# Settings for each kind of worker.
WORKERS = {
    "blas": {"devices": "none"},
    "direct": {"devices": "cpu:0", "use_blas": False, "gpu_c": True},
    "staged": {"devices": "cpu:0", "use_blas": False, "gpu_c": False},
    "mixed": {"devices": "cpu:0,1", "gpu_ratio": 0.6},
    "gpu": {"devices": "gpu:0", "use_blas": False},
}


def integers(rows, columns, seed=0):
    """Small whole numbers, whose products are exact in any order of summation."""
    return np.random.default_rng([seed, rows, columns]).integers(-9, 10, (rows, columns)) * 1.0


def operands(m, n, k):
    return integers(m, k, 1), integers(k, n, 2), integers(m, n, 3)


def require(found, what, packages=None):
    """Skips a test that lacks something, which these Debian packages would bring."""
    if not found:
        advice = f" (apt install {packages})" if packages else ""
        (pytest.fail if STRICT else pytest.skip)(f"needs {what}{advice}")
    return found


def require_module(name):
    """Import a library that CI installs, and `make test` does not."""
    return importlib.import_module(name) if STRICT else pytest.importorskip(name)


@functools.cache
def _missing(device_filter, backend):
    try:
        Engine(Config(devices=device_filter, backend=backend)).close()
    except caldgemm.DeviceError as error:
        return str(error)
    return None


def require_device(device_filter, backend=None):
    if reason := _missing(device_filter, backend):
        if "gpu" in device_filter:
            pytest.skip(f"needs a GPU: {reason}")
        require(False, f"PoCL: {reason}", "pocl-opencl-icd")
    return device_filter


def opencl_engine(devices="cpu:0", **settings):
    """An engine that runs every tile on the devices, unless the settings say otherwise."""
    return Engine(Config(**{"devices": require_device(devices), "use_blas": False} | settings))


def cuda_engine(**settings):
    return opencl_engine(require_device("nvidia:gpu:0", "cuda"), backend="cuda", **settings)


def mixed_engine(devices="cpu:0,1", **settings):
    return opencl_engine(devices, **{"use_blas": True, "tile": 32, "dynamic": False} | settings)


def checked_run(engine, m, n, k, alpha=2.0, beta=-3.0):
    """Run one exact product in place, assert its value, and return its report."""
    a, b, c = operands(m, n, k)
    expected = alpha * a @ b + beta * c
    engine.dgemm(alpha, a, b, beta, c, overwrite_c=True)
    np.testing.assert_array_equal(c, expected)
    return engine.last_report


def eventually(is_so, seconds=60):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)


def run_python(code, *, env=None, launcher=(), timeout=120, check=True):
    """Run code in a fresh interpreter that can import the package and this module."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    child = subprocess.run(
        [*launcher, sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": path} | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or child.returncode == 0, child.stdout + child.stderr
    return child
