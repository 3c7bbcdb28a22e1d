"""These tests compile the NVIDIA variants with NVRTC, which needs no GPU, and see that they fit."""

import ctypes
import functools
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, require

from caldgemm.families.ozaki import Mma, Wgmma

PRELUDE = ROOT / "tests" / "support" / "data" / "opencl_prelude.cuh"
REGISTERS = 65536  # of a multiprocessor
# A multiprocessor's local memory, in KiB. The system takes 1 for each work-group.
LOCAL_KIB = {"sm_80": 164, "sm_86": 100, "sm_89": 100, "sm_90a": 228, "sm_120": 100}


@functools.cache
def nvrtc():
    folders = [Path(folder, "nvidia", "cu13", "lib") for folder in sys.path]
    found = [file for folder in folders for file in folder.glob("libnvrtc.so.13")]
    library = require(found, "the package nvidia-cuda-nvrtc")[0]
    ctypes.CDLL(str(next(library.parent.glob("libnvrtc-builtins.so.*"))))  # which it loads by name
    return ctypes.CDLL(str(library))


def compile_log(source, architecture, local_limit=0):
    library, program, size = nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    text = f"#define LOCAL_LIMIT {local_limit}\n{PRELUDE.read_text()}{source}".encode()
    assert not library.nvrtcCreateProgram(ctypes.byref(program), text, b"ozaki", 0, None, None)
    options = [f"-arch={architecture}".encode(), b"-default-device", b"-w", b"--ptxas-options=-v"]
    array = (ctypes.c_char_p * len(options))(*options)
    failed = library.nvrtcCompileProgram(program, len(options), array)
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    library.nvrtcGetProgramLog(program, log)
    library.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, log.value.decode()
    return log.value.decode()


def resources(log):
    """For each kernel, its spilled bytes and its registers."""
    pattern = r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    return {name: (int(x), int(y)) for name, x, y in re.findall(pattern, log, re.DOTALL)}


@pytest.mark.parametrize(
    ("variant", "architecture"),
    [(Wgmma(), "sm_90a"), *((Mma(), architecture) for architecture in LOCAL_KIB)],
    ids=lambda value: getattr(value, "name", value),
)
def test_products_fit_a_multiprocessor(variant, architecture):
    groups, items = variant.block.groups_per_unit, variant.block.group_items
    local_limit = (LOCAL_KIB[architecture] // groups - 1) * 1024
    log = compile_log(variant.sources()[1], architecture, local_limit)
    assert "Performance Loss" not in log  # ptxas says so when it serialises wgmma
    # The certificate keeps a few addresses in memory while it multiplies levels, which is rare.
    for name, spills_allowed in (("products", 0), ("certify", 64)):
        spilled, registers = resources(log)[name]
        assert spilled <= spills_allowed
        assert groups * items * registers <= REGISTERS


def test_too_much_local_memory_would_be_noticed():
    with pytest.raises(AssertionError, match="too much local memory"):
        compile_log(Mma(stages=5).sources()[1], "sm_86", 99 * 1024)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_120"])
def test_packing_and_reconstruction_do_not_spill(architecture):
    kernels = resources(compile_log(Mma().sources()[0], architecture))
    spills = {name: spilled for name, (spilled, _) in kernels.items()}
    assert spills == {"statistics": 0, "residues": 0, "reconstruct": 0}
