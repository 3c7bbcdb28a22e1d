"""What a real engine decides on cards that nobody here has run."""

import json
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from support import cards
from support.cards import CARDS
from support.machines import shape
from support.posing import settle

from caldgemm import Config, Engine
from caldgemm.engine import adaptive_planner, calibration
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.engine import device_states_of
from caldgemm.engine.set_up import awaiting_set_up
from caldgemm.planning.on_card import CardProduct
from caldgemm.planning.resident import Tiles
from caldgemm.planning.solvers import System
from caldgemm.report import WorkerReport

SETS_UP_BESIDE = True
LARGE = (32768,) * 3


@pytest.fixture
def install(monkeypatch, tmp_path):
    return partial(cards.install, monkeypatch, tmp_path)


def planned(sizes, **settings):
    with Engine(Config(**settings)) as engine:
        return engine.plan(*sizes)


def scheduler_of(engine):
    return engine._resources.scheduler


def names(plan):
    return [worker.name for worker in plan.workers if worker.device]


@pytest.mark.parametrize("edge", [4096, 16384, 32768])
@pytest.mark.parametrize(
    ("main", "weak"),
    [("RTX 4090", "Ryzen iGPU"), ("RTX 4090", "T400"), ("H100", "T400"), ("H100", "RX 7900 XTX")],
)
def test_a_weak_second_card_changes_nothing(install, main, weak, edge):
    install(main)
    alone = planned((edge,) * 3)
    install(weak, main)
    both = planned((edge,) * 3)
    assert (both.tiling, both.workers) == (alone.tiling, alone.workers)
    assert f"{weak} is left out, since it would add too little" in both.notes


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_weak_card_that_is_named_takes_part(install, monkeypatch, by_variable):
    install("RTX 4090", "T400")
    if by_variable:
        monkeypatch.setenv("CALDGEMM_DEVICES", "gpu:0,1")
    plan = planned(LARGE, devices=None if by_variable else "gpu:0,1")
    assert names(plan) == ["RTX 4090", "T400"]


@pytest.mark.parametrize(("other", "is_pinned"), [("Ryzen iGPU", True), ("RX 7900 XTX", False)])
def test_only_a_card_that_matters_needs_a_pin_on_an_array(install, monkeypatch, other, is_pinned):
    install("RTX 4090", other)
    monkeypatch.setattr(cards.ImaginedDevice, "pin_covering", lambda card, _: card.capability)
    with Engine() as engine:
        engine.plan(*LARGE)
        assert bool(scheduler_of(engine).device_set.pins_of(None)[0]) is is_pinned


@pytest.mark.parametrize("pair", [("RTX 4090", "RTX 3090"), ("RX 6900 XT", "RX 7900 XTX")])
def test_two_useful_cards_both_work(install, pair):
    install(*pair)
    assert names(planned(LARGE)) == list(pair)


@pytest.mark.parametrize("name", sorted(CARDS.keys() - {"T400", "Ryzen iGPU"}))
def test_emulation_is_measured_once_and_used_where_it_wins(install, monkeypatch, name):
    machine, card = install(name), CARDS[name]
    for _ in range(2):
        cards.forget_the_process(monkeypatch)
        assert planned(LARGE).emulates == (card.emulated_teraflops > card.native_teraflops)
    assert machine.measured == [(name, "native"), (name, "emulation")]


def test_emulation_is_not_measured_for_a_product_that_waits_for_the_link(install):
    machine = install("B200")
    assert not planned((32768, 32768, 256)).emulates
    assert machine.measured == [("B200", "native")]


@pytest.mark.parametrize("winner", [0, -1])
@pytest.mark.parametrize("name", ["RTX 3090", "RTX 4090", "RTX 5090", "B300", "A100", "H100"])
def test_repeatable_settings_emulate_without_measuring(install, name, winner):
    machine = install(name, winner=winner)
    assert planned(LARGE, dynamic=False, use_blas=False).emulates
    assert not machine.measured


@pytest.mark.parametrize("name", ["RTX 3090", "RTX 4060", "RTX 4090", "RTX 5090"])
def test_rejected_data_is_planned_again_about_as_fast_as_without_emulation(install, name):
    install(name)
    product = shape(16384, 16384, 16384, pinned=False)
    off = planned((16384,) * 3, emulation=False)
    with Engine() as engine, awaiting_set_up():
        plan = partial(scheduler_of(engine).plan, log=CallLog())
        clean, rejected = plan(product), plan(replace(product, was_rejected=True))
    assert clean.emulates and clean.ends_at_rejection
    assert rejected.has_blas and rejected.dynamic and not rejected.ends_at_rejection
    assert rejected.emulates  # the steps that pass stay fast
    assert rejected.seconds < 1.13 * off.seconds


def test_a_card_that_blas_cannot_help_runs_on_after_a_rejection(install):
    install("H100")
    plan = planned(LARGE)
    assert plan.emulates and not plan.ends_at_rejection


def run(engine, sizes, teraflops):
    """Tell the engine that its plan has run at this speed, and return the plan."""
    plan = engine.plan(*sizes, pinned=True)
    (worker,), flops = plan.workers, plan.shape.flops
    seen = WorkerReport(
        name=worker.name,
        kind=worker.kind,
        tiles=worker.tiles,
        flops=flops,
        emulated_flops=flops * plan.emulates,
        seconds=flops / teraflops / 1e12,
    )
    scheduler_of(engine)._correct_rates(plan, device_states_of(engine), [seen])
    return plan


