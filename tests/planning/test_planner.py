"""The planner plans for imaginary machines."""

from collections import Counter
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import run_python
from support.machines import gpu, gpus, machine, shape
from support.simulation import simulate

from caldgemm import Config, ConfigError
from caldgemm.planning.planner import make_plan

GIB = 1 << 30


def tiles_of(worker):
    return [tile for batch in worker.batches for tile in batch]


def areas(plan):
    return [sum(tile.area for tile in tiles_of(worker)) for worker in plan.workers]


def assert_covers_once(plan, tiles):
    tiling = plan.tiling
    assert Counter(tile[:6] for tile in tiles) == Counter(tile[:6] for tile in tiling.tiles())
    assert sum(tile.area for tile in tiles) == tiling.m * tiling.n
    assert max(tile.top + tile.rows for tile in tiles) == tiling.m
    assert max(tile.left + tile.columns for tile in tiles) == tiling.n


def optional(strategy):
    return st.none() | strategy


switch = optional(st.booleans())
sizes = st.integers(1, 300) | st.integers(2000, 30_000)
configs = st.builds(
    Config,
    use_blas=switch,
    gpu_ratio=optional(st.floats(0, 1)),
    dynamic=switch,
    gpu_c=switch,
    tile=optional(st.integers(1500, 4000)),
    k_tile=optional(st.integers(1500, 4000)),
    bbuffers=optional(st.integers(1, 20)),
    overlap=switch,
    small_tiles=switch,
    strips=switch,
    balancing=optional(st.sampled_from(["count", "area", "speed"])),
)
cards = st.lists(st.tuples(st.floats(0.3, 60), st.floats(0.7, 60)), min_size=1, max_size=8)


