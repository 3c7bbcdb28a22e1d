"""Plugins in Python: files, entry points and objects."""

import ctypes
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from support import checked_run, opencl_engine, require, run_python
from support.plugins import EXAMPLES, check_storage_orders

from caldgemm import CaldgemmWarning, ConfigError, PluginError
from caldgemm.plugins import KernelFacts
from caldgemm.plugins.includes import self_contained
from thirdparty_plugins import clblast_plugin
from thirdparty_plugins.python_example import SOURCE
from thirdparty_plugins.python_example import plugin as example

ONES = np.ones((5, 3)), np.ones((3, 5))


def altered(**members):
    """A plugin whose kernel is the example's, but for these members."""

    def build(target):
        kernel = example.build(target)
        vars(kernel).update(members)
        return kernel

    return SimpleNamespace(name="altered", build=build)


def test_the_python_example(device):
    plugin = EXAMPLES / "python_example.py"
    with opencl_engine(device, plugin=plugin, tile=20, k_tile=7, gpu_c=True) as engine:
        check_storage_orders(engine, 41, 23, 15)
        assert engine.last_report.workers[0].kernel == "python example"


def test_clblast(device):
    try:
        ctypes.CDLL(clblast_plugin.LIBRARY)
    except OSError as error:
        require(False, f"CLBlast: {error}", "libclblast1")
    plugin = EXAMPLES / "clblast_plugin.py"
    with opencl_engine(device, plugin=plugin, tile=130, k_tile=40, gpu_c=True) as engine:
        check_storage_orders(engine, 140, 131, 70)
        assert engine.last_report.workers[0].kernel == "CLBlast"


def test_declared_layouts_blocks_and_options():
    source = """
        #pragma OPENCL EXTENSION cl_khr_fp64 : enable
        __kernel void pairs(__global double* c, __global const double* a, __global const double* b,
                            int rows, int columns, int depth, double alpha, double beta) {
          for (int i = 0; i < ITEM; i++) {
            const int x = get_global_id(0), y = get_global_id(1) * ITEM + i;
            double sum = 0;
            for (int p = 0; p < depth / 2 * 2; p++) sum += a[p * rows + y] * b[x * depth + p];
            c[y * columns + x] = alpha * sum + beta * c[y * columns + x];
          }
        }
    """
    facts = {"item_block": (1, 3), "depth_multiple": 2, "transpose_a": True, "transpose_b": True}
    plugin = replace(example, source=source, kernel="pairs", options=["-DITEM=3"], **facts)
    with opencl_engine("cpu:0,1", plugin=plugin, tile=30, k_tile=5) as engine:
        check_storage_orders(engine, 61, 35, 13)


def test_edits_to_a_module_its_neighbour_and_a_header_all_count(tmp_path):
    (folder := tmp_path / "a folder").mkdir()
    scaled = SOURCE.replace("alpha * sum", "MODULE * NEIGHBOUR * HEADER * sum")
    (folder / "kernel.cl").write_text('#include "outer.h"\n' + scaled)
    (folder / "outer.h").write_text('#include "inner.h"\n')
    for module, neighbour, header in ((1, 1, 1), (1, 1, 2), (3, 11, 2)):
        (folder / "inner.h").write_text(f"#define HEADER {header}\n")
        (folder / "neighbour.py").write_text(f"FACTOR = {neighbour}\n")
        (folder / "mine.py").write_text(
            "from pathlib import Path\n"
            "from caldgemm.plugins import SourcePlugin\n"
            "from .neighbour import FACTOR\n"
            "plugin = SourcePlugin(name='mine', source=Path(__file__).with_name('kernel.cl'),\n"
            f"    options=['-DMODULE={module}', f'-DNEIGHBOUR={{FACTOR}}'])\n"
        )
        os.utime(folder / "mine.py", (0, 0))  # an edit that its time and size do not betray
        with opencl_engine(plugin=folder / "mine.py") as engine:
            assert (engine.matmul(*ONES) == 3 * module * neighbour * header).all()


