"""Python programs under `caldgemm run`, which share their interpreter with the engine."""

import platform
import sys
from unittest.mock import ANY

import pytest
from support import require_device
from support.dropin import (
    besides_statistics,
    compiled,
    counts,
    device_percent,
    on_opencl,
    outcomes,
    own_blas,
    run,
    run_script,
    warnings,
)


@pytest.fixture(scope="module")
def extensions(tmp_path_factory):
    """Two libraries, each with its own BLAS. The second BLAS adds 100 to its results."""
    folder = tmp_path_factory.mktemp("extensions")
    flags = "-shared", "-fPIC", "-pthread"
    return [
        compiled(folder / f"extension{bias}.so", "extension.c", *flags, own_blas(folder, bias))
        for bias in (0, 100)
    ]


def printing(function):
    """A script that calls this function of each library, holding the GIL."""
    return (
        "import ctypes, sys\n"
        "holding_the_gil = ctypes.PYFUNCTYPE(ctypes.c_double)\n"
        f"print(*(holding_the_gil(({function!r}, ctypes.CDLL(one)))() for one in sys.argv[1:]))"
    )


def test_numpy_and_scipy():
    script = """
        import signal, threading
        import numpy as np
        from scipy.linalg.blas import dgemm

        ones = np.ones((512, 512))
        assert (ones @ ones.copy() == 512).all()
        assert (dgemm(1.0, ones, ones.copy()) == 512).all()

        whole = np.random.default_rng(0).integers(-9, 10, (3, 80, 80))
        (a, b, c), (i, j, k) = whole * 1.0, whole
        assert (a[:70, :65] @ b[:66, :65].T == i[:70, :65] @ j[:66, :65].T).all()
        assert (np.dot(a.T, b) == i.T @ j).all()
        assert (np.einsum("ik,kj->ij", a, b, optimize=True) == i @ j).all()
        assert (dgemm(2.0, a, b, -3.0, c, trans_a=1) == 2 * i.T @ j - 3 * k).all()
        assert (a[:8] @ b == i[:8] @ j).all()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        raise SystemExit(3)
    """
    result = run_script(on_opencl(64), script, status=3)
    assert counts(result) == [(6, 7)]
    assert device_percent(result) == 100
    assert besides_statistics(result) == []


