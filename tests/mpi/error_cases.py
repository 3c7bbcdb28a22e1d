"""Run on every rank by test_mpi.py: whatever goes wrong on the last rank raises on all."""

import signal
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
from mpi.product_cases import assert_holds, check_product, spread
from mpi4py import MPI
from support import operands

from caldgemm import CaldgemmError, Config, ConfigError, DeviceError, Engine, Placement
from caldgemm.engine.scheduler import Scheduler
from caldgemm.mpi import DistributedMatrix, Grid, gather, network, pdgemm, scatter, summa
from caldgemm.mpi.grid import RankState

WORLD = MPI.COMM_WORLD
LAST = WORLD.size - 1
IS_LAST = WORLD.rank == LAST


@contextmanager
def raises(kind, words, rank=LAST):
    try:
        yield
    except BaseException as error:
        assert type(error) is kind and words in str(error), repr(error)
        assert rank is None or str(error).startswith(f"rank {rank}: "), repr(error)
    else:
        raise AssertionError(f"no {kind.__name__} on rank {WORLD.rank}")


def on_last(bad, good):
    return bad if IS_LAST else good


def failing(owner, name, error, after=0):
    """On the last rank, the function works so many times and then raises."""
    original, calls = getattr(owner, name), []

    def fail_in_time(*arguments, **keywords):
        calls.append(None)
        if len(calls) > after:
            raise error
        return original(*arguments, **keywords)

    return on_last(mock.patch.object(owner, name, fail_in_time), nullcontext())


def case_bad_grids(grid):
    blas = Config(devices="none")
    with raises(ValueError, f"a 5x7 grid needs 35 ranks, not {WORLD.size}"):
        Grid(on_last((5, 7), grid.shape))
    with raises(ValueError, "order must be 'C' or 'F'"):
        Grid(order=on_last("row", "C"))
    with raises(TypeError, "config must be"):
        Grid(config=on_last({}, blas))
    with raises(ConfigError, "core 99999"):
        placement = on_last(Placement(feed_cores=(99999,)), None)
        Grid(config=Config(devices="none", placement=placement))
    with raises(TypeError, "intracommunicator", rank=None):
        Grid(comm=MPI.Intracomm(MPI.COMM_NULL))


def case_bad_matrices(grid):
    good = spread(grid, np.ones((6, 6))).local
    for kind, words, local in (
        (ValueError, "local is (7, 7)", np.ones((7, 7))),
        (TypeError, "not float32", good.astype(np.float32)),
    ):
        with raises(kind, words):
            DistributedMatrix(grid, (6, 6), (3, 2), local=on_last(local, good))
    with raises(ValueError, "block must be at least 1"):
        DistributedMatrix(grid, (6, 6), on_last(0, 2))
    with raises(ValueError, "source (9, 0) lies outside"):
        DistributedMatrix(grid, (6, 6), source=on_last((9, 0), (0, 0)))
    for words, leading, memory in (
        ("leading dimension is 1", 1, np.ones(36)),
        ("but there are 2", 6, np.ones(2)),
        ("but the memory is (7, 6)", 6, np.ones((7, 6), order="F")),
        ("flat or column-major", 6, np.ones((6, 6))),
    ):
        with raises(ValueError, words):
            descriptor = [1, 0, 6, 6, 3, 2, 0, 0, on_last(leading, 6)]
            DistributedMatrix.from_descriptor(grid, descriptor, on_last(memory, np.ones(36)))
    for kind, words, array in (
        (TypeError, "must pass the array", None),
        (TypeError, "real numbers", np.ones((2, 2), complex)),
        (ValueError, "must be a matrix", np.ones(3)),
    ):
        with raises(kind, words):
            scatter(grid, array, root=LAST)
    matrix = DistributedMatrix(grid, (4, 4))
    with raises(ValueError, "root must be"):
        gather(matrix, root=on_last(WORLD.size, 0))
    with raises(ValueError, "step must be 1", rank=None):
        matrix[::2, :]
    with raises(TypeError, "two slices", rank=None):
        matrix[0]


