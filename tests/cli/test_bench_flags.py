"""dgemm_bench's command line: parsing, what each flag comes to, and the one table."""

import re
import shlex
from dataclasses import fields, replace

import pytest
from support import ROOT, mock_platforms
from support.bench import bench, refusal, settled

from caldgemm import Config, Placement
from caldgemm.backends.selection import chosen_devices
from caldgemm.cli.bench import flags, usage
from caldgemm.cli.bench.options import Options
from caldgemm.cli.bench.parser import parse
from caldgemm.diagnostics.workload import Workload
from caldgemm.system import topology

CORE = max(topology.allowed_cores())


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    mock_platforms.install_four_gpus_and_a_cpu(monkeypatch)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("-m 5 -n 6 -w 7 -m 8", {"m": 8, "n": 6, "k": 7}),
        ("--rows=5 --depth 0", {"m": 5, "k": 0}),
        ("-1 -2 0 -_", {"trans_a": True, "pinned": True}),
        ("-3 '-#'", {"alpha": 1.0, "beta": 0.0}),
        ("-3 -3 0 --beta -2.5", {"beta": -2.5}),
        ("-h 100 -4 250 -h 7", {"m": 200, "n": 200}),
        ("-6 3 -h 100 -n 9", {"m": 300, "n": 9}),
        ("-6 2", {"m": 8192, "n": 8192}),
        ("-h 100 -H 50 -6 2 -W 24", {"m": 200, "n": 200, "k": 24}),
        ("-m 9 -6 2 -- 3 -n 5", {"m": 86016, "n": 5}),
        ("-L -1 -2", {}),
    ],
)
def test_the_problem(line, expected):
    default = Workload(m=4096, n=4096, k=1024, alpha=-1.0, beta=1.0)
    assert settled(line)[0] == replace(default, **expected)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("-Oq -A 0 -X 7", {"simple_queuing": True, "overlap": False, "strips": True}),
        ("-Ox", {"exclude_cpu_from_context": True}),
        ("-Oq -Oq 0", {"simple_queuing": False}),
        ("-Oc 0 -o c", {"gpu_c": False, "output": "host"}),
        ("-Op 8 -bb 40", {"preallocate": 8, "bbuffers": 40}),
        ("-bb 4 -bb 0 -h 0 -Oc -1 -J 2", {}),
        ("-Xb 1 -J 0 -= 3", {"balancing": "area", "small_tiles": False, "copy_threads": 3}),
        ("-h 100 -H 50 --k-tile 9", {"tile": 50, "k_tile": 9}),
        ("-l", {}),
        ("-l 0", {"tile": 4096}),
        ("-O 0", {"gpu_c": False}),
        ("-O 1", {"backend": "opencl"}),
        ("-O 2", {}),
        ("-A -v", {"overlap": False}),
        ("-Ol k.so -Ot", {"plugin": "k.so", "plugin_transpose": True}),
        ("--device-memory 1.5GiB", {"device_memory": 3 << 29}),
        ("--device-memory 4GB", {"device_memory": 4 * 10**9}),
        ("--work-group 16x8", {"work_group": (16, 8)}),
        ("--range-rounding off", {"range_rounding": "off"}),
        ("-c -g -j 0.7 -KN 3", {"use_blas": True, "gpu_ratio": 0.7, "blas_threads": 3}),
        ("-c -g -j 2", {"use_blas": True, "gpu_ratio": 1.0}),
        ("-c -g -h 9 -j -1", {"use_blas": True, "tile": 9}),
        ("-c -g -j -0.7", {"use_blas": True, "gpu_ratio": 0.7, "dynamic": False}),
        ("-c -g -j 0.9 -jm 0.6 -s", {"use_blas": True, "gpu_ratio": 0.6, "dynamic": True}),
        ("-c -g -s -S", {"use_blas": True, "gpu_ratio": 1, "small_tiles": 1, "dynamic": False}),
        (
            "-c -g -S -j 0.5 -J 0 -s",
            {"use_blas": True, "gpu_ratio": 0.5, "small_tiles": False, "dynamic": True},
        ),
        ("-s 0 -S", {"dynamic": False}),
        ("-c -g -j 0.5 -S -S 0", {"use_blas": True, "gpu_ratio": 0.5}),
        ("-c -g -s -S -s", {"use_blas": True, "gpu_ratio": 1, "small_tiles": 1, "dynamic": True}),
        ("-c -g -j 0.2 -jm 0.6", {"use_blas": True, "gpu_ratio": 0.2, "dynamic": False}),
        ("-c -g -j 0.2 -jm 1", {"use_blas": True, "gpu_ratio": 0.2}),
        ("-z 0", {"devices": "nvidia:gpu:0", "dynamic": False, "copy_threads": 1}),
        ("--auto", {"use_blas": None}),
        ("-c -- 2", {"overlap": True, "placement": Placement(interleave=True)}),
        (f"-G1 {CORE} -U0 -1", {"placement": Placement(feed_cores=(None, CORE))}),
        (f"-UA0 {CORE}", {"placement": Placement(allocation_cores=(CORE,))}),
        ("-@ '900;901'", {"placement": Placement(avoid_cores=(900, 901))}),
    ],
)
def test_the_settings(line, expected):
    assert settled(line)[1] == Config(**{"use_blas": False} | expected)