def test_the_text_that_a_driver_caches_follows_the_headers(tmp_path):
    def text(include):
        return self_contained(f"#include {include}\n", tmp_path / "elsewhere", [tmp_path])

    (header := tmp_path / "loop.h").write_text('#include "loop.h"\n')
    before = text("<loop.h>")
    assert text("<loop.h>") == before
    header.write_text('#include "loop.h"\n#define NEW\n')
    assert text("<loop.h>") != before
    assert text("A_MACRO") != text("A_MACRO")


def test_an_entry_point_loads_only_when_named(tmp_path, monkeypatch):
    (metadata := tmp_path / "kernels-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: kernels\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[caldgemm.plugins]\ngood = thirdparty_plugins.python_example:plugin\nbad = bad_kernel\n"
    )
    (tmp_path / "bad_kernel.py").write_text("raise RuntimeError('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with opencl_engine(plugin="good") as engine:
        assert checked_run(engine, 4, 5, 6).workers[0].kernel == "python example"
    with pytest.raises(PluginError, match="it was imported"):
        opencl_engine(plugin="bad")
    with pytest.raises(PluginError, match="installed: bad, good"):
        opencl_engine(plugin="other")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("./absent.so", "does not exist"),
        ("absent.py", "does not exist"),
        ("libabsent.so.1", "not in this folder, and the library path"),
        ("/", "is not a file"),
    ],
)
def test_a_missing_plugin(name, cause):
    with pytest.raises(PluginError, match=cause):
        opencl_engine(plugin=name)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def build(:", "SyntaxError.*line 1"),
        ("import sys; sys.exit(0)", "SystemExit"),
        ("plugin = 3", "defines neither `plugin`"),
        ("def build(target): pass", "built None, which lacks allocate_panel, pack, multiply"),
        ("def build(target): 1 / 0", "failed in build: ZeroDivisionError"),
    ],
)
def test_a_faulty_module(tmp_path, code, cause):
    (module := tmp_path / "faulty.py").write_text(code)
    with pytest.raises(PluginError, match=cause):
        opencl_engine(plugin=module)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"source": SOURCE.replace("0.0", "nonsense_name")}, "(?s)does not build.*nonsense_name"),
        ({"source": SOURCE.replace("double beta", "double beta, int more")}, "has 9 arguments"),
        ({"source": "kernel.cl"}, "name the file as Path"),
        ({"source": EXAMPLES / "absent.cl"}, "absent.cl"),
        ({"kernel": "other"}, "no kernel other; it has multiply"),
        ({"work_group": (0, 4)}, "work_group .* two positive ints"),
        ({"work_group": (4096, 4096)}, "needs work-groups of 4096x4096"),
        ({"depth_multiple": 0}, "depth_multiple is 0"),
    ],
)
def test_a_faulty_source_plugin_never_falls_back(changes, cause):
    with pytest.raises(PluginError, match=cause):
        opencl_engine(plugin=replace(example, **changes), use_blas=True)


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"name": ""}, "name is ''"),
        ({"row_multiple": 2.0}, "row_multiple is 2.0"),
        ({"column_multiple": 1 << 40}, "column_multiple .* at most"),
        ({"panel_element_bytes": None}, "panel_element_bytes is None"),
        ({"preferred_tile": -1}, "preferred_tile is -1"),
        ({"row_multiple": 16, "max_tile": 8}, "max_tile is 8"),
        ({"depth_multiple": 16, "max_depth": 8}, "max_depth is 8"),
        ({"work_group": 64}, "work_group is 64"),
        ({"suggest_tile": 64}, "suggest_tile is 64"),
    ],
)
def test_nonsense_facts(facts, cause):
    with pytest.raises(PluginError, match=cause):
        opencl_engine(plugin=altered(facts=KernelFacts(**{"name": "odd"} | facts)))


