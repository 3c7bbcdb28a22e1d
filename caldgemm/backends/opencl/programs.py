"""This module builds OpenCL programs, once for each process."""

import functools
import linecache
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyopencl as cl

from caldgemm.errors import BuildError
from caldgemm.interfaces.kernel import Target
from caldgemm.system.lifecycle import RUNTIME

_PACKAGE = Path(__file__).parents[2]
# An installed package holds the kernels; in a checkout they lie beside it.
KERNEL_FOLDER = next(f for f in (_PACKAGE / "kernels", _PACKAGE.parent / "kernels") if f.is_dir())
# pyopencl opens the compiler's log with the status, several times over, and the device.
_BEFORE_LOG = re.compile(r"\A.*?\nBuild on [^\n]*", re.DOTALL)


def build_program(target: Target, source: str, options: Sequence[str] = ()) -> cl.Program:
    """Build OpenCL C for the target. A failure raises with the build log."""
    with RUNTIME.lock:
        return _build(target.context, target.device, source, tuple(options))


def build_builtin(target: Target, file_name: str, defines: Mapping[str, object]) -> cl.Program:
    source = (KERNEL_FOLDER / file_name).read_text()
    return build_program(target, source, [f"-D{name}={value}" for name, value in defines.items()])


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


def max_work_items(kernel: cl.Kernel, device: cl.Device) -> int:
    """Return the largest work-group that this kernel's registers leave room for."""
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))


@functools.lru_cache(maxsize=128)
def _build(
    context: cl.Context, device: cl.Device, source: str, options: tuple[str, ...]
) -> cl.Program:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        try:
            program = cl.Program(context, source)
            program.build(list(options), devices=[device])
        except cl.Error as error:
            log = _BEFORE_LOG.sub("", str(error)).strip()
            raise BuildError(f"a kernel does not build for {device.name}: {log}") from error
    return program
