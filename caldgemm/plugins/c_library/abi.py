"""CALDGEMM's C interface for kernels, as thirdparty_plugins/caldgemm_plugin.h has it."""

import ctypes
import os
import threading
from ctypes import POINTER, c_bool, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from caldgemm.backends.opencl.programs import making_kernel
from caldgemm.errors import PluginError
from caldgemm.plugins.c_library.private_copy import PrivateCopy

_SETTING_TYPES = (c_int, c_int, c_bool, c_bool, c_bool, c_int, c_int, c_int, c_int)
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "kernelLibInitialize": (c_int, [c_void_p]),
    "kernelLibQuerySettings": (None, [POINTER(kind) for kind in _SETTING_TYPES]),
    "suggestedMaxHeight": (c_size_t, []),
    "kernelLibCreate": (c_void_p, [c_void_p, c_int, c_void_p, c_int, c_int, c_int]),
    "getAutoHeight": (c_size_t, [c_size_t, c_size_t, c_int, c_size_t]),
    "modHeight": (None, [c_size_t, c_size_t]),  # required, though it can change nothing
    "kernelLibTerminate": (None, []),
}
_DGEMM_ARGUMENTS = (None, None, None, *[np.int32] * 3, np.float64, np.float64, np.int32, np.uint64)
_TRANSPOSITION_ARGUMENTS = (None, None, np.int32, np.int32, np.int32)
_DEFAULT_DEPTH = 1024  # CALDGEMM's -w


class KernelType(IntEnum):
    GENERAL = 0
    ALPHA_ONE = 1
    TRANSPOSITION = 3
    LINPACK = 4  # alpha is -1, beta is 1, and k is as created


class RefusalError(PluginError):
    """The library returned failure, and could only print why."""


@dataclass(frozen=True)
class Settings:
    """The answers of kernelLibQuerySettings, in its order."""

    tiling_x: int
    tiling_y: int
    transpose_a: bool
    transpose_b: bool
    texture_buffers: bool
    group_size_x: int
    group_size_y: int
    min_tile_size: int
    min_k: int

    @property
    def created_depth(self) -> int:
        """The one k that kernels are created with, since a library may compile it in."""
        return max(1, _DEFAULT_DEPTH // self.min_k) * self.min_k

    def fault(self) -> str | None:
        for name, value in vars(self).items():
            if not isinstance(value, bool) and value < 1:
                return f"{name} is {value}, and must be positive"
        if self.transpose_a == self.transpose_b:
            return "exactly one of transposeA and transposeB must be true"
        spans = {"x": self.tiling_x * self.group_size_x, "y": self.tiling_y * self.group_size_y}
        for axis, span in spans.items():
            if self.min_tile_size % span:
                return (
                    f"min_tile_size is {self.min_tile_size}, and must be a multiple of "
                    f"tiling_{axis} * group_size_{axis}, which is {span}"
                )
        return None


class Library:
    """A loaded kernel library, from kernelLibInitialize to kernelLibTerminate."""

    def __init__(self, path: Path, content: bytes, context: cl.Context, lazy: bool) -> None:
        self._path, self._owner = path, os.getpid()
        self._lock = threading.Lock()  # libraries are written for one calling thread
        self._kernels: dict[tuple[cl.Device, KernelType], cl.Kernel] = {}
        # The library may keep these two pointers.
        self._context = c_void_p(context.int_ptr)
        devices = context.devices
        self._devices = (c_void_p * len(devices))(*(device.int_ptr for device in devices))
        self._copy = PrivateCopy(path, content, lazy)
        self._functions = self._copy.handle
        try:
            self._declare_functions()
            if status := self._functions.kernelLibInitialize(devices[0].platform.int_ptr):
                raise RefusalError(f"kernelLibInitialize of {path} failed with status {status}")
        except PluginError:
            self._copy.close()
            raise
        answers = [kind() for kind in _SETTING_TYPES]
        self._functions.kernelLibQuerySettings(*map(ctypes.byref, answers))
        values: list[Any] = [answer.value for answer in answers]
        self.settings = Settings(*values)
        if fault := self.settings.fault():
            self.close()
            raise PluginError(f"kernelLibQuerySettings of {path} makes no sense: {fault}")
        self.suggested_max_height: int = self._functions.suggestedMaxHeight()

    def create(self, device: cl.Device, kind: KernelType) -> None:
        """Create a kernel and keep it here, so that it can be released before the library ends."""
        context, devices = ctypes.byref(self._context), self._devices
        with self._lock:
            # betazero is 0, since slices of k add up in C.
            address = self._functions.kernelLibCreate(
                context, len(devices), devices, kind, self.settings.created_depth, 0
            )
        call = f"kernelLibCreate of {self._path}, for kernelType {kind.value},"
        if not address:
            raise RefusalError(f"{call} returned NULL")
        with making_kernel():
            kernel = cl.Kernel.from_int_ptr(address, retain=False)
        transposes = kind is KernelType.TRANSPOSITION
        types = _TRANSPOSITION_ARGUMENTS if transposes else _DGEMM_ARGUMENTS
        if (count := kernel.num_args) != len(types):
            del kernel  # the traceback would keep it beyond kernelLibTerminate
            role = "transposition kernel (plugin_transpose, -Ot)" if transposes else "DGEMM kernel"
            raise PluginError(
                f"{call} returned a kernel of {count} arguments, and a {role} takes {len(types)}"
            )
        with making_kernel():
            kernel.set_scalar_arg_dtypes(list(types))
        self._kernels[device, kind] = kernel

    def launch(
        self, kind: KernelType, queue: cl.CommandQueue, *arguments: Any, wait_for: Any
    ) -> cl.Event:
        with self._lock:
            return self._kernels[queue.device, kind](queue, *arguments, wait_for=wait_for)

    def auto_height(self, m: int, n: int, k: int, devices: int) -> int:
        with self._lock:
            return int(self._functions.getAutoHeight(m, n, devices, k))

    def close(self) -> None:
        if os.getpid() == self._owner:  # in a forked child, a call into the driver can hang
            self._kernels.clear()
            self._functions.kernelLibTerminate()
            self._copy.close()

    def _declare_functions(self) -> None:
        if missing := [name for name in _SIGNATURES if not hasattr(self._functions, name)]:
            raise PluginError(
                f"the plugin {self._path} does not export {', '.join(missing)}; all seven "
                'functions are required, and C++ must declare them extern "C"'
            )
        for name, signature in _SIGNATURES.items():
            function = getattr(self._functions, name)
            function.restype, function.argtypes = signature