def test_a_nonsense_suggestion():
    plugin = altered(facts=KernelFacts(name="odd", suggest_tile=lambda *sizes: "large"))
    with opencl_engine(plugin=plugin) as engine, pytest.raises(PluginError, match="gave 'large'"):
        engine.plan(8, 8, 8)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"allocate_panel": lambda *_: np.empty(9)}, "must give Buffer or Image"),
        ({"pack": lambda *_: {}["key"]}, "failed in pack: KeyError"),
        ({"multiply": lambda *_: None}, "gave None from multiply, which must give Event"),
        ({"multiply": lambda queue, *_: cl.Buffer(queue.context, 1, 0)}, "INVALID_BUFFER_SIZE"),
    ],
)
def test_a_fault_at_run_time_is_not_made_good_by_blas(members, cause):
    settings = {"use_blas": True, "gpu_ratio": 1.0, "dynamic": False}
    engine = opencl_engine(plugin=altered(**members), **settings)
    with engine, pytest.raises(PluginError, match=cause):
        engine.matmul(*ONES)


def test_a_shortage_of_memory_is_the_engines_to_survive():
    def allocate_panel(side, extent, depth):
        if extent > 32:
            code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
            raise cl.MemoryError(cl._cl._ErrorRecord(msg="", code=code, routine="clCreateBuffer"))
        return cl.Buffer(contexts[0], cl.mem_flags.READ_WRITE, extent * depth * 8)

    def build(target):
        contexts.append(target.context)
        return altered(allocate_panel=allocate_panel).build(target)

    contexts = []
    engine = opencl_engine(plugin=SimpleNamespace(build=build))
    with engine, pytest.warns(CaldgemmWarning, match="out of memory"):
        checked_run(engine, 100, 100, 20)


def test_a_work_group_that_the_plugin_cannot_meet():
    with pytest.raises(ConfigError, match="only 16x8 can"):
        opencl_engine(plugin=example, work_group=64)


def test_a_source_plugin_says_that_plugin_transpose_has_no_effect():
    with pytest.warns(CaldgemmWarning, match="plugin_transpose has no effect"):
        with opencl_engine(plugin=example, plugin_transpose=True) as engine:
            checked_run(engine, 20, 30, 10)


@pytest.mark.parametrize(
    "options",
    [
        ["-I", "{}", "-D", "SIX=(2 * 3)"],
        ["-I{}", "-DSIX=(8 - 2)"],
        ["-I {}", "-D SIX=(8 -2)"],
        ['-I"{}"', '-DSIX="2 * 3"'],
        ['-I "{}" -DTHREE=3 -D SIX=2*THREE -cl-mad-enable'],
    ],
    ids=lambda options: "|".join(options),
)
def test_options_may_hold_spaces(device, tmp_path, options):
    is_alone = len(options) > 1
    (folder := tmp_path / ("my kernels é" + " -Debug" * is_alone)).mkdir()
    (folder / "body.h").write_text(SOURCE.replace("alpha * sum", "SIX * alpha * sum"))
    (folder / "outer.h").write_text("#include <body.h>")  # which the compiler itself must find
    options = [option.format(folder) for option in options]
    plugin = replace(example, source="#include <outer.h>", options=options)
    with opencl_engine(device, plugin=plugin) as engine:
        assert (engine.matmul(*ONES) == 18).all()


def test_the_contract_can_be_imported_without_opencl():
    run_python(
        """
        import sys
        from caldgemm.plugins import KernelFacts
        assert "pyopencl" not in sys.modules
        from caldgemm.plugins import *
        assert SourcePlugin and PlainPanels and build_program
        """
    )


def test_a_build_error_opens_with_the_compilers_message():
    plugin = replace(example, source="__kernel void multiply() { int x }")
    with pytest.raises(PluginError) as caught, opencl_engine(plugin=plugin) as engine:
        engine.matmul(*ONES)
    assert "expected ';'" in str(caught.value).splitlines()[0]
    assert "BUILD_PROGRAM_FAILURE" not in str(caught.value)


def test_a_header_is_found_in_a_folder_with_a_quote_in_its_name(tmp_path):
    (folder := tmp_path / 'my "kernels"').mkdir()
    (folder / "body.h").write_text(SOURCE)
    (folder / "kernel.cl").write_text('#include "body.h"')
    with opencl_engine(plugin=replace(example, source=folder / "kernel.cl")) as engine:
        assert (engine.matmul(*ONES) == 3).all()
