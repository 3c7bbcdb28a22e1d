"""What releases 0.1.0 (commit 1abc3b9) and 0.2.0 (e0e9f07) gave users, and later ones must keep.

Additions pass. A removal, a rename, a reordering or a changed default fails, and then the code is
wrong, not the table. The data in release_files/ is what 0.1.0 wrote, and its folder 0.2.0/ has the
files that grew or were new then: never regenerate either.
Everything is reached as a user reaches it, so that any internal module may move.
"""

import csv
import dataclasses
import hashlib
import importlib
import inspect
import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT, opencl_engine, operands, require, require_device, run_python

import caldgemm
from caldgemm.tuning import load_sweep

FILES = Path(__file__).with_name("release_files")

# Names and signatures

DGEMM = "alpha, a, b, beta=0.0, c=None, trans_a=False, trans_b=False"
ZGEMM = "alpha, a, b, beta=0.0, c=None, trans_a=0, trans_b=0, overwrite_c=False"
DSYRK = "alpha, a, beta=0.0, c=None, trans=False, lower=False, overwrite_c=False"
PLAN = "m, n, k, beta=0.0, trans_a=False, trans_b=False, pinned=False, order='C'"
CONFIG_FIELDS = """devices use_blas gpu_ratio dynamic gpu_c tile k_tile bbuffers preallocate
    simple_queuing overlap output small_tiles strips balancing plugin plugin_transpose
    exclude_cpu_from_context device_memory work_group range_rounding blas_threads copy_threads
    placement emulation backend"""
# Each name's parameters, or None where the name need only exist.
API = {
    "caldgemm": {
        "matmul": "a, b, out=None, **keywords",
        "dgemm": f"{DGEMM}, overwrite_c=False",
        "zgemm": ZGEMM,
        "dsyrk": DSYRK,
        "empty": "shape, order='C'",
        "pinned": "*arrays",
        "kept": "*arrays",
        "devices": "",
        "Engine": "config=None",
        "Engine.matmul": "self, a, b, out=None, **keywords",
        "Engine.dgemm": f"self, {DGEMM}, overwrite_c=False",
        "Engine.zgemm": f"self, {ZGEMM}",
        "Engine.dsyrk": f"self, {DSYRK}",
        "Engine.kept": "self, *arrays",
        "Engine.submit": f"self, {DGEMM}, overwrite_c=False",
        "Engine.plan": f"self, {PLAN}",
        "Engine.reserve": f"self, {PLAN}",
        "Engine.close": "self",
        "Config": "*, " + ", ".join(f"{name}=None" for name in CONFIG_FIELDS.split()),
        "Placement": """*, feed_cores=(), merge_cores=(), allocation_cores=(), avoid_cores=(),
            interleave=False""",
        "PartialResultError": "message, damaged=(), untouched=()",
        **dict.fromkeys(["CaldgemmError", "ConfigError", "DeviceError", "PluginError"]),
        "CaldgemmWarning": None,
    },
    "caldgemm.linalg": {
        "solve": """a, b, lower=False, overwrite_a=False, overwrite_b=False, check_finite=True,
            assume_a=None, transposed=False, *, engine=None""",
        "solve_triangular": """a, b, trans=0, lower=False, unit_diagonal=False, overwrite_b=False,
            check_finite=True, *, engine=None""",
        "cholesky": "a, lower=False, overwrite_a=False, check_finite=True, *, engine=None",
        "lu_factor": "a, overwrite_a=False, check_finite=True, *, engine=None",
    },
    "caldgemm.plugins": {
        "Plugin.build": "self, target",
        "Kernel.facts": None,
        "Kernel.allocate_panel": "self, side, extent, depth",
        "Kernel.pack": "self, queue, side, raw, panel, wait_for",
        "Kernel.multiply": "self, queue, product, wait_for",
        "KernelFacts": """*, name, row_multiple=1, column_multiple=1, depth_multiple=1,
            max_tile=None, max_depth=None, preferred_tile=None, preferred_depth=None,
            panel_element_bytes=8, work_group=None, suggest_tile=None""",
        "Target": """*, context, device, work_group=None, range_rounding='on',
            plugin_transpose=False""",
        "RawPanel": "buffer, extent, depth, depth_contiguous",
        "Panel": "memory, extent, depth",
        "Product": "a, b, c, alpha, beta",
        "SourcePlugin": """*, name, source, options=(), kernel='multiply', work_group=(8, 8),
            item_block=(1, 1), depth_multiple=1, transpose_a=False, transpose_b=False""",
        "SourcePlugin.build": "self, target",
        "PlainPanels": "target, *, transpose_a=False, transpose_b=False",
        "PlainPanels.allocate_panel": "self, side, extent, depth",
        "PlainPanels.pack": "self, queue, side, raw, panel, wait_for",
        "build_program": "target, source, options=()",
    },
    "caldgemm.tuning": {
        "sweep": """axes, workload=None, config=None, *, repeats=5, csv=None, rank_by='speed',
            point_seconds=None, progress=None""",
        "load_sweep": "path",
        "tune": "devices=None, *, seconds=120.0, workload=None, progress=None",
        "Workload": """*, m=4096, n=4096, k=1024, alpha=-1.0, beta=1.0, trans_a=False,
            trans_b=False, pinned=False""",
        "PointResult": """*, values, flops, status='unfinished', cause='', steady_seconds=(),
            steady_joules=(), start_seconds=None, first_seconds=None, first_allocations=None,
            bytes_to_device=None, bytes_from_device=None, peak_device_bytes=None,
            peak_host_bytes=None, emulated_flops=None, shape=None, ran_on=None""",
        "SweepResult": "points, rank_by='speed'",
        "SweepResult.verdict": "self, point",
        "SweepResult.plot": "self, path",
        "TuneResult": "*, device, kernel, settings, default_gflops, tuned_gflops, path",
    },
    "caldgemm.mpi": {
        "Grid": "shape=None, *, order='C', comm=None, config=None",
        "Grid.close": "self",
        "DistributedMatrix": "grid, shape, block=512, *, source=(0, 0), local=None",
        "DistributedMatrix.from_descriptor": "grid, descriptor, memory",
        "scatter": "grid, array, block=512, *, source=(0, 0), root=0",
        "gather": "matrix, *, root=0",
        "pdgemm": f"{DGEMM}, *, depth=None",
    },
}
# Classes whose parameters are also their attributes.
RECORDS = """Config Placement KernelFacts Target RawPanel Panel Product SourcePlugin Workload
    PointResult SweepResult TuneResult"""
