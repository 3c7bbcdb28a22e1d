"""OpenCL programs, built once for each process."""

import functools
import linecache
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyopencl as cl

from caldgemm.errors import BuildError
from caldgemm.interfaces.kernel import Target
from caldgemm.system.code_cache import KernelImage
from caldgemm.system.lifecycle import RUNTIME

_SM90A_COMMENT = "//sm_90a "
# pyopencl opens the compiler's log with the status, several times over, and the device.
_BEFORE_LOG = re.compile(r"\A.*?\nBuild on [^\n]*", re.DOTALL)


def build_program(target: Target, source: str, options: Sequence[str] = ()) -> cl.Program:
    """Build OpenCL C for the target. A failure raises with the build log."""
    with RUNTIME.compiling:
        RUNTIME.end_if_exiting()
        return _build(target.context, target.device, source, tuple(options))


def build_and_store(target: Target, source: str, options: Sequence[str]) -> cl.Program:
    """Do likewise through our cache, for a source that includes no other file."""
    device = target.device
    stored = KernelImage(
        device.platform.version, device.name, device.driver_version, source, options
    )
    if image := stored.read():
        with RUNTIME.compiling, suppress(BuildError):  # the driver may refuse its own binary
            return _load(target.context, device, image)
    program = build_program(target, source, options)
    stored.write(program.binaries[program.devices.index(device)])
    return program


def build_for_sm_90a(target: Target, source: str, options: Sequence[str]) -> cl.Program:
    """Build by way of edited PTX: the driver compiles OpenCL C for sm_90 only."""
    commented = build_program(target, f'#define SM90A "{_SM90A_COMMENT}"\n{source}', options)
    ptx = commented.binaries[commented.devices.index(target.device)].decode()
    ptx = re.sub(r"\.target sm_90\b", ".target sm_90a", ptx).replace(_SM90A_COMMENT, "")
    with RUNTIME.compiling:
        return _load(target.context, target.device, ptx.encode())


def typed_kernel(program: cl.Program, name: str, argument_types: Sequence[Any]) -> cl.Kernel:
    """Make a kernel object for one caller, since a shared one would mix up their arguments."""
    with making_kernel():
        kernel = cl.Kernel(program, name)
        kernel.set_scalar_arg_dtypes(list(argument_types))
    return kernel


@contextmanager
def making_kernel() -> Iterator[None]:
    """Lock out other threads while pyopencl generates a kernel's Python, then drop that text."""
    with RUNTIME.lock:
        known = set(linecache.cache)
        try:
            yield
        finally:
            for name in set(linecache.cache) - known:
                if name.startswith("<generated"):
                    linecache.cache.pop(name, None)


@functools.lru_cache(maxsize=128)
def _build(
    context: cl.Context, device: cl.Device, source: str, options: tuple[str, ...]
) -> cl.Program:
    with _building(device):
        program = cl.Program(context, source)
        program.build(list(options), devices=[device])
    return program


@functools.lru_cache(maxsize=128)
def _load(context: cl.Context, device: cl.Device, binary: bytes) -> cl.Program:
    with _building(device):
        program = cl.Program(context, [device], [binary])
        program.build()
    return program


@contextmanager
def _building(device: cl.Device) -> Iterator[None]:
    # `catch_warnings` would undo the filters that the program's own threads set meanwhile.
    filters: Any = warnings.filters
    filters.insert(0, quiet := ("ignore", None, cl.CompilerWarning, None, 0))
    try:
        yield
    except cl.Error as error:
        log = _BEFORE_LOG.sub("", str(error)).strip()
        raise BuildError(f"a kernel does not build for {device.name}: {log}") from error
    finally:
        with suppress(ValueError):
            filters.remove(quiet)
