"""Plans for solvers, on imagined machines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.machines import HOST, emulating, gpu

from caldgemm import ConfigError
from caldgemm.on_device.factoring import lu_flops
from caldgemm.planning.resident import Limits
from caldgemm.planning.solvers import System, host_seconds, pitch_for, plan_solver

LIMITS = Limits(tile=None, k_tile=None, overlap=True, is_kernel_named=False, copy_threads=12)
H100, GEFORCE = emulating(gpu(groups_matrices=True)), emulating(gpu(1.3), teraflops=30)


def lu(order, right_sides=1):
    return System(order, order, right_sides, lu_flops(order, order), True, False)


@given(
    st.integers(1, 120_000),
    st.integers(1, 120_000),
    st.sampled_from([0, 1, 700, 50_000]),
    st.integers(20, 36),
    st.sampled_from([(True, False), (False, False), (False, True)]),
    st.tuples(*[st.integers(1, 100_000)] * 3, st.booleans()),
)
def test_every_plan_keeps_to_its_buffers(rows, columns, right_sides, budget_bits, state, product):
    budget, right_sides = 1 << budget_bits, right_sides or int(state[1])
    device = emulating(gpu(budget_bytes=budget, max_matrix_bytes=budget // (1 + rows % 4)))
    try:
        plan = plan_solver(System(rows, columns, right_sides, 10**9, *state), device, LIMITS)
    except ConfigError:
        assert 8 * (4 * 32 * rows + 5 * max(rows, columns)) > budget
        return
    assert plan.peak_device_bytes <= budget
    assert max(plan.matrices[1:]) <= device.max_matrix_bytes
    assert 8 * rows * pitch_for(max(plan.width, 1)) <= plan.matrices[1]
    assert plan.width >= columns or not plan.width % 32
    assert bool(plan.sides_width) == bool(right_sides)
    if tiles := plan.tiles_for(*product):
        assert all(edge <= most for edge, most in zip(tiles, plan.tiles, strict=True))


def test_a_matrix_stays_whole_for_as_long_as_it_fits():
    whole, cut = (plan_solver(lu(order), H100, LIMITS) for order in (90_000, 100_000))
    assert (whole.width, whole.strip_width) == (90_000, 0)
    assert cut.strip_width >= 4096 and 100_000 / cut.width <= 3


def test_the_rates_set_the_depth_from_which_products_are_emulated():
    def least_depth(device):
        plan = plan_solver(lu(32768), device, LIMITS)
        assert plan.emulates
        return next(k for k in (1 << p for p in range(15)) if plan.tiles_for(16384, k, k, False))

    assert least_depth(GEFORCE) <= 256 and 2048 <= least_depth(H100) <= 4096
    assert not plan_solver(lu(4096), H100, LIMITS).emulates


@pytest.mark.parametrize(
    ("system", "pays"),
    [
        (lu(500), False),
        (lu(4096), True),
        (System(20_000, 20_000, 1, 8 * 10**8, False, True), False),
    ],
)
def test_a_device_takes_only_what_it_would_finish_sooner(system, pays):
    assert (plan_solver(system, H100, LIMITS).seconds < host_seconds(system, HOST, 16)) == pays


def test_a_named_kernel_gets_block_columns_where_the_whole_matrix_leaves_it_no_room():
    named = LIMITS._replace(is_kernel_named=True)
    for budget in range(4 << 20, 8 << 20, 1 << 17):
        device = emulating(gpu(budget_bytes=budget, max_matrix_bytes=budget)).emulating
        assert plan_solver(lu(700), device, named).emulates
