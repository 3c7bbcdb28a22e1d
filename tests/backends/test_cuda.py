"""These tests run on a card through CUDA: beside other libraries, without OpenCL, and failing."""

import gc
import importlib.util
import weakref

import numpy as np
import pytest
from engine.test_faults import MODES, run_with_each_fault
from support import checked_run, cuda_engine, integers, opencl_engine, require_device, run_python
from support.faults import Saboteur, wrap_command

import caldgemm
from caldgemm.backends.selection import select
from caldgemm.interfaces.matrix import DeviceMatrix


@pytest.fixture(autouse=True)
def gpu():
    return require_device("nvidia:gpu:0", "cuda")


def on_cuda(code, library=None, **env):
    if library and not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    return run_python(code, env={"CALDGEMM_BACKEND": "cuda"} | env)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_every_mode_is_exact_and_survives_a_fault_at_any_step(monkeypatch, mode):
    with cuda_engine(tile=300, k_tile=200, **mode) as engine:
        (worker,) = checked_run(engine, 700, 610, 450).workers
    assert (worker.kind, worker.backend) == ("opencl", "cuda")
    assert bool(worker.emulated_flops) == ("emulation" in mode)

    def make_engine():
        return cuda_engine(use_blas=None, gpu_ratio=1.0, tile=20, **mode)

    for _, error, report in run_with_each_fault(Saboteur(monkeypatch), make_engine, 0.0):
        assert error is None and "injected" in report.notes[0]


@pytest.mark.parametrize("variable", ["opencl", "cuda"])
def test_either_back_end_copies_directly_from_pinned_arrays(monkeypatch, variable):
    require_device("nvidia:gpu:0", "opencl")
    monkeypatch.setenv("CALDGEMM_BACKEND", variable)
    a, b, c = caldgemm.empty((900, 800)), integers(800, 700), np.empty((900, 700))
    a[...] = integers(900, 800)
    for backend in ("cuda", "opencl"):
        with opencl_engine("nvidia:gpu:0", backend=backend, tile=400) as engine:
            with caldgemm.pinned(b, c):
                c.fill(np.nan)
                np.testing.assert_array_equal(engine.matmul(a, b, c), a @ b)
                assert engine.last_report.workers[0].bytes_staged == 0
            engine.matmul(a, b, c)
            assert engine.last_report.workers[0].bytes_staged == b.nbytes + c.nbytes


def test_memory_around_a_pin_is_copied_rightly(monkeypatch, gpu):
    monkeypatch.setenv("CALDGEMM_BACKEND", "cuda")
    x, (device,) = integers(600, 600), select(gpu)
    link, before = device.link(device.target()), x.copy()
    with cuda_engine() as engine, caldgemm.pinned(x[100:200]):
        for window in (x[:100], x[99:101], x[199:], x[200:], x):
            np.testing.assert_array_equal(engine.matmul(window, before), window @ before)
            assert engine.last_report.workers[0].bytes_staged >= 2 * window.nbytes + x.nbytes
        for neighbour in (x[99:100], x[200:201]):  # as the engine's small arrays may lie
            row = DeviceMatrix.in_rows(link.allocate(neighbour.nbytes), neighbour.shape)
            link.wait([link.upload(neighbour, row)])
            link.wait([link.download(neighbour, row)])
    np.testing.assert_array_equal(x, before)


def test_leaving_a_kept_block_frees_its_memory(monkeypatch):
    a, buffers = integers(300, 301), []

    def recording(allocate):
        def recorded(link, size_bytes, *others):
            buffer = allocate(link, size_bytes, *others)
            buffers.extend([weakref.ref(buffer)] * (size_bytes == a.nbytes))
            return buffer

        return recorded

    wrap_command(monkeypatch, "allocate", recording)
    gc.disable()
    try:
        with cuda_engine(tile=128) as engine:
            with engine.kept(a):
                np.testing.assert_array_equal(engine.matmul(a[1:], a.T), a[1:] @ a.T)
                assert [buffer() is None for buffer in buffers] == [False]
            assert buffers[0]() is None
    finally:
        gc.enable()


