"""Discovery lists the devices. It imports a back end only when a device is wanted."""

from caldgemm.interfaces.device import Device


def all_devices() -> list[Device]:
    """Start the drivers and list their devices. A missing pyopencl raises DeviceError."""
    from caldgemm.backends.opencl import devices

    return devices.all_devices()
