"""Errors and warnings. Bad shapes raise plain ValueError, and bad dtypes TypeError."""

from collections.abc import Sequence
from contextlib import suppress
from traceback import walk_stack, walk_tb

Block = tuple[slice, slice]


class CaldgemmError(Exception):
    """The base of caldgemm's own errors.

    Examples
    --------
    >>> engine = caldgemm.Engine()
    >>> engine.close()
    >>> engine.dgemm(1.0, [[1.0]], [[1.0]])
    Traceback (most recent call last):
    caldgemm.errors.CaldgemmError: ...closed...
    """


class ConfigError(CaldgemmError, ValueError):
    """A setting is invalid, or cannot work for this product or device. Also a `ValueError`.

    Examples
    --------
    >>> caldgemm.Config(tile=0)
    Traceback (most recent call last):
    caldgemm.errors.ConfigError: tile must be an integer of at least 1, not 0
    """


class TooManyTilesError(ConfigError):
    """A tiling is too fine to plan at once."""


class DeviceError(CaldgemmError):
    """A device is missing, or has failed with no worker left to take over.

    Unless it is a `PartialResultError`, no tile is finished, and C is unchanged if beta is not 0.

    Examples
    --------
    >>> caldgemm.Engine(caldgemm.Config(devices="gpu:99"))
    Traceback (most recent call last):
    caldgemm.errors.DeviceError: ...gpu:99...
    """


class OutOfDeviceMemoryError(DeviceError):
    """The driver could not give memory that the budget allowed."""


class OutOfResourcesError(OutOfDeviceMemoryError):
    """The driver lacks memory, or else a kernel needs more registers than the device has."""


class ThreadStartError(DeviceError):
    """No thread can be started to feed a device, as in an exit handler on Python 3.12."""


class BuildError(DeviceError):
    """A kernel's program did not build. The message holds the build log."""


class PluginError(CaldgemmError):
    """A kernel plugin cannot be loaded, built or run.

    Examples
    --------
    >>> caldgemm.Engine(caldgemm.Config(devices="cpu", plugin="./missing.py"))
    Traceback (most recent call last):
    caldgemm.errors.PluginError: ...missing.py...
    """


class PartialResultError(DeviceError):
    """A failure left C incomplete. All that lies outside the listed blocks is finished.

    Parameters
    ----------
    message : str
        The cause. For a stack, it names the matrix that the blocks belong to.
    damaged : sequence of (slice, slice)
        The rows and columns of blocks that may hold anything. Also an attribute.
    untouched : sequence of (slice, slice)
        Those of blocks that still need computing, and hold their old values unless beta is 0. Also
        an attribute.

    Examples
    --------
    >>> a, b, c = np.ones((3, 100, 100))
    >>> try:
    ...     c = caldgemm.dgemm(1.0, a, b, beta=1.0, c=c, overwrite_c=True)
    ... except caldgemm.PartialResultError as error:
    ...     if error.damaged:
    ...         raise
    ...     for rows, columns in error.untouched:
    ...         c[rows, columns] += a[rows] @ b[:, columns]
    >>> print(c.min(), c.max())
    101.0 101.0
    """

    def __init__(
        self, message: str, damaged: Sequence[Block] = (), untouched: Sequence[Block] = ()
    ) -> None:
        super().__init__(message)
        self.damaged = tuple(damaged)
        self.untouched = tuple(untouched)


class CaldgemmWarning(RuntimeWarning):
    """The result is right, but it was not computed in the way that was asked for.

    Examples
    --------
    To have a device's failure raise, although other workers could finish its tiles:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", caldgemm.CaldgemmWarning)
    ...     caldgemm.dgemm(1.0, [[2.0]], [[3.0]])
    array([[6.]])
    """


def drop_locals(error: BaseException | None) -> None:
    """Empty the finished frames that an error leads to, if they may hold a device's buffers.

    A retry needs that memory at once, and an interactive session keeps its last error for long.
    """
    while error is not None:
        passed = walk_tb(error.__traceback__)
        for frame in {caller for one, _ in passed for caller, _ in walk_stack(one)}:
            if str(frame.f_globals.get("__name__")).startswith(("caldgemm.", "pyopencl")):
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__
