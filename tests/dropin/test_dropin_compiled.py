"""C and Fortran programs under `caldgemm run`, which start a Python of their own."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import require
from support.dropin import (
    besides_statistics,
    compiled,
    counts,
    netlib_file,
    on_opencl,
    outcomes,
    own_blas,
    run,
    warnings,
)

from caldgemm.dropin.launch import libpython
from caldgemm.system.topology import allowed_cores

RETURNED = 7  # by caller.c's main


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    require(libpython().exists(), "libpython", "python3-dev")
    folder = tmp_path_factory.mktemp("caller")
    return compiled(folder / "caller", "caller.c", own_blas(folder), "-pthread", "-ldl", "-lm")


def test_small_calls_and_bad_arguments_stay_out_of_python(caller):
    result = run(on_opencl(64), caller, "small", "bad_arguments", "no_python", status=RETURNED)
    assert counts(result) == [(0, 7)]
    assert result.stdout == "own BLAS calls: 7\n"


def test_by_default_a_product_under_the_floor_stays_out_of_python(caller):
    assert counts(run([], caller, "large", "no_python", status=RETURNED)) == [(0, 1)]


def test_large_calls_are_offloaded_and_the_program_is_otherwise_left_alone(caller):
    scenes = "undisturbed", "ones", "unread_operands"
    command = "env", "PYTHONHOME=/nowhere", "LC_ALL=C.UTF-8", caller
    result = run(on_opencl(64), *command, *scenes, status=RETURNED)
    assert result.stdout == "own BLAS calls: 1\n"  # with an alpha of 0
    flops = re.escape(f"{2 * (512**3 + 2 * 64**3):.3g}")
    assert re.match(
        rf"caldgemm: offloaded 3 of 4 dgemm calls \({flops} flops in (?!0\.000)[\d.]+ s; "
        r"the others 0 flops in 0\.000 s\)\n"
        r"caldgemm: devices did 100% of the offloaded flops\n",
        result.stderr,
    )


@pytest.mark.parametrize("given", [[], ["HWLOC_PLUGINS_PATH=/mine"]], ids=["unset", "set"])
def test_the_engines_libraries_leave_no_settings_in_the_environment(caller, device, given):
    unset = "-u", "HWLOC_PLUGINS_PATH", "-u", "KMP_DUPLICATE_LIB_OK"
    options = "--min-size", 64, "--no-blas", "--devices", device
    scenes = "environment", "large", "environment"
    result = run(options, "env", *unset, *given, caller, *scenes, status=RETURNED)
    before, after = (set(part.split("\0")) for part in result.stdout.split("\0\0")[:2])
    assert {entry.partition("=")[0] for entry in before ^ after} <= {"PYOPENCL_HOME"}
    assert counts(result) == [(1, 1)]


@pytest.mark.parametrize("language", ["C", "Python"])
def test_a_library_may_multiply_in_its_constructor_and_destructor(tmp_path, language):
    require(libpython().exists(), "libpython", "python3-dev")
    blas = own_blas(tmp_path)
    library = compiled(tmp_path / "library.so", "initialiser.c", "-shared", "-fPIC", blas)
    script = """if True:
        import _ctypes, ctypes, sys, numpy as np
        ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
        library = ctypes.CDLL(sys.argv[2])
        np.ones((64, 64)) @ np.ones((64, 64))
        _ctypes.dlclose(library._handle)
        np.ones((64, 64)) @ np.ones((64, 64))
    """
    host = [sys.executable, "-c", script, blas]
    if language == "C":
        host = [compiled(tmp_path / "host", "initialiser.c", "-DHOST", blas, "-ldl")]
    [(offloaded, calls)] = counts(result := run(on_opencl(64), *host, library))
    while_loading = outcomes(result)["dgemm", "on the CPU: a library was being loaded or unloaded"]
    assert calls == offloaded + while_loading == 6
    assert offloaded in (1, 2)  # a call just after dlopen or dlclose may still find the lock held


def test_threads_each_get_their_own_product(caller):
    assert counts(run(on_opencl(64), caller, "threads", status=RETURNED)) == [(80, 160)]


def test_a_child_has_the_engine_only_if_forked_before_it_started(caller):
    result = run(on_opencl(64), caller, "forked", "large", "forked", "large", status=RETURNED)
    assert counts(result) == [(2, 2), (0, 2), (2, 2)]
    [warning] = warnings(result)
    assert "fork" in warning


def test_fork_and_exit_while_another_thread_multiplies(caller):
    scenes = "large_at_exit", "large", "busy_thread", "forked"
    child, parent = counts(run(on_opencl(64), caller, *scenes, status=RETURNED))
    assert child == (0, 3)
    assert parent[0] > 1


def test_a_signal_handler_may_exit_in_the_middle_of_a_product(caller):
    result = run(on_opencl(64), caller, "large", "exit_from_handler", status=9)
    assert counts(result)[0][0] > 0


def test_a_signal_still_kills(caller):
    assert run(on_opencl(64), caller, "interrupt", status=-signal.SIGINT).stderr == ""


@pytest.mark.parametrize(
    ("options", "variables", "cause"),
    [
        (["--devices", "gpu"], ["CALDGEMM_DRIVERS=none"], "no OpenCL device"),
        ([], ["CALDGEMM_RUN_LIBPYTHON=/nowhere/libpython3.so"], "needs Python's shared library"),
        ([], ["CALDGEMM_RUN_BOOTSTRAP=/nowhere/uninstalled.py"], "uninstalled.py"),
    ],
)
def test_without_an_engine_the_programs_blas_does_the_work(caller, options, variables, cause):
    command = "env", *variables, caller, "large", "large"
    result = run(["--min-size", 64, *options], *command, status=RETURNED)
    assert result.stdout == "own BLAS calls: 2\n"
    assert counts(result) == [(0, 2)]
    assert cause in warnings(result)[0] and len(besides_statistics(result)) == 1
    assert list(outcomes(result)) == [
        ("dgemm", "on the CPU: offloading had failed, as the warning says")
    ]


def test_a_fortran_program_that_traps_floating_point_errors(tmp_path):
    require(libpython().exists(), "libpython", "python3-dev")
    flags = netlib_file("libblas.so.3"), "-ffpe-trap=invalid,zero,overflow"
    result = run(
        on_opencl(512), compiled(tmp_path / "f", "caller.f90", *flags, compiler="gfortran")
    )
    assert result.stdout.split() == ["512.", "512."]
    assert counts(result) == [(1, 1)]
    assert besides_statistics(result) == []  # STOP would list any flag that we had raised


@pytest.mark.skipif(len(allowed_cores()) < 2, reason="needs two cores")
def test_the_engine_has_all_the_cores_of_a_program_that_openmp_binds(tmp_path):
    require(libpython().exists(), "libpython", "python3-dev")
    program = compiled(tmp_path / "openmp", "openmp.c", "-fopenmp", own_blas(tmp_path))
    result = run(on_opencl(1), "env", "OMP_PROC_BIND=true", "OMP_PLACES=threads", program)
    main, *engines = map(int, result.stdout.split())
    assert (main, set(engines)) == (1, {len(allowed_cores())})


@pytest.mark.parametrize("preloaded", [False, True])
def test_a_program_with_address_sanitizer(tmp_path, preloaded):
    require(libpython().exists(), "libpython", "python3-dev")
    flags = own_blas(tmp_path), "-fsanitize=address", "-pthread", "-ldl", "-lm"
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    require(Path(runtime).exists(), "AddressSanitizer", "gcc")
    program = compiled(tmp_path / "caller", "caller.c", *flags)
    env = {"LD_PRELOAD": runtime, "CALDGEMM_CACHE_DIR": str(tmp_path)} if preloaded else {}
    # Python and the engine start. PoCL's own threads and exceptions would upset the sanitizer.
    result = run(
        ["--min-size", 64, "--devices", "none"], program, "large", status=RETURNED, env=env
    )
    assert counts(result) == [(0, 1)] and "no GPU" in warnings(result)[0]


def test_a_preloaded_blas_does_not_hide_the_calls(caller):
    env = {"LD_PRELOAD": str(caller.with_name("libblas0.so"))}
    assert counts(run([], caller, "large", status=RETURNED, env=env)) == [(0, 1)]
