"""A run raises the rates that it beats, and no others."""

from dataclasses import replace

import pytest

from caldgemm.planning import corrections
from caldgemm.planning.facts import DeviceRates, HostRates
from caldgemm.report import WorkerReport

DEVICE, HOST = DeviceRates(100, upload=10, download=10, duplex=15), HostRates(10, 5, 20)


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ({"flops": 110, "bytes_to_device": 11}, DEVICE),
        ({"flops": 300}, replace(DEVICE, kernel_flops=300)),
        ({"flops": 300, "emulated_flops": 300}, DEVICE),
        ({"bytes_from_device": 20}, DeviceRates(100, 20, 20, 30)),
        ({"bytes_to_device": 15, "bytes_from_device": 15}, DeviceRates(100, 20, 20, 30)),
    ],
)
def test_a_devices_rates(seen, expected):
    report = WorkerReport(name="gpu", kind="opencl", seconds=1.0, **seen)
    assert corrections.device_rates(DEVICE, report) == expected


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ({"kind": "blas", "threads": 8, "flops": 160}, replace(HOST, blas_flops_per_thread=20)),
        ({"kind": "blas", "threads": 1, "flops": 20}, HOST),
        ({"kind": "opencl", "threads": 8, "bytes_staged": 40}, replace(HOST, copy_total=40)),
        ({"kind": "opencl", "threads": 1, "bytes_staged": 10}, replace(HOST, copy_per_thread=10)),
        ({"kind": "opencl", "flops": 1000}, HOST),
    ],
)
def test_the_hosts_rates(seen, expected):
    report = WorkerReport(name="any", seconds=1.0, **seen)
    assert corrections.host_rates(HOST, report, blas_threads=8) == expected