@pytest.mark.parametrize("emulation", [False, None])
def test_a_later_call_corrects_the_rates_of_a_busy_card(install, monkeypatch, emulation):
    machine = install("H100")
    machine.slowdown, teraflops = 3.0, 52 if emulation is False else 95
    with Engine(Config(emulation=emulation, use_blas=False)) as engine:
        busy = run(engine, LARGE, teraflops)
        corrected = engine.plan(*LARGE, pinned=True)
    cards.forget_the_process(monkeypatch)
    machine.measured.clear()
    with Engine(engine.config) as later:
        assert later.plan(*LARGE, pinned=True).seconds == corrected.seconds
    assert not machine.measured
    real_seconds = busy.shape.flops / teraflops / 1e12
    assert busy.seconds > 2.5 * real_seconds
    assert corrected.seconds == pytest.approx(real_seconds, rel=0.25)


def test_emulation_is_measured_again_once_the_native_rate_proves_too_low(install):
    machine = install("H100")
    machine.slowdown = 3.0
    with Engine(Config(use_blas=False)) as engine:
        assert engine.plan(*LARGE).emulates
        machine.slowdown = 1.0
        assert not run(engine, (32768, 32768, 256), 50).emulates
        assert engine.plan(*LARGE).emulates
    assert machine.measured.count(("H100", "emulation")) == 2


@pytest.mark.parametrize("teraflops", [5, 60])
def test_a_slow_run_or_a_slightly_fast_one_leaves_the_rates(install, teraflops):
    install("H100")
    with Engine(Config(emulation=False)) as engine:
        assert run(engine, LARGE, teraflops) == engine.plan(*LARGE, pinned=True)


def test_rates_are_measured_hourly_until_two_measurements_agree(install, monkeypatch, tmp_path):
    """No run can correct a card that seems too slow to be used."""
    machine, clock = install("RTX 4090"), SimpleNamespace(now=time.time())
    monkeypatch.setattr(calibration, "time", SimpleNamespace(time=lambda: clock.now))

    def is_used(hours_later, slowdown):
        clock.now, machine.slowdown = clock.now + 3600 * hours_later, slowdown
        cards.forget_the_process(monkeypatch)
        return bool(planned((4096,) * 3, emulation=False).devices)

    uses = [is_used(0, 1000), is_used(0.5, 1), is_used(1, 1), is_used(2, 1.1), is_used(2, 1000)]
    assert uses == [False, False, True, True, True]
    assert len(machine.measured) == 3
    (path,) = tmp_path.glob("calibration/rtx*.json")
    assert "provisional_until" not in json.loads(path.read_text())


def lu(n):
    return System(n, n, 1, 2 * n**3 // 3, is_fresh=True, is_factored=False)


def test_a_short_solve_leaves_the_set_up_to_the_background(install):
    machine = install("H100")
    with Engine() as engine:
        assert scheduler_of(engine).plan_solver(lu(4096), log := CallLog()) is None
        assert "did not wait" in log.notes[0]
        settle(engine)
        assert device_states_of(engine)[0].built_in_place_kernels
        assert scheduler_of(engine).plan_solver(lu(4096), CallLog())
    assert machine.measured == [("H100", "native")]


def test_a_long_solve_waits_for_the_card_but_not_for_a_kernel_that_gains_less(install):
    install("H100")
    with Engine() as engine:
        assert not scheduler_of(engine).plan_solver(lu(32768), CallLog()).emulates
        settle(engine)
        assert scheduler_of(engine).plan_solver(lu(32768), CallLog()).emulates


@pytest.mark.parametrize(("name", "waits"), [("H100", False), ("RTX 4090", True)])
def test_a_product_waits_for_emulation_only_if_that_wins_the_wait_back(install, name, waits):
    install(name)
    with Engine() as engine:
        plan = partial(scheduler_of(engine).plan, shape(*LARGE), CallLog())
        assert plan().devices[0].emulates is waits
        settle(engine)
        assert plan().emulates


def test_a_call_waits_more_readily_once_the_cache_is_full(install, monkeypatch):
    install("H100")

    def waits():
        cards.forget_the_process(monkeypatch)
        with Engine() as engine:
            plan = scheduler_of(engine).plan(shape(8000, 8000, 8000), CallLog())
            settle(engine)
        return bool(plan.devices)

    assert [waits(), waits()] == [False, True]


@pytest.mark.parametrize(
    ("name", "edge", "waits"),
    [("H100", 16384, False), ("RTX 4090", 4096, False), ("RTX 4090", 32768, True)],
)
def test_work_on_a_card_stays_with_its_library_unless_it_wins_the_wait_back(
    install, monkeypatch, name, edge, waits
):
    install(name)
    card, work = CARDS[name], CardProduct(Tiles(edge, edge, edge), is_triangle=False)
    monkeypatch.setattr(cards.ImaginedDevice, "card", 0)
    monkeypatch.setattr(adaptive_planner, "size_of_card", lambda _: (card.capability, card.units))
    with Engine() as engine:
        scheduler = scheduler_of(engine)

        def is_taken():
            plan = scheduler.plan_on_card(0, work, CallLog())
            settle(engine)
            return plan is not None

        assert is_taken() is waits
        assert bool(scheduler.planner.card_floors) is waits
        assert [is_taken(), is_taken()][-1]
        assert scheduler.planner.card_floors[0] == pytest.approx(3e9 * card.native_teraflops)


def test_a_guessed_rate_sets_no_floor_for_a_card(install, monkeypatch):
    install("H100")
    monkeypatch.setattr(cards.ImaginedDevice, "card", 0)
    work = CardProduct(Tiles(2048, 2048, 2048), is_triangle=False)
    with Engine(Config(device_memory=200 << 20)) as engine:
        scheduler = scheduler_of(engine)
        scheduler.plan_on_card(0, work, CallLog())
        assert not scheduler.planner.is_small(work.flops, card=0)
