"""Any shape, layout and combination of settings gives the exact product."""

from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import integers, opencl_engine, require_device

import caldgemm
from caldgemm import Config, Engine
from caldgemm.engine import adaptive_planner
from caldgemm.planning.memory import MemoryBudget
from caldgemm.planning.walks import Shells

FRAME = -7.0


def laid_out(values, layout):
    """The values in this layout, and the array that holds them."""
    rows, columns = values.shape
    order = "F" if layout.startswith("F") else "C"
    if "window" in layout:
        whole = np.full((rows + 3, columns + 5), FRAME, order=order)
        view = whole[1 : rows + 1, 2 : columns + 2]
    elif "stepped" in layout:
        whole = np.full((2 * rows, 3 * columns), FRAME, order=order)
        view = whole[::-2, ::3]
    elif "reversed" in layout:
        whole = np.empty(values.shape, order=order)
        view = whole[:, ::-1]
    elif "swapped" in layout:
        view = whole = np.empty(values.shape, np.dtype(float).newbyteorder(), order=order)
    elif "unaligned" in layout:
        view = whole = np.zeros(values.nbytes + 1, np.uint8)[1:].view(float).reshape(values.shape)
    elif "pinned" in layout:
        view = whole = caldgemm.empty(values.shape, order)
    else:
        view = whole = np.empty(values.shape, order=order)
    view[...] = values
    return view, whole


KINDS = ("plain", "window", "stepped", "reversed", "swapped", "unaligned", "pinned")
layouts = st.sampled_from([f"{order} {kind}" for kind in KINDS for order in "CF"])
sizes = st.integers(0, 70) | st.integers(30, 150)
scalars = st.sampled_from([1.0, -1.0, 0.0, 2.0, -0.5])
cases = st.fixed_dictionaries(
    {
        "sizes": st.tuples(sizes, sizes, sizes),
        "scalars": st.tuples(st.sampled_from([1.0, -1.0, 3.0, 0.5, 0.0]), scalars),
        "transposes": st.tuples(st.booleans(), st.booleans()),
        "layouts": st.tuples(layouts, layouts, layouts),
    }
)


def optional(strategy):
    return st.none() | strategy


switch = optional(st.booleans())
device_settings = st.fixed_dictionaries(
    {
        "tile": optional(st.integers(13, 64)),
        "k_tile": optional(st.integers(11, 64)),
        "bbuffers": optional(st.integers(1, 6)),
        "gpu_c": switch,
        "simple_queuing": switch,
        "overlap": switch,
        "output": optional(st.sampled_from(["device", "host"])),
        "range_rounding": optional(st.sampled_from(["on", "force"])),
        "device_memory": optional(st.integers(450_000, 900_000)),
        "preallocate": st.sampled_from([None, None, None, 0]),
        "copy_threads": optional(st.integers(1, 3)),
    }
)
sharing_settings = st.fixed_dictionaries(
    {
        "use_blas": switch,
        "gpu_ratio": optional(st.floats(0, 1)),
        "dynamic": switch,
        "small_tiles": switch,
        "strips": switch,
        "balancing": optional(st.sampled_from(["count", "area"])),
        "tile": st.integers(13, 40),
    }
)


def assert_exact(engine, case):
    (m, n, k), (alpha, beta), (trans_a, trans_b) = (
        case[name] for name in ("sizes", "scalars", "transposes")
    )
    a, b, c = integers(m, k, 1), integers(k, n, 2), integers(m, n, 3)
    expected = alpha * a @ b + beta * c
    given_a, _ = laid_out(a.T if trans_a else a, case["layouts"][0])
    given_b, _ = laid_out(b.T if trans_b else b, case["layouts"][1])
    given_a.flags.writeable = given_b.flags.writeable = False
    given_c, around = laid_out(c if beta else np.full_like(c, np.nan), case["layouts"][2])

    result = engine.dgemm(alpha, given_a, given_b, beta, given_c, trans_a, trans_b, True)

    assert result is given_c
    np.testing.assert_array_equal(given_c, expected)
    assert engine.last_report.flops == (2 * m * n * k if alpha else 0)
    given_c[...] = FRAME
    assert (around == FRAME).all()


@settings(max_examples=150)
@given(cases, optional(st.integers(7, 64)))
def test_on_blas_alone(case, tile):
    with Engine(Config(devices="none", tile=tile)) as engine:
        assert_exact(engine, case)


@settings(max_examples=250)
@given(case=cases, chosen=device_settings)
def test_on_one_device(device, case, chosen):
    with opencl_engine(device, **chosen) as engine:
        assert_exact(engine, case)
        assert engine.last_report.peak_device_bytes <= (chosen["device_memory"] or 2**40)


@settings(max_examples=150)
@given(cases, device_settings, sharing_settings, st.sampled_from(["cpu:0", "cpu:0,1", "cpu"]))
def test_shared_between_devices_and_blas(case, chosen, shared, devices):
    with Engine(Config(devices=require_device(devices), **chosen | shared)) as engine:
        assert_exact(engine, case)


@settings(max_examples=40)
@given(case=cases, lead=st.integers(2, 3), aspect=st.integers(1, 3), bare=st.booleans())
def test_tiles_that_go_through_k_together(device, case, lead, aspect, bare):
    """The walk that a GPU gets for large products, which the model never picks for small ones."""

    def only_shells(room, region):
        walk = Shells(lead, aspect)
        return [(walk, walk.least_slots(region) if bare else room.fit(walk, region))]

    adaptive_planner._cached_plan.cache_clear()
    with (
        mock.patch.object(MemoryBudget, "options", only_shells),
        opencl_engine(device, tile=14, k_tile=19) as engine,
    ):
        assert_exact(engine, case)


@settings(max_examples=15)
@given(case=st.lists(cases, min_size=6, max_size=6), chosen=device_settings)
def test_one_engine_for_changing_products(device, case, chosen):
    with opencl_engine(device, **chosen) as engine:
        for one in case:
            assert_exact(engine, one)
