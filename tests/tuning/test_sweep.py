"""Sweeps that really run: their figures, and their survival of bad points and of being killed."""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, require_device

from caldgemm import CaldgemmError, Config
from caldgemm.cli.bench.sweep_mode import run_sweep
from caldgemm.system.child import TrialError
from caldgemm.tuning import Workload, load_sweep, sweep, trials
from caldgemm.tuning.axes import grid

SMALL = Workload(m=96, n=96, k=32)

# The built-in kernel, with FAULT before each launch. Each engine that loads it leaves a line.
PLUGIN = """
import ctypes, os, pathlib, time
import pyopencl as cl
from caldgemm.families.defaults import Builtin
from caldgemm.plugins import build_program

with open(pathlib.Path(__file__).with_suffix(".log"), "a") as log:
    print(os.getpid(), file=log)

def build(target):
    kernel = Builtin().build(target)
    launch = kernel.multiply
    def multiply(queue, product, wait_for):
        FAULT
        return launch(queue, product, wait_for)
    kernel.multiply = multiply
    return kernel
"""
FLOAT32 = """
from caldgemm.plugins import SourcePlugin

plugin = SourcePlugin(name="float32", source='''
__kernel void multiply(__global double* c, __global const double* a, __global const double* b,
                       int rows, int columns, int depth, double alpha, double beta) {
  const int j = get_global_id(0), i = get_global_id(1);
  double sum = 0;
  for (int p = 0; p < depth; p++) sum += (float)a[i * depth + p] * b[p * columns + j];
  c[i * columns + j] = alpha * sum + beta * c[i * columns + j];
}''')
"""
DO_NOTHING = "return cl.enqueue_marker(queue, wait_for=wait_for)"
HOLD_THE_GIL = "ctypes.PyDLL(None).sleep(600)"


def write_plugins(folder, **faults):
    for name, fault in faults.items():
        (folder / f"{name}.py").write_text(PLUGIN.replace("FAULT", fault))
    return [str(folder / f"{name}.py") for name in faults]


def on_opencl(**settings):
    return Config(devices=require_device("cpu:0"), use_blas=False, **settings)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def command(words, workload=SMALL, config=None, **options):
    defaults = dict.fromkeys(("repeats", "csv", "plot", "point_seconds"))
    defaults |= {"rank_by": "speed", "json_lines": False}
    defaults["command_line"] = lambda work, given: f"run {given.bbuffers} {given.preallocate}"
    return run_sweep(workload, config or on_opencl(tile=32), words, **defaults | options)


def test_bbuffers_by_preallocation(device, tmp_path, capsys):
    config = Config(devices=device, use_blas=False, tile=32, k_tile=32)
    files = {"csv": tmp_path / "out.csv", "plot": tmp_path / "out.png"}
    assert command(["bbuffers=1,3", "preallocate=0,3"], config=config, repeats=2, **files) == 0
    rows = {
        (r["bbuffers"], r["preallocate"]): r
        for r in csv.DictReader(files["csv"].read_text().splitlines())
    }
    assert list(rows) == [("1", "0"), ("1", "3"), ("3", "0"), ("3", "3")]
    for row in rows.values():
        assert (row["status"], len(row["steady_seconds"].split())) == ("ok", 2)
        assert float(row["gflops"]) == pytest.approx(2 * 96 * 96 * 32 / float(row["seconds"]) / 1e9)
        assert int(row["bytes_from_device"]) == 96 * 96 * 8
    assert int(rows["1", "0"]["bytes_to_device"]) > int(rows["3", "0"]["bytes_to_device"])
    assert int(rows["3", "0"]["first_allocations"]) > int(rows["3", "3"]["first_allocations"]) == 0
    assert files["plot"].read_bytes().startswith(b"\x89PNG")

    printed = capsys.readouterr()
    turns = [line.split("] ")[1].split(":")[0] for line in printed.err.splitlines()[1:]]
    assert len(set(turns[:4])) == 4
    assert turns[4:] == turns[3::-1]
    (best,) = (key for key, row in rows.items() if row["verdict"] == "best")
    lines = printed.out.splitlines()
    assert lines[1].split()[:3] == ["1", *best]
    assert lines[-1] == f"Best: run {best[0]} {best[1]}"


def test_json_lines_are_all_that_is_printed(capsys):
    words = ["use_blas=1,0", "size=16,40", "trans_a=1"]
    assert command(words, config=Config(devices="none"), repeats=1, json_lines=True) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["size"], line["flops"], line["verified"]) for line in lines] == [
        (size, 2 * size**3, verified) for verified in (True, False) for size in (16, 40)
    ]
    assert [(line["version"], line["k"]) for line in lines[:2]] == [(1, 16), (1, 40)]
    assert "nothing to multiply" in lines[-1]["cause"]
    assert lines[-1]["gflops"] is lines[-1]["command"] is None


def test_a_sweep_without_a_winner_fails(capsys):
    assert command(["use_blas=0"], config=Config(devices="none")) == 1
    assert "Best" not in capsys.readouterr().out


def test_a_back_end_that_lacks_the_device_fails_only_its_own_point():
    result = sweep({"backend": ["cuda", "opencl"]}, SMALL, on_opencl(), repeats=1)
    assert [point.status for point in result.points] == ["failed", "ok"]
    assert "CUDA" in result.points[0].cause


