"""Plans for a triangle of C, on imaginary machines."""

from dataclasses import replace

import pytest
from support.machines import emulating, gpu, gpus, machine, shape

from caldgemm import Config
from caldgemm.planning.emulation import faster_plan
from caldgemm.planning.planner import make_plan
from caldgemm.planning.walks import Region, Triangles


def gram(n, k, triangle="lower", pinned=True):
    return replace(shape(n, n, k, pinned=pinned), triangle=triangle, is_gram=True)


@pytest.mark.parametrize("triangle", ["lower", "upper"])
@pytest.mark.parametrize("sizes", [(16384, 32768), (15001, 70001), (40000, 3000), (700, 900_000)])
@pytest.mark.parametrize("pinned", [True, False])
def test_a_gram_matrix_is_uploaded_once(triangle, sizes, pinned):
    plan = make_plan(gram(*sizes, triangle, pinned), Config(use_blas=False), machine(gpu()))
    assert plan.bytes_to_device == 8 * sizes[0] * sizes[1]
    assert plan.tiling.tile_rows == plan.tiling.tile_columns


@pytest.mark.parametrize("triangle", ["lower", "upper"])
@pytest.mark.parametrize("devices", [gpus([55, 20, 9]), [gpu(budget_bytes=1 << 30)]])
def test_the_workers_cover_the_triangle_once(triangle, devices):
    plan = make_plan(gram(30000, 20000, triangle), Config(gpu_ratio=0.8), machine(*devices))
    tiles = [tile for worker in plan.workers for batch in worker.batches for tile in batch]
    edge = plan.tiling.grid[0]
    lower = [(row, column) for row in range(edge) for column in range(row + 1)]
    assert sorted(tile[:2] if triangle == "lower" else tile[1::-1] for tile in tiles) == lower
    assert plan.workers[-1].flops == pytest.approx(0.2 * plan.shape.flops, rel=0.2)
    assert plan.peak_device_bytes <= devices[0].budget_bytes


@pytest.mark.parametrize("lead", [1, 3, 8, 40])
@pytest.mark.parametrize("slices", [1, 2, 5])
def test_the_walks_phases_add_up_to_its_triangle(lead, slices):
    walk, region = Triangles("lower", lead), Region(13, 13, slices)
    a, b, steps, _, tiles, _, paired = map(sum, zip(*walk.phases(region), strict=True))
    assert (tiles, steps) == (91, 91 * slices)
    assert a == b == paired == 13 * slices


def test_a_large_gram_matrix_is_emulated():
    product, config = gram(32768, 32768), Config(use_blas=False)
    plan = faster_plan(
        product, [emulating(gpu())], lambda some: make_plan(product, config, machine(*some))
    )
    assert plan.devices[0].emulates
