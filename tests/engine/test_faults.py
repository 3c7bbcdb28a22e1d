"""A device fails at each step of a run: the result is right, or the error says what is lost."""

import gc
import itertools
import warnings

import numpy as np
import pyopencl as cl
import pytest
from support import checked_run, opencl_engine, operands
from support.faults import Saboteur

from caldgemm import CaldgemmWarning, Config, DeviceError, Engine, PartialResultError
from caldgemm.backends.opencl.link import OpenCLLink
from caldgemm.engine.adaptive_planner import AdaptivePlanner
from caldgemm.engine.engine import device_states_of
from caldgemm.errors import BuildError, OutOfDeviceMemoryError
from caldgemm.execution import blas_worker
from caldgemm.execution.device_worker import DeviceWorker
from caldgemm.execution.transfers import Transfers
from caldgemm.execution.watch import Recorder
from caldgemm.families.defaults import Builtin
from caldgemm.interfaces.matrix import DeviceMatrix

MODES = [
    {"gpu_c": True},
    {"gpu_c": False},
    {"gpu_c": True, "simple_queuing": False},
    {"gpu_c": False, "overlap": False},
    {"gpu_c": True, "output": "host"},
    {"gpu_c": False, "output": "host", "simple_queuing": False, "bbuffers": 1},
    {"gpu_c": True, "emulation": True},
]


def run_with_each_fault(saboteur, make_engine, beta):
    """Yields each run's error or report, having checked every element of C."""
    a, b, c_before = operands(20, 30, 12)
    expected = 2 * a @ b + beta * c_before
    for position in itertools.count():
        c, error = c_before.copy(), None
        with make_engine() as engine, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            saboteur.arm(position)
            try:
                engine.dgemm(2.0, a, b, beta, c, overwrite_c=True)
            except DeviceError as raised:
                error = raised
            failed, report = saboteur.failed, engine.last_report
            saboteur.arm(-1)
            wanted = (c_before if type(error) is DeviceError else expected).copy()
            for block in getattr(error, "untouched", ()):
                wanted[block] = c_before[block]
            for block in getattr(error, "damaged", ()):
                wanted[block] = c[block]
            np.testing.assert_array_equal(c, wanted)
            if failed is None:
                assert position > 15
                return
            if error is None:
                assert [warning.category for warning in caught] == [CaldgemmWarning]
            if position % 5 == 0:
                checked_run(engine, 20, 30, 12)  # the engine works again
        yield failed, error, report


@pytest.mark.parametrize("beta", [0.0, -3.0])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_blas_takes_over_after_a_fault_at_any_step(monkeypatch, mode, beta):
    def make_engine():
        return opencl_engine(use_blas=None, tile=16, k_tile=8, **mode)

    for failed, error, report in run_with_each_fault(Saboteur(monkeypatch), make_engine, beta):
        if error is None:
            assert "injected" in report.notes[0]
            assert report.flops == 2 * 20 * 30 * 12
        else:
            assert (beta, failed) == (-3.0, "wait")
            assert len(error.damaged) == 1 and not error.untouched
            rows, columns = error.damaged[0]
            assert f"C[{rows.start}:{rows.stop}, {columns.start}:{columns.stop}]" in str(error)


@pytest.mark.parametrize("dynamic", [False, True])
def test_another_device_takes_over_after_a_fault_at_any_step(monkeypatch, dynamic):
    def make_engine():
        return opencl_engine("cpu:0,1", tile=16, k_tile=8, gpu_c=False, dynamic=dynamic)

    for _, error, report in run_with_each_fault(Saboteur(monkeypatch), make_engine, 0.5):
        assert error is None
        assert {worker.kind for worker in report.workers} == {"opencl"}


def test_without_blas_the_last_device_failing_raises(monkeypatch):
    def make_engine():
        return opencl_engine(tile=16, k_tile=8, gpu_c=False)

    errors = [error for _, error, _ in run_with_each_fault(Saboteur(monkeypatch), make_engine, 2.0)]
    assert all("use_blas is False" in str(error) and "injected" in str(error) for error in errors)
    assert {type(error) for error in errors} == {DeviceError, PartialResultError}