def test_what_cannot_end_well_is_refused_at_the_start(tmp_path):
    with pytest.raises(CaldgemmError, match=r"should end in \.png"):
        command(["tile=8"], csv=tmp_path / "out.csv", plot=tmp_path / "out.csv")
    with pytest.raises(CaldgemmError, match="host memory"):
        command(["size=8,9999999"], csv=tmp_path / "out.csv")
    with pytest.raises(CaldgemmError, match="asks for"):
        command(["tile=8"], config=Config(devices="gpu:99"), csv=tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())


def test_bad_points_are_recorded_and_never_win(tmp_path):
    plugins = write_plugins(
        tmp_path,
        unbuildable="build_program(target, 'not OpenCL C;')",
        crashing="os.write(2, b'last words'); os.abort()",
        idle=DO_NOTHING,
        good="print('noise on stdout')",
    )
    (tmp_path / "float32.py").write_text(FLOAT32)
    result = sweep({"plugin": [*plugins, tmp_path / "float32.py"]}, SMALL, on_opencl(), repeats=1)
    assert [point.status for point in result.points] == [
        "failed",
        "crashed",
        "wrong",
        "ok",
        "wrong",
    ]
    unbuildable, crashing, idle, good, _ = result.points
    assert result.ranked == (good,)
    assert "does not build" in unbuildable.cause
    assert "signal 6" in crashing.cause
    assert "last words" in crashing.cause
    assert (idle.seconds, idle.first_seconds) == (None, None)


def test_a_point_that_never_returns_is_recorded_and_its_process_ended(tmp_path):
    plugins = write_plugins(tmp_path, hanging=HOLD_THE_GIL)
    result = sweep({"plugin": plugins}, SMALL, on_opencl(), point_seconds=2.0)
    assert (result.points[0].status, result.points[0].cause) == ("hung", "no answer within 2 s")
    assert not is_running((tmp_path / "hanging.log").read_text().split()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_killed_sweep_resumes(tmp_path):
    path, gate = tmp_path / "out.csv", tmp_path / "gate"
    plugins = write_plugins(
        tmp_path,
        unbuildable="build_program(target, 'not OpenCL C;')",
        first="pass",
        # Stalls in its second turn, which follows the last point's second and final one.
        stalling=f"if os.path.exists({str(gate)!r}): os.unlink({str(gate)!r}); {HOLD_THE_GIL}",
        last=f"open({str(gate)!r}, 'w').close()",
    )
    # A script with no __main__ guard, which finds the package only through sys.path.
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "from caldgemm import Config, Placement\nfrom caldgemm.tuning import Workload, sweep\n"
        f"sweep({{'plugin': {plugins}}}, {SMALL}, {on_opencl()}, repeats=2, csv={str(path)!r})"
    )
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path) as process:
        try:
            wait_for(lambda: path.exists() and ",ok," in path.read_text() and not gate.exists())
        finally:
            process.kill()
    child = (tmp_path / "stalling.log").read_text().split()[-1]
    wait_for(lambda: not is_running(child))
    failed, finished = load_sweep(path).points
    *begun, _ = load_sweep(tmp_path / "out.csv.unfinished").points
    logs = {name: (tmp_path / f"{name}.log").read_text() for name in ("unbuildable", "last")}

    result = sweep({"plugin": plugins}, SMALL, on_opencl(), repeats=2, csv=path)
    assert [point.status for point in result.points] == ["failed", "ok", "ok", "ok"]
    assert (result.points[0], result.points[3]) == (failed, finished)
    assert [p.steady_seconds[:1] for p in result.points[1:3]] == [p.steady_seconds for p in begun]
    assert logs == {name: (tmp_path / f"{name}.log").read_text() for name in logs}
    assert load_sweep(path).best == result.best
    assert not (tmp_path / "out.csv.unfinished").exists()

    write_plugins(tmp_path, last="pass  # edited")
    with pytest.raises(CaldgemmError, match="holds another sweep"):
        sweep({"plugin": plugins}, SMALL, on_opencl(), repeats=2, csv=path)


@pytest.mark.parametrize("beta", [0.0, 1.0, -1e6])
def test_a_result_left_from_an_earlier_call_does_not_pass(beta, tmp_path):
    stop = tmp_path / "stop"
    plugins = write_plugins(tmp_path, tiring=f"if os.path.exists({str(stop)!r}): {DO_NOTHING}")
    (point,) = grid(Workload(m=8, n=8, k=8, beta=beta), on_opencl(), {"plugin": plugins})
    bench = trials.TrialRunner()
    for _ in range(3):
        bench.measure(point, with_energy=False, is_last=False)
    stop.touch()
    with pytest.raises(TrialError, match="rows of C are wrong"):
        bench.measure(point, with_energy=False, is_last=True)


def test_waiting_engines_stay_within_their_share_of_memory(monkeypatch):
    points = grid(SMALL, on_opencl(tile=32), {"bbuffers": [3, 4, 5]})
    bench = trials.TrialRunner()

    def reopens(point):
        return bench.measure(point, with_energy=False, is_last=False).startup is not None

    one_engine = bench.measure(points[0], False, False).steady_call.peak_device_bytes
    monkeypatch.setattr(trials, "SHARED_MEMORY_BYTES", 2.5 * one_engine)
    assert [reopens(points[i]) for i in (1, 0, 1, 2, 1, 0)] == [
        True,
        False,
        False,
        True,
        False,
        True,
    ]
