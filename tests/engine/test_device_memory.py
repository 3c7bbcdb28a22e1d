"""A device's buffers: bbuffers, reservations, and products larger than the budget."""

from itertools import product

import numpy as np
import pytest
from support import checked_run, eventually, integers, opencl_engine, operands
from support.machines import gpu

from caldgemm import CaldgemmWarning, Config, ConfigError, Engine
from caldgemm.engine.engine import ImplicitEngine, device_states_of
from caldgemm.execution import device_state
from caldgemm.families.packing import Packer
from caldgemm.planning.search import preallocated_tiling


def test_fewer_bbuffers_mean_exactly_the_planned_extra_uploads(device):
    uploads = []
    for bbuffers in (5, 4, 2, 1):
        with opencl_engine(device, tile=20, k_tile=30, bbuffers=bbuffers, gpu_c=False) as engine:
            uploads.append(checked_run(engine, 80, 100, 30).bytes_to_device)
            assert engine.plan(80, 100, 30, beta=-3.0).bytes_to_device == uploads[-1]
    panel = 8 * 20 * 30
    assert uploads == [panel * (9 + 3 * missing) for missing in (0, 1, 3, 4)]


@pytest.mark.parametrize("gpu_c", [None, False])
def test_enough_preallocation_means_no_allocation(device, gpu_c):
    with opencl_engine(device, preallocate=4, tile=32, k_tile=40, gpu_c=gpu_c) as engine:
        assert checked_run(engine, 128, 128, 40).allocations == 0
        assert checked_run(engine, 50, 100, 7).allocations == 0
        larger = checked_run(engine, 300, 300, 40)
        assert larger.allocations > 0
        assert "grew" in larger.notes[0]
        assert checked_run(engine, 300, 300, 40).allocations == 0


def test_preallocation_at_the_default_tile(device):
    with opencl_engine(device, preallocate=1) as engine:
        assert checked_run(engine, 300, 200, 100).allocations == 0


def test_reserve_means_no_allocation(device):
    with opencl_engine(device) as reserved, opencl_engine(device) as cold:
        reserved.reserve(300, 200, 100, beta=-3.0)
        assert checked_run(reserved, 300, 200, 100).allocations == 0
        assert checked_run(cold, 300, 200, 100).allocations > 0


@pytest.mark.parametrize("preallocate", [None, 10])
def test_reserving_covers_shares_that_move(preallocate):
    with opencl_engine("cpu", use_blas=True, tile=64, k_tile=64, preallocate=preallocate) as engine:
        if not preallocate:
            engine.reserve(640, 576, 64, beta=-3.0)
        assert [checked_run(engine, 640, 576, 64).allocations for _ in range(6)] == [0] * 6


def test_reserve_launches_every_packing_kernel(monkeypatch):
    """PoCL compiles at a kernel's first launch, which must not count as a call's time."""
    launched, geometry = set(), Packer.launch_geometry

    def spy(packer, raw, panel):
        launch = geometry(packer, raw, panel)
        launched.add((packer, launch[0]))
        return launch

    monkeypatch.setattr(Packer, "launch_geometry", spy)
    with opencl_engine() as engine:
        engine.reserve(50, 50, 50)
    assert sorted(name for _, name in launched) == ["pack_exact_fit"] * 2 + ["pack_guarded"] * 2


def test_a_second_reservation_keeps_the_first():
    with opencl_engine() as engine:
        engine.reserve(100, 100, 100, beta=-3.0)
        engine.reserve(300, 300, 300, beta=-3.0)
        assert checked_run(engine, 100, 100, 100).allocations == 0


@pytest.mark.parametrize(("m", "n", "order"), [(300, 1, "C"), (1, 300, "F"), (500, 70, "F")])
def test_plans_and_reservations_hold_for_any_storage_order(m, n, order):
    a, b, c = (np.asarray(x, order=order) for x in operands(m, n, 90))
    with opencl_engine(tile=64, bbuffers=1) as engine:
        plan = engine.plan(m, n, 90, order=order)
        engine.reserve(m, n, 90, order=order)
        np.testing.assert_array_equal(engine.matmul(a, b, c), a @ b)
        report = engine.last_report
    assert (report.allocations, report.bytes_to_device) == (0, plan.bytes_to_device)
    assert report.peak_device_bytes <= plan.peak_device_bytes


@pytest.mark.parametrize("fixed", [{"tile": 256}, {"k_tile": 200}, {}], ids=str)
def test_preallocation_fits_what_is_unset_to_the_budget(fixed):
    with opencl_engine(preallocate=2, device_memory=1 << 20, **fixed) as engine:
        assert checked_run(engine, 300, 300, 300).peak_device_bytes <= 1 << 20


def test_preallocation_stops_shrinking_tiles_at_the_kernels_padding():
    cramped = gpu(budget_bytes=300_000)  # one padded tile of 128 x 128 takes 131,072
    assert preallocated_tiling([cramped], Config()) == (128, 32)


