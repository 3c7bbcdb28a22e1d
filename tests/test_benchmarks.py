"""`python -m benchmarks`: each part at a tiny size on PoCL, its referees, and its results."""

import json
import shutil
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.linalg
from support import require, require_device, require_module
from support.libraries import place_named

import caldgemm
from benchmarks import __main__ as command
from benchmarks import accuracy, charts, cost_model, device_arrays, drop_in, first_calls, solvers
from benchmarks.harness import peers, rows, timing
from benchmarks.harness.bench import Bench
from benchmarks.harness.operands import Arena, MatmulReferee, Product, ProductReferee
from benchmarks.harness.results import Results
from benchmarks.harness.timing import BenchmarkError, Pace, race, ready
from caldgemm.engine.scheduler import Scheduler

TINY = 0.004
ONCE = Pace(turns=1, samples=1)
FULL_SCALE = Bench(1.0, "cpu:0", Path(), 0.0)


@pytest.fixture
def run(tmp_path):
    """Run a part, and return a function that gives a stored column's cells."""

    def run_part(part, *options, scale=TINY):
        options = *options, f"--devices={require_device('cpu:0')}", f"--scale={scale}"
        assert command.main([part, *options, f"--out={tmp_path}"]) == 0
        stored = Results.load(tmp_path / f"{part}.json")
        assert stored.is_complete and stored.machine["backend"] == "opencl"

        def column(name, field="value"):
            return [getattr(row.cells[name], field) for row in stored.rows if name in row.cells]

        column.rows = stored.rows
        return column

    return run_part


def pictures(folder):
    assert command.main(["report", f"--out={folder}"]) == 0
    return {path.name for path in folder.glob("*.png") if path.read_bytes().startswith(b"\x89PNG")}


def are_positive(values, count):
    return len(values) == count and min(values) > 0


@pytest.mark.parametrize(("memory", "cases"), [("plain", 7), ("pinned", 4)])
def test_products(run, memory, cases, tmp_path):
    require_module("torch")
    column = run(f"{memory}-products")
    assert set(column("Memory", "text")) == {memory} and are_positive(column("PyTorch"), 4)
    assert column("Emulated") == [0] * cases and column("CuPy", "text") == ["missing"] * 4
    assert column("To native") == pytest.approx(np.divide(column("Default"), column("Native")))
    seconds = np.median(column("Default", "samples")[0])
    assert column("Default")[0] == pytest.approx(2 * 33**3 / seconds / 1e12)
    assert column("PyTorch can allocate 90% of the card", "text") == ["yes"] * (memory == "plain")
    assert pictures(tmp_path) == {"performance.png"}


def test_kernels(run):
    require_module("torch")
    column = run("kernels")
    kinds = [name.split()[0] for name in column("Kernel", "text")]
    assert kinds == ["FP64", "FP64", "int8", "PyTorch"] and are_positive(column("TFLOP/s"), 4)


def test_many_products(run):
    require_module("torch")
    column = run("many-products")
    others = {"NumPy", "PyTorch", "not keeping it", "the general product"}
    assert set(column("Against", "text")) == others and are_positive(column("Ratio"), 14)


def test_solvers(run, tmp_path):
    column = run("solvers")
    assert column("n") == [33, 31, 66, 65, 131, 129, 66, 66, 66, 262]
    assert column("Emulated") == [0] * 10 and are_positive(column("To the round order"), 3)
    assert are_positive(column("With no limit"), 1) and pictures(tmp_path) == set()


def test_backends(run):
    column = run("backends")
    assert are_positive(column("OpenCL"), 2) and column("CUDA", "text") == ["missing"] * 2


def test_linpack(run, tmp_path):
    column = run("linpack")
    assert column("n")[:2] == [262, 262] and are_positive(column("TFLOP/s"), 3)
    assert max(column("Residual")) < 16 and pictures(tmp_path) == {"performance.png"}


def test_large_linpack(run):
    (row,) = run("large-linpack").rows
    assert 8 * row.details["n"] ** 2 > row.details["report"]["peak_device_bytes"] > 0


def test_device_arrays(run):
    require_module("torch")
    column = run("device-arrays")
    assert are_positive(column("Ours, µs"), 8) and are_positive(column("Ratio"), 5)


def test_first_calls(run, monkeypatch):
    monkeypatch.setattr(first_calls, "EDGES", (8192, 16384))
    column = run("first-calls")
    assert column("n") == [33, 66] and are_positive(column("NumPy, s"), 2)
    assert column("Cold, on devices") == column("Warm, on devices") == [1, 1]


