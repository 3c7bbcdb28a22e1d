"""Try a PoCL runtime in a child process: a broken one aborts at a kernel's first launch."""

import functools
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress

from caldgemm.children import command_for, describe_exit
from caldgemm.system.cache import Record, UnreadableRecordError

_TIME_LIMIT_SECONDS = 120
_SOURCE = "__kernel void twice(__global double* x) { x[0] *= 2; }"


@functools.cache
def defect(platform_name: str, driver: str) -> str | None:
    """Why this runtime cannot run a kernel here, if it cannot."""
    # PoCL links each kernel with the system's ld, for this very processor.
    linker = shutil.which("ld")
    record = Record("probes", 1, (platform_name, driver, platform.node(), linker or ""))
    with suppress(UnreadableRecordError):
        if record.read(lambda stored: stored["works"] is True):
            return None
    failure = _run_child(platform_name, driver)
    if failure is None:
        record.write_if_possible({"works": True})
        return None
    advice = "install binutils and gcc" if linker is None else "install your system's PoCL"
    return f"a test kernel failed ({failure}); {advice}"


def _run_child(platform_name: str, driver: str) -> str | None:
    try:
        child = subprocess.run(
            command_for(_launch, platform_name, driver),
            env=os.environ | {"POCL_KERNEL_CACHE": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    # The verdict is read from the output: a host that ignores SIGCHLD sees every status as 0.
    if "works" in child.stdout:
        return None
    lines = child.stderr.strip().splitlines() or [describe_exit(child.returncode)]
    return next((line for line in lines if "error:" in line), lines[-1]).strip()


def _launch(platform_name: str, driver: str) -> None:
    import numpy as np
    import pyopencl as cl

    from caldgemm.backends.opencl.devices import all_devices

    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort here is an answer, not a bug
    device = next(d for d in all_devices() if d.key[1:] == (platform_name, driver))
    context = cl.Context([device.handle])
    queue = cl.CommandQueue(context)
    value = np.array([21.0])
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=value)
    cl.Kernel(cl.Program(context, _SOURCE).build(), "twice")(queue, (1,), (1,), buffer)
    cl.enqueue_copy(queue, value, buffer)
    if value[0] != 42:
        sys.exit(f"it computed 2 * 21 = {value[0]}")
    print("works")