def test_a_damaged_block_is_named_as_the_caller_knows_it(monkeypatch):
    a, b, c = operands(10, 30, 5)
    download, wait, downloading = OpenCLLink.download, OpenCLLink.wait, []

    def fail_after_download(link, events):
        wait(link, events)
        if downloading and downloading[-1] in events:
            raise DeviceError("injected")

    monkeypatch.setattr(
        OpenCLLink,
        "download",
        lambda *args: (downloading.append(download(*args)), downloading[-1])[1],
    )
    monkeypatch.setattr(OpenCLLink, "wait", fail_after_download)
    with opencl_engine(use_blas=None, tile=30, gpu_c=True) as engine:
        with pytest.raises(PartialResultError, match=r"C\[0:10, 0:30\] cannot be recovered"):
            engine.dgemm(1.0, a, b, 1.0, np.asfortranarray(c), overwrite_c=True)


def test_an_event_that_ends_in_error_is_noticed():
    with opencl_engine() as engine:
        state = device_states_of(engine)[0]
        link = state.feeder.call(state.link)
        event = cl.UserEvent(state.target.context)
        event.set_status(-5)
        with pytest.raises(DeviceError, match="status -5"):
            link.wait([event])


def test_a_failed_build_leaves_the_work_to_blas(monkeypatch):
    builds = []

    def fail(plugin, target):
        builds.append(target)
        raise BuildError("injected log")

    monkeypatch.setattr(Builtin, "build", fail)
    with opencl_engine(use_blas=None, tile=16) as engine:
        for _ in range(3):
            with pytest.warns(CaldgemmWarning, match="injected log"):
                assert [worker.kind for worker in checked_run(engine, 20, 20, 20).workers] == [
                    "blas"
                ]
        checked_run(engine, 20, 20, 20)
    assert len(builds) == 3  # after which the device is left alone


def test_out_of_memory_replans_smaller(monkeypatch):
    """As when another process holds most of the card."""
    commit = OpenCLLink.commit

    def scarce(link, memories):
        if sum(memory.size for memory in memories) > 400_000:
            raise OutOfDeviceMemoryError("injected")
        commit(link, memories)

    monkeypatch.setattr(OpenCLLink, "commit", scarce)
    with opencl_engine() as engine:
        with pytest.warns(CaldgemmWarning, match="ran out of memory"):
            report = checked_run(engine, 300, 300, 300)
        assert report.peak_device_bytes <= 400_000
        assert checked_run(engine, 300, 300, 300).notes == ()


def test_out_of_memory_in_the_middle_of_a_run(monkeypatch):
    saboteur = Saboteur(monkeypatch, ["multiply"], OutOfDeviceMemoryError)
    with opencl_engine(tile=64) as engine, pytest.warns(CaldgemmWarning, match="ran out of memory"):
        saboteur.arm(9)
        assert checked_run(engine, 256, 256, 64).flops == 2 * 256 * 256 * 64


def test_a_retry_does_not_wait_for_the_collector_to_free_the_old_buffers(monkeypatch):
    saboteur, alive, commit = (
        Saboteur(monkeypatch, ["multiply"], OutOfDeviceMemoryError),
        [],
        OpenCLLink.commit,
    )

    def count_workers(link, memories):
        alive.append(sum(type(thing) is DeviceWorker for thing in gc.get_objects()))
        commit(link, memories)

    monkeypatch.setattr(OpenCLLink, "commit", count_workers)
    gc.collect()
    gc.disable()
    try:
        with opencl_engine(tile=64) as engine, pytest.warns(CaldgemmWarning):
            saboteur.arm(9)
            checked_run(engine, 256, 256, 64)
    finally:
        gc.enable()
    assert len(alive) > 1 and not any(alive)


