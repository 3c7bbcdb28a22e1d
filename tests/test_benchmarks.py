import importlib
import json
import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.linalg
from support import require_device
from support.libraries import place_named

from caldgemm.engine.scheduler import Scheduler

HARNESS = Path(__file__).parents[1] / "benchmarks" / "harness.py"


@pytest.mark.parametrize(
    ("options", "samples"), [({}, [3.0, 4.0]), ({"needs_set_up": False}, [9.0, 3.0])]
)
def test_a_slow_warm_up_is_a_sample_only_where_nothing_is_set_up(options, samples):
    harness = runpy.run_path(str(HARNESS))
    workload = harness["Workload"](m=8, n=8, k=8)
    referee = harness["Referee"](harness["Arena"]([workload], pinned=False).operands(workload))
    seconds = iter([9.0, 3.0, 4.0])
    referee.time = lambda *_: next(seconds)
    assert referee.race({"an engine": None}, **options)["an engine"].samples == samples


def test_the_model_benchmark_runs_each_rival_and_constant(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(HARNESS.parent)
    module, rows = importlib.import_module("cost_model"), tmp_path / "rows.json"
    monkeypatch.setattr(module, "GRID", [(200, 200, 200, 0.0)])
    ran, execute = set(), Scheduler._execute

    def noting(scheduler, problem, plan, *rest):
        ran.add(module.describe(plan))
        return execute(scheduler, problem, plan, *rest)

    monkeypatch.setattr(Scheduler, "_execute", noting)
    line = f"cost_model.py --devices {require_device('cpu:0')} --seconds 0 --json {rows}"
    monkeypatch.setattr(sys, "argv", line.split())
    module.main()
    found = json.loads(rows.read_text())
    labels = {label for row in found for label in row["labels"]}
    assert labels == {"chosen", "rival 1", "rival 2", "rival 3", *module.NEUTRAL}
    assert {row["name"] for row in found} == ran
    assert "Loss to the best rival, worst" in capsys.readouterr().out


@pytest.fixture
def solvers(monkeypatch):
    monkeypatch.syspath_prepend(HARNESS.parent)
    module = importlib.import_module("solvers")
    monkeypatch.setattr(module, "_BAND_ROWS", 24)
    monkeypatch.setattr(module, "_SAMPLES", 1)
    return module


def test_the_solvers_benchmark_runs_without_cupy(solvers, monkeypatch, capsys):
    monkeypatch.setattr(solvers, "library", lambda name: None)
    line = f"solvers.py --scale 0.004 --devices {require_device('cpu:0')}"
    monkeypatch.setattr(sys, "argv", line.split())
    assert solvers.main() == 0
    rows = [row.split(" | ") for row in capsys.readouterr().out.splitlines()[3:]]
    assert [int(row[1]) for row in rows] == [33, 31, 66, 65, 131, 129, 66, 66, 66, 131, 262]
    assert all(float(row[4]) < 1 and row[5] == "0%" for row in rows)
    assert [row[6] for row in rows if "×" in row[-1]] == ["n = 33", "n = 66", "n = 131", "no limit"]


@pytest.mark.parametrize("routine", ["solve", "lu_factor", "cholesky", "inv"])
def test_the_solvers_benchmark_takes_a_peers_right_result_and_no_wrong_one(
    solvers, monkeypatch, routine
):
    def download(result, order):
        if result.dtype == np.float64:
            result.flat[-2] += error
        return result

    cupy = Mock(linalg=np.linalg, asarray=np.array, asnumpy=download)
    monkeypatch.setattr(solvers, "library", lambda name: cupy)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.linalg", scipy.linalg)
    case, error = solvers.Case(routine, 70), 0.0
    assert 0 < solvers.with_cupy(case).error < 1
    for error in 1e-8, np.nan:  # noqa: B007  (`download` reads it)
        with pytest.raises(SystemExit, match=f"CuPy's {routine} at 70 errs"):
            solvers.with_cupy(case)


def test_the_benchmark_of_device_arrays_verifies_both_contenders(monkeypatch):
    place = place_named("stand-in", monkeypatch)
    monkeypatch.syspath_prepend(HARNESS.parent)
    module = importlib.import_module("device_arrays")
    monkeypatch.setattr(module, "_TURN_SECONDS", 1e-6)
    bench = module.Bench("torch", place.xp, "cpu")
    assert all(min(seconds) > 0 for seconds in (bench.lu(40), bench.cholesky(40)))
    assert min(bench.product(40, 1e-6)) > 0
    monkeypatch.setattr(module.caldgemm, "matmul", lambda a, b: a @ b + 1e-9)
    with pytest.raises(SystemExit, match="errs by"):
        bench.product(40, 1e-6)