def test_threads_with_and_without_the_gil_and_a_daemon_at_exit():
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        from scipy.linalg.blas import dgemm

        def products(t):
            a, b = np.full((200, 64), float(t)), np.eye(64)
            return all(((a @ b if t % 2 else dgemm(1.0, a, b)) == t).all() for _ in range(10))

        assert all(ThreadPoolExecutor(8).map(products, range(8)))
        threading.Thread(target=lambda: all(iter(lambda: products(1), None)), daemon=True).start()
        assert products(2)
    """
    result = run_script(on_opencl(64), script)
    assert counts(result)[0][0] >= 90
    assert besides_statistics(result) == []


def test_fork_and_ctrl_c():
    script = """
        import multiprocessing, os, signal, threading
        import numpy as np

        def corner(_):
            return float((np.ones((64, 64)) @ np.ones((64, 64)))[-1, -1])

        corner(0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(*pool.map(corner, range(2)))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            while corner(0) == 64:
                pass
        except KeyboardInterrupt:
            print(corner(0))
    """
    result = run_script(on_opencl(64), script)
    assert result.stdout.split() == ["64.0"] * 3
    [(offloaded, calls), workers], [warning] = counts(result), warnings(result)
    assert offloaded == calls > 2 and workers == (0, 2)
    assert "fork" in warning


@pytest.mark.parametrize("has_device", [True, False])
def test_by_default_the_model_decides(has_device):
    options = ["--no-blas", "--devices", require_device("cpu:0")] if has_device else []
    script = """
        import numpy as np
        for size in (700, 800, 800):
            assert (np.ones((size, size)) @ np.ones((size, size)) == size).all()
    """
    result = run_script(options, script, env={} if has_device else {"CALDGEMM_DRIVERS": "none"})
    assert counts(result) == [(2 if has_device else 0, 3)]
    assert ["no GPU" in warning for warning in warnings(result)] == ([] if has_device else [True])


def test_a_programs_own_engine_keeps_its_cpu_tiles():
    script = """
        import numpy as np, caldgemm
        a, b = np.ones((2, 64, 64))
        engine = caldgemm.Engine(caldgemm.Config(devices="none", tile=32))
        assert (engine.dgemm(1.0, a, b) == 64).all() and (a @ b == 64).all()
    """
    assert outcomes(run_script(on_opencl(1), script)) == {
        ("dgemm", "offloaded"): 1,
        ("dgemm", "on the CPU: the share of the program's own Engine"): ANY,
    }


def test_each_privately_loaded_library_keeps_its_own_blas(extensions):
    result = run([], sys.executable, "-c", printing("two_times_three"), *extensions)
    assert result.stdout == "6.0 106.0\n"
    assert counts(result) == [(0, 2)]


def test_an_extension_that_holds_the_gil_while_its_threads_multiply(extensions):
    script = printing("two_times_three_on_a_thread")
    result = run(on_opencl(1), sys.executable, "-c", script, *extensions)
    assert result.stdout == "6.0 106.0\n"
    [warning] = warnings(result)
    assert "GIL" in warning


@pytest.mark.parametrize("same_version", [True, False])
def test_a_python_with_none_of_our_packages(extensions, same_version):
    script = printing("two_times_three")
    script += "\nimport threading; assert threading.current_thread() is threading.main_thread()"
    if not same_version:
        script = "import sysconfig; sysconfig.get_config_vars()['SOABI'] = 'other'\n" + script
    result = run(on_opencl(1), sys.executable, "-I", "-S", "-c", script, extensions[1])
    if same_version:
        assert (result.stdout, warnings(result)) == ("6.0\n", [])
    else:
        assert result.stdout == "106.0\n"
        assert "needs numpy, pyopencl" in warnings(result)[0]


def test_ranks_divide_the_nodes_devices():
    require_device("cpu:1")
    script = """
        import gc, numpy as np, caldgemm
        assert (np.ones((64, 64)) @ np.ones((64, 64)) == 64).all()
        engines = [one for one in gc.get_objects() if issubclass(type(one), caldgemm.Engine)]
        print(*(engine.config.devices for engine in engines))
    """
    rank = {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    result = run_script(["--min-size", 64, "--no-blas", "--devices", "cpu:0,1"], script, env=rank)
    assert result.stdout.endswith("cpu:1\n") and ";" not in result.stdout
    assert counts(result) == [(1, 1)]


WIDE_CALLER = """
    import ctypes, mmap
    from ctypes import byref, c_double, c_int64

    ctypes.CDLL({library!r}, ctypes.RTLD_GLOBAL)
    program, pitch = ctypes.CDLL(None), {pitch}
    no_reserve = 0x4000
    memory = mmap.mmap(-1, 8 * (pitch + 1), mmap.MAP_PRIVATE | no_reserve)
    a, b, c = (c_double * (pitch + 1)).from_buffer(memory), (c_double * 2)(1, 10), c_double()
    a[0], a[pitch] = 2, 3
    one, two = c_int64(1), c_int64(2)
    values = one, one, two, c_double(1), a, c_int64(pitch), b, two, c_double(0), byref(c), one
    references = [byref(x) if isinstance(x, c_int64 | c_double) else x for x in values]
    for name in {names!r}:
        c.value = 0
        arguments = (102, 111, 111, *values) if "cblas" in name else (b"N", b"N", *references)
        program[name](*arguments)
        assert c.value == 32, name
"""
x86_64_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64, as MKL does")


def wide_blas(folder, *flags):
    return str(compiled(folder / "libwide.so", "wide_blas.c", "-shared", "-fPIC", *flags))


@pytest.mark.parametrize(("pitch", "offloaded"), [(2, 2), (2**32 + 2, 0)])
def test_a_blas_with_64_bit_integers_under_the_plain_names(tmp_path, pitch, offloaded):
    names = ["dgemm_", "cblas_dgemm"]
    script = WIDE_CALLER.format(library=wide_blas(tmp_path), pitch=pitch, names=names)
    assert counts(run_script(on_opencl(1), script)) == [(offloaded, 2)]


@x86_64_only
def test_mkls_names_are_offloaded(tmp_path):
    names = ["dgemm", "DGEMM", "dgemm_64", "DGEMM_64"]
    script = WIDE_CALLER.format(library=wide_blas(tmp_path), pitch=2, names=names)
    assert counts(run_script(on_opencl(1), script)) == [(4, 4)]


@x86_64_only
def test_another_function_named_dgemm_is_left_alone(tmp_path):
    script = f"""
        import ctypes
        ctypes.CDLL({wide_blas(tmp_path, "-DFOREIGN")!r}, ctypes.RTLD_GLOBAL)
        signature = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int, ctypes.c_double)
        print(signature(("dgemm", ctypes.CDLL(None)))(3, 0.5))
    """
    assert run_script(on_opencl(0), script).stdout == "1.5\n"


def test_the_stats_say_how_much_was_emulated():
    code = "import numpy as np; a = np.ones((64, 64)); assert (a @ a == 64).all()"
    result = run_script([*on_opencl(64), "--emulation", "on"], code)
    assert "caldgemm: 100% of the offloaded flops were emulated on INT8" in result.stderr


def test_no_call_waits_for_drivers_that_then_offer_no_gpu():
    script = """
        import threading, numpy as np
        from caldgemm.dropin import offload
        offload.may_have_gpu = lambda: True
        offload.chosen_devices = None
        a = np.ones((800, 800))
        for _ in range(2):
            assert (a @ a.copy() == 800).all()
            for thread in threading.enumerate():
                if thread.name == "caldgemm-set-up":
                    thread.join()
    """
    result = run_script([], script, env={"CALDGEMM_DRIVERS": "none"})
    assert counts(result) == [(0, 2)] and ["no GPU" in one for one in warnings(result)] == [True]
