"""A sweep's CSV file: its format, and when it may be resumed or replaced."""

import shutil
from dataclasses import replace

import pytest

from caldgemm import CaldgemmError, Config
from caldgemm.tuning import Workload, load_sweep, sweep, sweeps

# As release 0.1 wrote it. Later releases must go on reading this text: do not edit it.
VERSION_1 = """\
bbuffers,work_group,status,verdict,gflops,seconds,spread,start_seconds,first_seconds,\
first_allocations,bytes_to_device,bytes_from_device,peak_device_bytes,peak_host_bytes,flops,\
steady_seconds,gflops_per_watt,joules,steady_joules,cause,format,key
2,8x4,ok,,8.0,0.5,0.5,0.001,0.7,46,900,300,280,10,4000000000,0.25 0.5 0.75,1.0,4.0,4.0 4.0 4.0,,\
caldgemm sweep 1,220e6e0809677482
4,8x4,ok,best,4.0,1.0,0.0,0.03,1.0,0,700,300,340,10,4000000000,1.0 1.0 1.0,2.0,2.0,2.0 2.0 2.0,,\
caldgemm sweep 1,bea3a44c834b0cd3
auto,8x4,hung,,,,,,,,,,,,4000000000,,,,,"no answer, within 5 s",caldgemm sweep 1,9da94eae523042b2
"""
SWEEP = {
    "axes": {"tile": [8, 16]},
    "workload": Workload(m=24, n=24, k=8),
    "config": Config(devices="none"),
    "repeats": 2,
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "out.csv"
    return path, sweep(**SWEEP, csv=path)


@pytest.fixture
def path(finished, tmp_path):
    return shutil.copy(finished[0], tmp_path / "out.csv")


def test_a_version_1_file_loads(tmp_path):
    (tmp_path / "old.csv").write_text(VERSION_1)
    result = load_sweep(tmp_path / "old.csv")
    fast, frugal, hung = result.points
    assert (result.rank_by, result.best) == ("energy", frugal)
    assert fast.values == {"bbuffers": 2, "work_group": (8, 4)}
    assert (fast.gflops, fast.spread, fast.joules, fast.first_seconds) == (8, 0.5, 4, 0.7)
    assert (fast.bytes_to_device, fast.peak_device_bytes, frugal.first_allocations) == (900, 280, 0)
    assert (hung.values["bbuffers"], hung.status) == (None, "hung")
    assert (hung.cause, hung.seconds, hung.first_seconds) == ("no answer, within 5 s", None, None)


def test_the_file_holds_the_whole_result(finished):
    path, result = finished
    assert load_sweep(path) == result
    assert list(path.parent.iterdir()) == [path]
    assert "joules" not in path.read_text()
    assert path.read_text().count(",best,") == 1


def test_a_finished_sweep_measures_nothing_again(finished, path, monkeypatch):
    monkeypatch.setattr(sweeps.Child, "call", None)
    assert sweep(**SWEEP, csv=path) == finished[1]
    assert path.read_text() == finished[0].read_text()


def test_more_values_extend_a_sweep_through_a_link(finished, path):
    (link := path.with_name("link.csv")).symlink_to(path)
    result = sweep(**SWEEP | {"axes": {"tile": [4, 8, 16]}}, csv=link)
    assert result.points[1:] == finished[1].points
    assert link.is_symlink()
    assert load_sweep(path) == result


@pytest.mark.parametrize(
    "change",
    [
        {"axes": {"tile": [8]}},
        {"axes": {"k_tile": [8, 16]}},
        {"workload": replace(SWEEP["workload"], beta=0.0)},
        {"config": Config(devices="none", blas_threads=1)},
        {"repeats": 3},
    ],
)
def test_another_sweep_neither_resumes_nor_replaces_it(finished, path, change):
    with pytest.raises(CaldgemmError, match="holds another sweep"):
        sweep(**SWEEP | change, csv=path)
    assert path.read_text() == finished[0].read_text()


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda text: b"name,price\ntea,3\n", "not a sweep's file"),
        (lambda text: b"status,format,key\nopen,pdf,1\n", "not a sweep's file"),
        (lambda text: b"\x89PNG\xff\x00", "not a sweep's file"),
        (lambda text: text.replace(b"sweep 1", b"sweep 2"), "format version 2"),
        (lambda text: text[:-60], "damaged"),
        (lambda text: text.replace(b",ok,", b",fine,"), "damaged"),
        (lambda text: text + text.splitlines(True)[-1], "two rows"),
        (lambda text: text.replace(b"\n", b",my note\n"), "another sweep"),
    ],
)
def test_a_foreign_newer_or_edited_file_is_left_alone(path, edit, complaint):
    path.write_bytes(content := edit(path.read_bytes()))
    with pytest.raises(CaldgemmError, match=complaint):
        sweep(**SWEEP, csv=path)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "complaint"), [(".", "regular file"), ("no/out.csv", "no folder")]
)
def test_a_path_that_cannot_hold_the_file_is_refused(tmp_path, name, complaint):
    with pytest.raises(CaldgemmError, match=complaint):
        sweep(**SWEEP, csv=tmp_path / name)
