import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Before any driver loads: PoCL then offers three devices, with few threads each.
os.environ.setdefault("POCL_DEVICES", "pthread pthread pthread")
os.environ.setdefault("POCL_MAX_PTHREAD_COUNT", "2")
for variable in ("CALDGEMM_DEVICES", "CALDGEMM_DRIVERS"):
    os.environ.pop(variable, None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_configure(config):
    # The user's profiles must not steer the tests, nor the tests leave any behind.
    cache = os.environ["CALDGEMM_CACHE_DIR"] = tempfile.mkdtemp(prefix="caldgemm-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.fixture(scope="session", params=["cpu:0", "gpu:0"])
def device(request):
    """A filter for one PoCL device, and one for a GPU where there is one."""
    from support import require_device

    return require_device(request.param)
