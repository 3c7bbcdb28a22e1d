"""Imaginary machines, for planning with no device."""

from dataclasses import replace

from caldgemm.interfaces.emulation import Residues
from caldgemm.planning.facts import (
    DeviceFacts,
    DeviceRates,
    EmulationFacts,
    EmulationRates,
    HostRates,
    Machine,
    Shape,
    Storage,
)
from caldgemm.plugins import KernelFacts

KERNEL = KernelFacts(name="imagined", row_multiple=128, column_multiple=128, depth_multiple=16)
HOST = HostRates(blas_flops_per_thread=44e9, copy_per_thread=5e9, copy_total=40e9)


def gpu(teraflops=55.0, name="gpu", **changes):
    facts = DeviceFacts(
        name=name,
        kernel=KERNEL,
        rates=DeviceRates(teraflops * 1e12, upload=52e9, download=55e9, duplex=78e9),
        budget_bytes=68 << 30,
        max_allocation_bytes=20 << 30,
        max_matrix_bytes=80 << 30,
        compute_units=132,
    )
    return replace(facts, **changes)


def emulating(device, teraflops=104.0):
    """The device, with an emulating kernel beside its native one."""
    kernel = replace(KERNEL, name="int8", column_multiple=256, depth_multiple=128)
    rates = EmulationRates(teraflops * 1e12, depth_overhead=650, packed_elements=45e9)
    other = replace(
        device,
        kernel=replace(kernel, panel_element_bytes=9, max_depth=32768),
        rates=replace(device.rates, kernel_flops=rates.kernel_flops),
        emulation=EmulationFacts(rates, Residues(16, row_bytes=64, strassen_depth=8192)),
    )
    return replace(device, emulating=other)


def gpus(teraflops):
    return [gpu(speed, f"gpu {number}") for number, speed in enumerate(teraflops)]


def machine(*devices, threads=16, host=HOST):
    return Machine(devices=devices, threads=threads, blas_threads=threads, rates=host)


def shape(m, n, k, reads_c=False, pinned=True):
    return Shape(m, n, k, reads_c, *[Storage(pinned=pinned)] * 3)
