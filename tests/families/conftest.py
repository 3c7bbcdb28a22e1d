import pytest


@pytest.fixture(params=["portable", "mma", "wgmma"])
def emulator(device, request):
    """Each variant of the emulating kernel that the device has, with a queue."""
    from ozaki_support import emulator_for

    return emulator_for(device, request.param)
