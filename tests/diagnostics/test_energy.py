"""The energy meter, on counters made for the test."""

import os
import sys
from types import SimpleNamespace

import pytest
from support import require_device

from caldgemm import CaldgemmError, Config
from caldgemm.backends.selection import chosen_devices
from caldgemm.diagnostics import energy
from caldgemm.diagnostics.energy import EnergyMeter
from caldgemm.report import BLAS_NAME
from caldgemm.tuning import Workload, load_sweep, sweep, trials
from caldgemm.tuning.axes import Point

RANGE_MICROJOULES = 262_143_000_000


@pytest.fixture(autouse=True)
def no_real_counters(monkeypatch, tmp_path):
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)
    monkeypatch.setattr(energy, "_LONGEST_TICK_SECONDS", 0.01)
    monkeypatch.setitem(sys.modules, "pynvml", None)


def rapl_zone(number, name, joules):
    zone = energy.POWERCAP / f"intel-rapl:{number}"
    zone.mkdir(exist_ok=True)
    (zone / "name").write_text(f"{name}\n")
    (zone / "max_energy_range_uj").write_text(f"{RANGE_MICROJOULES}\n")
    (zone / "energy_uj").write_text(f"{joules * 10**6}\n")


class Nvml:
    """GPUs whose handles are their entries in a list."""

    class NVMLError(Exception):
        pass

    def __init__(self, monkeypatch, *names):
        self.gpus = gpus = [SimpleNamespace(name=name, millijoules=0, pids=[]) for name in names]
        self.nvmlInit = lambda: None
        self.nvmlDeviceGetCount = lambda: len(gpus)
        self.nvmlDeviceGetHandleByIndex = gpus.__getitem__
        self.nvmlDeviceGetName = lambda gpu: gpu.name
        self.nvmlDeviceGetTotalEnergyConsumption = lambda gpu: gpu.millijoules
        self.nvmlDeviceGetComputeRunningProcesses = lambda gpu: [
            SimpleNamespace(pid=pid) for pid in gpu.pids
        ]
        monkeypatch.setitem(sys.modules, "pynvml", self)


def test_without_counters_there_is_no_figure():
    meter = EnergyMeter([BLAS_NAME])
    meter.start()
    assert (meter.sources, meter.stop()) == ((), None)


def test_rapl_counts_packages_and_memory_once_and_across_a_wrap():
    zones = {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys"}
    for number, name in zones.items():
        rapl_zone(number, name, 262_140)
    meter = EnergyMeter([BLAS_NAME])
    meter.start()
    for number, name in zones.items():
        rapl_zone(number, name, 7)
    assert meter.sources == ("RAPL package-0", "RAPL dram")
    assert meter.stop() == pytest.approx(20)


@pytest.mark.parametrize("fault", ["stuck", "unreadable"])
def test_a_counter_that_fails_gives_no_figure(fault):
    rapl_zone(0, "package-0", 5)
    meter = EnergyMeter([BLAS_NAME])
    meter.start()
    if fault == "unreadable":
        (energy.POWERCAP / "intel-rapl:0" / "energy_uj").unlink()
    assert meter.stop() is None


def test_nvml_counts_the_gpus_in_use(monkeypatch):
    nvml = Nvml(monkeypatch, "Big", "Big", "Big", "Small")
    nvml.gpus[0].pids = nvml.gpus[2].pids = [os.getpid()]
    meter = EnergyMeter(["Big #0", "Big #1", BLAS_NAME])
    meter.start()
    for gpu, millijoules in zip(nvml.gpus, (1000, 20_000, 300_000, 4_000_000), strict=True):
        gpu.millijoules = millijoules
    assert meter.sources == ("NVML 0: Big", "NVML 2: Big")
    assert meter.stop() == 301


def test_a_short_call_waits_for_a_slow_counter(monkeypatch):
    monkeypatch.setattr(energy, "_LONGEST_TICK_SECONDS", 30)
    readings = iter([0, 0, 0, 1000, 1000, 1000, 1000, 8000])
    Nvml(monkeypatch, "Big").nvmlDeviceGetTotalEnergyConsumption = lambda gpu: next(readings)
    meter = EnergyMeter(["Big"])
    meter.start()
    assert meter.stop() == 7


def test_the_cpus_alone_do_not_stand_for_a_gpu_that_cannot_be_read():
    rapl_zone(0, "package-0", 5)
    assert EnergyMeter(["A GPU that NVML does not know"]).sources == ()


def test_a_sweep_by_energy_without_counters_stops_before_it_writes(tmp_path):
    with pytest.raises(CaldgemmError, match="cannot rank by energy"):
        sweep({"tile": [8]}, None, Config(devices="none"), rank_by="energy", csv=tmp_path / "a.csv")
    assert not (tmp_path / "a.csv").exists()


def test_a_point_divides_its_joules_among_its_calls(monkeypatch):
    calls = []

    class Meter:
        def __init__(self, names):
            assert names == [BLAS_NAME]

        start = calls.clear

        def stop(self):
            return 3.0 * len(calls)

    def dgemm(*arguments, real=trials.Engine.dgemm, **options):
        calls.append(arguments)
        return real(*arguments, **options)

    monkeypatch.setattr(trials, "EnergyMeter", Meter)
    monkeypatch.setattr(trials, "ENERGY_SECONDS", 0.02)
    monkeypatch.setattr(trials.Engine, "dgemm", dgemm)
    point = Point({}, Workload(m=8, n=8, k=8), Config(devices="none"))
    assert trials.TrialRunner().measure(point, with_energy=True, is_last=True).joules == 3.0


def test_a_sweep_ranks_by_the_joules_that_its_child_reads(monkeypatch, tmp_path):
    config = Config(devices=require_device("cpu:0"), use_blas=False)
    (tmp_path / "pynvml.py").write_text(
        "import time\n"
        "NVMLError = RuntimeError\n"
        "nvmlInit = nvmlDeviceGetCount = nvmlDeviceGetHandleByIndex = lambda *index: 1\n"
        f"nvmlDeviceGetName = lambda gpu: {chosen_devices(config)[0].name!r}\n"
        "nvmlDeviceGetTotalEnergyConsumption = lambda gpu: int(1e5 * time.monotonic())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pynvml")
    result = sweep(
        {"size": [32]}, None, config, repeats=1, rank_by="energy", csv=tmp_path / "a.csv"
    )
    assert result.best.gflops_per_watt == 2 * 32**3 / result.best.joules / 1e9 > 0
    assert load_sweep(tmp_path / "a.csv") == result
