"""Discovery is the gate in front of the back ends: none is imported before a device is wanted."""

from caldgemm.interfaces.device import Device


def all_devices() -> list[Device]:
    """Start the drivers and list their devices. A missing pyopencl raises DeviceError."""
    from caldgemm.backends.opencl import devices

    return devices.all_devices()
