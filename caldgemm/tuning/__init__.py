"""Sweeps over settings and sizes, and the search that stores a profile; see docs/tuning.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from caldgemm.diagnostics.workload import Workload
    from caldgemm.tuning.results import PointResult, SweepResult
    from caldgemm.tuning.sweep_file import load_sweep
    from caldgemm.tuning.sweeps import sweep
    from caldgemm.tuning.tuner import TuneResult, tune

__all__ = ["PointResult", "SweepResult", "TuneResult", "Workload", "load_sweep", "sweep", "tune"]

# The engine imports this package for its profiles, and these modules import the engine.
_HOMES = {
    "PointResult": "caldgemm.tuning.results",
    "SweepResult": "caldgemm.tuning.results",
    "TuneResult": "caldgemm.tuning.tuner",
    "Workload": "caldgemm.diagnostics.workload",
    "load_sweep": "caldgemm.tuning.sweep_file",
    "sweep": "caldgemm.tuning.sweeps",
    "tune": "caldgemm.tuning.tuner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
