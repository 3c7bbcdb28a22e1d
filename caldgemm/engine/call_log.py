"""The sum of the reports, notes and warnings of the runs that make one call."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from caldgemm.errors import CaldgemmWarning
from caldgemm.report import BLAS_NAME, Report, WorkerReport, combine_workers

_log = logging.getLogger(__name__)


@dataclass
class CallLog:
    start: float = field(default_factory=time.perf_counter)
    workers: list[WorkerReport] = field(default_factory=list)
    setup_seconds: float = 0.0
    allocations: int = 0
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # notes that also warrant a warning
    lost: dict[str, str] = field(default_factory=dict)  # why, by the name of the device
    frames: int = 1  # of the engine's, between the user's call and `finish`

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.setup_seconds += time.perf_counter() - start

    def add_warning(self, message: str) -> None:
        _log.warning("%s", message)
        self.warnings.append(message)

    def report(self) -> Report:
        return Report(
            seconds=time.perf_counter() - self.start,
            workers=combine_workers(self.workers) or (WorkerReport(name=BLAS_NAME, kind="blas"),),
            setup_seconds=self.setup_seconds,
            allocations=self.allocations,
            notes=tuple(dict.fromkeys([*self.warnings, *self.notes])),
        )

    def finish(self) -> Report:
        """Issue the warnings, and return the report."""
        report = self.report()
        self.warn()
        return report

    def warn(self) -> None:
        """Issue the warnings, but only once C is whole, since a warning may be set to raise."""
        if self.warnings:
            warnings.warn("; ".join(self.warnings), CaldgemmWarning, stacklevel=3 + self.frames)
