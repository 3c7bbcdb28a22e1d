"""A sweep's axes, ranking and pictures, with no measuring."""

import itertools
from dataclasses import replace

import pytest
from support import ROOT, run_python

from caldgemm import Config, ConfigError, Placement
from caldgemm.tuning import PointResult, SweepResult, Workload, load_sweep, sweep, sweep_plots
from caldgemm.tuning.axes import format_value, grid, parse_axes, parse_value


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("bbuffers=2, 4,auto", [2, 4, None]),
        ("gpu_c=0,true,auto", [0, True, None]),
        ("gpu_ratio=0.5,1", [0.5, 1]),
        ("range_rounding=on,off", ["on", "off"]),
        ("work_group=64,16x4", [64, (16, 4)]),
        ("device_memory=512M,1.5GiB,1GB", [512 << 20, 3 << 29, 10**9]),
        ("devices=gpu:0,1,cpu,1:gpu:0,2;cpu", ["gpu:0,1", "cpu", "1:gpu:0,2;cpu"]),
        ("plugin=a=b.py,7", ["a=b.py", "7"]),
        ("placement.avoid_cores=0,0+1", [(0,), (0, 1)]),
    ],
)
def test_values_are_read_and_written_back(word, values):
    ((name, parsed),) = parse_axes([word]).items()
    assert parsed == values
    assert [parse_value(name, format_value(name, value)) for value in parsed] == values