def test_a_default_product_uses_the_card_when_opencl_has_no_driver(tmp_path):
    code = """
        import os
        os.environ.pop("OCL_ICD_FILENAMES", None)
        from support import *

        a, b = integers(4096, 4096), integers(4096, 4096, 1)
        caldgemm.api.default_engine().reserve(4096, 4096, 4096)
        np.testing.assert_array_equal(caldgemm.matmul(a, b)[::97], a[::97] @ b)
        worker = caldgemm.api.default_engine().last_report.workers[0]
        assert worker.backend == "cuda" and worker.flops
        assert "libnvidia-opencl" not in Path("/proc/self/maps").read_text()
    """
    on_cuda(code, CALDGEMM_BACKEND="", OCL_ICD_VENDORS=str(tmp_path))


def test_the_callers_context_stays_as_it_was():
    on_cuda("""
        from support import *
        from cuda.bindings import driver as cu

        def use():
            before = int(cu.cuCtxGetCurrent()[1])
            a, b = caldgemm.empty((300, 300)), np.ones((300, 300))
            a.fill(1)
            with cuda_engine() as engine, caldgemm.pinned(b), engine.kept(a):
                assert (engine.matmul(a, b) == 300).all()
                future = engine.submit(1.0, a, b)
                future.add_done_callback(lambda _: seen.append(int(cu.cuCtxGetCurrent()[1])))
            del a
            assert int(cu.cuCtxGetCurrent()[1]) == before
            return before

        seen = []
        cu.cuInit(0)
        assert use() == 0 and seen == [0]
        parameters = [None] * (cu.CUDA_VERSION >= 13000)
        own = cu.cuCtxCreate(*parameters, 0, 0)[1]
        assert use() == int(own) != 0
    """)


@pytest.mark.parametrize(
    ("library", "pinned", "uploaded"),
    [
        (
            "torch",
            "torch.empty(3, 500, 500, dtype=float, pin_memory=True).numpy()",
            "torch.tensor(c, device='cuda')",
        ),
        ("cupy", "importlib.import_module('cupyx').empty_pinned((3, 500, 500))", "cupy.asarray(c)"),
    ],
    ids=["PyTorch", "CuPy"],
)
def test_memory_that_another_library_has_pinned_is_copied_directly(library, pinned, uploaded):
    code = f"""
        import importlib, {library}
        from support import *

        a, b, c = {pinned}
        a[...], b[...] = integers(500, 500), integers(500, 500, 1)
        with cuda_engine(tile=200) as engine:
            with caldgemm.pinned(a, b):  # must not unpin them afterwards
                engine.matmul(a, b, c)
            np.testing.assert_array_equal(engine.matmul(b, a, c), b @ a)
            assert engine.last_report.workers[0].bytes_staged == 0
        assert {uploaded}.tolist() == c.tolist()
    """
    on_cuda(code, library)


@pytest.mark.parametrize("mid_call", [False, True])
def test_a_sticky_error_sets_the_card_aside_and_blas_finishes(mid_call):
    on_cuda(f"""
        import warnings
        from support import *
        from cuda.bindings import driver as cu
        from caldgemm.backends.cuda.memory import Buffer
        from caldgemm.backends.cuda.link import CudaLink
        from caldgemm.backends.selection import select

        def crash():
            context = select("nvidia:gpu:0")[0].target().context
            program = context.build("__kernel void wild(__global int* x) {{ *x = 1; }}", {{}})
            stream = context.queue()
            context.function(program, "wild", [None])(stream, (1,), (1,), Buffer(8, 8))
            cu.cuStreamSynchronize(stream.handle)

        def crashing(*arguments, calls=[], multiply=CudaLink.multiply):
            calls.append(1)
            if len(calls) == 5:
                crash()
            return multiply(*arguments)

        engine = cuda_engine(use_blas=None, gpu_ratio=1.0, dynamic=False, tile=128)
        pinned = caldgemm.empty((9, 9))
        assert checked_run(engine, 512, 512, 64, beta=0.0).workers[0].backend == "cuda"
        if {mid_call}:
            CudaLink.multiply = crashing
        else:
            crash()
        with pytest.warns(caldgemm.CaldgemmWarning, match="ILLEGAL_ADDRESS"):
            assert checked_run(engine, 512, 512, 64, beta=0.0).workers[-1].kind == "blas"
        warnings.simplefilter("error")
        del pinned
        caldgemm.empty((9, 9)).fill(1)
        for one in (engine, Engine(engine.config)):
            assert [worker.kind for worker in checked_run(one, 512, 512, 64).workers] == ["blas"]
        with pytest.raises(caldgemm.DeviceError, match="ILLEGAL_ADDRESS"):
            checked_run(Engine(Config(use_blas=False)), 9, 9, 9)
    """)