def test_cost_model(run, monkeypatch):
    def noting(scheduler, problem, plan, *rest):
        ran.add(cost_model.describe(plan))
        return execute(scheduler, problem, plan, *rest)

    ran, execute = set(), Scheduler._execute
    monkeypatch.setattr(Scheduler, "_execute", noting)
    monkeypatch.setattr(cost_model, "GRID", [Product(2000, 2000, 2000)])
    column = run("cost-model", scale=0.1)
    plans = [plan for row in column.rows[:2] for plan in row.details]
    labels = {label for plan in plans for label in plan["labels"]}
    assert labels == {"chosen", "rival 1", "rival 2", "rival 3", *cost_model.NEUTRAL}
    assert {plan["name"] for plan in plans} == ran and column("Worst") == [max(column("Loss"))]


def test_unchanged_calls(run):
    require(shutil.which("cc"), "a C compiler")
    *each, _, median = run("unchanged-calls")("Ratio")
    assert are_positive(each, 7) and median == np.median(each)


def test_whole_programs(run, monkeypatch):
    require(shutil.which("cc"), "a C compiler")
    monkeypatch.setattr(drop_in, "PROGRAM_TARGETS", {"linear_system": 4.0})
    column = run("whole-programs")
    assert 0 < column("Of that, offloaded")[0] < column("Under `caldgemm run`, s")[0]


def test_joblib_workers(run):
    require(shutil.which("cc"), "a C compiler")
    column = run("joblib-workers")
    assert 0 < column("Fastest, s a round")[0] <= column("Slowest, s a round")[0]


def test_accuracy(run, monkeypatch, tmp_path):
    names, cases = ["normal", "graded along k by 1e6"], accuracy.cases
    monkeypatch.setattr(accuracy, "cases", lambda *sizes: {x: cases(*sizes)[x] for x in names})
    column = run("accuracy")
    assert column("Emulated", "text")[1] == "falls back" and 0 < column("Emulated")[0] < 1
    monkeypatch.setattr(accuracy, "TOLERANCE", 0.01)
    arguments = ["accuracy", "--devices=cpu:0", f"--scale={TINY}", f"--out={tmp_path}"]
    assert command.main(arguments) == command.FAILED


def test_tuning(run, tmp_path):
    column = run("tuning")
    assert are_positive(column("Speed"), 26) and "Bound: " in column("Explanation", "text")[0]
    assert pictures(tmp_path) == {"tuning-buffers.png", "tuning-timeline.png"}


def test_soak(run):
    column = run("soak", "--seconds=0.01", scale=0.01)
    assert column("Products")[-1] >= 6 and column("Elements") == [464**2] * 2


def test_a_failing_part_stops_no_other(tmp_path, capfd):
    arguments = ["kernels", "pdgemm-model", "report", "--devices=cpu:99", f"--out={tmp_path}"]
    assert command.main(arguments) == command.FAILED
    assert capfd.readouterr().err.endswith("Failed: kernels\n")
    assert "| n = 131072 | 400 Gb/s |" in (tmp_path / "tables.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("scale", "status"), [(1, command.MISSED), (0.5, 0)])
def test_targets_apply_at_full_scale(scale, status, tmp_path, monkeypatch, capsys):
    cells = {"Met": rows.ratio(2).at_least(1.5), "Missed": rows.ratio(2).at_most(1.5)}
    monkeypatch.setitem(command.PARTS, "kernels", lambda bench: [rows.row("Table", cells)])
    options = f"--devices={require_device('cpu:0')}", f"--scale={scale}", f"--out={tmp_path}"
    assert command.main(["kernels", *options]) == status
    output = capsys.readouterr().out
    for verdict in "| 2.00× | at least 1.50× | meets |", "| 2.00× | at most 1.50× | MISSES |":
        assert (verdict in output) == bool(status)


def test_a_part_that_is_cut_short_keeps_its_rows(tmp_path, monkeypatch):
    def part(bench):
        yield rows.row("Table", {"n": 7})
        raise BenchmarkError("the second row is wrong")

    monkeypatch.setitem(command.PARTS, "kernels", part)
    arguments = ["kernels", f"--devices={require_device('cpu:0')}", f"--out={tmp_path}"]
    assert command.main(arguments) == command.FAILED
    stored = json.loads((tmp_path / "kernels.json").read_bytes())
    assert stored["version"] == 1 and stored["machine"]["caldgemm"] == caldgemm.__version__
    assert pictures(tmp_path) == set()
    page = (tmp_path / "tables.md").read_text(encoding="utf-8")
    assert "| n |\n|-|\n| 7 |" in page and "CUT SHORT" in page


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no results"), ("{", "damaged"), ('{"version": 2}', "version 2")],
)
def test_the_report_says_what_it_cannot_read(content, message, tmp_path, capsys):
    if content:
        (tmp_path / "kernels.json").write_text(content)
    assert command.main(["report", f"--out={tmp_path}"]) == command.FAILED
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("kernel", "no command kernel"),
        ("kernels --devices cpu --seconds 3", "no effect"),
        ("report --scale 0.5", "no effect"),
        ("kernels --scale 0", "positive"),
    ],
)
def test_a_bad_command_line_is_refused(line, message, capsys):
    with pytest.raises(SystemExit):
        command.main(line.split())
    assert message in capsys.readouterr().err


