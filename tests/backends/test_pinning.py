"""Pins are shared, never doubled, and last as long as they are needed."""

from dataclasses import replace

import numpy as np
import pytest
from support import integers, opencl_engine, require_device

import caldgemm
from caldgemm.backends import selection
from caldgemm.backends.opencl import pinning


@pytest.fixture
def cpu():
    """A CPU device, whose buffers can stand in for a GPU's pins; and its context."""
    device = selection.select(require_device("cpu:0"))[0]
    return device, device.target().context


def test_nested_pins_are_one_pin_that_the_last_holder_releases(cpu):
    array = np.ones((500, 500))
    outer = pinning.pin_arrays([array], *cpu)
    inner = pinning.pin_arrays([array[100:200]], *cpu)
    assert inner == outer
    outer.clear()
    assert pinning.pin_covering(array, cpu[0]) is inner[0]
    inner.clear()
    assert pinning.pin_covering(array, cpu[0]) is None


def test_blocks_of_one_array_get_one_pin(cpu):
    x = np.ones((500, 500))
    pins = pinning.pin_arrays([x[100:, :100], x[:100, 100:], x[100:, 100:]], *cpu)
    assert pins == [pinning.pin_covering(x[1:], cpu[0])]


def test_a_range_that_leaves_its_pin_counts_as_plain(cpu):
    array = np.ones((500, 500))
    first = pinning.pin_arrays([array[:300]], *cpu)
    assert pinning.pin_arrays([array[200:]], *cpu) == first
    assert pinning.pin_covering(array[200:], cpu[0]) is None


@pytest.mark.parametrize("platform", ["nvidia", "amd"])
def test_pinned_memory_lives_as_long_as_any_view(cpu, platform):
    device = replace(cpu[0], type="gpu", platform=platform)
    view = pinning.pinned_doubles(3000, device, cpu[1], False).reshape(30, 100)[5:, ::2]
    view[...] = 7
    assert pinning.pin_covering(view, device) is not None
    assert view.sum() == 7 * 25 * 50
    count = len(pinning._pins)
    del view
    assert len(pinning._pins) == count - 1


def test_pinned_arrays_skip_staging_on_nvidia():
    a, b, c = integers(900, 800), integers(800, 700), np.empty((900, 700))
    a.flags.writeable = False
    with opencl_engine("nvidia:gpu:0") as engine:

        def bytes_staged():
            c[...] = np.nan
            np.testing.assert_array_equal(engine.matmul(a, b, c), a @ b)
            return engine.last_report.workers[0].bytes_staged

        with caldgemm.pinned(a, b, c):
            with caldgemm.pinned(a[5:], c):
                assert bytes_staged() == 0
            assert bytes_staged() == 0
        assert bytes_staged() == a.nbytes + b.nbytes + c.nbytes


def test_bad_arguments():
    with pytest.raises(TypeError, match="not list"), caldgemm.pinned([1.0]):
        pass
    with pytest.raises(ValueError, match="negative"):
        caldgemm.empty((2, -1))
    with pytest.raises(ValueError, match="order"):
        caldgemm.empty(3, order="K")
    assert [caldgemm.empty(shape).shape for shape in (3, (), (0, 2))] == [(3,), (), (0, 2)]
