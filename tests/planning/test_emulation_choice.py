"""The model chooses between the native kernel and emulation, on imaginary machines."""

import pytest
from support.machines import HOST, emulating, gpu, machine, shape

from caldgemm import Config
from caldgemm.planning.emulation import faster_plan
from caldgemm.planning.facts import DeviceRates, HostRates
from caldgemm.planning.planner import make_plan

H100 = emulating(gpu())
H100_ON_AN_IDLE_LINK = emulating(gpu(rates=DeviceRates(54e12, 55e9, 54e9, 99e9)), teraflops=116.0)
GAMING_CARD = emulating(gpu(1.2, budget_bytes=20 << 30), teraflops=30.0)


def planned(product, *devices, host=HOST, **settings):
    config = Config(use_blas=False, **settings)
    return faster_plan(
        product, devices, lambda some: make_plan(product, config, machine(*some, host=host))
    )


@pytest.mark.parametrize(
    ("device", "sizes", "emulates"),
    [
        (H100, (32768, 32768, 32768), True),
        (H100, (16384, 16384, 16384), True),
        (H100, (32768, 32768, 512), False),  # shallow
        (H100, (32768, 32768, 1920), False),  # these three wait for the link
        (H100, (2048, 2048, 500_000), False),
        (H100, (500_000, 2048, 2048), False),
        (GAMING_CARD, (32768, 32768, 512), True),
        (GAMING_CARD, (2048, 2048, 2048), True),
    ],
)
def test_a_product_is_emulated_only_where_that_is_faster(device, sizes, emulates):
    plan = planned(shape(*sizes), device)
    assert plan.devices[0].emulates is emulates
    assert bool(plan.notes) is not emulates


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize(
    ("device", "edge", "emulates"),
    [
        (H100_ON_AN_IDLE_LINK, 4096, False),
        (H100_ON_AN_IDLE_LINK, 8192, True),
        (H100_ON_AN_IDLE_LINK, 16384, True),
        (GAMING_CARD, 1536, True),
    ],
)
def test_a_quick_host_lets_shorter_products_be_emulated(device, edge, pinned, emulates):
    host = HostRates(blas_flops_per_thread=60e9, copy_per_thread=9e9, copy_total=95e9)
    plan = planned(shape(edge, edge, edge, pinned=pinned), device, host=host)
    assert plan.devices[0].emulates is emulates


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize(("edge", "emulates"), [(8192, False), (12000, True)])
def test_emulation_must_win_back_its_fixed_cost(edge, pinned, emulates):
    on_a_busy_link = emulating(gpu(rates=DeviceRates(54e12, 45e9, 52e9, 64e9)), teraflops=116.0)
    host = HostRates(blas_flops_per_thread=60e9, copy_per_thread=6e9, copy_total=60e9)
    plan = planned(shape(edge, edge, edge, pinned=pinned), on_a_busy_link, host=host)
    assert plan.devices[0].emulates is emulates


def test_each_device_takes_its_faster_kernel():
    plan = planned(shape(32768, 32768, 32768), H100, gpu(name="native only"))
    assert [device.kernel.name for device in plan.devices] == ["int8", "imagined"]


@pytest.mark.parametrize(
    ("edge", "gibibytes", "strassen"),
    [(32768, 68, True), (49152, 68, True), (16384, 68, False), (32768, 6, False)],
)
def test_slices_are_deep_enough_for_strassen_where_size_and_memory_allow(edge, gibibytes, strassen):
    plan = planned(shape(edge, edge, edge), emulating(gpu(budget_bytes=gibibytes << 30)))
    assert (plan.tiling.k_tile > 8192) is strassen


@pytest.mark.parametrize("gibibytes", [1, 4, 20, 68])
def test_panels_and_scratch_stay_within_the_budget(gibibytes):
    device = emulating(gpu(1.0, budget_bytes=gibibytes << 30))
    (part,) = planned(shape(40000, 30000, 50000), device).devices
    sizes, slots = part.sizes, part.slots
    residues = 28 if sizes.depth > 8192 else 16
    panels = (slots.a * sizes.rows + slots.b * sizes.columns) * ((9 + residues) * sizes.depth + 64)
    tiles = sizes.rows * sizes.columns * (8 * slots.c + residues)
    assert part.emulates
    assert part.peak_device_bytes == panels + tiles + slots.raw * sizes.raw_bytes <= gibibytes << 30


def test_a_depth_that_only_the_native_kernel_takes_stays_native():
    plan = planned(shape(8192, 8192, 65536), GAMING_CARD, k_tile=65536)
    assert not plan.devices[0].emulates and "too large for the int8 kernel" in plan.notes[0]
