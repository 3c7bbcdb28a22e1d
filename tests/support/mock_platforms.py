"""Made-up OpenCL platforms, for the machines that the tests cannot have."""

import inspect
from types import SimpleNamespace

import pyopencl as cl

import support
from caldgemm.backends import cuda
from caldgemm.backends.opencl import devices

NVIDIA, AMD, INTEL = "NVIDIA CUDA", "AMD Accelerated Parallel Processing", "Intel(R) OpenCL"


def card(name="H100", bus=None, kind=cl.device_type.GPU, fp64=True, available=True, **more):
    extensions = ["cl_khr_fp64"] * fp64 + ["cl_nv_device_attribute_query"] * (bus is not None)
    usual = SimpleNamespace(
        name=name,
        type=kind,
        extensions=" ".join(extensions),
        driver_version="1.0",
        available=available,
        compiler_available=True,
        global_mem_size=80 << 30,
        max_mem_alloc_size=20 << 30,
        local_mem_size=48 << 10,
        max_work_group_size=1024,
        max_work_item_sizes=[1024] * 3,
        max_compute_units=132,
        host_unified_memory=False,
        native_vector_width_double=4,
        compute_capability_major_nv=9,
        compute_capability_minor_nv=0,
        pci_domain_id_nv=0,
        pci_bus_id_nv=bus,
        pci_slot_id_nv=0,
    )
    return SimpleNamespace(**vars(usual) | more)


def processor(name="Xeon"):
    return card(name, kind=cl.device_type.CPU)


def platform(name, *handles, version="OpenCL 3.0"):
    vendor = "Advanced Micro Devices, Inc." if name == AMD else name
    return SimpleNamespace(name=name, vendor=vendor, version=version), list(handles)


def hide_cuda(monkeypatch):
    monkeypatch.delenv("CALDGEMM_BACKEND", raising=False)
    monkeypatch.setattr(cuda, "obstacle", lambda: "it is hidden")
    monkeypatch.setattr(cuda, "driver_version", lambda: None)
    # What require_device learns of made-up devices must not outlast them.
    monkeypatch.setattr(support, "_missing", inspect.unwrap(support._missing))


def install(monkeypatch, *platforms):
    hide_cuda(monkeypatch)
    monkeypatch.setattr(devices, "_devices", devices.describe(platforms))


def install_four_gpus_and_a_cpu(monkeypatch):
    """The CPU is platform 0, GPUs N0 to N2 platform 1, and GPU A0 platform 2."""
    install(
        monkeypatch,
        platform(INTEL, processor()),
        platform(NVIDIA, *(card(f"N{bus}", bus) for bus in range(3))),
        platform(AMD, card("A0")),
    )
