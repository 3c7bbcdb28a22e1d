"""Pins are shared, never doubled, and last as long as they are needed."""

from dataclasses import replace

import numpy as np
import pytest
from support import integers, opencl_engine, require_device

import caldgemm
from caldgemm.backends import pinning, selection


@pytest.fixture
def cpu():
    """A CPU device, whose buffers can stand in for a GPU's pins."""
    return selection.select(require_device("cpu:0"))[0]


def pin(*arrays):
    return pinning.pin_arrays(arrays, "a driver", lambda memory: object())


def covering(array):
    return pinning.pin_covering(array, "a driver")


def test_nested_pins_are_one_pin_that_the_last_holder_releases():
    array = np.ones((500, 500))
    outer = pin(array)
    inner = pin(array[100:200])
    assert inner == outer
    outer.clear()
    assert covering(array) is inner[0]
    inner.clear()
    assert covering(array) is None


@pytest.mark.parametrize("width", [500, 512], ids=["within a page", "between pages"])
def test_blocks_of_one_array_get_one_pin_wherever_they_meet(width):
    x = pinning.aligned_doubles(500 * width, interleave=False).reshape(500, width)
    pins = pin(x[100:, :100], x[:100, 100:], x[100:, 100:])
    assert pins == [covering(x[1:])]


def test_a_range_that_leaves_its_pin_counts_as_plain():
    array = np.ones((500, 500))
    first = pin(array[:300])
    assert pin(array[200:]) == first
    assert covering(array[200:]) is None


def test_a_second_driver_locks_a_pin_once_when_it_first_needs_it():
    array, asked = np.ones((500, 500)), []

    def lock(memory):
        asked.append(memory.nbytes)
        return object()

    def refuse(memory):
        asked.append("refused")
        raise caldgemm.DeviceError("no")

    pins = pin(array)
    assert pinning.pin_covering(array, "another") is None
    for _ in range(2):
        assert [pinning.pin_covering(array[7:], "another", lock)] == pins
        assert pinning.pin_covering(array, "a third", refuse) is None
    assert asked == [array.nbytes, "refused"]


@pytest.mark.parametrize("platform", ["nvidia", "amd"])
def test_pinned_memory_lives_as_long_as_any_view(cpu, platform):
    device = replace(cpu, type="gpu", platform=platform)
    view = device.pinned_doubles(3000, cpu.target()).reshape(30, 100)[5:, ::2]
    view[...] = 7
    assert device.pin_covering(view) is not None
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
