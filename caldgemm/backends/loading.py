"""Conditions that must hold before any back end loads a driver."""

import os

from caldgemm.device_filter import normalise
from caldgemm.errors import DeviceError
from caldgemm.system.memory import spare_address_bytes

DRIVERS_VARIABLE = "CALDGEMM_DRIVERS"
CUDA_DRIVER = "cuda"  # its name in that variable
# A driver that runs out of address space hangs or aborts. PoCL 3.1 takes about 450 MiB.
_DRIVER_ADDRESS_BYTES = 1 << 30


def named_drivers() -> list[str]:
    """Return the entries of CALDGEMM_DRIVERS. With none, every driver loads."""
    text = os.environ.get(DRIVERS_VARIABLE, "")
    return [name.strip() for name in text.replace(";", ",").split(",") if name.strip()]


def may_load_cuda() -> bool:
    names = [normalise(name) for name in named_drivers()]
    return not names or CUDA_DRIVER in names


def require_address_space() -> None:
    if (spare_bytes := spare_address_bytes()) < _DRIVER_ADDRESS_BYTES:
        raise DeviceError(f"`ulimit -v` leaves {spare_bytes >> 20} MiB, and a driver needs 1 GiB")
