"""A trial of PoCL in a child process, since a broken one aborts at its first launch."""

import functools
import platform
import resource
import shutil
from contextlib import closing
from typing import Any

import numpy as np
import pyopencl as cl

from caldgemm.backends.opencl.drivers import load_platforms
from caldgemm.system.cache import Record, stored_field
from caldgemm.system.child import START_SECONDS, Child, TrialError
from caldgemm.system.topology import processor_model

_SOURCE = "__kernel void twice(__global double* x) { x[0] *= 2; }"


@functools.cache
def defect(platform_name: str, driver: str) -> str | None:
    """Return why this runtime cannot run a kernel here, or None if it can."""
    # PoCL links each kernel with the system's ld, for this very processor.
    linker = shutil.which("ld")
    key = platform_name, driver, platform.node(), linker or "", processor_model()

    def launch() -> tuple[bool, dict[str, bool]]:
        with closing(Child(environment={"POCL_KERNEL_CACHE": "0"})) as child:
            child.call(_launch, platform_name, driver, seconds=START_SECONDS)
        return True, {"works": True}

    try:  # only a success is stored, so that a repair is noticed
        Record("probes", 1, key).read_or_measure(_success, launch)
    except (TrialError, OSError) as error:
        lines = str(error).splitlines()
        failure = next((line for line in lines if "error:" in line), lines[-1]).strip()
        advice = "install binutils and gcc" if linker is None else "install your system's PoCL"
        return f"a test kernel failed ({failure}); {advice}"
    return None


def _success(stored: dict[str, Any]) -> bool | None:
    return stored_field(stored, "works", bool) or None


def _launch(platform_name: str, driver: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort here is an answer, not a bug
    named = (one for found, some in load_platforms() if found.name == platform_name for one in some)
    context = cl.Context([next(one for one in named if one.driver_version == driver)])
    queue = cl.CommandQueue(context)
    value = np.array([21.0])
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=value)
    cl.Kernel(cl.Program(context, _SOURCE).build(), "twice")(queue, (1,), (1,), buffer)
    cl.enqueue_copy(queue, value, buffer)
    if value[0] != 42:
        raise TrialError("wrong", f"it computed 2 * 21 = {value[0]}")
