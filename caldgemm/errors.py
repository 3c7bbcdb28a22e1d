"""Errors and warnings. Bad shapes raise plain ValueError, and bad dtypes TypeError."""

from collections.abc import Sequence

Block = tuple[slice, slice]


class CaldgemmError(Exception):
    """This is the base of caldgemm's own errors."""


class ConfigError(CaldgemmError, ValueError):
    """A setting is invalid, or cannot work for this problem or device."""


class TooManyTilesError(ConfigError):
    """A tiling is too fine to plan at once."""


class DeviceError(CaldgemmError):
    """A device is missing or has failed."""


class OutOfDeviceMemoryError(DeviceError):
    """The driver could not give memory that the budget allowed."""


class OutOfResourcesError(OutOfDeviceMemoryError):
    """The driver lacks memory, or else a kernel needs more registers than the device has."""


class ThreadStartError(DeviceError):
    """No thread can be started to feed a device, as in an exit handler on Python 3.12."""


class BuildError(DeviceError):
    """A kernel's program did not build. The message holds the build log."""


class PluginError(CaldgemmError):
    """A kernel plugin cannot be loaded, built or run."""


class PartialResultError(DeviceError):
    """A failure left C incomplete.

    `damaged` and `untouched` are (rows, columns) slices of C. Damaged blocks may hold neither
    their old values nor the result. Untouched ones still need computing, and hold their old values
    unless beta is 0. The rest is finished.
    """

    def __init__(
        self, message: str, damaged: Sequence[Block] = (), untouched: Sequence[Block] = ()
    ) -> None:
        super().__init__(message)
        self.damaged = tuple(damaged)
        self.untouched = tuple(untouched)


class CaldgemmWarning(RuntimeWarning):
    """The result is right, but it was not computed in the way that was asked for."""
