"""Each built-in kernel on its own: its indexing, its launch geometry, and its memory safety."""

import shutil
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from support import checked_run, integers, opencl_engine, require, require_device, run_python
from support.mock_platforms import AMD, card, platform

from caldgemm import ConfigError
from caldgemm.backends import selection
from caldgemm.backends.opencl.devices import describe
from caldgemm.families import defaults
from caldgemm.families.cpu import Cpu
from caldgemm.families.packing import DEPTH_CONTIGUOUS, EXTENT_CONTIGUOUS, Packer
from caldgemm.families.portable import Portable
from caldgemm.families.tensor_core import TensorCore
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.plugins import Panel, RawPanel

ANYWHERE = [
    Cpu(),
    Cpu(group_columns=2, group_rows=4, item_rows=4, item_columns=8, width=2),
    Portable(),
    Portable(group_columns=8, group_rows=4, item_rows=4, item_columns=2, width=1, step=3),
    TensorCore("STAND_IN", warp_rows=2, warp_columns=2, band=2),
]


def target_for(device_filter, **settings):
    device = selection.select(require_device(device_filter))[0]
    return replace(device.target(), **settings)


def assert_right_in_every_orientation(engine, m, n, k):
    a, b, c = integers(m, k, 1), integers(k, n, 2), integers(m, n, 3)
    for order_a, order_b, beta in [
        ("C", "C", 0.0),
        ("F", "C", 1.0),
        ("C", "F", -2.0),
        ("F", "F", 0.0),
    ]:
        start = c if beta else np.full_like(c, np.nan)
        result = engine.dgemm(
            3.0, np.asarray(a, order=order_a), np.asarray(b, order=order_b), beta, start
        )
        np.testing.assert_array_equal(result, 3 * a @ b + beta * c)


@pytest.mark.parametrize("variant", ANYWHERE, ids=str)
def test_variant_is_exact_across_blocks_and_bands(device, variant):
    with opencl_engine(device, plugin=variant, tile=300, gpu_c=True) as engine:
        assert_right_in_every_orientation(engine, 261, 131, 37)
        assert engine.last_report.workers[0].kernel == variant.facts.name


@pytest.mark.parametrize("instruction", ["M16N8K8", "M8N8K4"])
def test_tensor_core_instructions(instruction):
    (gpu,) = selection.select(require_device("nvidia:gpu:0"))
    if gpu.capability[0] < (9 if instruction == "M16N8K8" else 8):
        pytest.skip(f"{gpu.name} lacks {instruction}")
    with opencl_engine("nvidia:gpu:0", plugin=TensorCore(instruction), tile=2000) as engine:
        assert_right_in_every_orientation(engine, 1700, 391, 203)


@pytest.mark.parametrize("variant", ANYWHERE[::2], ids=str)
def test_padding_never_turns_infinity_into_nan(device, variant):
    a, b = np.ones((5, 3)), np.ones((3, 7))
    a[1, 2], b[0, 4], a[3, 0] = np.inf, np.inf, np.nan
    with opencl_engine(device, plugin=variant) as engine, np.errstate(invalid="ignore"):
        engine.matmul(np.full((40, 40), np.nan), np.full((40, 40), np.nan))  # soils the buffers
        np.testing.assert_array_equal(engine.matmul(a, b), np.einsum("ik,kj", a, b))


def test_falls_back_to_the_portable_kernel_when_ptx_does_not_build(monkeypatch, caplog):
    monkeypatch.setattr(defaults, "default_variants", lambda _: [TensorCore(), Portable()])
    with opencl_engine() as engine:
        assert checked_run(engine, 20, 30, 10).workers[0].kernel == "portable"
    assert "does not build" in caplog.text


def imagined_gpu(**facts):
    (gpu,) = describe([platform(AMD, card(max_work_group_size=256, local_mem_size=32 << 10))])
    return replace(gpu, **facts)


@pytest.mark.parametrize(
    ("gpu", "name", "work_group"),
    [
        (imagined_gpu(capability=(10, 0)), "tensor core m16n8k8", (128, 2)),
        (imagined_gpu(capability=(9, 0)), "tensor core m16n8k8", (128, 2)),
        (imagined_gpu(capability=(8, 0)), "tensor core m8n8k4", (128, 2)),
        (imagined_gpu(capability=(7, 0)), "portable", (8, 8)),
        (imagined_gpu(), "portable", (16, 16)),
        (imagined_gpu(max_group_items=64), "portable", (8, 8)),
    ],
)
def test_kernel_and_local_size_follow_the_device(gpu, name, work_group):
    facts = defaults.default_variants(gpu)[0].facts
    assert (facts.name, facts.work_group) == (name, work_group)


def test_work_group_overrides_the_local_size(device):
    with opencl_engine(device, work_group=(32, 2)) as engine:
        assert engine.plan(70, 70, 9).to_dict()["workers"][0]["work_group"] == [32, 2]
        checked_run(engine, 70, 300, 9)


def test_impossible_work_group_is_refused_with_those_that_work(device):
    with pytest.raises(ConfigError, match=r"work_group 77 cannot work.*these can: .*32x2"):
        opencl_engine(device, work_group=77)


