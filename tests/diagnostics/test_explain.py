"""What --explain says of calls on an imagined GPU."""

import re

import pytest
from support.machines import gpu, machine, shape

from caldgemm import Config
from caldgemm.diagnostics.explain import explain
from caldgemm.planning.planner import make_plan
from caldgemm.report import Report, WorkerReport

CUBE = shape(16384, 16384, 16384)


def did(worker, tiles, plan, seconds=0.0):
    flops = plan.shape.flops * tiles // plan.tiles
    return WorkerReport(
        name=worker.name, kind=worker.kind, tiles=tiles, flops=flops, seconds=seconds
    )


def explained(product, seconds=None, setup_seconds=0.0, allocations=0, devices=None, **settings):
    config = Config(**{"use_blas": False} | settings)
    if devices is None:
        devices = [gpu(budget_bytes=config.device_memory or 68 << 30)]
    plan = make_plan(product, config, machine(*devices))
    report = Report(
        seconds=(seconds or plan.seconds) + setup_seconds,
        setup_seconds=setup_seconds,
        allocations=allocations,
        workers=tuple(did(worker, worker.tiles, plan) for worker in plan.workers),
    )
    return dict(
        line.split(": ", 1) for line in explain(plan, report, config).splitlines() if line[0] != " "
    )


@pytest.mark.parametrize(
    ("product", "settings", "bound", "advice"),
    [
        (CUBE, {}, "kernel", ("caldgemm tune", "tile sizes")),
        (shape(32768, 32768, 256), {}, "link", ("larger k",)),
        (
            shape(32768, 32768, 1920, True, pinned=False),
            {"copy_threads": 2},
            "host memory",
            ("pin",),
        ),
        (shape(32768, 32768, 1920), {"gpu_c": False, "copy_threads": 2}, "host memory", ("gpu_c",)),
        (CUBE, {"bbuffers": 1, "tile": 1024, "k_tile": 16384}, "link", ("raise bbuffers",)),
        (CUBE, {"device_memory": 1 << 26}, "link", ("raise device_memory",)),
        (CUBE, {"overlap": False}, "kernel", ("overlap",)),
    ],
)
def test_bound_and_advice(product, settings, bound, advice):
    lines = explained(product, **settings)
    assert lines["Bound"].startswith(f"{bound},")
    assert any(words in lines["Try"] for words in advice)


def test_share_is_of_the_bound_and_leaves_out_set_up():
    # At half of the kernel's 55 TFLOP/s, less the little that the model charges for each launch.
    lines = explained(CUBE, seconds=CUBE.flops / 27.5e12, setup_seconds=1.0)
    assert 50 <= int(lines["Reached"].split("%")[0]) <= 53
    assert "27,500.0 GFLOP/s" in lines["Reached"]


def test_two_devices_double_the_bound():
    lines = explained(shape(32768, 32768, 32768), devices=[gpu(name="one"), gpu(name="two")])
    assert 104e3 < float(lines["Bound"].split()[2].replace(",", "")) <= 110e3


def test_a_call_that_made_its_buffers_is_told_to_preallocate():
    assert "preallocate" in explained(CUBE, setup_seconds=0.5, allocations=20)["Try"]


def test_a_slow_call_without_simple_queuing_is_told_to_use_it():
    assert "simple_queuing" in explained(CUBE, seconds=0.3, simple_queuing=False)["Try"]


@pytest.mark.parametrize(("edge", "advice"), [(64, "a larger product"), (4096, "a GPU")])
def test_blas_alone(edge, advice):
    lines = explained(shape(edge, edge, edge), devices=[], use_blas=None)
    assert lines["Bound"].startswith("CPU BLAS")
    assert lines["Try"].startswith(advice)


@pytest.mark.parametrize(
    ("ratio", "stolen", "expected"),
    [
        (0.99, 12, "CPU BLAS: 12 tiles (0 planned)"),
        (0.99, 16, "BLAS took every tile"),
        (0.01, 12, "gpu: 4 tiles (0 planned)"),
    ],
)
def test_a_run_with_stolen_tiles_is_explained_as_it_happened(ratio, stolen, expected):
    config = Config(use_blas=True, gpu_ratio=ratio, tile=4096)
    plan = make_plan(CUBE, config, machine(gpu()), force_devices=True)
    (device, blas), seconds = plan.workers, plan.seconds / 3
    workers = did(device, 16 - stolen, plan, seconds), did(blas, stolen, plan, seconds / 2)
    text = explain(plan, Report(seconds=seconds, workers=workers), config)
    assert expected in text
    assert all(int(share) <= 100 for share in re.findall(r"(\d+)% of that bound", text))
