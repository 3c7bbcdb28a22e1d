"""The ceilings of this machine, and the least time that they leave for a product."""

import statistics
from dataclasses import astuple, dataclass

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine import calibration
from caldgemm.families.defaults import Builtin
from caldgemm.interfaces.device import Device
from caldgemm.on_device.trial import open_alone
from caldgemm.system import topology


@dataclass(frozen=True)
class Ceilings:
    """Flops and bytes a second."""

    kernel: float
    upload: float
    download: float
    duplex: float
    host_copy: float
    host_add: float

    @classmethod
    def measure(cls, device: Device) -> "Ceilings":
        threads = topology.thread_budget(topology.allowed_cores())
        setup = *open_alone(device, Builtin()), device.pinned_doubles, device.memory_bytes
        rates = [calibration.measure_device(*setup) for _ in range(3)]
        typical = [statistics.median(column) for column in zip(*map(astuple, rates), strict=True)]
        kernel, upload, download, duplex = typical
        hosts = [calibration.measure_host(threads, BLAS_THREADS.current()) for _ in range(3)]
        copy = statistics.median(one.copy_total for one in hosts)
        add = statistics.median(one.copy_total / one.add_cost for one in hosts)
        return cls(kernel, upload, download, duplex, copy, add)

    def __str__(self) -> str:
        return (
            f"kernel {self.kernel / 1e12:.3g} TFLOP/s; link {self.upload / 1e9:.0f} GB/s up, "
            f"{self.download / 1e9:.0f} down, {self.duplex / 1e9:.0f} both ways; "
            f"host copy {self.host_copy / 1e9:.0f} GB/s, add {self.host_add / 1e9:.0f}"
        )

    def seconds(self, workload: Workload) -> float:
        """Every byte moved once, and everything overlapped perfectly."""
        m, n, k = workload.m, workload.n, workload.k
        inputs, c = (m * k + k * n) * DOUBLE_BYTES, m * n * DOUBLE_BYTES

        def with_c_uploaded(share: float) -> float:
            up = inputs + share * c * bool(workload.beta)
            copied = 0 if workload.pinned else up + share * c
            merged = (1 - share) * c / (self.host_add if workload.beta else self.host_copy)
            link = max(up / self.upload, c / self.download, (up + c) / self.duplex)
            return max(2 * m * n * k / self.kernel, link, copied / self.host_copy + merged)

        # The old C either crosses the link or is merged by the host, in whichever mix is best.
        return min(with_c_uploaded(percent / 100) for percent in range(101))
