"""A sweep's CSV file: its format, and when it may be resumed or replaced."""

import csv
import shutil
from dataclasses import replace

import pytest

from caldgemm import CaldgemmError, Config
from caldgemm.report import Report
from caldgemm.tuning import Workload, load_sweep, sweep, sweep_file, sweeps
from caldgemm.tuning.trials import Sample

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
        (lambda text: text.replace(b"flops,steady", b"steady"), "no column flops"),
        (lambda text: text.replace(b"verdict", b"status"), "two columns named status"),
        (lambda text: text.replace(b",ok,", b',"ok,', 1), "quote out of place"),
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


def rows_of(path):
    with path.open(newline="", encoding="latin-1") as file:
        return list(csv.reader(file))


def save(path, rows, encoding="latin-1", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)


@pytest.fixture
def imagined(monkeypatch):
    """Every call takes a second, and no process starts."""
    sample = Sample(Report(seconds=1.0, workers=()), None, None)
    monkeypatch.setattr(sweeps.Child, "call", lambda *arguments, seconds: sample)


@pytest.mark.parametrize(
    ("edit", "options"),
    [
        (lambda rows: [row[1:] + row[:1] for row in rows], {}),
        (lambda rows: [row[::-1] for row in rows], {"encoding": "utf-8-sig"}),
        (lambda rows: [["note", *row] for row in rows], {"delimiter": "\t"}),
        (lambda rows: [[cell.replace(".", ",") for cell in r] for r in rows], {"delimiter": ";"}),
        (lambda rows: [["Tiles"], [], *rows, [""] * 30, ["mean", "", "=C4"]], {}),
        (lambda rows: [[f" {name.title()}" for name in rows[0]], *rows[1:]], {}),
    ],
    ids=["moved", "reversed", "notes and tabs", "semicolons", "titles and totals", "capitals"],
)
def test_a_file_from_a_spreadsheet_loads_and_resumes(finished, path, monkeypatch, edit, options):
    save(path, edit(rows_of(path)), **options)
    monkeypatch.setattr(sweeps.Child, "call", None)
    assert load_sweep(path) == sweep(**SWEEP, csv=path) == load_sweep(path) == finished[1]


def test_the_users_cells_outlast_an_extension(path, imagined):
    header, small, large = rows_of(path)
    mine = [["My tiles"], ["notes", *header], ["café", *small], ["=B3*2", *large], ["the end"]]
    save(path, mine)

    def annotate(so_far, latest):
        if latest and latest.status == "unfinished":
            save(path, [*rows_of(path), ["meanwhile"]])

    sweep(**SWEEP | {"axes": {"tile": [4, 8, 16]}}, csv=path, progress=annotate)
    title, *rows = rows_of(path)
    assert title == ["My tiles"]
    assert [row[:2] for row in rows] == [
        *(["notes", "tile"], ["", "4"], ["café", "8"], ["=B3*2", "16"]),
        *(["the end", ""], ["meanwhile", ""]),
    ]


def test_a_rounded_count_is_named_and_flops_come_back_on_resuming(finished, path):
    header, *rows = rows_of(path)
    rows[1][header.index("flops")] = "9.2E+03"
    save(path, [header, *rows])
    with pytest.raises(CaldgemmError, match=r"row 3, the column flops has '9.2E\+03'.*digits"):
        load_sweep(path)
    assert sweep(**SWEEP, csv=path) == load_sweep(path) == finished[1]


def test_a_file_without_the_newest_column_resumes(path, imagined):
    rows = rows_of(path)
    at = rows[0].index("emulated_flops")
    save(path, [row[:at] + row[at + 1 :] for row in rows])
    before = load_sweep(path).points
    assert sweep(**SWEEP | {"axes": {"tile": [8, 16, 4]}}, csv=path).points[:2] == before
    assert [point.emulated_flops for point in load_sweep(path).points] == [None, None, 0]


def test_text_is_no_formula_in_a_cell_or_a_plot(tmp_path, imagined):
    axes = {"plugin": ["=1+1.py", "'@a.py", "-$a^$.py"], "alpha": [-1.5]}
    result = sweep(**SWEEP | {"axes": axes}, csv=tmp_path / "out.csv")
    _, *rows = rows_of(tmp_path / "out.csv")
    assert [row[:2] for row in rows] == [[f"'{name}", "-1.5"] for name in axes["plugin"]]
    assert load_sweep(tmp_path / "out.csv") == result
    result.plot(tmp_path / "out.svg")
    assert "a^" in (tmp_path / "out.svg").read_text()


def test_each_turn_writes_one_row(tmp_path, imagined, monkeypatch):
    as_csv, written = sweep_file.as_csv, []
    monkeypatch.setattr(sweep_file, "as_csv", lambda rows: written.extend(rows) or as_csv(rows))
    sweep(**SWEEP | {"axes": {"m": range(1, 101)}}, csv=tmp_path / "out.csv")
    assert len(written) == 3 + 200 + 100  # the headers, the turns and the final file
