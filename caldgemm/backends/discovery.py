"""The list of devices. A back end is imported only when a device is wanted."""

from caldgemm.backends import cuda
from caldgemm.errors import DeviceError
from caldgemm.interfaces.context import Context
from caldgemm.interfaces.device import Device
from caldgemm.interfaces.kernel import Target
from caldgemm.report import Backend


def all_devices(backend: Backend | None = None) -> list[Device]:
    """Start the drivers and list their devices, with NVIDIA's cards on `backend` if it has them.

    A card has the same place on either back end. If no back end starts, DeviceError says why.
    """
    try:
        from caldgemm.backends.opencl import devices

        listed = devices.all_devices()
    except DeviceError:
        if backend != "opencl" and (cards := _with_cuda([])):
            return cards
        raise
    has_nvidia = any(device.platform == "nvidia" and not device.defect for device in listed)
    if backend == "opencl" or (has_nvidia and backend is None and not cuda.is_faster()):
        return listed
    return _with_cuda(listed)


def may_have_gpu() -> bool:
    """Tell whether the drivers are worth starting for a GPU. A CPU runtime is a large library."""
    if cuda.driver_version():
        return True
    from caldgemm.backends.opencl import devices

    return devices.may_have_gpu()


def size_of_card(card: int) -> tuple[tuple[int, int], int] | None:
    """Return the capability and compute units of a card that is in use, without opening it."""
    return cuda.size_of_card(card)


def _with_cuda(listed: list[Device]) -> list[Device]:
    """Put CUDA's cards in the places of OpenCL's, and those that only CUDA reaches at the end."""
    if cuda.obstacle():
        return listed
    from caldgemm.backends.cuda import devices

    cards = devices.all_devices(listed)
    usable = {(card.platform_number, card.number): card for card in cards if not card.defect}
    places = [(device.platform_number, device.number) for device in listed]
    return [
        *map(usable.get, places, listed),
        *(card for card in cards if (card.platform_number, card.number) not in places),
    ]


def context_of(target: Target) -> Context:
    """Return the back end behind a target. An outside plugin's target always is OpenCL's."""
    context: object = target.context
    if isinstance(context, Context):
        return context
    from caldgemm.backends.opencl.context import OpenCLContext

    return OpenCLContext(target)
