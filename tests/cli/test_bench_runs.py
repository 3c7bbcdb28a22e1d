"""dgemm_bench from its command line to its result lines."""

import io
import json
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from support import ROOT, require_device, run_python
from support.bench import SMALL, bench, on_pocl, refusal, tiles_by_kind
from support.plugins import EXAMPLES, c_example

import caldgemm
from caldgemm import Engine
from caldgemm.cli import bench_main, console
from caldgemm.cli.bench import benchmark, stages
from caldgemm.execution.watch import Span
from caldgemm.system import memory, topology

NUMBER = r"(\d+\.\d+)"


@pytest.fixture
def products(monkeypatch):
    """The arguments of each dgemm, with a copy of the old C."""
    seen, dgemm = [], Engine.dgemm

    def record(engine, alpha, a, b, beta, c, **options):
        seen.append({"alpha": alpha, "a": a, "b": b, "c": c, "old_c": c.copy()})
        return dgemm(engine, alpha, a, b, beta, c, **options)

    monkeypatch.setattr(Engine, "dgemm", record)
    return seen


def spoil(monkeypatch, fault):
    """Apply `fault(c, calls_so_far)` after each dgemm."""
    calls, dgemm = [], Engine.dgemm

    def faulty(engine, *arguments, **options):
        calls.append(dgemm(engine, *arguments, **options))
        fault(calls[-1], len(calls))

    monkeypatch.setattr(Engine, "dgemm", faulty)


def test_the_default_run_is_all_on_opencl_and_verified(device):
    result = bench(f"--devices {device} -m 150 -n 100 -w 40 -e -7 -E 5 --json").result
    assert tiles_by_kind(result).keys() == {"opencl"}
    assert (result["verified"], result["seed"], result["flops"]) == (True, 5, 2 * 150 * 100 * 40)
    assert result["gflops"] == pytest.approx(result["flops"] / result["seconds"] / 1e9)
    assert result["bytes_from_device"] >= 8 * 150 * 100
    assert result["setup_seconds"] > 0


@pytest.mark.parametrize("flags", ["-8", "-8 -1 -_", "-8 -L", "-v", "-Op 2"])
def test_set_up_is_over_before_the_timed_call(device, flags):
    result = bench(f"--devices {device} {SMALL} {flags} -7 --json").result
    assert (result["allocations"], result["verified"]) == (0, True)


def test_the_result_lines_have_caldgemms_formats():
    lines = on_pocl(f"{SMALL} -c -g -j 0.5 -s 0 -2 -9 -v -e -7 -R 2").out.splitlines()
    patterns = [
        r"Running on 1 devices with \d+ bbuffers \(.*\)",
        r"Device 0: .*",
        r"Set-up took .*",
        *2 * [
            r"Starting DGEMM Run m=150 k=40 n=100 Alpha=-1.000000 Beta=1.000000 "
            r"LDA=0x28 LDB=0x28 LDC=0x68 At=0 Bt=1 ColMajor=0 \(.*\)",
            r"Ratio 0\.\d{6} - gpu_m \d+ gpu_n 100 - Split m Favor [mn] - Height 64 \(/ 64\), "
            r"Min Tiling \d+ \(\d+, \d+\)",
            r"Program: caldgemm Sizes - A: 150x40 B: 40x100 C:150x100 \(Host: .*\) "
            r"System Time \d+\.\d{3} System Gflops \d+\.\d{3}",
            r"GPU Time N \(N Gflops\)   CPU Time N \(N Gflops\) --- GPU Ratio - Real: N "
            r"Corrected: N Guessed: N , m\*n: 1.5E\+04, CPU Wait Time: N".replace("N", NUMBER),
            r"Times: +Kernel +Divide +Merge +Copy To +Copy From",
            r" +N \(N Gflops\)( +N \(N GB/s\)){4}".replace("N", NUMBER),
            r"TIMES:\tw\t40\th\t64\tkernel\tN / N\tdivide\tN\tmerge\tN\tcopyto\tN\tcopyfr\tN"
            .replace("N", NUMBER),
            "Passed!",
            "Verification succeeded",
        ],
    ]  # fmt: skip
    for pattern, line in zip(patterns, lines, strict=True):
        assert re.fullmatch(pattern, line), line


def test_system_gflops_counts_as_caldgemm_does(monkeypatch):
    report = Engine.last_report.fget
    one_microsecond = property(lambda e: type(report(e))(seconds=1e-6, workers=report(e).workers))
    monkeypatch.setattr(Engine, "last_report", one_microsecond)
    out = bench("-c -m 100 -n 10 -w 4 -r 3").out
    assert out.startswith("Running on CPU only (")
    assert out.endswith(f"System Gflops {100 * 10 * (2 * 4 + 2) * 3 / 3e-6 / 1e9:.3f}\n")


