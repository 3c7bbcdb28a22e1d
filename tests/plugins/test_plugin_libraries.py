"""Libraries with CALDGEMM's C interface."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import checked_run, opencl_engine, operands, require_device, run_python
from support.plugins import (
    FIXTURE_SOURCE,
    c_example,
    c_plugin,
    calls_to,
    check_storage_orders,
    run_build,
)

from caldgemm import ConfigError, PluginError

TRANSPOSE_B = {"transpose_a": 0, "transpose_b": 1}
ONES = np.ones((5, 3)), np.ones((3, 5))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c_plugin(tmp_path_factory.mktemp("library"))


@pytest.mark.parametrize("transposition", [False, True], ids=["", "Ot"])
@pytest.mark.parametrize("images", [0, 1], ids=["buffers", "images"])
@pytest.mark.parametrize("layout", [{}, TRANSPOSE_B], ids=["transposeA", "transposeB"])
def test_every_layout(device, tmp_path, layout, images, transposition):
    plugin = c_plugin(tmp_path, images=images, min_k=4 if transposition else 3, **layout)
    settings = {"plugin_transpose": transposition, "tile": 64, "k_tile": 64, "gpu_c": True}
    with opencl_engine(device, plugin=plugin, **settings) as engine:
        check_storage_orders(engine, 64, 67, 69)  # whole panels, and edges of each kind


@pytest.mark.parametrize("transposition", [False, True], ids=["", "Ot"])
def test_the_c_example(device, tmp_path, transposition):
    settings = {"plugin_transpose": transposition, "tile": 128, "k_tile": 64}
    with opencl_engine(device, plugin=c_example(tmp_path), **settings) as engine:
        check_storage_orders(engine, 193, 130, 71)
        assert engine.last_report.workers[0].kernel == "example_kernel.so"


@pytest.mark.parametrize(
    "mode",
    [
        {"gpu_c": False},
        {"gpu_c": True, "output": "host"},
        {"simple_queuing": False, "overlap": False},
        {"strips": True, "bbuffers": 1},
        {"preallocate": 2, "device_memory": 20_000},
        {"use_blas": True, "gpu_ratio": 0.6, "dynamic": False},
    ],
    ids=lambda mode: "-".join(mode),
)
def test_every_mode_on_two_devices(library, mode):
    with opencl_engine("cpu:0,1", plugin=library, tile=13, k_tile=10, **mode) as engine:
        report = checked_run(engine, 53, 41, 27)
    assert [worker.kernel for worker in report.workers][:2] == ["fixture.so"] * 2


def test_junk_in_c_never_reaches_a_kernel_that_reads_it(library):
    with opencl_engine(plugin=library, gpu_c=True) as engine:
        engine.dgemm(1.0, *ONES, 1.0, np.full((5, 5), np.nan))  # leaves NaN on the device
        assert (engine.dgemm(1.0, *ONES, 0.0, np.full((5, 5), np.nan)) == 3).all()


def test_the_linpack_kernel_runs_only_at_the_depth_it_was_made_for(tmp_path):
    marked = FIXTURE_SOURCE.replace("DGEMM(linpack, -1, 1, K)", "DGEMM(linpack, -1, 5, K)")
    plugin = c_plugin(tmp_path, source=marked)
    with opencl_engine(plugin=plugin, gpu_c=True, k_tile=1024) as engine:
        a, b, c = operands(5, 6, 1024 + 8)
        np.testing.assert_array_equal(engine.dgemm(-1.0, a, b, 1.0, c), 5 * c - a @ b)
        checked_run(engine, 5, 6, 1024, alpha=-1.0, beta=2.0)
        checked_run(engine, 5, 6, 1020, alpha=-1.0, beta=1.0)


def test_the_linpack_kernel_is_optional(tmp_path):
    plugin = c_plugin(tmp_path, refused_type=4)
    with opencl_engine(plugin=plugin, gpu_c=True, k_tile=1024) as engine:
        checked_run(engine, 5, 6, 1024, alpha=-1.0, beta=1.0)


def test_transposition_is_the_plugins_own(tmp_path):
    doubling = FIXTURE_SOURCE.replace("= source[y * width + x]", "= 2 * source[y * width + x]")
    plugin = c_plugin(tmp_path, source=doubling)
    for transposition, value in ((False, 3), (True, 6)):
        with opencl_engine(plugin=plugin, plugin_transpose=transposition) as engine:
            assert (engine.matmul(*ONES) == value).all()


def test_the_order_of_calls(tmp_path):
    plugin = c_plugin(tmp_path)
    with opencl_engine("cpu:0,1", plugin=plugin, plugin_transpose=True, tile=8) as engine:
        for depth in (5, 70, 131):
            checked_run(engine, 17, 9, depth)
        assert "terminate" not in calls_to(plugin)
    creations = [f"create type={kind} devices=2 k=1024 betazero=0" for kind in (0, 1, 3, 4)]
    assert calls_to(plugin) == ["initialize", "query", *creations * 2, "terminate"]


def test_an_engine_left_open_terminates_its_library_at_exit(tmp_path):
    require_device("cpu:0")
    plugin = c_plugin(tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    code = f"import support; engine = support.opencl_engine(plugin={str(plugin)!r})"
    run_python(code, env={"TMPDIR": str(scratch)})
    assert calls_to(plugin)[-1] == "terminate"
    assert not list(scratch.iterdir())


def test_engines_with_different_contexts_share_a_file(library):
    def run(devices):
        with opencl_engine(devices, plugin=library, tile=8) as engine:
            return checked_run(engine, 20, 21, 6).flops

    with opencl_engine("cpu:0", plugin=library) as first:
        with ThreadPoolExecutor(3) as threads:
            assert set(threads.map(run, ["cpu:1", "cpu:0,1", "cpu:0"])) == {2 * 20 * 21 * 6}
        checked_run(first, 4, 5, 6)
    run("cpu:1")


def test_a_library_rebuilt_in_place_is_loaded_anew(tmp_path):
    plugin = c_plugin(tmp_path / "old", max_height=16)
    with opencl_engine(plugin=plugin) as old:
        shutil.copyfile(c_plugin(tmp_path / "new", max_height=24), plugin)
        with opencl_engine(plugin=plugin) as new:
            assert [facts_of(engine).preferred_tile for engine in (old, new)] == [16, 24]
            checked_run(new, 4, 5, 6)
        checked_run(old, 4, 5, 6)


def facts_of(engine):
    return engine.plan(8, 8, 8).devices[0].kernel


def test_suggested_heights(tmp_path):
    plugin = c_plugin(tmp_path, max_height=35, auto_height=19)
    with opencl_engine(plugin=plugin) as engine:
        assert engine.plan(200, 200, 8).tiling.tile_rows == 16
        facts = facts_of(engine)
        assert (facts.preferred_tile, facts.suggest_tile(100, 200, 30, 2)) == (32, 16)
    assert "height m=100 n=200 devices=2 k=30" in (tmp_path / "calls").read_text()
    assert facts.suggest_tile(100, 200, 30, 2) is None  # the library is gone
    with opencl_engine(plugin=plugin, tile=100) as engine:
        assert engine.plan(200, 200, 8).tiling.tile_rows == 100


def test_a_bare_name_is_sought_on_the_library_path(library):
    require_device("cpu:0")
    code = """
        import support
        support.checked_run(support.opencl_engine(plugin="fixture.so"), 4, 5, 6)
    """
    run_python(code, env={"LD_LIBRARY_PATH": str(library.parent)})


@pytest.mark.parametrize("place", [".", "../lib"])
def test_a_library_finds_what_lies_beside_it(tmp_path, place):
    folder = tmp_path / "plugin"
    folder.mkdir()
    (helpers := folder / place).mkdir(exist_ok=True)
    (source := tmp_path / "helper.c").write_text("int defined_nowhere(void) { return 0; }")
    helper = f"lib{tmp_path.name}.so"
    run_build("cc", "-shared", "-fPIC", "-o", helpers / helper, source)
    flags = f"-L{helpers}", f"-l:{helper}", f"-Wl,-rpath,$ORIGIN/{place}"
    with opencl_engine(plugin=c_plugin(folder, *flags, undefined_used=1)) as engine:
        checked_run(engine, 4, 5, 6)


def test_a_symbol_that_is_never_called_may_be_undefined(tmp_path):
    with opencl_engine(plugin=c_plugin(tmp_path, "-Wl,-z,lazy", undefined_unused=1)) as engine:
        checked_run(engine, 4, 5, 6)


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"lacks_mod_height": 1}, "does not export modHeight"),
        ({"undefined_used": 1}, "undefined symbol: defined_nowhere"),
        ({"initialize_status": 7}, "status 7; it printed:\nthis platform will not do"),
        (
            {"source": "__kernel void general() { nonsense_name; }"},
            "(?s)NULL.*the log:.*nonsense_name",
        ),
        ({"refused_type": 1}, "kernelType 1, returned NULL, and printed nothing"),
        ({"transposition_name": "general"}, "10 arguments, and a transposition kernel"),
        ({"transpose_b": 1}, "exactly one of transposeA and transposeB"),
        ({"transpose_a": 0}, "exactly one of transposeA and transposeB"),
        ({"tiling_x": 0}, "tiling_x is 0"),
        ({"min_k": -4}, "min_k is -4"),
        ({"min_tile": 12}, r"multiple of tiling_x \* group_size_x, which is 8"),
        ({"group_x": 1 << 14, "min_tile": 1 << 15}, "work-groups of 16384x2"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_faulty_library_is_refused_with_the_cause(tmp_path, choices, cause):
    plugin = c_plugin(tmp_path, **choices)
    with pytest.raises(PluginError, match=cause):
        opencl_engine(plugin=plugin, plugin_transpose=True, use_blas=True)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda elf: elf[:18] + b"\x16\0" + elf[20:], "wrong architecture: .* 64-bit s390"),
        (lambda elf: elf[:4] + b"\1" + elf[5:], "wrong architecture: .* 32-bit"),
        (lambda elf: elf[: len(elf) // 3], "truncated"),
        (lambda elf: b"", "neither a shared library"),
        (lambda elf: b"__kernel void f() {}" * 9, "neither a shared library"),
    ],
    ids=["machine", "class", "truncated", "empty", "text"],
)
def test_a_file_that_is_no_library_for_this_machine(library, tmp_path, damage, cause):
    (broken := tmp_path / "broken.so").write_bytes(damage(library.read_bytes()))
    with pytest.raises(PluginError, match=cause):
        opencl_engine(plugin=broken)


def test_only_the_librarys_own_work_group_works(library):
    for same in (8, (4, 2)):
        opencl_engine(plugin=library, work_group=same).close()
    with pytest.raises(ConfigError, match="only 4x2 can"):
        opencl_engine(plugin=library, work_group=(2, 4))
