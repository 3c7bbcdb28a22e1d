"""Compiled kernels are kept in the cache, under its rules."""

import importlib
import tempfile
from dataclasses import replace

import pytest
from support import require, require_device, run_python

from caldgemm.backends.discovery import context_of
from caldgemm.backends.opencl import programs
from caldgemm.backends.selection import select

SOURCE = "__kernel void fill(__global double* x) { x[0] = VALUE; }"


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


def counting(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(given) or function(*given))
    return calls


def nvrtc():
    require(importlib.util.find_spec("cuda"), "the extra caldgemm[cuda13]")
    return importlib.import_module("caldgemm.backends.cuda.compiler")


@pytest.fixture(params=["cuda", "opencl"])
def compiler(request, monkeypatch, cache):
    """A function that builds the source for a value, and the compilations so far."""
    if request.param == "cuda":

        def build(value):
            assert nvrtc().image_of(SOURCE, {"VALUE": value}, "sm_80").startswith(b"\x7fELF")

        return build, counting(monkeypatch, nvrtc(), "compile_source")
    context = context_of(select(require_device("cpu:0"))[0].target())
    context.device = replace(context.device, platform="amd")

    def build(value):
        assert context.function(context.build(SOURCE, {"VALUE": value}), "fill", [None])

    return build, counting(monkeypatch, programs, "build_program")


def test_each_kernel_is_compiled_once(compiler, cache):
    build, compiled = compiler
    for value in 1, 2, 1, 2:
        build(value)
    assert len(compiled) == 2 and list(cache.parent.iterdir()) == [cache]


@pytest.mark.parametrize("harm", ["cut", "open to others"])
def test_a_file_that_cannot_be_trusted_is_replaced(compiler, cache, harm):
    build, compiled = compiler
    build(1)
    (file,) = cache.glob("compiled/*")
    if harm == "cut":
        file.write_bytes(file.read_bytes()[:-40])
    else:
        file.chmod(0o666)
    build(1)
    build(1)
    assert len(compiled) == 2


def test_a_shared_cache_gives_way_to_a_private_folder(compiler, cache):
    build, compiled = compiler
    (cache / "compiled").mkdir(parents=True)
    (cache / "compiled").chmod(0o777)
    build(1)
    build(1)
    assert len(compiled) == 1 and not list(cache.glob("compiled/*"))


def test_the_exit_stops_nvrtc_in_the_middle_of_a_source():
    nvrtc()
    child = run_python("""
        import threading
        from caldgemm import Config
        from caldgemm.backends.cuda import compiler
        from caldgemm.engine.set_up import EMULATION, SetUp
        from caldgemm.families.ozaki import Mma

        def compile_program(*arguments):
            began.set()
            print((result := real(*arguments))[0].name)
            return result

        real, began = compiler.nvrtc.nvrtcCompileProgram, threading.Event()
        compiler.nvrtc.nvrtcCompileProgram = compile_program
        arguments = Mma().sources()[0], {"LOCAL_LIMIT": 1 << 16}, "sm_80", ["--no-cache"]
        SetUp(Config(), False).start({EMULATION: lambda: compiler.compile_source(*arguments)})
        began.wait()
    """)
    assert (child.stdout, child.stderr) == ("NVRTC_ERROR_CANCELLED\n", "")