def test_a_forked_child_reads_pinned_arrays_and_multiplies_on_blas():
    on_cuda("""
        from support import *

        a, engine = caldgemm.empty((600, 600)), cuda_engine()
        a.fill(1)
        engine.matmul(a, a)
        if not (child := os.fork()):
            with pytest.warns(caldgemm.CaldgemmWarning, match="does not survive fork"):
                assert (engine.matmul(a, a) == 600).all()
            del a, engine
            sys.exit()
        a.fill(2)  # the card must see these pages, and not the child's
        assert (engine.matmul(a, a) == 2400).all() and os.waitpid(child, 0)[1] == 0
    """)


def test_ctrl_c_does_not_wait_for_a_stream_that_is_held_up():
    on_cuda("""
        import signal
        from support import *
        from cuda.bindings import driver as cu
        from caldgemm.backends.cuda.link import CudaLink

        gate, multiply = caldgemm.empty(1), CudaLink.multiply
        gate.fill(0)

        def stuck(link, kernel, lane, product, wait_for):
            address = cu.cuMemHostGetDevicePointer(gate.ctypes.data, 0)[1]
            assert not cu.cuStreamWaitValue32(link._lanes[lane].handle, address, 1, 0)[0]
            event = multiply(link, kernel, lane, product, wait_for)
            os.kill(os.getpid(), signal.SIGINT)
            return event

        with cuda_engine(tile=50) as engine:  # a short run would wait for its few commands
            checked_run(engine, 50, 50, 50)
            CudaLink.multiply, c = stuck, np.zeros((50, 50))
            with pytest.raises(KeyboardInterrupt):
                engine.matmul(np.ones((50, 50)), np.ones((50, 50)), c)
            CudaLink.multiply = multiply
            gate.view(np.uint32).fill(1)
            checked_run(engine, 50, 50, 50)
            assert not c.any()
    """)


def test_other_libraries_get_our_memory_at_once_and_other_processes_soon():
    on_cuda("""
        from support import *
        from cuda.bindings import driver as cu
        from caldgemm.engine.engine import ImplicitEngine, device_states_of
        from caldgemm.execution import device_state

        def pooled_bytes(kind):
            attribute = getattr(cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{kind}_MEM_CURRENT")
            pool = device_states_of(engine)[0].target.context.memory._pool
            return int(cu.cuMemPoolGetAttribute(pool, attribute)[1])

        device_state._LARGE_SHARE = 0
        engine = ImplicitEngine(Config(use_blas=False, emulation=False))
        peak_bytes = checked_run(engine, 4096, 4096, 512).peak_device_bytes
        assert pooled_bytes("USED") < peak_bytes / 4 and pooled_bytes("RESERVED") >= peak_bytes
        eventually(lambda: pooled_bytes("RESERVED") < peak_bytes / 2)
    """)


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_blas_takes_over_after_another_library_resets_the_context(beta):
    on_cuda(f"""
        import warnings
        from support import *
        from cuda.bindings import driver as cu

        warnings.simplefilter("ignore")
        engine, pinned = cuda_engine(use_blas=None, gpu_ratio=1.0), caldgemm.empty((9, 9))
        assert checked_run(engine, 512, 512, 64, beta={beta}).workers[0].backend == "cuda"
        assert not cu.cuDevicePrimaryCtxReset(0)[0]
        for _ in range(2):
            assert checked_run(engine, 512, 512, 64, beta={beta}).workers[-1].kind == "blas"
            assert not cu.cuDevicePrimaryCtxRetain(0)[0]  # as that library's next call would
        del pinned
        engine.close()
        caldgemm.empty((9, 9)).fill(1)
    """)
