"""Building the plugins that the tests load."""

import functools
import itertools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np

from support import ROOT, operands, require

EXAMPLES = ROOT / "thirdparty_plugins"
FIXTURE = Path(__file__).with_name("data") / "plugin_fixture.c"
FIXTURE_SOURCE = FIXTURE.with_suffix(".cl").read_text()
_CHOICES = {
    "transpose_a": 1,
    "transpose_b": 0,
    "images": 0,
    "tiling_x": 2,
    "group_x": 4,
    "min_tile": 8,
    "min_k": 4,
    "max_height": 4096,
    "auto_height": 0,
    "source": FIXTURE_SOURCE,
    "transposition_name": "transposition",
    "refused_type": -1,
    "initialize_status": 0,
    "lacks_mod_height": 0,
    "undefined_unused": 0,
    "undefined_used": 0,
    "crashes": 0,
    "hangs": 0,
}


@functools.cache
def _can_compile():
    if not (shutil.which("cc") and shutil.which("make")):
        return False
    trial = subprocess.run(["cc", "-E", "-"], input=b"#include <CL/cl.h>", capture_output=True)
    return trial.returncode == 0


def run_build(*command):
    require(_can_compile(), "cc and the OpenCL headers", "gcc make opencl-c-headers")
    build = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert build.returncode == 0, build.stdout + build.stderr


def c_example(folder):
    run_build("make", "-C", EXAMPLES / "c_example", f"OUT={folder}")
    return folder / "example_kernel.so"


def c_plugin(folder, *flags, **choices):
    """Compile plugin_fixture.c into the folder."""
    assert choices.keys() <= _CHOICES.keys()
    folder.mkdir(exist_ok=True)
    macros = _CHOICES | choices | {"calls_file": str(folder / "calls")}
    lines = (f"#define {name.upper()} {json.dumps(value)}\n" for name, value in macros.items())
    (folder / "choices.h").write_text("".join(lines))
    library = folder / "fixture.so"
    run_build("cc", "-shared", "-fPIC", "-I", folder, "-o", library, FIXTURE, *flags)
    return library


def calls_to(library):
    """What the fixture has noted, apart from the planner's questions."""
    lines = library.with_name("calls").read_text().splitlines()
    return [line for line in lines if not line.startswith("height")]


def check_storage_orders(engine, m, n, k):
    """Exact products for each order of A and B, on junk in C where beta is 0."""
    a, b, c = operands(m, n, k)
    scalars = itertools.cycle([(2.0, -3.0), (1.0, 0.0), (-1.0, 1.0), (-2.0, 0.0)])
    for (order_a, order_b), (alpha, beta) in zip(
        itertools.product("CF", "CF"), scalars, strict=False
    ):
        result = c.copy() if beta else np.full_like(c, np.nan)
        left, right = np.asarray(a, order=order_a), np.asarray(b, order=order_b)
        engine.dgemm(alpha, left, right, beta, result, overwrite_c=True)
        np.testing.assert_array_equal(result, alpha * a @ b + beta * c)
        assert {worker.kind for worker in engine.last_report.workers} == {"opencl"}
