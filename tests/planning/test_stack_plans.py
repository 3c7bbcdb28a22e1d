"""The planner treats a stack as one job, on imagined machines."""

import pytest
from support.machines import emulating, gpu, machine

from caldgemm import Config
from caldgemm.planning.emulation import faster_plan
from caldgemm.planning.facts import Shape, Storage
from caldgemm.planning.planner import make_plan

GPU = gpu(groups_matrices=True)


def stack(count, edge, joins=True):
    return Shape(edge, edge, edge, False, *[Storage(pinned=True, joins=joins)] * 3, count=count)


@pytest.mark.parametrize(("count", "edge"), [(3000, 128), (400, 384), (50, 1280)])
def test_a_long_stack_keeps_the_link_busy(count, edge):
    plan = make_plan(stack(count, edge), Config(), machine(GPU))
    (device,) = plan.devices
    assert plan.bytes_to_device == 2 * plan.bytes_from_device == 16 * count * edge**2
    assert plan.tiles >= 8 and plan.seconds < 1.2 * device.estimate.link_seconds
    assert 2 * device.look_ahead <= device.slots.raw


def test_matrices_that_lie_apart_are_not_grouped():
    assert make_plan(stack(50, 1280, joins=False), Config(), machine(GPU)).tiling.group == 1


def test_tiny_matrices_stay_on_blas():
    assert not make_plan(stack(10**6, 12), Config(), machine(GPU)).devices


def test_large_matrices_are_emulated():
    shape = stack(3, 20000)
    plan = faster_plan(shape, [emulating(GPU)], lambda on: make_plan(shape, Config(), machine(*on)))
    assert plan.devices[0].emulates and plan.peak_device_bytes <= GPU.budget_bytes
    assert plan.bytes_to_device == 3 * 16 * 20000**2