@pytest.mark.parametrize(
    ("line", "names", "use_blas"),
    [
        ("", "N0 N1 N2 A0", False),
        ("-g", "N0 N1 N2 A0", False),
        ("-c", "", True),
        ("-c -y 1", "", True),
        ("-c -g -h 9", "N0 N1 N2 A0", True),
        ("-c -O 1 -h 9", "N0 N1 N2 A0", True),
        ("-c -Oc 0 -h 9", "N0 N1 N2 A0", True),
        ("-c -Ol k.so", "N0 N1 N2 A0", True),
        ("-c -g 0 -O 1", "", True),
        ("-O 3 -g -Ol k.so", "", True),
        ("--devices none", "", True),
        ("-y 3", "A0", False),
        ("-y -1 -Y 2", "N0 N1", False),
        ("-Y 8 -Ya 1", "N0", False),
        ("-Y 2 -Ya 1 -Oa", "N0 N1", False),
        ("-Oa -w 479", "", True),
        ("-Oa -w 479 -Or 400", "N0 N1 N2 A0", False),
        ("-/ 3,1", "A0 N1 N0 N2", False),
        ("-/ 2,7,2,0 -Y 2", "N2 N0", False),
        ("-F 1 -y 2", "N2", False),
        ("-F 0", "Xeon", False),
        ("-Fc", "Xeon N0 N1 N2 A0", False),
        ("--devices 'amd:gpu;cpu' -y 1", "Xeon", False),
        ("--devices gpu -F 2", "A0", False),
    ],
)
def test_who_multiplies(line, names, use_blas):
    config = settled(line)[1]
    assert [device.name for device in chosen_devices(config)] == names.split()
    assert config.use_blas is use_blas


@pytest.mark.parametrize(
    ("variable", "line", "names"),
    [
        ("nvidia:gpu:2,1", "", "N2 N1"),
        ("nvidia:gpu:2,1", "-Y 1", "N2"),
        ("cpu", "-g", "Xeon"),
        ("cpu", "-y 3", "A0"),
        ("cpu", "-F 2", "A0"),
        ("nonsense", "--devices gpu:1", "N1"),
        ("none", "", ""),
        ("none", "-g", "N0 N1 N2 A0"),
        ("none", "-c -g -h 9", "N0 N1 N2 A0"),
    ],
)
def test_the_variable_is_only_a_default(monkeypatch, variable, line, names):
    monkeypatch.setenv("CALDGEMM_DEVICES", variable)
    assert [device.name for device in chosen_devices(settled(line)[1])] == names.split()


LEGACY_SWITCHES = "-a -i -B -0 -. -~ -T -! -Z -ts -rr -Oe -OQ -OM -Ap -Ab -Od -Ob -Yu -b -k -% -Q"
LEGACY_NUMBERS = "-I -^ -, -V -] -t -K -Kb -tr -KG -KO -UB0 -UB7 -* -[ -Aq -Os -if -Ca -Cm -jp"


@pytest.mark.parametrize(
    "words",
    [
        *([flag, *value] for flag in LEGACY_SWITCHES.split() for value in ([], ["0"])),
        *([flag, "-1"] for flag in LEGACY_NUMBERS.split()),
        *([flag, "0.5"] for flag in ("-jf", "-js", "-jl", "-jq", "-jt")),
        *(words.split() for words in ("-C", "-N", "-M", "-:", "-: 2", "-I")),
    ],
    ids=" ".join,
)
def test_a_legacy_flag_changes_nothing_and_says_so(words):
    workload, config, (remark,) = settled(shlex.join([*words, "-m", "5"]))
    assert (workload, config) == (Workload(m=5), Config(use_blas=False))
    assert remark.startswith(f"{words[0]} (") and remark.endswith("has no effect")


