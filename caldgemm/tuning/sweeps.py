"""A sweep: verify every point of a grid, time them in turns, and save results on the way."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from numbers import Integral, Real
from pathlib import Path
from typing import Any, get_args

from caldgemm.backends.selection import chosen_devices
from caldgemm.config import Config
from caldgemm.diagnostics.energy import EnergyMeter
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine.profiles import load_profile
from caldgemm.errors import CaldgemmError, ConfigError, DeviceError
from caldgemm.system.child import Child
from caldgemm.tuning.axes import Point, grid
from caldgemm.tuning.race import race, unmeasured
from caldgemm.tuning.results import PointResult, Ranking
from caldgemm.tuning.sweep_file import SweepFile, fingerprint
from caldgemm.tuning.sweep_plots import SweepResult
from caldgemm.tuning.trials import TrialRunner

DEFAULT_REPEATS = 5


def sweep(
    axes: Mapping[str, Iterable[Any]],
    workload: Workload | None = None,
    config: Config | None = None,
    *,
    repeats: int = DEFAULT_REPEATS,
    csv: str | os.PathLike[str] | None = None,
    rank_by: Ranking = "speed",
    point_seconds: float | None = None,
    progress: Callable[[SweepResult, PointResult | None], object] | None = None,
) -> SweepResult:
    """Measure and rank each combination of values, or point, in a child process.

    The matrices are dense and row-major, their data changes between calls, and every call is
    verified. A point that fails never wins, and the sweep goes on.

    Parameters
    ----------
    axes : mapping
        The values for each field to sweep: one of `Config` or `Workload`, one of `Placement` as in
        "placement.interleave", or "size", which sets m, n and k.
    workload : Workload, optional
        The product, apart from the swept fields.
    config : Config, optional
        The settings, likewise.
    repeats : int, optional
        The steady calls of each point, by default 5.
    csv : str or path, optional
        A file that gets the results as they come. The same call resumes from it, and repeats no
        finished point, even a failed one.
    rank_by : {"speed", "energy"}, optional
        Whether to rank by GFLOP/s, or by GFLOP/s per watt.
    point_seconds : float, optional
        The time after which a point's turn has hung. By default a minute, plus time for its flops.
    progress : callable, optional
        It gets the results so far: at the start with None, and then with the point that has just
        had a turn.

    Returns
    -------
    SweepResult
        Every point's outcome.

    Raises
    ------
    ConfigError
        If an argument or a swept value is invalid.
    DeviceError
        If the devices that the settings name are missing.
    CaldgemmError
        If `csv` holds another sweep, or energy is to rank and no counter can be read.

    Examples
    --------
    >>> workload = caldgemm.tuning.Workload(m=64, n=64)
    >>> config = caldgemm.Config(devices="none")
    >>> result = caldgemm.tuning.sweep({"k": [32, 64]}, workload, config, repeats=1, csv="k.csv")
    >>> [(point.shape, point.status) for point in result.points]
    [('64x64x32', 'ok'), ('64x64x64', 'ok')]
    >>> len(caldgemm.tuning.load_sweep("k.csv").ranked)
    2
    """
    if not isinstance(repeats, Integral) or repeats < 1:
        raise ConfigError(f"repeats must be a positive integer, not {repeats!r}")
    if rank_by not in get_args(Ranking):
        raise ConfigError(f"rank_by must be 'speed' or 'energy', not {rank_by!r}")
    if point_seconds is not None:
        check_seconds("point_seconds", point_seconds)
    points = grid(workload or Workload(), config or Config(), axes)
    hardware = _hardware(points, is_swept="devices" in axes, with_energy=rank_by == "energy")

    file, results = None, [unmeasured(point) for point in points]
    if csv is not None:
        keys = [
            fingerprint(point, devices, int(repeats), rank_by)
            for point, devices in zip(points, hardware, strict=True)
        ]
        file = SweepFile(Path(csv), points, keys, rank_by)
        results = file.resume()
        file.save(results)

    if progress is not None:
        progress(SweepResult(tuple(results), rank_by), None)
    with closing(Child(TrialRunner)) as child:
        with_energy = rank_by == "energy"
        for index in race(
            child, points, results, repeats, with_energy=with_energy, point_seconds=point_seconds
        ):
            if file is not None:
                file.save_turn(results, index)
            if progress is not None:
                progress(SweepResult(tuple(results), rank_by), results[index])
    if file is not None:
        file.save(results)
    return SweepResult(tuple(results), rank_by)


def check_seconds(name: str, seconds: object) -> None:
    if not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise ConfigError(f"{name} must be a positive number, not {seconds!r}")


def _hardware(points: Sequence[Point], is_swept: bool, with_energy: bool) -> list[object]:
    """Return each point's devices and their profiles. Raise if no point could be measured."""
    selections, errors = [], []
    for point in points:
        try:
            selections.append(tuple(chosen_devices(point.config)))
        except DeviceError as error:
            errors.append(error)
            selections.append(())  # the point will fail, and say why
    if len(errors) == len(points) and not is_swept:
        raise errors[0]
    distinct = set(selections)
    if with_energy and not any(EnergyMeter([d.name for d in some]).sources for some in distinct):
        raise CaldgemmError(
            "cannot rank by energy, since no counter can be read: NVIDIA GPUs need "
            "pip install 'caldgemm[energy]', and CPUs need read access to /sys/class/powercap"
        )
    profiles = {device.key: load_profile(device) for device in set().union(*distinct)}
    return [[(device.key, profiles[device.key]) for device in some] for some in selections]
