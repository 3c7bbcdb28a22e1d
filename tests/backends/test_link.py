"""Every back end that is present passes these tests of the device protocol."""

import time

import numpy as np
import pytest
from support import integers, require_device

from caldgemm import DeviceError
from caldgemm.backends import selection
from caldgemm.backends.discovery import context_of
from caldgemm.errors import BuildError
from caldgemm.families.defaults import Builtin
from caldgemm.interfaces.device import MAX_LANES
from caldgemm.interfaces.kernel import Product
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.on_device.trial import TrialProduct

SOURCE = """
    __kernel void number(__global double* x, double scale, int base) {
      const size_t row = get_global_id(2) * get_global_size(1) + get_global_id(1);
      x[row * get_global_size(0) + get_global_id(0)] += scale * (base + (int)row * STEP);
    }
"""


@pytest.fixture(params=["opencl cpu:0", "opencl gpu:0", "cuda gpu:0"])
def processor(request):
    backend, device_filter = request.param.split()
    (found,) = selection.select(require_device(device_filter, backend), backend=backend)
    assert found.backend == backend
    return found


@pytest.fixture(params=[False, True], ids=["overlapping", "serial"])
def link(request, processor):
    return processor.link(processor.target(), serial=request.param)


def new_matrix(link, rows, columns, host_visible=False):
    return DeviceMatrix.in_rows(link.allocate(8 * rows * columns, host_visible), (rows, columns))


def contents(link, matrix):
    array = np.empty(matrix.shape)
    link.wait([link.download(array, matrix)])
    return array


def test_a_device_matrix_is_cut_and_turned_like_an_array():
    array = np.arange(77).reshape(7, 11)
    for view in (
        lambda x: x[2:5],
        lambda x: x[1:, 3:99].T[2:4, :-1],
        lambda x: x.T[:, 6:],
        lambda x: x[:, 4:5].T,
    ):
        expected, found = view(array), view(DeviceMatrix.in_rows(None, array.shape))
        assert (found.shape, found.offset) == (expected.shape, expected[0, 0])
        assert found.strides == tuple(stride // array.itemsize for stride in expected.strides)
        assert found.stored.strides == (found.pitch, 1) == (11, 1)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 9), (9, 1), (5, 7), (70_001, 3)])
def test_windows_cross_the_link_and_nothing_around_them_changes(
    processor, link, pinned, rows, columns
):
    size = 2 * (rows + 2) * (columns + 4)
    memory = processor.pinned_doubles(size) if pinned else np.empty(size)
    source, target = memory.reshape(2, rows + 2, columns + 4)
    source[...], target[...] = integers(*source.shape), 0.5
    window, pitch = np.s_[1:-1, 3:-1], columns + 2
    expected = np.full((rows + 1, pitch), 0.25)
    whole = new_matrix(link, *expected.shape)
    link.commit([whole.buffer])
    link.wait([link.upload(expected, whole)])

    link.wait([uploaded := link.upload(source[window], whole[1:, 1:-1])])
    link.wait([link.download(target[window], whole[1:, 1:-1])])
    assert link.is_complete(uploaded)
    expected[1:, 1:-1] = source[window]
    np.testing.assert_array_equal(contents(link, whole), expected)
    np.testing.assert_array_equal(
        target, np.pad(source[window], [(1, 1), (3, 1)], constant_values=0.5)
    )


def test_a_window_of_one_buffer_becomes_dense_rows_of_another(link):
    whole = integers(9, 11)
    source, target = new_matrix(link, 9, 11), new_matrix(link, 6, 5)
    uploads = [link.upload(whole, source), link.upload(np.zeros((6, 5)), target)]
    link.wait([link.copy(source[2:6, 3:8], target[2:], uploads)])
    expected = np.pad(whole[2:6, 3:8], ((2, 0), (0, 0)))
    np.testing.assert_array_equal(contents(link, target), expected)


def test_bad_copies_are_refused_before_anything_is_written(link):
    too_large, target = DeviceMatrix.in_rows(link.allocate(8 * 12), (4, 4)), np.ones((4, 4))
    with pytest.raises(ValueError, match="need staging"):
        link.upload(target[:2, ::2], too_large[:2, :2])
    with pytest.raises(DeviceError):
        link.download(target, too_large)
    assert (target == 1).all()


def test_an_impossible_allocation_leaves_the_device_working(processor, link):
    with pytest.raises(DeviceError):
        link.commit([link.allocate(4 * processor.memory_bytes)])
    cell = new_matrix(link, 1, 1)
    link.wait([link.upload(np.full((1, 1), 7.0), cell)])
    assert contents(link, cell) == 7 and not processor.is_lost


@pytest.mark.parametrize("host_visible", [False, True])
def test_events_order_a_chain_of_products_across_lanes(processor, link, host_visible):
    kernel, a, b = Builtin().build(processor.target()), integers(100, 300), integers(300, 90)
    step = TrialProduct(link, kernel, a, b).step
    panels = step.a.panel, step.b.panel
    c, last = new_matrix(link, panels[0].extent, panels[1].extent, host_visible), []
    for lane in range(2 * MAX_LANES):
        product = Product(*panels, c.buffer, 1.0, 2.0 if lane else 0.0)
        last = [link.multiply(kernel, lane, product, last)]
    link.drain()
    assert link.is_complete(last[0])
    if host_visible:
        with link.mapped(c) as mapped:
            result = mapped.copy()
    else:
        result = contents(link, c)
    np.testing.assert_array_equal(result[:100, :90], (2 ** (2 * MAX_LANES) - 1) * a @ b)


def test_times_are_in_order_on_the_hosts_clock(processor):
    link, array = processor.link(processor.target(), timed=True), np.ones((500, 500))
    matrix, before = new_matrix(link, 500, 500), time.perf_counter()
    link.wait([uploaded := link.upload(array, matrix)])
    link.wait(events := [uploaded, link.download(array, matrix)])
    (first, second), (third, fourth) = link.times(events)
    assert before - 0.1 < first < second <= third + 1e-5 < fourth < time.perf_counter() + 0.1


def test_a_function_gets_its_range_its_scalars_and_its_region(processor):
    context = context_of(processor.target())
    program = context.build(SOURCE, {"STEP": 10})
    assert context.build(SOURCE, {"STEP": 10}) is program
    number = context.function(program, "number", (None, np.float64, np.int32))
    queue, buffer, result = context.queue(), context.allocate(8 * 1024), np.empty(1024)
    cleared = context.zero(context.queue(), buffer, 8 * 1024)
    region = context.region(buffer, 8 * 512, 8 * 48)
    cleared.wait()
    event = number(queue, (8, 2, 3), (4, 2, 1), region, 0.5, -4, wait_for=[cleared])
    context.read(queue, result, buffer)
    assert context.is_complete(event) and context.max_work_items(number) >= 8
    expected = np.repeat(0.5 * (10 * np.arange(6) - 4), 8)
    np.testing.assert_array_equal(result, np.pad(expected, (512, 1024 - 512 - 48)))


def test_a_source_that_does_not_build_gives_the_compilers_log(processor):
    with pytest.raises(BuildError, match=r"(?s)does not build.*STEP"):
        context_of(processor.target()).build(SOURCE, {})
