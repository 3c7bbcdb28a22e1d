"""What one call did."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Backend = Literal["opencl", "cuda"]
WorkerKind = Literal["opencl", "blas"]

BLAS_NAME = "CPU BLAS"


@dataclass(frozen=True, kw_only=True)
class WorkerReport:
    """One worker's part in a call.

    Attributes
    ----------
    name : str
        The device's name, or "CPU BLAS".
    kind : str
        "blas", or "opencl" for a device on either back end.
    backend, kernel : str or None
        A device's back end, and the name of its kernel.
    tiles, stolen_tiles : int
        The tiles that it finished, and those that it took from others.
    flops, emulated_flops : int
        Its arithmetic, and the part of that which was emulated.
    seconds, copy_seconds : float
        Its time, and the total that its host threads spent copying.
    threads : int
        Its host threads.
    bytes_to_device, bytes_from_device, peak_device_bytes, peak_host_bytes : int
        Its own part of the `Report`'s.
    bytes_staged, bytes_mapped : int
        The bytes that were staged, and those that were read from host-visible memory.
    peak_steps_in_flight, host_waits : int
        How far it enqueued ahead, and how often the host waited.
    """

    name: str
    kind: WorkerKind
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
    """The figures of one call. `to_dict()` has a key for each attribute.

    Attributes
    ----------
    seconds, gflops : float
        The whole call's time and rate.
    flops : int
        2mnk, or 8mnk if complex, and about half for a triangle.
    setup_seconds : float
        The part of `seconds` spent opening, building, calibrating, planning and allocating.
    bytes_to_device, bytes_from_device : int
        The transfers of all devices.
    peak_device_bytes, peak_host_bytes : int
        The most memory used on one device, and the host's staging and scratch memory.
    allocations : int
        The number of new buffers.
    notes : tuple of str
        Failures, fallbacks, and settings that had no effect.
    workers : tuple of WorkerReport
        One for each device, and one for BLAS.
    """

    seconds: float
    workers: tuple[WorkerReport, ...]
    setup_seconds: float = 0.0
    allocations: int = 0
    notes: tuple[str, ...] = ()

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
        return max((worker.peak_device_bytes for worker in self.workers), default=0)

    @property
    def peak_host_bytes(self) -> int:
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