def case_bad_arguments_leave_c_alone(grid):
    wholes = operands(6, 7, 8)
    a, b, c = (spread(grid, whole) for whole in wholes)
    frozen = spread(grid, wholes[2])
    frozen.local.flags.writeable = False
    repeated = spread(grid, wholes[2], store=lambda part: np.ndarray(part.shape, strides=(0, 0)))
    with Grid(grid.shape, config=grid.config) as other:
        stranger = spread(other, wholes[1])
    good = {"alpha": 1.0, "a": a, "b": b, "beta": 0.0, "c": c}
    for kind, words, bad in (
        (TypeError, "alpha must be a real number", {"alpha": 1j}),
        (TypeError, "a must be a DistributedMatrix", {"a": wholes[0]}),
        (ValueError, "inner sizes differ", {"trans_a": True}),
        (ValueError, "c is (5, 7)", {"c": c[1:, :]}),
        (ValueError, "read-only", {"c": frozen}),
        (ValueError, "overlaps itself", {"c": repeated}),
        (ValueError, "b lies on another Grid", {"b": stranger}),
        (ValueError, "depth must be at least 1", {"depth": 0}),
    ):
        with raises(kind, words):
            pdgemm(**good | on_last(bad, {}))
    with raises(CaldgemmError, "this grid is closed", rank=None):
        pdgemm(1.0, stranger, stranger, trans_a=True)
    assert_holds(c, wholes[2])


def case_ranks_that_disagree(grid):
    if WORLD.size == 1:
        return
    x = spread(grid, np.ones((6, 6)))
    with raises(ValueError, "alpha is 0.0 here, but 1.0 on rank 0"):
        pdgemm(on_last(0.0, 1.0), x, x)
    with raises(ValueError, "trans_b is True here"):
        pdgemm(1.0, x, x, trans_b=IS_LAST)
    with raises(ValueError, "a is "):
        pdgemm(1.0, on_last(x[1:, :], x[:5, :]), x)
    with raises(ValueError, "c is None here"):
        pdgemm(1.0, x, x, 0.0, on_last(None, x))
    with raises(ValueError, "block is (3, 3) here"):
        scatter(grid, np.ones((6, 6)), on_last(3, 2))


def case_failures_in_the_middle(grid):
    for kind, words, fault in (
        (MemoryError, "no room", failing(RankState, "buffers", MemoryError("no room"))),
        (DeviceError, "lost", failing(Scheduler, "compute", DeviceError("lost"))),
        (DeviceError, "lost", failing(Scheduler, "compute", DeviceError("lost"), after=3)),
        (CaldgemmError, "closed", failing(Engine, "submit", CaldgemmError("closed"), after=1)),
        (CaldgemmError, "OSError: bus", failing(network, "_copy_band", OSError("bus"), after=2)),
    ):
        with fault, raises(kind, words):
            check_product(grid, (12, 12, 12), flags=(True, False), depth=3)
        assert grid.last_report is None
    with failing(network, "_copy_band", MemoryError()), raises(MemoryError, "MemoryError"):
        scatter(grid, np.ones((6, 6)), 1)
    check_product(grid, (12, 12, 12), depth=3)


def case_no_product_outlives_an_interrupt(grid):
    compute, gather_panels, running = Scheduler.compute, summa.gather_panels, []

    def compute_slowly(*arguments, **keywords):
        running.append(None)
        time.sleep(0.1)
        report = compute(*arguments, **keywords)
        running.pop()
        return report

    def interrupt_the_second_gather(a, b, span, *buffers):
        if IS_LAST and span.start:
            signal.raise_signal(signal.SIGINT)
        return gather_panels(a, b, span, *buffers)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with (
        mock.patch.object(Scheduler, "compute", compute_slowly),
        mock.patch.object(summa, "gather_panels", interrupt_the_second_gather),
        raises(KeyboardInterrupt, "KeyboardInterrupt"),
    ):
        check_product(grid, (6, 6, 12), depth=3)
    assert not running
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    check_product(grid, (6, 6, 12), depth=3)