def test_the_grid_sets_sizes_and_settings_over_the_base():
    axes = parse_axes(["size=8,16", "k-tile=2,auto", "placement.interleave=1"])
    points = grid(Workload(beta=0.5), Config(k_tile=5, tile=3), axes)
    placed = Placement(interleave=True)
    assert [(point.workload, point.config) for point in points] == [
        (Workload(m=size, n=size, k=size, beta=0.5), Config(tile=3, k_tile=depth, placement=placed))
        for size in (8, 16)
        for depth in (2, None)
    ]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "at least one field"),
        (["bbuffers"], "FIELD=V1,V2"),
        (["bbuffers=2,,4"], "FIELD=V1,V2"),
        (["bbufers=2"], "did you mean bbuffers"),
        (["bbuffers=2,0"], "bbuffers must be an integer of at least 1, not 0"),
        (["bbuffers=2,many"], "not 'many'"),
        (["bbuffers=2,2"], "lists 2 twice"),
        (["tile=2", "tile=4"], "swept twice"),
        (["m=0"], "m must be a positive integer"),
        (["k=auto"], "k must be a positive integer"),
        (["alpha=0"], "other than 0"),
        (["beta=nan"], "finite"),
        (["pinned=2"], "True or False"),
        (["size=8", "m=8"], "size sets m, n and k"),
        ([f"{name}={','.join(map(str, range(1, 30)))}" for name in "mnk"], "24389 points"),
    ],
)
def test_a_bad_axis_is_refused_before_anything_is_written(words, complaint, tmp_path):
    with pytest.raises(ConfigError, match=complaint):
        sweep(parse_axes(words), csv=tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options", [{"repeats": 0}, {"rank_by": "luck"}, {"point_seconds": float("nan")}]
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(ConfigError, match=f"{next(iter(options))} must be"):
        sweep({"tile": [8]}, **options)


def test_a_plugin_that_cannot_reach_the_child_is_refused():
    class Local:
        def build(self, target): ...

    with pytest.raises(ConfigError, match="give the path of its file"):
        sweep({"plugin": [Local()]})


def measured(*seconds, joules=(), status="ok", **values):
    return PointResult(
        values=values,
        flops=10**9,
        status=status,
        steady_seconds=seconds,
        steady_joules=joules,
        first_seconds=2.0,
    )


def test_median_and_spread_shrug_off_an_outlier():
    point = measured(0.9, 1.0, 50.0, 1.1, 0.8)
    assert (point.seconds, point.gflops, point.spread) == (1.0, 1.0, pytest.approx(0.2))
    assert measured(1.0).spread is None


def test_ranking_marks_ties_and_leaves_out_failures():
    slow, noisy, best = measured(1.2, 1.2, 1.2), measured(0.9, 1.1, 1.3), measured(1.0, 1.0, 1.0)
    close, wrong = measured(1.005, 1.005, 1.005), measured(0.001, status="wrong")
    result = SweepResult((slow, wrong, noisy, best, close))
    assert result.ranked == (best, close, noisy, slow)
    assert [result.verdict(point) for point in result.points] == ["", "", "tie", "best", "tie"]
    assert SweepResult((wrong,)).best is None


def test_ranking_by_energy():
    fast, frugal = measured(1.0, joules=(4.0,)), measured(2.0, joules=(2.0,))
    assert SweepResult((fast, frugal)).best is fast
    assert SweepResult((fast, frugal), "energy").best is frugal
    assert (frugal.gflops_per_watt, measured(1.0).gflops_per_watt) == (0.5, None)


def drawn(monkeypatch, points, rank_by="speed"):
    figures = []
    monkeypatch.setattr(sweep_plots, "save_figure", lambda figure, path: figures.append(figure))
    SweepResult(tuple(points), rank_by).plot("unused.png")
    return figures[0]


def captions(figure):
    return {axes.get_title(): [text.get_text() for text in axes.texts] for axes in figure.axes}


def title(figure):
    return figure.texts[0].get_text()


def test_one_field_is_a_curve(monkeypatch):
    points = [measured(0.5, tile=8, k=4), measured(0.25, tile=None, k=4)]
    axes = drawn(monkeypatch, [*points, measured(status="hung", tile=16, k=4)]).axes[0]
    assert list(axes.lines[0].get_ydata()[:2]) == [2, 4]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["8", "auto", "16"]
    assert [text.get_text() for text in axes.texts] == ["2", "★ 4", "hung"]


def test_more_fields_are_a_heat_map(monkeypatch):
    combinations = itertools.product((1, 2), (1, 10), (1, 100))
    axes = drawn(
        monkeypatch, [measured(1 / (m * n * k), m=m, n=n, k=k) for m, n, k in combinations]
    ).axes[0]
    rates = axes.collections[0].get_array().ravel().tolist()
    assert rates == pytest.approx([1, 100, 10, 1000, 2, 200, 20, 2000])
    assert [label.get_text() for label in axes.get_yticklabels()] == [
        "1, 1",
        "1, 10",
        "2, 1",
        "2, 10",
    ]


def test_uploads_and_device_memory_are_drawn_beside_speed(monkeypatch):
    few = replace(measured(0.5, bbuffers=1), bytes_to_device=9 << 20, peak_device_bytes=1 << 20)
    many = replace(measured(0.25, bbuffers=8), bytes_to_device=3 << 20, peak_device_bytes=5 << 20)
    emptied = measured(1.0, bbuffers=4)
    assert captions(drawn(monkeypatch, [few, emptied, many])) == {
        "Steady GFLOP/s": ["2", "1", "★ 4"],
        "First call, ms": ["2,000"] * 3,
        "Uploads, MiB": ["9", "", "3"],
        "Device memory, MiB": ["1", "", "5"],
    }


def test_a_sweep_without_a_device_has_no_panels_for_one(monkeypatch):
    figure = drawn(monkeypatch, [measured(1.0, joules=(2.0,), tile=8)], "energy")
    assert captions(figure) == {"Steady GFLOP/s per watt": ["★ 0.5"], "First call, ms": ["2,000"]}


def test_the_title_has_the_range_of_shapes_and_each_worker_once(monkeypatch):
    points = [
        replace(measured(1.0, m=m), flops=2 * m * 6, shape=f"{m}x2x3", ran_on=workers)
        for m, workers in ((9, "H100 + CPU BLAS"), (1, "H100"), (5, None))
    ]
    assert title(drawn(monkeypatch, points)) == "m × n × k = 1 × 2 × 3 to 9 × 2 × 3\nH100, CPU BLAS"


def test_a_stored_sweep_names_its_shape_and_worker(monkeypatch, tmp_path):
    path, workload = tmp_path / "out.csv", Workload(m=24, n=16, k=8)
    sweep({"tile": [8, 16]}, workload, Config(devices="none"), repeats=1, csv=path)
    assert title(drawn(monkeypatch, load_sweep(path).points)) == "m × n × k = 24 × 16 × 8\nCPU BLAS"


def test_a_sweep_stored_by_the_release_is_drawn_without_a_title(monkeypatch):
    figure = drawn(monkeypatch, load_sweep(ROOT / "tests/release_files/sweep.csv").points)
    assert title(figure) == ""
    assert captions(figure)["Device memory, MiB"] == ["0.141", "failed", "0.0938", "failed"]


def test_the_public_names_load_only_on_demand():
    run_python("""
        import sys, caldgemm
        assert "caldgemm.tuning.sweeps" not in sys.modules
        tuning = caldgemm.tuning
        assert all(callable(getattr(tuning, name)) for name in tuning.__all__)
        assert not {"pyopencl", "matplotlib"} & sys.modules.keys()
    """)