def test_growth_of_staging_alone_shows_in_the_note():
    a, b, c = operands(64, 64, 40)
    with opencl_engine(tile=32) as engine:
        engine.matmul(a, b, c)
        engine.matmul(a.astype(">f8"), b, c)
        report = engine.last_report
    assert report.notes[-1].endswith(f" and {report.peak_host_bytes} for staging")


@pytest.mark.parametrize(("m", "n", "k"), [(700, 700, 700), (4, 4, 300_000), (1500, 900, 40)])
def test_a_problem_larger_than_the_budget(device, m, n, k):
    with opencl_engine(device, device_memory=1 << 20) as engine:
        plan = engine.plan(m, n, k)
        assert (engine.matmul(np.ones((m, k)), np.ones((k, n))) == k).all()
        report = engine.last_report
    assert report.peak_device_bytes <= plan.peak_device_bytes <= 1 << 20
    assert report.peak_host_bytes <= plan.peak_host_bytes
    assert report.bytes_to_device == plan.bytes_to_device


def test_pools_stay_within_the_budget_as_shapes_change():
    with opencl_engine(device_memory=600_000) as engine:
        for sizes in product((30, 400), repeat=3):
            checked_run(engine, *sizes)
            assert device_states_of(engine)[0].held_bytes <= 600_000


def test_a_budget_too_small_for_one_tile_says_what_is_needed(device):
    c = np.zeros((70, 70))
    with opencl_engine(device, device_memory=100) as engine:
        with pytest.raises(ConfigError, match=r"needs \d+ bytes.*allows 100 bytes"):
            engine.matmul(np.ones((70, 70)), np.ones((70, 70)), c)
    assert not c.any()


def test_only_an_implicit_engine_frees_its_buffers_when_idle(device, monkeypatch):
    monkeypatch.setattr(device_state, "_IDLE_SECONDS", 0.05)
    config = Config(devices=device, use_blas=False)
    with Engine(config) as explicit, ImplicitEngine(config) as implicit:
        checked_run(explicit, 64, 64, 64)
        for _ in range(2):
            assert checked_run(implicit, 64, 64, 64).allocations
            eventually(lambda: not device_states_of(implicit)[0].held_bytes)
        assert not checked_run(explicit, 64, 64, 64).allocations


def test_an_implicit_engine_frees_large_buffers_before_a_call_returns(device, monkeypatch):
    monkeypatch.setattr(device_state, "_IDLE_SECONDS", 600)
    config = Config(devices=device, use_blas=False)
    with Engine(config) as explicit, ImplicitEngine(config) as implicit:
        (state,) = device_states_of(implicit)
        monkeypatch.setattr(device_state, "_LARGE_SHARE", (2 << 20) / state.device.memory_bytes)
        checked_run(implicit, 8, 8, 8)
        assert state.held_bytes
        for engine in (explicit, implicit) * 2:
            checked_run(engine, 500, 500, 500)
            assert bool(device_states_of(engine)[0].held_bytes) == (engine is explicit)


def test_the_budget_follows_the_memory_that_others_leave(monkeypatch):
    with opencl_engine(use_blas=None, gpu_ratio=1.0) as engine:
        (state,) = device_states_of(engine)

        def peak_with(left_bytes):
            free_bytes = lambda device: left_bytes - state.held_bytes  # noqa: E731
            monkeypatch.setattr(type(state.device), "free_bytes", free_bytes)
            return checked_run(engine, 500, 500, 500).peak_device_bytes

        assert 0 < peak_with(2 << 20) <= state.held_bytes < 2 << 20 < peak_with(1 << 30)
        with pytest.warns(CaldgemmWarning, match="out of memory"):
            assert not peak_with(100)


@pytest.mark.parametrize("free_mib", [24, 79, 141])
def test_asking_for_all_of_a_card_gives_no_less_than_the_default_share(monkeypatch, free_mib):
    with opencl_engine(device_memory=free_mib << 20) as engine:
        (state,) = device_states_of(engine)
        monkeypatch.setattr(type(state.device), "free_bytes", lambda device: free_mib << 20)
        state.look_for_free_memory()
        assert 0.85 <= state.budget_bytes / (free_mib << 20) <= 0.9


def test_a_card_that_others_share_is_not_blamed_for_a_limit_on_tiles(monkeypatch):
    monkeypatch.setattr("caldgemm.planning.search.MAX_TILES", 10)
    stack = integers(7 * 8, 8).reshape(7, 8, 8)
    with opencl_engine(tile=4) as engine:
        (state,) = device_states_of(engine)
        monkeypatch.setattr(type(state.device), "free_bytes", lambda device: 2 << 20)
        np.testing.assert_array_equal(engine.matmul(stack, stack), stack @ stack)
        with pytest.raises(ConfigError, match="over the limits"):
            checked_run(engine, 40, 40, 8)