def test_quiet_flags_silence_the_engine_and_the_driver():
    assert re.fullmatch(r"Set-up took .*\n", bench(f"-c {SMALL} -q -e").out)
    assert bench(f"-c {SMALL} -q -5 -e -7").out == "Verification succeeded\n"


@pytest.mark.parametrize("sizes", ["-m 0", "-n 0", "-w 0", "-m 1 -n 1 -w 1", "--alpha 0"])
@pytest.mark.parametrize("workers", ["-c", "-c -g -9 -v --explain", "-L -R 2"])
def test_degenerate_products_give_finite_figures(sizes, workers):
    line = f"{SMALL} {sizes} {workers} -e -7"
    assert not re.search(r"\b(nan|inf)\b", on_pocl(line).out)
    assert all(result["verified"] for result in on_pocl(f"{line} --json").results)


@pytest.mark.parametrize("mode", ["", "-R 2 --sweep tile=32"])
def test_json_names_the_release_and_the_driver(mode):
    require_device("cpu:0")
    driver = next(one.driver for one in caldgemm.devices() if one.type == "cpu" and not one.skipped)
    result = on_pocl(f"{SMALL} --json {mode}").result
    assert (result["release"], result["driver"]) == (caldgemm.__version__, driver)
    assert bench(f"-c {SMALL} --json {mode}").result["driver"] is None


def test_json_keeps_stdout_to_itself(tmp_path):
    trace, picture = tmp_path / "trace.json", tmp_path / "timeline.svg"
    pytest.importorskip("matplotlib")
    run = on_pocl(f"{SMALL} --json -R 2 -v -tc -d --explain --trace {trace} --timeline {picture}")
    assert [result["verified"] for result in run.results] == [None, None]
    timed = run.results[1]["stages"]
    assert timed["kernel"]["flops"] == 2 * 150 * 100 * 40 and timed["kernel"]["seconds"] > 0
    assert timed["copy_to"]["bytes"] == run.results[1]["bytes_to_device"]
    assert all(text in run.err for text in ("Settings: dgemm_bench -m 150", "plan: {", "Bound"))
    assert json.loads(trace.read_text()) and "<svg" in picture.read_text()


def test_stages_that_run_side_by_side_count_once():
    def merge(worker, start, end):
        return Span(worker, "merge", start, end, None, 10**9)

    spans = [
        merge("a", 0, 2),
        merge("a", 1, 3),
        merge("a", 1, 2),
        merge("a", 5, 6),
        merge("b", 0, 1),
    ]
    assert stages.stage_totals(spans)["Merge"] == stages.Total(5, 5 * 10**9)


def test_c_and_g_use_both_even_for_a_small_product():
    result = on_pocl("-m 256 -n 256 -w 32 -c -g -e --json").result
    assert result["verified"] and tiles_by_kind(result).keys() == {"opencl", "blas"}


def test_caps_bound_what_the_planner_chooses():
    def tiles(flags):
        return tiles_by_kind(on_pocl(f"-m 128 -n 128 -w 8 --json {flags}").result)

    assert tiles("-l -h 4096") == tiles("")
    assert tiles("-l -h 16") == {"opencl": 64}
    assert tiles("-c -g -h 32 -jm 0") == {"blas": 16}
    assert tiles("-c -g -h 32 -j 0.125 -jm 0.25") == {"opencl": 2, "blas": 14}


def test_the_matrices_are_caldgemms(products):
    bench("-c -m 20 -n 32 -w 9 -1 -E 3 -R 2")
    _warm_up, first, second = products
    assert (first["a"].strides, first["b"].strides, first["c"].strides) == (
        (8, 8 * 24), (8 * 40, 8), (8 * 40, 8)
    )  # fmt: skip
    np.testing.assert_array_equal(first["old_c"], np.add.outer(range(20), range(32)) % 16)
    np.testing.assert_allclose(second["old_c"], first["old_c"] - first["a"] @ first["b"])


def test_the_seed_decides_the_data(products):
    for flags in ("-E 3", "-E 3", "-E 0", "-f"):
        bench(f"-c {SMALL} -8 {flags}")
    first, same, other, unfilled = (product["a"] for product in products)
    assert first.std() > 0.5 and (first == same).all() and (first != other).all()
    assert not unfilled.any()