@pytest.mark.parametrize(
    ("line", "remark"),
    [
        ("-se", "-se is read as -s"),
        ("-O 0", "runs on OpenCL, with GPU_C=0"),
        ("-O 2", "runs on OpenCL"),
        ("--mpi -e", "-e has no effect with --sweep or --mpi"),
        ("-c -Oq", "-Oq has no effect on the CPU alone"),
        ("-j 0.5", "-j has no effect without -c"),
        ("-P 9", "-P has no effect without -L"),
        ("-f -e", "-f has no effect with -e"),
        ("-UA0 4000", "core 4000 is not usable"),
        ("-G5 0", "there is no device 5"),
        ("-/ 0,9", "not here: 9"),
    ],
)
def test_whatever_is_not_done_as_asked_is_said(line, remark):
    (said,) = settled(line)[2]
    assert remark in said


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("--verfy", ["'--verfy'", "--verify"]),
        ("-json", ["'-json'", "--json"]),
        ("-oq", ["'-oq'", "-Oq"]),
        ("-bbb 4", ["'-bbb'", "-bb?"]),
        ("-m4096", ["-m 4096"]),
        ("-UA 1", ["-UA0"]),
        ("-m 5 40960", ["'40960'", "-m"]),
        ("-m 12x", ["-m", "'12x'"]),
        ("-m -5", ["-m", "'-5'"]),
        ("-n", ["-n", "integer"]),
        ("-h", ["--help"]),
        ("-z yes", ["-z", "'yes'"]),
        ("-o x", ["-o", "g, c", "'x'"]),
        ("-O 4", ["-O", "'4'"]),
        ("-R 0", ["-R", "at least 1"]),
        ("-KN 99999999999", ["-KN", "from 1 to"]),
        ("--alpha nan", ["--alpha", "finite"]),
        ("--device-memory lots", ["--device-memory", "'lots'"]),
        ("--work-group 0x4", ["--work-group"]),
        ("--devices gup", ["--devices", "'gup'"]),
        ("--out -e", ["--out", "'-e'"]),
        ("-4 100", ["-4 100", "4096"]),
        ("-w 8 -W 9", ["-W 9", "-w 8"]),
        ("-m 8 -n 8 -h 8 -H 9", ["-H 9", "-h 8"]),
        ("-L -m 8 -w 8 -P 15", ["-P 15", "16"]),
        ("--csv out.csv", ["--csv needs --sweep"]),
        ("--grid 2x2", ["--grid needs --mpi"]),
        ("--a a.npy", ["--a needs --b"]),
        ("--sweep tile=8 -L", ["--sweep", "-L"]),
        ("--mpi --out c.npy", ["--mpi", "--out"]),
        ("-y 4", ["-y", "3: A0"]),
        ("-F 7", ["-F", "nvidia:gpu:0 (N0)"]),
        ("--devices gpu:4", ["--devices", "amd:gpu:0 (A0)"]),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(line, parts):
    message = refusal(line)
    assert all(part in message for part in parts), message


@pytest.mark.parametrize("flag", ["-?", "--help"])
def test_help_leads_with_a_dozen_flags_and_lists_all(flag):
    text = bench(f"{flag} --anything").out
    assert len(text.split("\n\n")[2].splitlines()[1:]) == 12
    words = {word.removesuffix(",") for word in text.split()} | set(text.split())
    assert all(name in words for flag in flags.FLAGS for name in flag.names)
    assert max(map(len, text.splitlines())) <= 100


def test_the_table_is_sound():
    names = [name for flag in flags.FLAGS for name in flag.names]
    assert len(names) == len(set(names))
    known = {field.name for kind in (Options, Config, Placement) for field in fields(kind)}
    assert set(flags.targets(flags.FLAGS)) - known == {"square_within", "square_tiles"}


def test_the_sites_tables_have_every_flag():
    tables = usage.markdown_tables()
    assert all(f"`{', '.join(flag.names)}" in tables for flag in flags.FLAGS)


def test_the_manuals_examples_parse():
    lines = re.findall(r"^dgemm_bench ([^#\n]*)", (ROOT / "docs/dgemm_bench.md").read_text(), re.M)
    assert lines
    assert all(parse(shlex.split(line)) != Options() for line in lines)


EVERY_SETTING = Config(
    emulation=False, backend="opencl",
    devices="gpu:1,0", use_blas=True, gpu_ratio=0.25, dynamic=False, gpu_c=True, tile=96,
    k_tile=48, bbuffers=3, preallocate=0, simple_queuing=True, overlap=False, output="host",
    small_tiles=True, strips=True, balancing="area", plugin="my kernel.so", plugin_transpose=False,
    exclude_cpu_from_context=False, device_memory=123456, work_group=(8, 4), range_rounding="force",
    blas_threads=2, copy_threads=3,
    placement=Placement(merge_cores=(None, CORE), avoid_cores=(900, 901), interleave=True),
)  # fmt: skip


@pytest.mark.parametrize(
    "config",
    [
        EVERY_SETTING,
        Config(),
        Config(use_blas=False),
        Config(devices="gpu:1,0", use_blas=False, plugin="-k.py"),
        Config(devices="none", use_blas=True, tile=8),
    ],
)
def test_a_printed_command_line_means_the_same_run(config):
    assert all(getattr(EVERY_SETTING, field.name) is not None for field in fields(Config))
    workload = Workload(m=3, n=4, k=5, alpha=-0.5, beta=0.0, trans_b=True, pinned=True)
    line = usage.command_line(workload, config).removeprefix("dgemm_bench ")
    assert settled(line) == (workload, config, [])


@pytest.mark.parametrize("line", ["-k 4096", "--k 4096"])
def test_a_size_for_k_is_pointed_to_its_flag(line):
    assert re.search("(k is|did you mean) -w", refusal(line))
