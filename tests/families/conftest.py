import pytest


@pytest.fixture(params=["cpu:0 portable", "gpu:0 portable", "gpu:0 mma", "gpu:0 wgmma"])
def emulator(request):
    """Each variant of the emulating kernel, on PoCL and on a GPU where there is one."""
    from support.ozaki import emulator_for

    return emulator_for(*request.param.split())
