"""The dispatcher hands out tiles in simulated runs."""

from dataclasses import replace

import numpy as np
import pytest
from support.machines import gpu, gpus, machine, shape
from support.simulation import simulate

from caldgemm import Config
from caldgemm.planning.dispatch import Dispatcher
from caldgemm.planning.planner import make_plan

GIB = 1 << 30


@pytest.mark.parametrize("count", range(2, 9))
@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("gibibytes", [2, 68])
def test_stealing_ends_within_one_tile_of_the_ideal(count, strips, gibibytes):
    speeds = np.random.default_rng(count).uniform(1, 8, count)
    config = Config(use_blas=False, tile=4096, strips=strips, balancing="count")
    devices = [replace(device, budget_bytes=gibibytes * GIB) for device in gpus(speeds)]
    plan = make_plan(shape(50_000, 41_000, 20_000), config, machine(*devices))
    ideal, slowest_tile = plan.shape.flops / speeds.sum(), 2 * 4096**2 * 20_000 / speeds.min()
    assert simulate(plan, speeds * 1e12).makespan_seconds * 1e12 <= ideal + slowest_tile


@pytest.mark.parametrize(("count", "gibibytes"), [(2, 2), (4, 4), (4, 2)])
def test_stealing_leaves_balanced_blocks_whole(count, gibibytes):
    devices = [gpu(name=f"gpu {number}", budget_bytes=gibibytes * GIB) for number in range(count)]
    plan = make_plan(shape(32768, 32768, 32768), Config(use_blas=False), machine(*devices))
    assert plan.dynamic and max(map(len, plan.workers[0].batches)) > 1
    outcome = simulate(plan, [worker.flops_per_second for worker in plan.workers])
    assert outcome.batches == tuple(worker.batches for worker in plan.workers)


def test_a_block_too_long_for_its_device_is_cut_once():
    devices = [gpu(speed, f"gpu {speed}", budget_bytes=8 * GIB) for speed in (40, 50)]
    config = Config(use_blas=False, tile=4096, k_tile=1024, balancing="count")
    plan = make_plan(shape(16384, 32768, 200_000), config, machine(*devices))
    assert [list(map(len, worker.batches)) for worker in plan.workers] == [[16], [16]]
    slow, fast = simulate(plan, [40e12, 50e12]).batches
    assert (list(map(len, slow)), list(map(len, fast))) == ([14], [16, 1, 1])


def test_stealing_makes_up_for_a_device_that_is_slower_than_planned():
    def makespan(dynamic):
        config = Config(use_blas=False, tile=2048, k_tile=8192, dynamic=dynamic)
        plan = make_plan(shape(32768, 32768, 8192), config, machine(*gpus([10, 10])))
        return simulate(plan, [10e12, 2e12]).makespan_seconds / (plan.shape.flops / 12e12)

    assert makespan(dynamic=True) < 1.05
    assert makespan(dynamic=False) == pytest.approx(3)


@pytest.mark.parametrize("n", [4096, 8192, 16384])
def test_the_cpu_takes_no_tile_that_the_gpu_would_finish_sooner(n):
    plan = make_plan(shape(n, n, n), Config(use_blas=True, gpu_ratio=0.5), machine(gpu()))
    on_gpu, on_cpu = (worker.flops_per_second for worker in plan.workers)
    assert simulate(plan, [on_gpu, on_cpu]).makespan_seconds <= plan.shape.flops / on_gpu * 1.0001


def test_a_slow_start_does_not_tempt_the_cpu():
    plan = make_plan(shape(8192, 8192, 8192), Config(use_blas=True), machine(gpu()))
    dispatcher = Dispatcher(plan)
    device, blas = dispatcher.loads
    dispatcher.complete(device, dispatcher.claim(device, 0.0)[0], plan.seconds / 2)
    assert dispatcher.claim(blas, plan.seconds / 2) is None
