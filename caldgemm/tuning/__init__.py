"""Sweeps over settings and sizes, and the tuner, which stores a profile; see docs/sweeps.md."""

from caldgemm.diagnostics.workload import Workload
from caldgemm.tuning.results import PointResult
from caldgemm.tuning.sweep_file import load_sweep
from caldgemm.tuning.sweep_plots import SweepResult
from caldgemm.tuning.sweeps import sweep
from caldgemm.tuning.tuner import TuneResult, tune

__all__ = ["PointResult", "SweepResult", "TuneResult", "Workload", "load_sweep", "sweep", "tune"]
