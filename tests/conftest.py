import os
import re
import shutil
import signal
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before any driver loads: PoCL then offers three devices, with few threads each.
os.environ.setdefault("POCL_DEVICES", "pthread pthread pthread")
os.environ.setdefault("POCL_MAX_PTHREAD_COUNT", "2")
# With a thread of BLAS or PyTorch on every core in every worker, small calls take seconds.
os.environ.setdefault("OMP_NUM_THREADS", "2")
# CALDGEMM_BACKEND stays: with `cuda`, every test that takes a GPU runs on that back end.
for variable in ("CALDGEMM_DEVICES", "CALDGEMM_DRIVERS", "CALDGEMM_EMULATION"):
    os.environ.pop(variable, None)
# Where `make test` puts the OpenCL headers, if the system has none.
_include_path = [str(Path(sys.prefix, "include")), os.environ.get("CPATH")]
os.environ["CPATH"] = os.pathsep.join(filter(None, _include_path))

# A shell starts background jobs with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_configure(config):
    # The user's profiles must not steer the tests, nor the tests leave any behind.
    cache = os.environ["CALDGEMM_CACHE_DIR"] = tempfile.mkdtemp(prefix="caldgemm-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_unconfigure(config):
    """After pytest's own last line, say what was skipped and how to get it."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None or not (skipped := terminal.stats.get("skipped")):
        return
    reasons = [report.longrepr[2].removeprefix("Skipped: ") for report in skipped]
    counts = Counter(re.split(r": | \(apt ", reason)[0] for reason in reasons)
    terminal.line("Skipped: " + ", ".join(f"{why} ({n})" for why, n in counts.most_common()) + ".")
    packages = " ".join(re.findall(r"\(apt install (.*)\)", "\n".join(reasons))).split()
    remedies = [f"`apt install {' '.join(sorted(set(packages)))}`"] if packages else []
    if "needs a GPU" in counts:
        remedies.append("the GPU driver that `caldgemm devices` names")
    if remedies:
        terminal.line(f"To run more of them: {', and '.join(remedies)}.")


@pytest.fixture(autouse=True)
def awaited_set_up(request):
    """Calls wait for their devices, so that none is set up behind the back of a later test."""
    from caldgemm.engine.set_up import awaiting_set_up

    with nullcontext() if getattr(request.module, "SETS_UP_BESIDE", False) else awaiting_set_up():
        yield


@pytest.fixture(scope="session", params=["cpu:0", "gpu:0"])
def device(request):
    """A filter for one PoCL device, and one for a GPU where there is one."""
    from support import require_device

    return require_device(request.param)


@pytest.fixture(params=["blas", "direct", "staged", "mixed", "gpu"], name="settings")
def worker_settings(request):
    """Config's fields for each kind of worker."""
    from support import WORKERS, require_device

    require_device(WORKERS[request.param]["devices"])
    return WORKERS[request.param]
