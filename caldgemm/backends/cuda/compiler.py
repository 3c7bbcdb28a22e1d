"""The OpenCL C of kernels/, compiled by NVRTC behind a prelude.

NVRTC needs no driver and no toolkit. It keeps what it has compiled in the driver's cache.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cuda.bindings import nvrtc

from caldgemm.errors import BuildError
from caldgemm.interfaces.context import KERNEL_FOLDER


def architecture_for(capability: tuple[int, int]) -> str | None:
    """Name what to compile for. A card that is newer than NVRTC gets PTX, an older one nothing."""
    number = 10 * capability[0] + capability[1]
    if not (known := [one for one in nvrtc.nvrtcGetSupportedArchs()[1] if one <= number]):
        return None
    return f"sm_{number}" if number in known else f"compute_{max(known)}"


def compile_source(
    source: str, defines: Mapping[str, object], architecture: str, options: Sequence[str] = ()
) -> tuple[bytes, str]:
    """Return the image to load, and the compiler's log."""
    text = (KERNEL_FOLDER / "cuda_prelude.cuh").read_text() + source
    words = [f"-arch={architecture}", "-default-device", "-w", *options]
    words += [f"-D{name}={value}" for name, value in defines.items()]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(words), [w.encode() for w in words])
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
