"""Run on every rank by test_mpi.py: layouts and products, on whole numbers, so exactly."""

import itertools
import threading
from unittest import mock

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support import integers, operands

from caldgemm import Config
from caldgemm.diagnostics.verification import fill_random
from caldgemm.engine.node_share import share_of_node
from caldgemm.engine.scheduler import Scheduler
from caldgemm.mpi import DistributedMatrix, Grid, gather, network, pdgemm, scatter, summa
from caldgemm.mpi.grid import state_of
from caldgemm.mpi.verification import DistributedCheck

WORLD = MPI.COMM_WORLD
TRANSPOSES = list(itertools.product((False, True), repeat=2))


def dealt(length, block, processes, source, process):
    return [i for i in range(length) if (i // block + source) % processes == process]


def spread(grid, whole, block=(3, 2), source=(0, 0), store=np.asfortranarray):
    """By the layout's definition, and with no help from the package."""
    held = map(dealt, whole.shape, block, grid.shape, source, grid.coordinates)
    local = store(whole[np.ix_(*held)])
    return DistributedMatrix(grid, whole.shape, block, source=source, local=local)


def assert_holds(matrix, whole):
    assert matrix.shape == whole.shape
    assert_array_equal(matrix.local, whole[np.ix_(matrix.rows, matrix.columns)])


def check_product(
    grid, sizes, layouts=((),) * 3, flags=(False, False), store=np.asfortranarray, depth=None
):
    a, b, c = operands(*sizes)
    stored = a.T if flags[0] else a, b.T if flags[1] else b, c
    left, right, result = (
        spread(grid, whole, *layout, store=store)
        for whole, layout in zip(stored, layouts, strict=True)
    )
    assert pdgemm(2.0, left, right, -3.0, result, *flags, depth=depth) is result
    assert_holds(result, 2 * a @ b - 3 * c)
    assert_holds(left, stored[0])
    assert_holds(right, stored[1])
    assert grid.last_report.flops == 2 * result.local.size * sizes[2]


def case_ranks_fill_the_grid_in_either_order(grid):
    assert grid.coordinates == np.unravel_index(WORLD.rank, grid.shape)
    with Grid(order="F", config=Config(devices="none")) as other:
        assert other.shape == grid.shape  # these tests' grids are the squarest
        assert other.coordinates == np.unravel_index(WORLD.rank, grid.shape, order="F")
        check_product(other, (11, 9, 14), flags=(True, False), depth=5)
    with Grid(grid.shape[::-1], config=Config(devices="none")) as tall:
        check_product(tall, (11, 9, 14), flags=(False, True), depth=5)


def case_scatter_and_gather(grid):
    root, source = WORLD.size - 1, (grid.shape[0] - 1, grid.shape[1] - 1)
    for shape in (13, 10), (1, 1), (0, 4):
        whole = integers(*shape)
        given = whole.astype(np.int32) if WORLD.rank == root else None
        matrix = scatter(grid, given, (2, 3), source=source, root=root)
        assert_array_equal(matrix.local, spread(grid, whole, (2, 3), source).local, strict=True)
        assert_holds(matrix, whole)
        if (back := gather(matrix)) is not None:
            assert_array_equal(back, whole, strict=True)
        assert (back is None) == (WORLD.rank != 0)


def case_every_transpose_with_ragged_edges(grid):
    for flags in TRANSPOSES:
        check_product(grid, (13, 9, 17), [[(4, 4)]] * 3, flags, depth=6)
        check_product(grid, (1, 2, 3), [[(4, 4)]] * 3, flags)  # some ranks hold nothing


def case_unrelated_blocks_and_sources(grid):
    random = np.random.default_rng(8)
    for flags in TRANSPOSES * 3:
        layouts = [(random.integers(1, 8, 2), random.integers(0, grid.shape)) for _ in "abc"]
        sizes = random.integers(1, 30, 3)
        check_product(grid, sizes, layouts, flags, depth=random.integers(4, 20))


def case_any_strides(grid):
    def with_gaps(part):
        return np.repeat(part[::-1], 2, axis=1)[::-1, ::2]

    for store in np.ascontiguousarray, with_gaps, lambda part: part.astype(">f8"):
        check_product(grid, (12, 7, 9), flags=(False, True), store=store, depth=4)


def case_a_descriptors_memory_is_updated_and_its_padding_is_not(grid):
    a, b, c = operands(10, 11, 6)
    part = spread(grid, c, (2, 3), (0, grid.shape[1] - 1)).local
    rows, leading = part.shape[0], part.shape[0] + 3
    for flat in False, True:
        memory = np.full((leading, part.shape[1]), -7.0, order="F")
        memory[:rows] = part
        descriptor = np.array([1, 0, 10, 11, 2, 3, 0, grid.shape[1] - 1, leading], np.int32)
        given = memory.ravel(order="F") if flat else memory
        result = DistributedMatrix.from_descriptor(grid, descriptor, given)
        pdgemm(1.0, spread(grid, a), spread(grid, b), 1.0, result)
        assert_array_equal(memory[:rows], (a @ b + c)[np.ix_(result.rows, result.columns)])
        assert (memory[rows:] == -7).all()


def case_without_c_the_result_is_new(grid):
    a, b, _ = operands(9, 9, 9)
    left, right = spread(grid, a, (2, 4), (0, grid.shape[1] - 1)), spread(grid, b)
    assert_holds(pdgemm(2, left, right, np.nan), 2 * a @ b)
    assert_holds(pdgemm(2, left, right, trans_a=True, trans_b=True), 2 * a.T @ b.T)


def case_what_blas_does_not_read_is_not_read(grid):
    a, b, c = operands(7, 8, 9)
    for alpha, left, beta, old, expected in (
        (1.0, a, 0.0, c * np.nan, a @ b),
        (0.0, a * np.nan, 2.0, c, 2 * c),
        (0.0, a * np.nan, 0.0, c * np.nan, 0 * c),
        (1.0, a[:, :0], 2.0, c, 2 * c),
        (1.0, a[:0], 2.0, c[:0], c[:0]),
    ):
        right, result = spread(grid, b[: left.shape[1]]), spread(grid, old)
        assert_holds(pdgemm(alpha, spread(grid, left), right, beta, result, depth=4), expected)


def case_nan_and_infinity_reach_their_own_rows(grid):
    a, expected = np.ones((6, 7)), np.full((6, 5), 7.0)
    a[1, 6], a[4, 0], expected[1], expected[4] = np.inf, np.nan, np.inf, np.nan
    assert_holds(pdgemm(1, spread(grid, a), spread(grid, np.ones((7, 5))), depth=3), expected)


def case_c_may_be_an_input(grid):
    whole = integers(12, 12)
    x = spread(grid, whole)
    assert_holds(pdgemm(1, x, x, 1, x, trans_b=True, depth=2), whole @ whole.T + whole)


def case_windows_update_a_trailing_matrix(grid):
    whole = integers(19, 17)
    x = spread(grid, whole)
    pdgemm(-1, x[5:, :5], x[:5, 5:], 1, x[5:, 5:], depth=3)
    whole[5:, 5:] -= whole[5:, :5] @ whole[:5, 5:]
    assert_holds(x, whole)
    window = x[1:, 3:][3:-2, 2:]
    assert_holds(pdgemm(1, window, x[7:, 1:4]), whole[4:-2, 5:] @ whole[7:, 1:4])
    assert (back := gather(window)) is None or np.array_equal(back, whole[4:-2, 5:])
    assert x[9:2, :].shape == (0, 17)


def case_long_messages_are_cut(grid):
    limits = {"BROADCAST_ELEMENTS": 23, "MESSAGE_ELEMENTS": 7, "_COPY_EDGE": 3}
    with mock.patch.multiple(network, **limits), Grid(grid.shape, config=grid.config) as small:
        check_product(small, (19, 8, 7), flags=(True, False), depth=7)
        whole = integers(17, 5)
        assert (back := gather(scatter(small, whole, 2))) is None or np.array_equal(back, whole)


def case_the_next_panels_arrive_during_a_product(grid):
    second_pair, gathered = threading.Event(), []
    gather_panels, compute = summa.gather_panels, Scheduler.compute

    def gather_and_count(*arguments):
        gathered.append(gather_panels(*arguments))
        if len(gathered) == 2:
            second_pair.set()
        return gathered[-1]

    def compute_late(*arguments, **keywords):
        assert second_pair.wait(20)
        return compute(*arguments, **keywords)

    with (
        mock.patch.object(summa, "gather_panels", gather_and_count),
        mock.patch.object(Scheduler, "compute", compute_late),
    ):
        check_product(grid, (9, 9, 22), [[(1, 1)]] * 3, depth=5)
    assert [left.shape[1] for left, _ in gathered] == [5, 5, 5, 5, 2]
    assert len({left.ctypes.data for left, _ in gathered}) == 2


def case_panels_are_deep_but_fit_in_memory(grid):
    c, state = DistributedMatrix(grid, (12, 12), 1), state_of(grid)
    assert summa.choose_depth(c, 3000) == 1500
    with mock.patch.object(state, "any_gpu", True):
        assert [summa.choose_depth(c, k) for k in (100, 20000, 65536)] == [100, 10000, 8192]
        room = 4 * 2 * 8 * sum(c.local.shape) * (1000 if WORLD.rank == WORLD.size - 1 else 9000)
        with mock.patch.object(state, "memory_bytes", room):
            assert summa.choose_depth(c, 20000) == 1000


def case_the_callers_messages_are_left_alone(grid):
    inbox = np.zeros(1)
    waiting = WORLD.Irecv(inbox, MPI.ANY_SOURCE)
    check_product(grid, (6, 6, 6), flags=(True, True))
    WORLD.Send(np.array([42.0]), WORLD.rank)
    waiting.Wait()
    assert inbox[0] == 42


def case_a_grid_on_some_of_the_ranks(grid):
    half = WORLD.Split(WORLD.rank % 2)
    with Grid(comm=half, config=Config(devices="none")) as part:
        check_product(part, (7 + WORLD.rank % 2, 6, 9), depth=4)
        assert part.config == share_of_node(Config(devices="none"), WORLD.rank, WORLD.size)
    half.Free()


def case_the_check_finds_one_wrong_element(grid):
    for flags in TRANSPOSES:
        shapes = (50, 30) if flags[0] else (30, 50), (40, 50) if flags[1] else (50, 40), (30, 40)
        a, b, c = (DistributedMatrix(grid, shape, 4) for shape in shapes)
        for number, matrix in enumerate((a, b, c)):
            fill_random(matrix.local, (number, WORLD.rank))
        check = DistributedCheck(-1.5, a, b, 0.5, c, *flags)
        pdgemm(-1.5, a, b, 0.5, c, *flags)
        assert check.check().passed
    for error in 1e-10, np.nan:
        c[29:, 39:].local[...] += error
        verdict = check.check()
        assert (verdict.wrong, verdict.where) == (1, (29, -1))
