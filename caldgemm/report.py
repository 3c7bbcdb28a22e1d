"""What one call did."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Backend = Literal["opencl", "cuda"]
WorkerKind = Literal["opencl", "blas"]

BLAS_NAME = "CPU BLAS"


@dataclass(frozen=True, kw_only=True)
class WorkerReport:
    """One worker's part in a call. docs/library.md describes each field."""

    name: str
    kind: WorkerKind  # "opencl" is any device
    backend: Backend | None = None  # BLAS has none
    kernel: str | None = None
    tiles: int = 0
    flops: int = 0
    emulated_flops: int = 0
    seconds: float = 0.0
    stolen_tiles: int = 0
    threads: int = 0
    bytes_to_device: int = 0
    bytes_from_device: int = 0
    bytes_mapped: int = 0
    bytes_staged: int = 0
    copy_seconds: float = 0.0
    peak_device_bytes: int = 0
    peak_host_bytes: int = 0
    peak_steps_in_flight: int = 0
    host_waits: int = 0


_PEAKS = ("threads", "peak_device_bytes", "peak_host_bytes", "peak_steps_in_flight")
_LABELS = ("name", "kind", "backend", "kernel")


def combine_workers(reports: Iterable[WorkerReport]) -> tuple[WorkerReport, ...]:
    """Return one report for each worker, from those of the runs that made up a call."""
    combined: dict[str, WorkerReport] = {}
    for report in reports:
        if earlier := combined.get(report.name):
            totals: dict[str, Any] = {
                field: (max if field in _PEAKS else sum)((value, getattr(report, field)))
                for field, value in asdict(earlier).items()
                if field not in _LABELS
            }
            report = replace(report, **totals)
        combined[report.name] = report
    return tuple(combined.values())


@dataclass(frozen=True, kw_only=True)
class Report:
    """The figures of one call. `seconds` includes `setup_seconds`."""

    seconds: float
    workers: tuple[WorkerReport, ...]
    setup_seconds: float = 0.0  # opening devices, building, calibrating, planning, allocating
    allocations: int = 0  # device and staging buffers made during the call
    notes: tuple[str, ...] = ()  # failures, growth of the pools, settings without effect

    @property
    def flops(self) -> int:
        return sum(worker.flops for worker in self.workers)

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds > 0 else 0.0

    @property
    def bytes_to_device(self) -> int:
        return sum(worker.bytes_to_device for worker in self.workers)

    @property
    def bytes_from_device(self) -> int:
        return sum(worker.bytes_from_device for worker in self.workers)

    @property
    def peak_device_bytes(self) -> int:
        """The most that the call used on any one device."""
        return max((worker.peak_device_bytes for worker in self.workers), default=0)

    @property
    def peak_host_bytes(self) -> int:
        """Staging and scratch memory, beyond the operands."""
        return sum(worker.peak_host_bytes for worker in self.workers)

    def to_dict(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "setup_seconds": self.setup_seconds,
            "flops": self.flops,
            "gflops": self.gflops,
            "bytes_to_device": self.bytes_to_device,
            "bytes_from_device": self.bytes_from_device,
            "peak_device_bytes": self.peak_device_bytes,
            "peak_host_bytes": self.peak_host_bytes,
            "allocations": self.allocations,
            "workers": [asdict(worker) for worker in self.workers],
            "notes": list(self.notes),
        }


def combine_reports(reports: Sequence[Report]) -> Report:
    """Add up the reports of products that ran one after another."""
    return Report(
        seconds=sum(report.seconds for report in reports),
        workers=combine_workers(worker for report in reports for worker in report.workers),
        setup_seconds=sum(report.setup_seconds for report in reports),
        allocations=sum(report.allocations for report in reports),
        notes=tuple(dict.fromkeys(note for report in reports for note in report.notes)),
    )