BASES = {
    caldgemm.CaldgemmError: {Exception},
    caldgemm.ConfigError: {caldgemm.CaldgemmError, ValueError},
    caldgemm.DeviceError: {caldgemm.CaldgemmError},
    caldgemm.PartialResultError: {caldgemm.DeviceError},
    caldgemm.PluginError: {caldgemm.CaldgemmError},
    caldgemm.CaldgemmWarning: {RuntimeWarning},
}


def assert_takes_every_released_call(function, parameters, name):
    old = inspect.signature(eval(f"(lambda {parameters}: None)")).parameters
    new = inspect.signature(function).parameters
    assert old.keys() <= new.keys(), name
    for position, was in enumerate(old.values()):
        now, where = new[was.name], f"{name}: {was} is now {new[was.name]}"
        if was.kind is was.VAR_KEYWORD:
            assert now.kind is was.kind, where
        elif was.kind is was.KEYWORD_ONLY:
            assert now.kind in (now.KEYWORD_ONLY, now.POSITIONAL_OR_KEYWORD), where
        else:
            assert (now.kind, list(new).index(now.name)) == (was.kind, position), where
        assert was.default is was.empty or now.default == was.default, where
    for now in (new[added] for added in new.keys() - old.keys()):
        is_variadic = now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        assert is_variadic or now.default is not now.empty, f"{name} now requires {now}"
    if name in RECORDS.split():
        assert old.keys() <= {field.name for field in dataclasses.fields(function)}, name


def assert_module_keeps_its_names(module_name):
    module = importlib.import_module(module_name)
    for name, parameters in API[module_name].items():
        public, _, member = name.partition(".")
        assert public in module.__all__
        found = getattr(module, public)
        found = getattr(found, member) if member else found
        if parameters is not None:
            assert_takes_every_released_call(found, parameters, name)


