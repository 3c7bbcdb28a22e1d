"""Devices that the tests cannot have, on made-up platforms or with PoCL standing in."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from support import checked_run, opencl_engine, require_device
from support.mock_platforms import AMD, INTEL, NVIDIA, card, hide_cuda, install, platform, processor

import caldgemm
from caldgemm import Config
from caldgemm.backends import selection
from caldgemm.backends.opencl import devices, link
from caldgemm.execution.device_state import memory_budget
from caldgemm.families import defaults, timing
from caldgemm.families.portable import Portable
from caldgemm.families.tensor_core import TensorCore
from caldgemm.system import memory

GIB = 1 << 30


def test_the_fpga_emulator_is_skipped_unless_named(monkeypatch):
    emulator = card("FPGA Emulation Device", kind=cl.device_type.ACCELERATOR)
    install(monkeypatch, platform("Intel(R) FPGA Emulation Platform for OpenCL(TM)", emulator))
    assert selection.chosen_devices(Config()) == []
    (listed,) = caldgemm.devices()
    assert "only when named" in listed.skipped
    assert selection.select(listed.filter)[0].handle is emulator


@pytest.fixture
def two_gpus(monkeypatch):
    """Make two of PoCL's devices pass for a maker's GPUs."""

    def make(maker):
        cpus = selection.select(require_device("cpu:0,1"))
        gpus = [replace(cpu, type="gpu", platform=maker) for cpu in cpus]
        monkeypatch.setattr(devices, "_devices", gpus)
        hide_cuda(monkeypatch)
        return gpus

    return make


@pytest.mark.parametrize(("maker", "shared"), [("nvidia", True), ("amd", False), ("intel", False)])
def test_only_nvidias_gpus_share_a_context_and_its_pins(two_gpus, maker, shared):
    gpus = first, second = two_gpus(maker)
    assert [len(gpu.target(gpus).context.devices) for gpu in gpus] == [1 + shared] * 2
    array = first.pinned_doubles(1000, first.target(gpus))
    assert first.pin_covering(array) and bool(second.pin_covering(array)) == shared


@pytest.mark.parametrize(("chosen", "stages"), [("gpu:0", False), ("gpu:1", True), ("gpu", True)])
def test_memory_that_another_gpu_mapped_is_staged(two_gpus, chosen, stages):
    two_gpus("amd")
    a, c = caldgemm.empty((2, 64, 64))
    a[...] = 1
    config = Config(devices=chosen, use_blas=False, tile=32, dynamic=False)
    with caldgemm.Engine(config) as engine:
        assert (engine.matmul(a, a, c) == 64).all()
        assert {bool(worker.bytes_staged) for worker in engine.last_report.workers} == {stages}


@pytest.mark.parametrize("pinned_rows", [20, 200])
def test_a_kept_array_goes_up_directly_only_if_all_of_it_is_pinned(two_gpus, pinned_rows):
    two_gpus("nvidia")
    a, (b, c) = np.ones((200, 2000)), (caldgemm.empty((rows, 8)) for rows in (2000, 20))
    b[...] = 1
    with opencl_engine("gpu:0", output="device") as engine:
        with caldgemm.pinned(a[:pinned_rows]), engine.kept(a):
            assert (engine.matmul(a[:20], b, c) == 2000).all()
        assert engine.last_report.workers[0].bytes_staged == a.nbytes * (pinned_rows < 200)


@pytest.mark.parametrize("extension", ["cl_intel_mem_force_host_memory", ""])
def test_host_memory_is_forced_where_the_driver_offers_that(monkeypatch, extension):
    asked = []
    monkeypatch.setattr(cl, "Buffer", lambda context, flags, size: asked.append(flags))
    monkeypatch.setattr(cl, "CommandQueue", lambda *arguments: None)
    monkeypatch.setattr(devices, "map_doubles", lambda *arguments: None)
    target = SimpleNamespace(context=None, device=card(extensions=f"cl_khr_fp64 {extension}"))
    devices._mapped_doubles(8, target)
    for host_visible in (True, False):
        link.OpenCLLink(target).allocate(8, host_visible)
    assert [bool(flags & 1 << 20) for flags in asked] == [bool(extension)] * 2 + [False]


def test_the_standard_bus_address_tells_one_card_under_two_runtimes(monkeypatch):
    standard = card("Mesa's", extensions="cl_khr_fp64 cl_khr_pci_bus_info")
    topology = SimpleNamespace(bus=0xC1 - 256, device=0)  # AMD's fields are signed bytes
    own = card("MI", extensions="cl_khr_fp64 cl_amd_device_attribute_query", topology_amd=topology)
    monkeypatch.setattr(
        devices, "_integers", lambda handle, query: {0x410F: [0, 0xC1, 0, 0]}[query]
    )
    install(monkeypatch, platform(AMD, own), platform("rusticl", standard))
    assert [device.name for device in selection.select("gpu")] == ["MI"]


def test_a_query_can_go_past_pyopencl():
    handle = selection.select(require_device("cpu:0"))[0].handle
    assert devices._integers(handle, cl.device_info.VENDOR_ID)[0] == handle.vendor_id
    assert devices._integers(handle, 0) is None


@pytest.mark.parametrize(
    ("handle", "host_gib", "budget_gib"),
    [
        (card(host_unified_memory=True, global_mem_size=128 * GIB), 512, 32),
        (card(host_unified_memory=True, global_mem_size=128 * GIB), 16, 4),
        (card(host_unified_memory=True, global_mem_size=3 * GIB), 4, 1),
        (processor(), 512, 1),
        (card(), 16, 68),
    ],
)
def test_the_budget_suits_the_memory(monkeypatch, handle, host_gib, budget_gib):
    monkeypatch.setattr(memory, "total_bytes", lambda: host_gib * GIB)
    (device,) = devices.describe([platform(INTEL, handle)])
    assert memory_budget(device, Config()) == budget_gib * GIB


@pytest.mark.parametrize(
    ("capability", "kernel"),
    [
        ((8, 0), "tensor core m8n8k4"),
        ((8, 9), "portable"),
        ((9, 0), "tensor core m16n8k8"),
        ((10, 0), "tensor core m16n8k8"),
        ((10, 3), "tensor core m16n8k8 or portable"),
        ((12, 0), "tensor core m16n8k8 or portable"),
    ],
)
def test_only_gpus_with_little_fp64_have_their_kernels_timed(monkeypatch, capability, kernel):
    gpu = card(bus=1)
    gpu.compute_capability_major_nv, gpu.compute_capability_minor_nv = capability
    install(monkeypatch, platform(NVIDIA, gpu))
    assert caldgemm.devices()[0].kernel == kernel


@pytest.mark.parametrize("faster", [8, 16])
def test_the_faster_kernel_is_used_and_remembered(monkeypatch, tmp_path, faster):
    rivals, timed = [Portable(group_rows=rows) for rows in (8, 16)], []

    def seconds_of(variant, target):
        timed.append(variant)
        return 1 if variant.group_rows == faster else 2

    monkeypatch.setattr(defaults, "contenders", lambda device: rivals)
    monkeypatch.setattr(timing, "seconds_of", seconds_of)
    target = selection.select(require_device("cpu:0"))[0].target()
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        assert defaults.Builtin().build(target).facts.work_group == (16, faster)
    assert timed == rivals


def test_a_kernel_that_does_not_build_loses_to_one_that_runs(monkeypatch):
    monkeypatch.setattr(defaults, "contenders", lambda device: [TensorCore(), Portable()])
    monkeypatch.setattr(timing, "_EDGE", 64)
    with opencl_engine() as engine:
        assert checked_run(engine, 20, 30, 10).workers[0].kernel == "portable"