@pytest.mark.parametrize(
    ("rounding", "extent", "launch"),
    [
        ("on", 64, ("pack_exact_fit", (64, 8), (32, 8))),
        ("on", 61, ("pack_guarded", (64, 8), (32, 8))),
        ("force", 64, ("pack_guarded", (64, 8), (32, 8))),
        ("off", 61, ("pack_unrounded", (32, 61), (32, 1))),
    ],
)
@pytest.mark.parametrize("layout", [DEPTH_CONTIGUOUS, EXTENT_CONTIGUOUS], ids=str)
def test_range_rounding_picks_the_packing_variant(layout, rounding, extent, launch):
    target = target_for("cpu:0", range_rounding=rounding)
    source, packed = integers(extent, 32), np.full((64, 32), np.nan)
    buffers = [
        cl.Buffer(target.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for x in (source, packed)
    ]
    raw, panel = RawPanel(buffers[0], extent, 32, True), Panel(buffers[1], 64, 32)
    packer, queue = Packer(target, layout), cl.CommandQueue(target.context)

    assert packer.launch_geometry(DeviceMatrix.of(raw), panel) == launch
    packer(queue, raw, panel, [])
    cl.enqueue_copy(queue, packed, panel.memory)
    expected = np.pad(source, ((0, 64 - extent), (0, 0)))
    assert (
        packed.ravel().tolist()
        == (expected if layout == DEPTH_CONTIGUOUS else expected.T).ravel().tolist()
    )


def test_unrounded_ranges_give_the_right_product(device):
    with opencl_engine(device, range_rounding="off") as engine:
        assert_right_in_every_orientation(engine, 37, 37, 37)


def test_an_unrounded_panel_may_have_more_rows_than_a_grid(device):
    with opencl_engine(device, range_rounding="off", tile=70_000) as engine:
        assert checked_run(engine, 65_537, 2, 2).workers[0].tiles == 1


def oclgrind_log(tmp_path, code):
    require(shutil.which("oclgrind"), "Oclgrind", "oclgrind")
    log = tmp_path / "oclgrind.log"
    run_python(code, launcher=["oclgrind", "--data-races", "--log", str(log)], timeout=250)
    return log.read_text()


def test_every_kernel_is_clean_under_oclgrind(tmp_path):
    code = """
        import numpy as np
        from support import require, integers
        from families.test_kernels import *
        from caldgemm.backends.opencl.link import OpenCLLink
        from caldgemm.on_device.trial import TrialProduct

        for variant, rounding, (m, n, k) in [
            (Cpu(2, 2), "on", (13, 17, 5)),
            (Cpu(2, 2), "off", (13, 17, 5)),
            (Portable(4, 4), "on", (32, 32, 32)),
            (Portable(4, 2, 2, 2, 1, 3), "force", (9, 11, 7)),
            (TensorCore("STAND_IN", 1, 2), "on", (33, 35, 9)),
        ]:
            target = target_for("oclgrind:all", range_rounding=rounding)
            a, b = integers(m, k), integers(k, n)
            product = TrialProduct(OpenCLLink(target, True), variant.build(target), a, b)
            np.testing.assert_array_equal(product.result(beta=1.0, c=a @ b), 2 * a @ b)

        for layout in (DEPTH_CONTIGUOUS, EXTENT_CONTIGUOUS):
            raw, packed = (cl.Buffer(target.context, 0, 8 * size) for size in (33 * 5, 36 * 8))
            queue = cl.CommandQueue(target.context)
            panels = RawPanel(raw, 33, 5, False), Panel(packed, 36, 8)
            Packer(target, layout)(queue, *panels, []).wait()
    """
    assert oclgrind_log(tmp_path, code) == ""


def test_grouped_kernels_are_clean_under_oclgrind(tmp_path):
    code = """
        from families.test_kernels import *
        from caldgemm import Config, Engine

        a, b = integers(15, 3).reshape(3, 5, 3), integers(9, 7).reshape(3, 3, 7)
        for variant, rounding in [
            (Cpu(2, 2), "off"),
            (Portable(4, 2, 2, 2, 1, 3), "on"),
            (TensorCore("STAND_IN", 1, 1), "on"),
        ]:
            settings = {"plugin": variant, "range_rounding": rounding, "use_blas": False}
            with Engine(Config(devices="oclgrind:all", **settings)) as engine:
                for left in a, a[0]:
                    np.testing.assert_array_equal(engine.matmul(left, b), left @ b)
                    assert engine.last_report.workers[0].tiles == 1
    """
    assert oclgrind_log(tmp_path, code) == ""


def test_oclgrind_would_notice(tmp_path):
    code = """
        from families.test_kernels import *
        target = target_for("oclgrind:all")
        raw, too_small = (cl.Buffer(target.context, 0, 8 * size) for size in (4, 3))
        panels = RawPanel(raw, 2, 2, True), Panel(too_small, 2, 2)
        Packer(target, DEPTH_CONTIGUOUS)(cl.CommandQueue(target.context), *panels, []).wait()
    """
    assert "Invalid write" in oclgrind_log(tmp_path, code)


def test_the_solvers_kernels_are_clean_under_oclgrind(tmp_path):
    code = """
        import scipy.linalg
        from support.solvers import *
        from caldgemm import Config, Engine
        from caldgemm.routines.arguments import Argument
        from caldgemm.routines.call import run
        from caldgemm.routines.factors import LU, Cholesky

        with Engine(Config(devices="oclgrind:all", use_blas=False, overlap=False)) as engine:
            tall = random(140, 35)
            lu = LU(Argument("a", tall, np.empty(tall.shape, order="F")), with_norms=True)
            run(engine, lambda call: call.solve(lu))
            np.testing.assert_allclose(lu.a.target, scipy.linalg.lu_factor(tall)[0], atol=1e-12)
            for kind, order, sides in (Cholesky, 67, 3), (LU, 19, 19):
                a, b = definite(order), Argument("b", None, np.empty((order, sides)))
                run(engine, lambda call: call.solve(kind(Argument("a", a), False), b, True))
                np.testing.assert_allclose(a @ b.target, np.eye(order, sides), atol=1e-12)
    """
    assert oclgrind_log(tmp_path, code) == ""
