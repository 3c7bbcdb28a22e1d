"""The OpenCL C of kernels/, compiled by NVRTC behind a prelude.

NVRTC needs no driver and no toolkit.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from cuda.bindings import nvrtc

from caldgemm.errors import BuildError
from caldgemm.interfaces.context import KERNEL_FOLDER
from caldgemm.system.code_cache import KernelImage
from caldgemm.system.lifecycle import RUNTIME

_PRELUDE = KERNEL_FOLDER / "cuda_prelude.cuh"
_OPTIONS = "-default-device", "-w"


class _Cancellation:
    """The means to stop NVRTC at exit. It gives up once a callback returns 1.

    It calls that thousands of times, so the callback is C's `strlen`, which needs no GIL.
    """

    def __init__(self) -> None:
        self._text = ctypes.create_string_buffer(2)
        self._strlen = ctypes.cast(ctypes.CDLL(None).strlen, ctypes.c_void_p).value
        RUNTIME.register(self)

    def apply_to(self, program: Any) -> None:
        with suppress(Exception):  # an older NVRTC lacks it, and each binding has its own error
            nvrtc.nvrtcSetFlowCallback(program, self._strlen, ctypes.addressof(self._text))

    def after_fork(self) -> None:
        pass

    def before_exit(self) -> None:
        self._text.value = b"1"


_CANCELLATION = _Cancellation()


def architecture_for(capability: tuple[int, int]) -> str | None:
    """Name what to compile for. A card that is newer than NVRTC gets PTX, an older one nothing."""
    number = 10 * capability[0] + capability[1]
    if not (known := [one for one in nvrtc.nvrtcGetSupportedArchs()[1] if one <= number]):
        return None
    return f"sm_{number}" if number in known else f"compute_{max(known)}"


def image_of(source: str, defines: Mapping[str, object], architecture: str) -> bytes:
    """Return the image to load, from the cache if it has been compiled before."""
    compiler = nvrtc.nvrtcVersion()[1:], _OPTIONS, _PRELUDE.read_text()
    stored = KernelImage(*compiler, source, defines, architecture)
    if (image := stored.read()) is None:
        image, _ = compile_source(source, defines, architecture)
        stored.write(image)
    return image


def compile_source(
    source: str, defines: Mapping[str, object], architecture: str, options: Sequence[str] = ()
) -> tuple[bytes, str]:
    """Return the image to load, and the compiler's log."""
    text = _PRELUDE.read_text() + source
    words = [f"-arch={architecture}", *_OPTIONS, *options]
    words += [f"-D{name}={value}" for name, value in defines.items()]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], [])
    try:
        _CANCELLATION.apply_to(program)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(words), [w.encode() for w in words])
        RUNTIME.end_if_exiting()
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        message = log.decode(errors="replace").strip("\0\n")
        if status:
            raise BuildError(
                f"a kernel does not build for {architecture}: {message or status.name}"
            )
        if architecture.startswith("sm_"):
            return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), message
        return _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), message
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, size_of: Callable[..., Any], fill: Callable[..., Any]) -> bytes:
    content = bytearray(size_of(program)[1])
    fill(program, content)
    return bytes(content)