@settings(max_examples=150)
@given(st.builds(shape, sizes, sizes, sizes, st.booleans(), st.booleans()), configs, cards)
def test_every_plan_covers_c_once_within_memory(product, config, cards):
    devices = [
        gpu(speed, f"gpu {i}", budget_bytes=int(memory * GIB), max_allocation_bytes=GIB // 4)
        for i, (speed, memory) in enumerate(cards)
    ]
    plan = make_plan(product, config, machine(*devices))

    assert_covers_once(plan, [tile for worker in plan.workers for tile in tiles_of(worker)])
    by_name = {device.name: device for device in devices}
    for worker in plan.workers:
        if device := by_name.get(worker.name):
            assert worker.device.peak_device_bytes <= device.budget_bytes
            assert worker.device.sizes.largest_bytes <= device.max_allocation_bytes
            assert worker.device.slots.b <= (config.bbuffers or np.inf)
            assert max(map(len, worker.batches), default=0) <= worker.device.slots.c
    # Whatever the true speeds, the dispatcher hands out each tile once.
    wrong_speeds = [w.flops_per_second * 3 ** (i % 3 - 1) for i, w in enumerate(plan.workers)]
    claimed = chain.from_iterable(simulate(plan, wrong_speeds).batches)
    assert_covers_once(plan, [tile for batch in claimed for tile in batch])


def test_planning_imports_no_opencl():
    run_python("import sys, caldgemm.planning.planner; assert 'pyopencl' not in sys.modules")


@pytest.mark.parametrize("sizes", [(16384,) * 3, (2048, 2048, 500_000), (500_000, 2048, 2048)])
def test_with_room_each_panel_goes_up_once(sizes):
    m, n, k = sizes
    plan = make_plan(shape(m, n, k), Config(), machine(gpu()))
    assert (plan.bytes_to_device, plan.bytes_from_device) == (8 * (m + n) * k, 8 * m * n)


def test_streamed_operands_do_not_pile_up_on_the_device():
    plan = make_plan(shape(2048, 2048, 500_000), Config(), machine(gpu()))
    assert plan.peak_device_bytes < plan.bytes_to_device / 3


def test_a_small_budget_blocks_near_the_least_traffic():
    n, budget = 32768, 4 * GIB
    slow_link = gpu(500.0, budget_bytes=budget)
    plan = make_plan(shape(n, n, n), Config(), machine(slow_link))
    least = 8 * 2 * n**3 / (budget / 8) ** 0.5  # with the whole budget spent on a square of C
    assert least < plan.bytes_to_device < 1.6 * least


def test_a_shallow_product_keeps_one_operand_whole():
    plan = make_plan(shape(100_000, 100_000, 1024), Config(), machine(gpu(budget_bytes=2 * GIB)))
    assert plan.bytes_to_device == 8 * 200_000 * 1024


@pytest.mark.parametrize(
    ("teraflops", "n", "kinds"),
    [
        (55.0, 700, ["blas"]),
        (55.0, 16384, ["opencl"]),
        (0.5, 16384, ["opencl", "blas"]),
        (0.005, 16384, ["blas"]),
    ],
)
def test_the_model_chooses_who_takes_part(teraflops, n, kinds):
    plan = make_plan(shape(n, n, n, pinned=False), Config(), machine(gpu(teraflops)))
    assert [worker.kind for worker in plan.workers] == kinds


def test_a_matrix_times_a_vector_stays_on_blas():
    assert not make_plan(shape(200_000, 1, 20_000, pinned=False), Config(), machine(gpu())).devices


def test_the_model_chooses_where_beta_is_applied():
    def host_share(m, k, pinned):
        plan = make_plan(shape(m, m, k, True, pinned), Config(), machine(gpu()))
        return plan.devices[0].routes.host_share

    assert host_share(32768, 1920, pinned=False) == 1
    assert 0 < host_share(32768, 1920, pinned=True) < 1
    assert host_share(8192, 8192, pinned=True) == 0.5


def test_a_host_that_copies_slowly_is_given_less_to_merge():
    def host_share(seen):
        busy = replace(machine(gpu()), seen_add_rate=seen)
        return (
            make_plan(shape(32768, 32768, 1920, True), Config(), busy).devices[0].routes.host_share
        )

    assert host_share(2e9) < host_share(12e9) < host_share(None)


def test_blas_leaves_cores_for_feeding():
    plan = make_plan(shape(16384, 16384, 16384), Config(), machine(*gpus([0.5, 0.5])))
    assert plan.workers[-1].threads == 14


def strips_plan(balancing, speeds=(10, 10), **settings):
    """Four rows of tiles by 8 whole columns and a sliver."""
    config = Config(use_blas=False, tile=1000, balancing=balancing, **settings)
    return make_plan(shape(4000, 8100, 500), config, machine(*gpus(speeds)))


def test_round_robin_deals_tiles_in_turn():
    first, second = map(tiles_of, strips_plan(None, strips=False).workers)
    assert len(first) == len(second) == 18
    assert {tile.column for tile in first} == {tile.column for tile in second} == set(range(9))


def test_strips_send_each_device_only_its_part_of_b():
    a_bytes, b_bytes = 8 * 4000 * 500, 8 * 500 * 8100
    assert strips_plan("area").bytes_to_device == 2 * a_bytes + b_bytes
    assert strips_plan(None, strips=False).bytes_to_device == a_bytes + 2 * b_bytes


def test_balancing_by_count_area_and_speed():
    assert [worker.tiles for worker in strips_plan("count").workers] == [18, 18]
    assert [worker.tiles for worker in strips_plan("area").workers] == [16, 20]
    assert areas(strips_plan("area", (30, 10))) == [16_000_000, 16_400_000]
    assert areas(strips_plan("speed", (30, 10))) == [24_300_000, 8_100_000]
    assert areas(strips_plan("speed")) == [16_200_000, 16_200_000]  # the sliver is spread


def test_an_absurd_tile_is_refused_before_any_is_listed():
    for devices in ([], [gpu()]):
        with pytest.raises(ConfigError, match="raise tile"):
            make_plan(shape(10**6, 10**6, 10**6), Config(tile=1), machine(*devices))


def test_a_tile_over_the_largest_allocation_is_refused():
    with pytest.raises(ConfigError, match=r"134217728 bytes in one buffer.*allows 1000000 bytes"):
        make_plan(
            shape(9000, 9000, 9000), Config(tile=4096), machine(gpu(max_allocation_bytes=10**6))
        )


def test_plans_stay_coarse_at_ten_times_the_usual_size():
    plan = make_plan(shape(327_680, 327_680, 327_680), Config(), machine(gpu()))
    assert plan.seconds / (plan.tiles * plan.tiling.slices) > 1e-3  # against microseconds to plan
