"""Which back end gets a card, on made-up machines. No test here needs NVIDIA's driver."""

import importlib.util
import sys

import pytest
from support import require
from support.mock_platforms import AMD, INTEL, NVIDIA, card, install, platform, processor

import caldgemm
from caldgemm import Config, ConfigError, DeviceError
from caldgemm.backends import cuda
from caldgemm.backends.opencl import devices as opencl_devices
from caldgemm.backends.selection import chosen_devices, filter_of
from caldgemm.cli import devices_command
from caldgemm.cli.bench.parser import parse
from caldgemm.cli.bench.settings import configure
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine.profiles import profile_record
from caldgemm.families.portable import Portable

OBSTACLE, DRIVER_VERSION = cuda.obstacle, cuda.driver_version
CPU, BOTH = platform(INTEL, processor()), platform(NVIDIA, card("N0", 0), card("N1", 1))


@pytest.fixture
def machine(monkeypatch):
    """Make a machine of these OpenCL platforms, whose CUDA has the cards on these buses."""
    require(importlib.util.find_spec("cuda"), "the extra caldgemm[cuda13]")
    from caldgemm.backends.cuda import devices

    def make(*platforms, buses=(1, 0), major=9):
        def attribute(number, name):
            known = {"PCI_BUS_ID": buses[number], "COMPUTE_CAPABILITY_MAJOR": major}
            return known.get(name, 1024 if "MAX" in name else 0)

        install(monkeypatch, *platforms)
        answers = {
            "cuDeviceGetCount": lambda: (0, len(buses)),
            "cuDeviceGet": lambda number: (0, number),
            "cuDeviceGetName": lambda size, number: (0, b"N%d\0junk" % buses[number]),
            "cuDeviceTotalMem": lambda number: (0, 80 << 30),
            "cuDriverGetVersion": lambda: (0, 12080),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(devices.cu, name, answer)
        monkeypatch.setattr(devices, "_attribute", attribute)
        monkeypatch.setattr(devices, "_devices", None)
        monkeypatch.setattr(cuda, "_start", lambda: None)
        monkeypatch.setattr(cuda, "_installed_version", lambda: (12, 8))
        monkeypatch.setattr(cuda, "obstacle", OBSTACLE)
        monkeypatch.setattr(cuda, "driver_version", DRIVER_VERSION)

    return make


@pytest.fixture
def driver_alone(monkeypatch):
    """Make a machine with this driver for CUDA, or none, and without the extra."""

    def make(version, *platforms):
        install(monkeypatch, *platforms)
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
        monkeypatch.setattr(cuda, "_installed_version", lambda: version)
        monkeypatch.setattr(cuda, "obstacle", cuda._start.__wrapped__)
        monkeypatch.setattr(cuda, "driver_version", DRIVER_VERSION)

    return make


def chosen(**settings):
    return [f"{one.name} {one.backend}" for one in chosen_devices(Config(**settings))]


def bench(line):
    options = parse(line.split())
    return configure(options, Workload()).backend, options.remarks


@pytest.mark.parametrize("backend", [None, "opencl", "cuda"])
def test_a_card_that_both_reach_is_one_device_with_one_number(machine, monkeypatch, backend):
    machine(CPU, BOTH)  # CUDA counts these cards the other way round
    used = backend or "cuda"
    assert chosen(backend=backend) == [f"N0 {used}", f"N1 {used}"]
    for text in ("gpu:1", "nvidia:gpu:1", "1:gpu:1", "cuda:all:1"):
        assert chosen(devices=text, backend=backend) == [f"N1 {used}"]
    assert filter_of(chosen_devices(Config(backend=backend))) == "nvidia:gpu:0,1"
    monkeypatch.setenv("CALDGEMM_BACKEND", backend or "auto")
    listed = [(one.name, one.backend) for one in caldgemm.devices()]
    assert listed == [("Xeon", "opencl"), ("N0", used), ("N1", used)]


def test_a_card_that_both_reach_keeps_its_stored_profile(machine):
    machine(BOTH)
    on_opencl, on_cuda = (chosen_devices(Config(backend=one))[0] for one in ("opencl", "cuda"))
    assert profile_record(on_cuda).path == profile_record(on_opencl).path


def test_an_old_nvrtc_gets_only_the_cards_that_need_it(machine, monkeypatch):
    machine(BOTH)
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", lambda: (0, 12, 8))
    assert chosen() == ["N0 opencl", "N1 opencl"]
    assert chosen(backend="cuda") == ["N0 cuda", "N1 cuda"]


def test_a_card_that_only_cuda_reaches_is_used_with_no_flag(machine, capsys):
    machine(CPU, platform(AMD, card("A0")), buses=[5])
    assert chosen() == ["A0 opencl", "N5 cuda"]
    assert chosen(backend="opencl") == ["A0 opencl"]
    assert chosen(backend="cuda") == chosen(devices="2:gpu") == ["N5 cuda"]
    assert devices_command.main([]) == 0
    assert (
        "nvidia:gpu:0  N5\n    NVIDIA CUDA, driver CUDA 12.8, back end cuda"
        in capsys.readouterr().out
    )


def test_cuda_needs_no_opencl_at_all(machine, monkeypatch):
    def unloadable():
        raise DeviceError("pyopencl cannot be imported")

    machine(buses=[5])
    monkeypatch.setattr(opencl_devices, "all_devices", unloadable)
    assert chosen() == chosen(backend="cuda") == ["N5 cuda"]
    assert chosen(backend="opencl") == []


def test_the_variable_is_only_a_default(machine, monkeypatch):
    machine(CPU, BOTH, platform(AMD, card("A0")))
    monkeypatch.setenv("CALDGEMM_BACKEND", " CUDA ")
    assert chosen() == ["N0 cuda", "N1 cuda", "A0 opencl"]
    assert chosen(devices="gpu:0;cpu") == ["N0 cuda", "Xeon opencl"]
    assert chosen(devices="gpu:0", backend="opencl") == ["N0 opencl"]
    assert chosen(devices="gpu:0", plugin="mine.so") == ["N0 opencl"]
    assert chosen(devices="gpu:0", plugin=Portable()) == ["N0 cuda"]


def test_the_list_of_drivers_hides_cuda_unless_it_names_it(machine, monkeypatch):
    machine(CPU, buses=[5])
    monkeypatch.setenv("CALDGEMM_DRIVERS", "pocl")
    assert chosen() == []
    with pytest.raises(DeviceError, match="CALDGEMM_DRIVERS does not name it"):
        chosen(backend="cuda")
    monkeypatch.setenv("CALDGEMM_DRIVERS", "pocl,CUDA")
    assert chosen() == ["N5 cuda"]


def test_settings_that_cuda_cannot_meet_are_refused(machine, monkeypatch):
    machine(CPU, BOTH)
    with pytest.raises(DeviceError, match="devices names Xeon, which CUDA does not reach"):
        chosen(devices="gpu;cpu", backend="cuda")
    with pytest.raises(ConfigError, match="a plugin runs on OpenCL"):
        Config(plugin="mine.so", backend="cuda")
    with pytest.raises(ConfigError, match="backend must be one of 'opencl', 'cuda', not 2"):
        Config(backend=2)
    monkeypatch.setenv("CALDGEMM_BACKEND", "cal")
    with pytest.raises(ConfigError, match="CALDGEMM_BACKEND must be opencl, cuda or auto"):
        chosen()


def test_a_card_that_is_too_old_for_nvrtc_stays_on_opencl(machine):
    machine(CPU, BOTH, major=3)
    assert chosen() == ["N0 opencl", "N1 opencl"]
    with pytest.raises(DeviceError, match=r"too new for the card.*uninstall nvidia-cuda-nvrtc.*12"):
        chosen(backend="cuda")


@pytest.mark.parametrize(
    "name", ["LAUNCH_FAILED", "MPS_CLIENT_TERMINATED", "EXTERNAL_DEVICE", "TENSOR_MEMORY_LEAK"]
)
def test_a_sticky_error_loses_the_context(machine, monkeypatch, name):
    from caldgemm.backends.cuda import driver

    context = object.__new__(driver.Primary)
    context.is_lost = False
    monkeypatch.setattr(driver._thread, "context", context)
    for error in "INVALID_VALUE", name:
        with pytest.raises(DeviceError, match=error):
            driver.call(lambda status: [status], getattr(driver.cu.CUresult, f"CUDA_ERROR_{error}"))
        assert context.is_lost == (error == name)


def test_dgemm_bench_takes_the_back_end_from_its_flag(machine):
    machine(CPU, BOTH)
    assert [bench(line) for line in ("-g", "-O 1", "-O 2 -y 1")] == [
        (None, []),
        ("opencl", []),
        ("cuda", []),
    ]
    for line, reason in (("--devices cpu", "CUDA does not reach"), ("-Ol mine.so", "a plugin")):
        backend, (notice,) = bench(f"-O 2 {line}")
        assert backend is None and "-O 2 (CUDA) runs on OpenCL" in notice and reason in notice


@pytest.mark.parametrize(
    ("version", "advice"),
    [
        ((12, 4), "pip install 'caldgemm[cuda12]'"),
        ((13, 0), "pip install 'caldgemm[cuda13]'"),
        ((14, 0), "pip install 'caldgemm[cuda13]'"),
        ((11, 8), "install one for CUDA 12"),
        (None, "install NVIDIA's driver, and caldgemm[cuda12] or caldgemm[cuda13]"),
    ],
)
def test_without_the_extra_each_way_in_says_what_to_install(
    driver_alone, monkeypatch, capsys, version, advice
):
    driver_alone(version, CPU, BOTH)
    assert chosen() == ["N0 opencl", "N1 opencl"]
    with pytest.raises(DeviceError) as raised:
        caldgemm.Engine(Config(backend="cuda"))
    assert advice in str(raised.value)
    backend, (notice,) = bench("-O 2")
    assert backend is None and "runs on OpenCL" in notice and advice in notice
    devices_command.main([])
    assert (advice in capsys.readouterr().out) == bool(version)
    monkeypatch.setenv("CALDGEMM_BACKEND", "cuda")
    for settings in ({}, {"devices": "gpu:1"}):
        with pytest.raises(DeviceError, match="CUDA cannot be used"):
            chosen(**settings)


def test_an_nvrtc_that_is_newer_than_the_driver_is_not_used(monkeypatch):
    require(importlib.util.find_spec("cuda"), "the extra caldgemm[cuda13]")
    from cuda.bindings import nvrtc

    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 13, 0))
    monkeypatch.setattr(cuda, "_installed_version", lambda: (12, 8))
    reason = cuda._start.__wrapped__()
    assert "NVRTC 13 is newer than the driver's CUDA 12" in reason and "caldgemm[cuda12]" in reason