def test_no_memory_at_all_leaves_the_work_to_blas(monkeypatch):
    def none(link, memories):
        raise OutOfDeviceMemoryError("injected")

    monkeypatch.setattr(OpenCLLink, "commit", none)
    with opencl_engine(use_blas=None, tile=64) as engine:
        with pytest.warns(CaldgemmWarning, match="it is out of memory"):
            assert checked_run(engine, 100, 100, 100).workers[0].kind == "blas"


def test_a_shortage_that_ends_during_planning_is_no_error_of_the_settings(monkeypatch):
    """Another call's failure ends a shortage, and so does time."""
    plan = AdaptivePlanner.plan

    def end_shortage(*arguments):
        monkeypatch.undo()
        state.record_failure()
        return plan(*arguments)

    with opencl_engine(tile=64) as engine:
        (state,) = device_states_of(engine)
        state.shrink(1000)
        monkeypatch.setattr(AdaptivePlanner, "plan", end_shortage)
        assert checked_run(engine, 100, 100, 100).workers[0].kind == "opencl"


def test_opencl_errors_become_ours():
    with opencl_engine() as engine, pytest.raises(DeviceError) as raised:
        device_states_of(engine)[0].link().allocate(0)
    assert type(raised.value) is DeviceError and isinstance(raised.value.__cause__, cl.Error)


def test_an_error_that_is_no_device_failure_is_not_covered_up(monkeypatch):
    Saboteur(monkeypatch, ["multiply"], MemoryError).arm(2)
    with opencl_engine(use_blas=True, gpu_ratio=1.0, tile=16) as engine:
        with pytest.raises((MemoryError, PartialResultError), match="injected"):
            checked_run(engine, 64, 64, 8)
        checked_run(engine, 64, 64, 8)


def test_an_error_in_blas_says_what_is_finished(monkeypatch):
    gemm, calls = blas_worker.gemm, itertools.count()

    def fail_second(*arguments):
        if next(calls) == 1:
            raise MemoryError
        gemm(*arguments)

    monkeypatch.setattr(blas_worker, "gemm", fail_second)
    c = np.zeros((4, 12))
    with (
        Engine(Config(devices="none", tile=4)) as engine,
        pytest.raises(PartialResultError) as raised,
    ):
        engine.dgemm(1.0, np.ones((4, 2)), np.ones((2, 12)), 1.0, c, overwrite_c=True)
    assert c[0].tolist() == [2] * 4 + [0] * 8
    assert [columns for _, columns in raised.value.untouched] == [slice(4, 12)]
    assert isinstance(raised.value.__cause__, MemoryError)


def test_a_failed_flush_after_a_download_never_applies_beta_twice():
    class Unflushable(cl.CommandQueue):
        def flush(self):
            cl.Buffer(self.context, 0, 0)  # raises an OpenCL error

    with opencl_engine(use_blas=None, tile=32, gpu_c=True) as engine:
        state = device_states_of(engine)[0]
        state.feeder.call(state.link)._download = Unflushable(
            state.target.context, state.device.handle
        )
        checked_run(engine, 64, 64, 8)


def test_nothing_is_queued_behind_a_failed_command(device):
    with opencl_engine(device, gpu_c=False, backend="opencl") as engine:
        checked_run(engine, 20, 20, 20)
        (state,) = device_states_of(engine)
        resources = state._ready
        failed = cl.UserEvent(state.target.context)
        failed.set_status(-5)
        transfers = Transfers(resources, Recorder("device", None), cancelled=lambda: False)
        target = DeviceMatrix.in_rows(resources.buffers["raw"][0], (4, 4))
        upload = transfers.upload(None, np.ones((4, 4)), target, direct=False, after=[failed])
        with pytest.raises(DeviceError, match="status -5"):
            upload.staging.wait()
        link, window = resources.link, np.ones((4, 4))
        for command in (
            lambda: link.upload(window, target, [failed]),
            lambda: link.pack(resources.kernel, "a", None, None, [failed]),
            lambda: link.multiply(resources.kernel, 0, None, [failed]),
        ):
            with pytest.raises(DeviceError, match="status -5"):
                command()
