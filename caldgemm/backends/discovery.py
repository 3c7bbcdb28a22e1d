"""Discovery lists the devices. It imports a back end only when a device is wanted."""

from caldgemm.interfaces.device import Device


def all_devices() -> list[Device]:
    """Start the drivers and list their devices. A missing pyopencl raises DeviceError."""
    from caldgemm.backends.opencl import devices

    return devices.all_devices()


def may_have_gpu() -> bool:
    """Tell whether the drivers are worth starting for a GPU. A CPU runtime is a large library."""
    from caldgemm.backends.opencl import devices

    return devices.may_have_gpu()