def test_the_chart_takes_each_bar_from_its_own_row():
    def linpack(case, n, rate):
        return rows.row("Linpack", {"Case": case, "n": n, "TFLOP/s": rate})

    cases = ("defaults", 5, 3), ("`--emulation off`", 5, 2), ("the default order", 6, 4)
    assert dict(charts._groups([linpack(*case) for case in cases])) == {
        "Linpack\nn = 5": {charts.OURS: 3, charts.NATIVE: 2},
        "Linpack\nn = 6": {charts.OURS: 4},
    }


@pytest.mark.parametrize(
    ("pace", "turns", "samples"),
    [
        (Pace(samples=2, turn_seconds=99), "aaa bbb bbb aaa", [2, 3, 11, 12]),
        (Pace(turn_seconds=2), "aa bb bb aa", [2, 8]),
        (Pace(turns=1, slow_seconds=0.5), "a b", [1]),
        (Pace(turns=1, burst_seconds=3), "aaa bb", [3]),
    ],
)
def test_contenders_take_turns_and_every_sample_is_verified(pace, turns, samples, monkeypatch):
    """The nth call takes n seconds."""

    @contextmanager
    def contender(name):
        yield partial(calls.append, name)
        order.append("".join(calls[len("".join(order)) :]))

    calls, order, referee = [], [], Mock(**{"error.return_value": 0.0})
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(range(len(calls) + 1)))
    timings = race({name: partial(contender, name) for name in "ab"}, referee, pace)
    assert " ".join(order) == turns and timings["a"].samples == samples
    assert referee.error.call_count == sum(len(one.samples) for one in timings.values())


@pytest.mark.parametrize(
    ("referee", "product"),
    [
        (ProductReferee, Product(70, 50, 30)),
        (ProductReferee, Product(70, 50, 30, alpha=-1.0, beta=1.0)),
        (MatmulReferee, Product(20, 10, 30, stack=(5,))),
        (MatmulReferee, Product(70, 50, 30, is_complex=True)),
    ],
)
def test_a_referee_takes_a_right_product_and_no_other(referee, product):
    def compute(error):
        old = product.beta * x.c if product.beta else 0
        x.c[...] = product.alpha * x.a @ x.b + old
        x.c.view(np.float64).flat[-1] += error
        return x.c

    x = Arena(FULL_SCALE, [product], pinned=False).operands(product)
    assert race({"right": ready(partial(compute, 0))}, referee(x), ONCE)["right"].seconds > 0
    for wrong in (lambda: x.c), partial(compute, 1e-8), partial(compute, np.nan):
        compute(0)
        with pytest.raises(BenchmarkError, match="a peer is wrong"):
            race({"a peer": ready(wrong)}, referee(x), ONCE)


@pytest.mark.parametrize("routine", ["solve", "lu_factor", "cholesky", "inv"])
def test_a_solvers_referee_takes_cupys_right_result_and_no_other(routine, monkeypatch):
    def race_cupy(error):
        def download(result, order):
            if result.dtype == np.float64:
                result.flat[-2] += error
            return result

        cupy = Mock(linalg=np.linalg, asarray=np.array, asnumpy=download)
        return race({"CuPy": partial(case.with_cupy, cupy)}, case, ONCE)["CuPy"]

    monkeypatch.setattr(solvers, "_BAND_ROWS", 24)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.linalg", scipy.linalg)
    case = solvers.Case(routine, 70)
    assert race_cupy(0).seconds > 0
    for error in 1e-8, np.nan:
        with pytest.raises(BenchmarkError, match="CuPy is wrong"):
            race_cupy(error)


@pytest.mark.parametrize("routine", ["matmul", "lu_factor", "cholesky"])
def test_a_tensors_referee_takes_both_contenders_results_and_no_other(routine, monkeypatch):
    place = place_named("stand-in", monkeypatch)
    with place.engine() as engine:
        cases = device_arrays.Cases(peers.Torch(place.xp, FULL_SCALE.device), engine)
        case = getattr(cases, routine)(40)
        for result in case.ours(), case.theirs():
            assert case.error(result) < 1
            (result[0] if routine == "lu_factor" else result)[-1, 0] += 1e-8
            assert case.error(result) > 1


@pytest.mark.parametrize("outputs", [("norm: 1.001", "norm: 1"), ("", "")])
def test_a_program_must_print_the_same_numbers(outputs):
    with pytest.raises(BenchmarkError, match="alone it printed"):
        drop_in.require_same_results(*outputs)