def test_hpl_layout_is_one_array_that_shrinks(products):
    run = on_pocl("-L -P 170 -m 100 -n 90 -w 40 -h 64 -R 4 -8 -e -7")
    assert [p["c"].shape for p in products] == [(100, 90), (60, 50), (20, 10), (100, 90)]
    a, b, c = (products[0][name] for name in "abc")
    assert a.strides == b.strides == c.strides == (8, 8 * 170)
    origin = a.ctypes.data - 8 * 40
    assert [(x.ctypes.data - origin) // 8 for x in (b, c)] == [40 * 170, 40 * 170 + 40]
    assert "A: 90x40 B: 40x100 C:90x100" in run.out and "ColMajor=1" in run.out
    assert run.out.count("Passed!") == run.out.count("Verification succeeded") == 4


def test_a_reduced_k_keeps_the_pitch(products):
    assert on_pocl(f"{SMALL} -W 10 -8 -e --json").result["k"] == 10
    assert (products[0]["a"].shape, products[0]["a"].strides) == ((150, 10), (8 * 40, 8))


def test_the_side_queue_goes_through_submit(products):
    out = on_pocl(f"{SMALL} -Oa -Or 16 -e").out
    assert not products and "Program:" not in out
    assert "Running on 1 devices" in out and out.endswith("\nPASSED\n")


@pytest.mark.parametrize("error", [1e-9, np.nan])
@pytest.mark.parametrize("flags", ["-R 2", "-R 2 '-#' -2", "-R 2 -L", "-r 2"])
def test_one_wrong_element_fails_both_checks(monkeypatch, error, flags):
    def fault(c, calls):
        if calls == 2:
            c[17, 43] += error

    spoil(monkeypatch, fault)
    out = bench(f"-c {SMALL} -8 -e -7 {flags}", status=1).out
    assert re.search(r"^1 out of \d+ elements were incorrect \(.*\)\nFAILED \(Host ", out, re.M)
    assert "Verification failed at i = 17, j = 43 (" in out
    assert "Passed!" not in out.rpartition("Starting")[2]


def test_a_failed_check_shows_in_json(monkeypatch):
    spoil(monkeypatch, lambda c, calls: c.fill(np.inf))
    run = bench(f"-c {SMALL} -7 --json", status=1)
    assert run.result["verified"] is False and "Verification failed" in run.err


def test_the_torture_test_passes(products):
    out = on_pocl(f"-- 3 {SMALL} -8").out
    assert [product["alpha"] for product in products] == [-1, 1] * 3
    assert not products[0]["old_c"].any()
    assert re.search(rf"\nTorture Test PASSED \({NUMBER} gflops\)\n$", out)


@pytest.mark.parametrize(
    "fault",
    [
        lambda c, calls: c.fill(0),
        lambda c, calls: calls == 5 and np.put(c[3], 4, c[3, 4] + 1e-8),
        lambda c, calls: calls == 6 and np.put(c[3], 4, np.nan),
    ],
    ids=["no work", "late error", "late NaN"],
)
def test_the_torture_test_fails(monkeypatch, fault):
    spoil(monkeypatch, fault)
    assert bench(f"-- 3 -c {SMALL} -8", status=1).out.endswith("\nTorture Test FAILED\n")


@pytest.mark.parametrize("joules", [2.0, None])
def test_energy_is_shown_only_where_it_is_read(monkeypatch, joules):
    monkeypatch.setattr(benchmark.EnergyMeter, "stop", lambda meter: joules)
    result = bench(f"-c {SMALL} -r 2 --json").result
    expected = {"joules": 4.0, "gflops_per_watt": result["flops"] / 4e9} if joules else {}
    assert {key: result[key] for key in ("joules", "gflops_per_watt") if key in result} == expected
    assert ("Energy 2.000 J" in bench(f"-c {SMALL}").out) == bool(joules)


def test_too_large_a_problem_is_refused_with_its_bytes():
    rows, pitch = 10**7, 10**7 + 8
    needed = 8 * (rows * 8 + 8 * pitch + rows * pitch)
    assert f"needs {needed} bytes" in refusal(f"-m {rows} -n {rows} -w 8")
    assert f"needs {needed + 8 * rows**2} bytes" in refusal(f"-m {rows} -n {rows} -w 8 -e")


def test_a_containers_memory_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(topology, "CGROUP_ROOT", tmp_path)
    (tmp_path / "memory.max").write_text("5000000\n")
    (tmp_path / "memory.stat").write_text("anon 1000000\nfile 3000000\n")
    assert memory.total_bytes() == 5000000
    memory.require_memory(4000000)
    assert "only 4000000 bytes" in refusal("-c -m 1000 -n 1000")


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, terminal):
    stderr = type("Stream", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(console, "PROGRESS_DELAY_SECONDS", 0.01)

    def linger(c, calls):
        deadline = time.monotonic() + (30 if terminal else 0.1)
        while "50%" not in stderr.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)

    spoil(monkeypatch, linger)
    assert bench_main(f"-c {SMALL} -8 -r 2".split()) == 0
    shown = stderr.getvalue()
    assert "Call 1 of 1: 50%" in shown and shown.endswith("\r\x1b[K") if terminal else not shown


