"""A parsed command line. None means that the flag was not given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from caldgemm.report import Backend

CAL, OPENCL, CUDA, BLAS_ALONE = range(4)  # the values of -O
DEFAULT_TILE = 4096  # CALDGEMM's, for the flags that count in tiles


@dataclass
class Options:
    """The fields that flags.py describes."""

    settings: dict[str, Any] = field(default_factory=dict)  # fields of Config
    cores: dict[str, dict[int, int | None]] = field(default_factory=dict)  # of Placement, by device
    given: dict[str, str] = field(default_factory=dict)  # the flag as typed, by target, in order
    remarks: list[str] = field(default_factory=list)  # on flags that have no effect

    m: int | None = None
    n: int | None = None
    k: int | None = None
    alpha: float | None = None
    beta: float | None = None
    trans_a: bool = False
    trans_b: bool = False
    pinned: bool = False
    reduced_tile: int | None = None
    reduced_k: int | None = None
    hpl: bool = False
    hpl_pitch: int | None = None
    seed: int | None = None
    unfilled: bool = False

    verify: bool = False
    quick_verify: bool = False
    repeats: int | None = None
    inner_repeats: int = 1
    no_warm_up: bool = False
    torture: int | None = None
    side_queue: bool = False
    side_threshold: int = 480

    a: Path | None = None
    b: Path | None = None
    c: Path | None = None
    out: Path | None = None
    load_dump: Path | None = None
    dump: bool = False

    gpu: bool | None = None
    cpu: bool | None = None
    auto: bool = False
    backend_number: int | None = None
    platform: int | None = None
    cpus_count: bool = False
    only_device: int | None = None
    most_devices: int | None = None
    most_main_devices: int | None = None
    device_order: tuple[int, ...] = ()

    threaded: bool = True
    automatic_tile: bool | None = None
    avoid_cores: tuple[int, ...] = ()
    interleave: bool = False
    share: float | None = None
    most_share: float | None = None
    slow_cpu: bool = False

    json: bool = False
    stages: bool = False
    extra_figures: bool = False
    explain: bool = False
    trace: Path | None = None
    timeline: Path | None = None
    quiet: bool = False
    quiet_driver: bool = False
    debug: bool = False
    show_settings: bool = False
    help: bool = False
    version: bool = False

    sweep: list[str] = field(default_factory=list)
    csv: Path | None = None
    plot: Path | None = None
    rank_by: str = "speed"
    point_seconds: float | None = None
    mpi: bool = False
    grid: tuple[int, int] | None = None
    block: int | None = None

    @property
    def required_backend(self) -> Backend | None:
        """The back end that the line demands. -O 2 does not: it gives way to OpenCL."""
        return "opencl" if self.backend_number == OPENCL or self.typed("plugin") else None

    def typed(self, *targets: str) -> list[str]:
        """Return those of these flags that the line turns on, as the user wrote them."""
        return [
            self.given[target]
            for target in dict.fromkeys(targets)
            if target in self.given and getattr(self, target, None) is not False
        ]

    def targets_after(self, target: str) -> list[str]:
        order = list(self.given)
        return order[order.index(target) + 1 :]

    def disregard(self, reason: str, *targets: str) -> None:
        """Say that these flags have no effect, and see that they have none."""
        defaults = Options()
        self.remarks += [f"{flag} has no effect {reason}" for flag in self.typed(*targets)]
        for target in targets:
            for entries in (self.given, self.settings, self.cores):
                entries.pop(target, None)
            if hasattr(defaults, target):
                setattr(self, target, getattr(defaults, target))