def missing_attributes(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


@pytest.mark.parametrize("module", sorted(API.keys() - {"caldgemm.mpi"}))
def test_names_and_signatures(module):
    assert_module_keeps_its_names(module)


def test_modules_need_no_import_of_their_own():
    run_python("import caldgemm as c; c.linalg.solve, c.plugins.SourcePlugin, c.tuning.sweep")


def test_config_is_frozen_and_keeps_the_order_of_its_fields():
    released = CONFIG_FIELDS.split()
    assert [f.name for f in dataclasses.fields(caldgemm.Config) if f.name in released] == released
    with pytest.raises(dataclasses.FrozenInstanceError):
        caldgemm.Config().tile = 64


def test_errors():
    for error, bases in BASES.items():
        assert bases <= set(error.__mro__)
    partial = caldgemm.PartialResultError("", ["damaged"], ["untouched"])
    assert (partial.damaged, partial.untouched) == (("damaged",), ("untouched",))


def test_device_records():
    require_device("cpu:0")
    names = "name type platform driver filter fp64 memory_bytes kernel skipped backend"
    assert not missing_attributes(caldgemm.devices()[0], names)


# Reports, plans, traces and --json, which only other programs read


def stored(name):
    return json.loads((FILES / name).read_text())


def outline(value, path=""):
    """Each key's path and type. Workers and events are told apart by what they are."""
    if isinstance(value, dict):
        label = value.get("kind") or ("ph" in value and f"{value['ph']} {value['name']}")
        path += f"[{label}]" if label else ""
        return {path}.union(*(outline(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {f"{path}: list"}.union(*(outline(item, f"{path}[]") for item in value))
    return {path} if value is None else {path, f"{path}: {type(value).__name__}"}


def assert_has_every_key_of(name, today):
    assert not outline(stored(name)) - outline(today)
    assert today.get("version") == stored(name).get("version")


def assert_has_the_keys_of_each_release(name, today):
    for folder in (".", "0.2.0"):
        assert_has_every_key_of(f"{folder}/{name}", today)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process and an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", line.split())
        with pytest.raises(SystemExit) as ending:
            if sys.argv[0] == "caldgemm":
                runpy.run_module("caldgemm", run_name="__main__")
            else:
                runpy.run_path(str(ROOT / "dgemm_bench.py"), run_name="__main__")
        printed = capsys.readouterr()
        assert not ending.value.code, f"{line}: {printed.err}"
        return printed.out

    return run


SMALL = "dgemm_bench -m 64 -n 48 -w 32"


def test_reports_and_plans():
    a, b, _ = operands(64, 48, 32)
    with opencl_engine(use_blas=True, tile=32, gpu_ratio=0.5, dynamic=False) as engine:
        assert engine.config.tile == 32
        plan, future = engine.plan(64, 48, 32), engine.submit(1.0, a, b)
        assert isinstance(future, Future)
        np.testing.assert_array_equal(future.result(), engine.matmul(a, b))
        reports = future.report, engine.last_report
    assert_has_every_key_of("plan.json", plan.to_dict())
    names = "tiles seconds bytes_to_device bytes_from_device peak_device_bytes peak_host_bytes"
    assert not missing_attributes(plan, names)
    released = stored("0.2.0/report.json")
    for report in reports:
        assert_has_the_keys_of_each_release("report.json", report.to_dict())
        assert not missing_attributes(report, " ".join(released))
        assert not missing_attributes(report.workers[0], " ".join(released["workers"][0]))


def test_json_of_a_call_and_its_trace(command):
    both = f"-c -g --devices {require_device('cpu:0')} -h 32 -j 0.5 -s 0 -Oc 0"
    printed = command(f"{SMALL} -E 1 {both} -7 -v --json --trace trace.json")
    assert_has_the_keys_of_each_release("bench.json", json.loads(printed))
    trace = json.loads(Path("trace.json").read_text())
    assert_has_every_key_of("trace.json", trace)
    assert stored("trace.json")["otherData"].items() <= trace["otherData"].items()


def test_trace_of_an_emulated_call(command):
    command(f"{SMALL} -E 1 --devices {require_device('cpu:0')} --emulation on --trace trace.json")
    assert_has_every_key_of("0.2.0/trace.json", json.loads(Path("trace.json").read_text()))


def test_json_and_columns_of_a_sweep(command):
    printed = command(f"{SMALL} -c -R 2 --sweep tile=32 --json --csv sweep.csv")
    assert_has_the_keys_of_each_release("bench_sweep.json", json.loads(printed))
    (today,), released = rows_of(Path("sweep.csv")), rows_of(FILES / "sweep.csv")[0]
    assert released.keys() - today.keys() == {"work_group", "device_memory", "gpu_c"}  # not swept
    assert rows_of(FILES / "0.2.0/sweep.csv")[0].keys() - today.keys() == {"emulation", "backend"}


def test_keys_and_columns_of_energy(command, tmp_path, monkeypatch):
    """A made-up NVML meters the CPU device, here and in the sweep's child."""
    device = require_device("cpu:0")
    name = next(one.name for one in caldgemm.devices() if one.type == "cpu" and not one.skipped)
    (tmp_path / "pynvml.py").write_text(
        "import time\n"
        "NVMLError = OSError\n"
        "nvmlInit = nvmlDeviceGetCount = nvmlDeviceGetHandleByIndex = lambda *_: 1\n"
        f"nvmlDeviceGetName = lambda gpu: {name!r}\n"
        "nvmlDeviceGetTotalEnergyConsumption = lambda gpu: time.monotonic_ns() // 10**4\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(**runpy.run_path("pynvml.py")))
    line, keys = f"{SMALL} --devices {device} --json", {"joules", "gflops_per_watt"}
    assert keys <= json.loads(command(line)).keys()
    point = json.loads(command(f"{line} -R 1 --sweep tile=32 --rank-by energy --csv sweep.csv"))
    (row,) = rows_of(Path("sweep.csv"))
    assert keys | {"steady_joules"} <= point.keys() & row.keys()


def test_mpi():
    """In a child, since importing caldgemm.mpi starts MPI."""
    alone = {"UCX_TLS": "self,sm"}
    starts = run_python("from mpi4py import MPI", env=alone, check=False).returncode == 0
    require(starts, "mpi4py and an MPI library")
    code = f"""
        import runpy, sys
        import numpy as np
        import caldgemm, caldgemm.mpi as mpi, test_release as release

        release.assert_module_keeps_its_names("caldgemm.mpi")
        with mpi.Grid(config=caldgemm.Config(devices="none")) as grid:
            a = mpi.scatter(grid, np.ones((4, 4)))
            assert mpi.gather(mpi.pdgemm(2.0, a[:1, :], a[:, :2])).tolist() == [[8, 8]]
            assert not release.missing_attributes(grid, "shape coordinates config last_report")
            assert not release.missing_attributes(a, "grid shape block source local rows columns")
        sys.argv = "{SMALL} -E 1 -c --mpi --json".split()
        runpy.run_path({str(ROOT / "dgemm_bench.py")!r}, run_name="__main__")
    """
    printed = run_python(code, env=alone).stdout
    assert_has_the_keys_of_each_release("bench_mpi.json", json.loads(printed))


# Commands

# The value that each of dgemm_bench's flags takes. A switch takes 0, 1 or nothing.
SWITCHES = """-g --gpu -c --cpu -_ --pinned -e --verify -7 --quick-verify --json -1 --trans-a -2
    --trans-b -3 -# -L --hpl -f -8 --no-warm-up -Oa --side-queue --auto -z -l -p --interleave -u
    --dump -Fc -Ox -A --overlap -Oq --simple-queuing -X --strips -Ot --plugin-transpose -s --dynamic
    -S -v --stages -9 --explain -q --quiet -5 -d --debug -tc --mpi -se -N -M -a -i -B -0 -. -~ -I -:
    -T -! -Z -ts -rr -Oe -OQ -OM -Ap -Ab -Od -Ob -Yu -b -% -Q -k"""
VALUES = {
    "": f"{SWITCHES} -C -? --help --version",
    "0 1": SWITCHES,
    "8192": """-m --rows -n --columns -w --depth -h --tile -R --repeats -4 -6 -H -W -P -E --seed -r
        -- --torture -Or -KN --blas-threads -F --platform -y -Y -Ya -G0 -U1 -UA12 -Op --preallocate
        -bb --bbuffers --k-tile -= --copy-threads --block -Ca -Cm -jp -^ -, -V -] -t -K -Kb -tr -KG
        -KO -UB0 -* -[ -Aq -Os -if -I -:""",
    "0.5": "-jm --point-seconds",
    "0.5 -0.5": "--alpha --beta -j --gpu-ratio -jf -js -jl -jq -jt",
    "0,2": "-@ --avoid-cores -/",
    "file": "--a --b --c --out -x --load-dump -Ol --plugin --trace --timeline --csv --plot",
    "gpu nvidia:gpu:0,2 gpu:1;cpu accelerator all none": "--devices",
    "1000000 512MiB 4GB 4G": "--device-memory",
    "0 1 2 3": "-O",
    "0 1 -1": "-Oc --gpu-c",
    "g c device host": "-o --output",
    "0 1 2": "-J --small-tiles",
    "0 1 2 count area speed": "-Xb --balancing",
    "256 16x16": "--work-group",
    "on force off": "--range-rounding",
    "auto on off": "--emulation",
    "speed energy": "--rank-by",
    "tile=32,auto size=8,16 emulation=1,0 backend=opencl placement.avoid_cores=0+1,auto": "--sweep",
    "2x4": "--grid",
}
# Flags that mean the same, and what they do to the product.
MEANINGS = {
    "-m 3 | --rows 3 | --rows=3": {"m": 3, "n": 4096},
    "-n 3 | --columns 3": {"m": 4096, "n": 3},
    "-4 5 -h 2 | -6 2 -h 2": {"m": 4, "n": 4},
    "-m 2 -n 2 -1 | -m 2 -n 2 --trans-a": {"trans_a": True, "trans_b": False},
    "-m 2 -n 2 -2 | -m 2 -n 2 --trans-b": {"trans_a": False, "trans_b": True},
    "-m 2 -3 -# | -m 2 --alpha 1 --beta 0": {"alpha": 1, "beta": 0},
    "-m 2 -w 5 -E 7 | -m 2 --depth 5 --seed 7": {"k": 5, "seed": 7},
    "-m 2 -e | -m 2 --verify | -m 2 -7 | -m 2 --quick-verify": {"verified": True},
}
RUN_OPTIONS = ["--min-size N", "--devices FILTER", "--no-blas", "--emulation WORD", "--stats"]
SUBCOMMANDS = {
    "devices": [],
    "jupyter": [*RUN_OPTIONS, "--name NAME", "--sys-prefix"],
    "plugin check": ["--devices FILTER", "-Ot", "--transpose", "--size N", "--timeout SECONDS"],
    "run": RUN_OPTIONS,
    "tune": ["--seconds X", "--devices FILTER", "-m N", "-n N", "-k N", "--beta X", "--pinned"],
}
BLAS = "dgemm zgemm dsyrk dtrsm"
LAPACK = "dtrtrs dpotrf dpotrs dposv dgetrf dgetrs dgesv"
FORTRAN_NAMES = "{0}_ {0}_64_ scipy_{0}_ scipy_{0}_64_"
if platform.machine() == "x86_64":
    FORTRAN_NAMES += " {0} {1} {0}_64 {1}_64"  # MKL's
CBLAS_NAMES = "cblas_{0} cblas_{0}_64 cblas_{0}64_ scipy_cblas_{0} scipy_cblas_{0}64_"
BLAS_SYMBOLS = " ".join(
    names.format(routine, routine.upper())
    for names, routines in ((FORTRAN_NAMES, f"{BLAS} {LAPACK}"), (CBLAS_NAMES, BLAS))
    for routine in routines.split()
)


@pytest.mark.parametrize("values", VALUES)
def test_dgemm_bench_takes_each_flag(command, values):
    for flag in VALUES[values].split():
        for value in values.split() or [""]:
            assert "dgemm_bench" in command(f"dgemm_bench {flag} {value} --version")


def test_dgemm_bench_defaults_and_result_line(command):
    result = json.loads(command("dgemm_bench -c -m 2 -n 2 --json"))
    defaults = {"k": 1024, "alpha": -1, "beta": 1, "pinned": False, "verified": None}
    assert defaults.items() <= result.items()
    line = r"Program: caldgemm Sizes - A: 64x32 B: 32x48 C:64x48 \(Host: .*\) System Time [\d.]+ "
    assert re.search(line + r"System Gflops [\d.]+\n", command(f"{SMALL} -c"))


@pytest.mark.parametrize("spellings", MEANINGS)
def test_flags_of_the_product_keep_their_meanings(command, spellings):
    for flags in spellings.split("|"):
        result = json.loads(command(f"dgemm_bench -c -w 2 --json {flags}"))
        assert MEANINGS[spellings].items() <= result.items(), flags


def test_flags_of_the_engine_keep_their_meanings(command):
    short = "-j 0.5|-s 0|-Oc 1|-h 32|-bb 3|-Op 2|-Oq 0|-A 0|-o host|-J 1|-X 0|-Xb area|-KN 1|-= 2"
    long = """--gpu-ratio 0.5 --dynamic 0 --gpu-c 1 --tile 32 --bbuffers 3 --preallocate 2
        --simple-queuing 0 --overlap 0 --output c --small-tiles 1 --strips 0 --balancing 1
        --blas-threads 1 --copy-threads 2"""
    for flags in (short.replace("|", " "), long):
        printed = command(f"{SMALL} -c -g --devices {require_device('cpu:0')} -tc {flags}")
        settings = re.search("Settings:.*", printed)[0] + " "
        assert [flag for flag in short.split("|") if f" {flag} " not in settings] == []


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_subcommands_list_each_flag(command, name):
    assert re.search(rf"^ +{name.split()[0]} ", command("caldgemm --help"), re.MULTILINE)
    usage = command(f"caldgemm {name} --help")
    assert f"usage: caldgemm {name}" in usage
    for flag, _, value in (entry.partition(" ") for entry in SUBCOMMANDS[name]):
        assert re.search(rf"\s{flag}{' [A-Za-z]' if value else '(,|  |$)'}", usage, re.MULTILINE), (
            flag
        )


def test_versions(command):
    assert command("caldgemm --version") == f"caldgemm {caldgemm.__version__}\n"
    assert command("dgemm_bench --version") == f"dgemm_bench (caldgemm) {caldgemm.__version__}\n"


def test_caldgemm_run_offloads_through_the_same_symbols(tmp_path):
    require(shutil.which("cc"), "a C compiler")
    program = f"""if True:
        import ctypes, numpy as np
        print([name for name in {BLAS_SYMBOLS.split()} if not hasattr(ctypes.CDLL(None), name)])
        print((np.ones((64, 64)) @ np.ones((64, 64))).mean())
    """
    flags = f"run --stats --min-size 64 --no-blas --devices {require_device('cpu:0')} --".split()
    launch = f"""
        import runpy, sys
        sys.argv[1:] = {[*flags, sys.executable, "-c", program]}
        runpy.run_module("caldgemm", run_name="__main__")
    """
    child = run_python(launch)
    assert child.stdout.split() == ["[]", "64.0"]
    assert "caldgemm: offloaded 1 of 1 dgemm calls" in child.stderr
    uncached = {"CC": "no-such-compiler", "CALDGEMM_CACHE_DIR": str(tmp_path)}
    refused = run_python(launch, env=uncached, check=False)
    assert (refused.returncode, "no-such-compiler" in refused.stderr) == (1, True)


def test_extras():
    project = (ROOT / "pyproject.toml").read_text()
    for extra in ("pocl", "cuda12", "cuda13", "plot", "energy", "mpi"):
        assert f"\n{extra} = [" in project


# Environment variables. CC is above, and those of the cache folder are with the profile.

LAUNCHERS = [
    "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=64",
    "MPI_LOCALRANKID=0 MPI_LOCALNRANKS=64",
    "MV2_COMM_WORLD_LOCAL_RANK=0 MV2_COMM_WORLD_LOCAL_SIZE=64",
    "PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=64",
    "SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=64",
]


def test_caldgemm_devices_is_the_default_filter(monkeypatch):
    monkeypatch.setenv("CALDGEMM_DEVICES", require_device("cpu:0"))
    with caldgemm.Engine(caldgemm.Config(gpu_ratio=1.0)) as engine:
        worker = engine.plan(64, 48, 32).to_dict()["workers"][0]
    assert worker["name"] in [device.name for device in caldgemm.devices() if device.type == "cpu"]


def test_caldgemm_emulation_is_the_default_of_emulation(monkeypatch):
    def emulates(word, **settings):
        monkeypatch.setenv("CALDGEMM_EMULATION", word)
        with opencl_engine(**settings) as engine:
            return engine.plan(64, 48, 32).to_dict()["workers"][0]["kernel"].startswith("int8")

    assert all(map(emulates, ["1", "on", "true"]))
    assert not any(map(emulates, ["0", "off", "false", "auto"]))
    assert emulates("0", emulation=True)
    assert not emulates("1", emulation=False)


def test_backends_by_setting_and_by_caldgemm_backend(monkeypatch):
    with pytest.raises(caldgemm.DeviceError):
        opencl_engine(backend="cuda")
    monkeypatch.setenv("CALDGEMM_BACKEND", "opencl")
    with opencl_engine() as engine:
        assert_multiplies(engine)
        assert engine.last_report.workers[0].backend == "opencl"
    monkeypatch.setenv("CALDGEMM_BACKEND", "neither")
    with pytest.raises(caldgemm.ConfigError, match=r"CALDGEMM_BACKEND.*opencl.*cuda"):
        opencl_engine()


def test_caldgemm_drivers_hides_the_others_and_the_logger_says_so():
    require_device("cpu:0")
    code = """
        import logging, caldgemm
        logging.getLogger("caldgemm").addHandler(logging.StreamHandler())
        logging.getLogger("caldgemm").setLevel(logging.INFO)
        caldgemm.Engine().plan(4096, 4096, 4096)
        print(len(caldgemm.devices()))
    """
    child = run_python(code, env={"CALDGEMM_DRIVERS": "none"})
    assert child.stdout == "0\n"
    assert "CPU BLAS" in child.stderr


@pytest.mark.parametrize("variables", LAUNCHERS)
def test_ranks_of_a_launcher_divide_a_device(command, monkeypatch, variables):
    line = f"dgemm_bench -m 256 -n 256 -w 256 --devices {require_device('cpu:0')} --json"
    line += " --device-memory 64MiB -8"
    alone = json.loads(command(line))
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert json.loads(command(line))["peak_device_bytes"] <= 2**20 < alone["peak_device_bytes"]


# Plugins


def assert_multiplies(engine, alpha=2.0, beta=-3.0, k=21, order="C"):
    a, b, c = (np.asarray(matrix, order=order) for matrix in operands(37, 50, k))
    np.testing.assert_array_equal(engine.dgemm(alpha, a, b, beta, c), alpha * a @ b + beta * c)
    (worker,) = engine.last_report.workers
    return worker.kernel


def test_source_plugin_by_its_path():
    with opencl_engine(plugin=str(FILES / "source_plugin.py")) as engine:
        assert assert_multiplies(engine) == "python example"


def test_kernel_plugin_by_its_path():
    with opencl_engine(plugin=str(FILES / "kernel_plugin.py")) as engine:
        assert assert_multiplies(engine) == "dots"


def test_plugin_by_its_entry_point(tmp_path, monkeypatch):
    shutil.copy(FILES / "source_plugin.py", tmp_path / "released_kernels.py")
    (package := tmp_path / "released-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: released\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[caldgemm.plugins]\nmine = released_kernels:plugin")
    monkeypatch.syspath_prepend(tmp_path)
    with opencl_engine(plugin="mine") as engine:
        assert assert_multiplies(engine) == "python example"


@pytest.mark.parametrize("images", [False, True], ids=["transposeA, -Ot", "transposeB, images"])
def test_c_plugin(tmp_path, images):
    require(shutil.which("cc"), "a C compiler")
    cc = ["cc", *os.environ.get("CPPFLAGS", "").split()]
    found = subprocess.run([*cc, "-E", "-"], input=b"#include <CL/cl.h>", capture_output=True)
    require(found.returncode == 0, "the OpenCL headers")
    library = tmp_path / "plugin.so"
    cc += ["-shared", "-fPIC", "-fvisibility=hidden", "-I", ROOT / "thirdparty_plugins"]
    cc += [f"-DTRANSPOSE_A={not images:d}", f"-DIMAGES={images:d}"]
    subprocess.run([*cc, "-o", library, FILES / "plugin.c"], check=True)
    settings = {"plugin_transpose": not images, "gpu_c": True, "k_tile": 1024}
    with opencl_engine(plugin=str(library), **settings) as engine:
        assert_multiplies(engine)
        assert_multiplies(engine, alpha=1.0, beta=0.0, order="F")
        assert_multiplies(engine, alpha=-1.0, beta=1.0, k=1024 + 21)
        assert engine.plan(640, 512, 256).to_dict()["tile_rows"] == 64  # getAutoHeight
        assert engine.plan(4096, 4096, 256).to_dict()["tile_rows"] <= 128  # suggestedMaxHeight


# Files that caldgemm reads back


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def overwrite(path, name, **changes):
    """Gives a cache file the stored content. Its key describes the machine, so that stays."""
    key = json.loads(path.read_text())["key"]
    path.write_text(json.dumps(stored(name) | {"key": key} | changes))
    return path.read_text()


def test_stored_dump(command):
    shutil.copy(FILES / "dump.out", "stored.out")
    result = json.loads(command("dgemm_bench -c -x stored.out --out c.npy --json"))
    assert [result[key] for key in ("m", "k", "n", "alpha", "beta")] == [2, 3, 4, 2.0, 0.5]
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
    np.testing.assert_array_equal(np.load("c.npy"), 2 * a @ b)
    np.save("a.npy", a)
    np.save("b.npy", b)
    command("dgemm_bench -c --a a.npy --b b.npy --alpha 2 --beta 0.5 -u")
    assert Path("dump0.out").read_bytes() == (FILES / "dump.out").read_bytes()


def test_stored_sweep():
    result, rows = load_sweep(FILES / "sweep.csv"), rows_of(FILES / "sweep.csv")
    assert [point.values for point in result.points] == [
        {"tile": tile, "work_group": (4, 2), "device_memory": budget, "gpu_c": False}
        for tile in (32, None)
        for budget in (2**20, 1)
    ]
    for point, row in zip(result.points, rows, strict=True):
        assert (point.status, point.cause) == (row.pop("status"), row.pop("cause"))
        assert result.verdict(point) == row.pop("verdict")
        assert point.steady_seconds == tuple(map(float, row.pop("steady_seconds").split()))
        for name in row.keys() - {*point.values, "format", "key"}:
            assert getattr(point, name) == (pytest.approx(float(row[name])) if row[name] else None)
        assert point.joules is point.gflops_per_watt is None
    assert [point.status for point in result.ranked] == ["ok", "ok"]
    assert result.best is result.ranked[0]


def test_stored_sweep_of_emulation():
    emulated, native = load_sweep(FILES / "0.2.0/sweep.csv").points
    assert emulated.values == {"emulation": True, "backend": "opencl"}
    assert native.values == {"emulation": False, "backend": "opencl"}
    assert (emulated.emulated_flops, native.emulated_flops) == (2 * 64 * 48 * 32, 0)
    assert (native.shape, native.ran_on) == ("64x48x32", "pthread-haswell-AMD EPYC")


def test_stored_jupyter_kernel(command, tmp_path, monkeypatch):
    """It still starts, and registering again knows it for ours. Only Python's path is edited."""
    require(shutil.which("cc"), "a C compiler")
    require(importlib.util.find_spec("ipykernel"), "ipykernel")
    require_device("cpu:0")
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    spec = stored("0.2.0/kernel.json") | {"env": {"MINE": "1"}}
    argv = [sys.executable if word == "python" else word for word in spec["argv"]]
    started = run_python(f"import os; os.execv({sys.executable!r}, {[*argv, '--help']})")
    assert "IPKernelApp" in started.stdout
    (path := tmp_path / "kernels/caldgemm/kernel.json").parent.mkdir(parents=True)
    path.write_text(json.dumps(spec))
    assert '"Python (caldgemm)"' in command("caldgemm jupyter")
    assert json.loads(path.read_text())["env"] == {"MINE": "1"}


@pytest.mark.parametrize(
    ("variable", "folder"),
    [("CALDGEMM_CACHE_DIR", "."), ("XDG_CACHE_HOME", "caldgemm"), ("HOME", ".cache/caldgemm")],
)
def test_stored_profile(tmp_path, monkeypatch, variable, folder):
    require_device("cpu:0")
    device = next(d for d in caldgemm.devices() if d.type == "cpu" and not d.skipped)
    # A profile is kept for good, so it must be found under the name that the release gave it.
    key = [device.name, device.platform, device.driver]
    label = re.sub(r"[^a-z0-9]+", "-", device.name.lower()).strip("-")[:48]
    digest = hashlib.sha256("\0".join(key).encode()).hexdigest()[:12]
    path = tmp_path / folder / "profiles" / f"{label}-{digest}.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(stored("profile.json") | {"key": key}))
    for other in ("CALDGEMM_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    with opencl_engine() as engine:
        tuned, distant = (engine.plan(m, 160, 120, beta=1.0).to_dict() for m in (192, 385))
    seen = tuned | tuned["workers"][0]
    assert (seen["kernel"], seen["work_group"]) == ("cpu", [2, 4])
    assert (seen["tile_rows"], seen["k_tile"], seen["threads"]) == (48, 40, 3)
    assert (seen["gpu_c_share"], seen["output"], seen["simple_queuing"]) == (0, "host", False)
    assert distant["workers"][0]["simple_queuing"]  # the settings hold only near the tuned sizes
    # A plan does not show the kernel's inner blocking, but a bad value shows that it is read.
    for name in ("item_rows", "item_columns", "width"):
        overwrite(path, "profile.json", kernel=stored("profile.json")["kernel"] | {name: 0})
        with pytest.warns(caldgemm.CaldgemmWarning, match=name):
            caldgemm.devices()
    overwrite(path, "0.2.0/profile.json")  # which turns emulation off
    caldgemm.devices()  # a warning would fail the test
    overwrite(path, "0.2.0/profile.json", settings={"emulation": "never"})
    with pytest.warns(caldgemm.CaldgemmWarning, match="emulation must be"):
        caldgemm.devices()


def estimates_with(cache):
    """The planner's busy times, from a new process, since each reads its rates only once."""
    code = f"""
        import json, caldgemm
        config = caldgemm.Config(
            devices={require_device("cpu:0")!r}, gpu_ratio=0.5, gpu_c=False, tile=512, k_tile=512
        )
        with caldgemm.Engine(config) as engine:
            device, blas = engine.plan(2048, 2048, 2048, beta=1.0).to_dict()["workers"]
        print(json.dumps(device | {{"blas_seconds": blas["seconds"]}}))
    """
    return json.loads(run_python(code, env={"CALDGEMM_CACHE_DIR": str(cache)}).stdout)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """A cache folder in which today's code has measured, and so named the files."""
    estimates_with(folder := tmp_path_factory.mktemp("cache"))
    return folder


def test_stored_probe(cache):
    require_device("pocl:cpu:0")
    contents = {path: overwrite(path, "probe.json") for path in cache.glob("probes/*.json")}
    assert contents
    start = "import caldgemm; caldgemm.Engine(caldgemm.Config(devices='cpu:0')).close()"
    run_python(start, env={"CALDGEMM_CACHE_DIR": str(cache)})
    assert {path: path.read_text() for path in contents} == contents  # a new probe rewrites it


def test_stored_calibration(cache, monkeypatch):
    """Each stored value steers the planner: made far worse, it lengthens its own estimate."""
    monkeypatch.setenv("CALDGEMM_EMULATION", "0")  # which would replace a kernel that seems slow
    (host,) = cache.glob("calibration/host-*.json")
    (device,) = set(cache.glob("calibration/*.json")) - {host}

    def estimates(worse):
        for path, name in ((host, "calibration_host.json"), (device, "calibration_device.json")):
            values = {key: value for key, value in stored(name).items() if key in worse}
            factors = {key: 1e6 if key == "add_cost" else 1e-6 for key in values}
            overwrite(path, name, **{key: values[key] * factors[key] for key in values})
        return estimates_with(cache)

    as_stored = estimates({})
    for worse in (
        {"upload": "link", "copy_per_thread": "host", "kernel_flops": "kernel"},
        {"download": "link", "copy_total": "host", "blas_flops_per_thread": "blas"},
        {"duplex": "link", "add_cost": "host"},
    ):
        slowed = estimates(worse)
        for key, resource in worse.items():
            assert slowed[f"{resource}_seconds"] > 1000 * as_stored[f"{resource}_seconds"], key


def test_stored_calibration_of_emulation(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CALDGEMM_EMULATION", "1")
    estimates_with(cache := shutil.copytree(cache, tmp_path / "cache"))
    (path,) = (one for one in cache.glob("calibration/*.json") if "int8" in one.read_text())

    def kernel_seconds(**changes):
        overwrite(path, "0.2.0/calibration_emulation.json", **changes)
        return estimates_with(cache)["kernel_seconds"]

    as_stored = kernel_seconds()
    for key, worse in {"kernel_flops": 1e3, "depth_overhead": 1e9, "packed_elements": 1.0}.items():
        assert kernel_seconds(**{key: worse}) > 1000 * as_stored, key