def test_copies_under_a_launcher_take_a_device_each(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "2")
    result = bench(f"--devices {require_device('cpu:0,1')} {SMALL} -7 --json").result
    assert len(result["workers"]) == 1 and result["verified"]


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return c_example(tmp_path_factory.mktemp("plugin"))


@pytest.mark.parametrize(
    "extra", ["", "-Oq", "-J 1", "-bb 4", "-Op 8", "-Ox", "-Ot", "-Xb 1", "-Xb 2"]
)
def test_the_tuning_guides_baseline(plugin, extra):
    line = f"-O 1 -Oc 1 -o g -_ -Ol {plugin} -w 48 -h 64 -UA0 0 -A -c -z -X -p -m 200 -n 150"
    result = on_pocl(f"{line} {extra} -e --json").result
    assert result["verified"] and tiles_by_kind(result).keys() == {"opencl", "blas"}


@pytest.mark.parametrize(
    "line",
    [
        "-v -o g -t 2 -m 130 -n 70",
        "-A -p -z -s -l -g -c -m 130 -n 70",
        "-- 2 -y 0 -m 130 -n 70",
        "-- 2 -m 130 -n 70 -l -c -se",
        "-O 0 -o c -I -B -m 130 -n 70",
        "-O 1 -h 48 -6 4 -Ol {plugin} -Ot -_ -: -K 1 -X -Xb 2 -J 1 -Oq -bb 9 -Op 6 -Ox -g -c "
        "-j 0.9 -Y 6 -/ 1,5,0 -UA0 0 -UA1 999 -UA5 0",
    ],
)
def test_an_old_scripts_line_runs_on_whatever_is_here(plugin, line):
    require_device("cpu:0")
    results = bench(f"{line.format(plugin=plugin)} -w 32 -e --json").results
    assert results and all(result["verified"] for result in results)


def test_the_checkouts_script_sweeps(tmp_path):
    line = f"-c {SMALL} --sweep tile=32,64 -R 1 --csv {tmp_path}/points.csv".split()
    child = subprocess.run([sys.executable, ROOT / "dgemm_bench.py", *line], capture_output=True)
    assert child.returncode == 0, child.stderr
    assert re.search(rb"dgemm_bench -m 150 -n 100 -w 40 -c -h (32|64)", child.stdout)
    assert len((tmp_path / "points.csv").read_text().splitlines()) == 3


def test_what_a_plugin_prints_stays_out_of_the_json(tmp_path):
    plugin = tmp_path / "chatty.py"
    plugin.write_text(
        "import ctypes\n"
        "from caldgemm.families.defaults import Builtin\n"
        "def build(target):\n"
        "    ctypes.CDLL(None).puts(b'chatter')\n"
        "    return Builtin().build(target)\n"
    )
    line = f"-m 9 -n 9 -w 9 -e --json --devices {require_device('cpu:0')} -Ol {plugin}"
    child = run_python(f"from caldgemm.cli import bench_main; bench_main({line.split()})")
    assert json.loads(child.stdout)["verified"]
    assert "chatter" in child.stderr


@pytest.mark.parametrize(("share", "is_unverified"), [("-0.01", True), ("1", False)])
def test_a_check_says_when_the_plugin_took_no_part(share, is_unverified):
    plugin = EXAMPLES / "python_example.py"
    run = on_pocl(f"{SMALL} -c -g -j {share} -e -Ol {plugin}")
    assert "Passed!" in run.out
    assert ("the plugin computed no tile, so it is unverified" in run.err) == is_unverified


def test_a_check_says_when_no_device_took_part():
    assert "the devices are unverified" in on_pocl(f"{SMALL} -c -g -j -0.01 -7").err


def test_the_warm_up_leaves_the_first_share_as_given():
    # The warm-up is near enough in size for its speeds to count for this product.
    assert "Ratio 1.000000" in on_pocl("-c -g -w 192 -h 288 -6 4 -j 0.972").out


def test_a_sweep_may_set_a_device_against_blas_alone():
    points = bench(f"{SMALL} -R 1 --json --sweep devices={require_device('cpu:0')},none").results
    reruns = [bench(f"{point['command'].removeprefix('dgemm_bench')} --json") for point in points]
    assert [list(tiles_by_kind(rerun.result)) for rerun in reruns] == [["opencl"], ["blas"]]
