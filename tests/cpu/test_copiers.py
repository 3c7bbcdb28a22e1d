"""The host's large copies: the compiled ones give NumPy's bits, and NumPy steps in for them."""

import ctypes
import json
import mmap
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import integers, require, require_device, run_python

from caldgemm.arrays import Triangle
from caldgemm.cpu import copiers as module
from caldgemm.cpu.copiers import Copiers
from caldgemm.cpu.views import Destination, Interleaved
from caldgemm.errors import ThreadStartError
from caldgemm.system.threads import ThreadPool


@pytest.fixture(scope="module")
def compiled():
    if not module.IS_SUPPORTED:
        pytest.skip("needs x86-64")
    require(shutil.which("cc"), "a C compiler")
    assert module.compiled().library is not None, module.compiled().problem


@pytest.fixture(params=["C", "NumPy"])
def copiers(request, monkeypatch):
    if request.param == "C":
        request.getfixturevalue("compiled")
    else:
        monkeypatch.setattr(module, "compiled", module.Compiled)
    with closing(Copiers(3)) as copiers:
        yield copiers


@given(
    rows=st.integers(1, 5),
    columns=st.integers(1, 40) | st.integers(500, 1100),
    offsets=st.tuples(st.integers(0, 8), st.integers(0, 8)),
    gaps=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    beta=st.sampled_from([0.0, 1.0, -0.3]),
)
def test_every_alignment_gives_numpys_bits_and_nothing_else_changes(
    copiers, rows, columns, offsets, gaps, beta
):
    def window(memory, side):
        pitch = columns + gaps[side]
        return memory[offsets[side] :][: rows * pitch].reshape(rows, pitch)[:, :columns]

    target, source = np.random.default_rng(columns).standard_normal((2, rows * (columns + 9) + 20))
    target[::7], source[::11], source[::13] = np.nan, np.inf, -0.0
    expected = target.copy()
    old, new = window(expected, 0), window(source, 1)
    old[...] = beta * old + new if beta else new
    copiers.merge(window(target, 0), new, beta)
    np.testing.assert_array_equal(target.view(np.uint64), expected.view(np.uint64))


@pytest.mark.parametrize(
    "layout",
    [np.asfortranarray, lambda x: x[::-1], lambda x: x.astype(">f8"), lambda x: x.astype(np.int8)],
)
def test_other_layouts_are_copied_too(copiers, layout):
    source, target = layout(integers(9, 33)), np.full((9, 33), np.nan)
    copiers.merge(target, source, 0.0)
    np.testing.assert_array_equal(target, source)


def test_many_threads_may_merge_large_windows_at_once(copiers):
    source = integers(701, 1030)[:, 3:]

    def add_up(number):
        whole = np.zeros((701, 1040))
        for _ in range(10):
            effort = copiers.merge(whole[:, number : number + 1027], source, 1.0, number % 2 == 0)
            assert 0 < effort.thread_seconds <= 3.001 * effort.seconds
        return whole

    with ThreadPoolExecutor(6) as callers:
        for number, whole in enumerate(callers.map(add_up, range(6))):
            np.testing.assert_array_equal(
                whole, np.pad(10 * source, [(0, 0), (number, 13 - number)])
            )


def test_closing_ends_the_threads(copiers):
    before = set(threading.enumerate())
    copiers.merge(np.empty((900, 900)), integers(900, 900), 0.0)
    started = set(threading.enumerate()) - before
    assert len(started) == 3
    copiers.close()
    assert not any(thread.is_alive() for thread in started)


def test_a_new_array_is_paged_in_and_keeps_its_values(compiled):
    try:
        mmap.mmap(-1, mmap.PAGESIZE).madvise(23)
    except OSError:
        pytest.skip("needs MADV_POPULATE_WRITE")
    pages = 3000
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE))
    memory[5] = 7.0

    def resident_pages():
        flags = (ctypes.c_ubyte * pages)()
        span = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.nbytes)
        assert ctypes.CDLL(None).mincore(*span, flags) == 0
        return sum(flag & 1 for flag in flags)

    assert resident_pages() < pages
    with closing(Copiers(2)) as copiers, copiers.paging_in(memory[3:]):
        deadline = time.monotonic() + 60
        while resident_pages() < pages:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert (memory[5], memory.sum()) == (7.0, 7.0)


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_merges_into_an_array_that_is_being_paged_in_are_kept(compiled, threads):
    source = integers(2000, 2000)
    target = np.frombuffer(mmap.mmap(-1, source.nbytes)).reshape(source.shape)
    with closing(Copiers(threads)) as copiers, copiers.paging_in(target):
        for columns in (slice(1000), slice(1000, None)):
            copiers.merge(target[:, columns], source[:, columns], 0.0)
    np.testing.assert_array_equal(target, source)


def test_the_caller_copies_where_no_thread_can_start(copiers, monkeypatch):
    def refuse(pool):
        raise ThreadStartError("can't start new thread")

    monkeypatch.setattr(ThreadPool, "start_threads", refuse)
    target = np.ones((900, 900))
    copiers.merge(target, integers(900, 900), 2.0)
    np.testing.assert_array_equal(target, 2 + integers(900, 900))


def test_only_what_can_be_written_is_merged(copiers):
    with pytest.raises(ValueError, match="cannot merge"):
        copiers.merge(np.empty((2, 8)), np.ones((3, 8)), 0.0)
    with pytest.raises(ValueError, match="read-only"):
        copiers.merge(np.frombuffer(bytes(4096)).reshape(8, -1), np.ones((8, 64)), 0.0)


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-cc", "not installed"), ("false", "compile")]
)
def test_without_a_compiler_the_product_is_right_and_the_report_says_why_it_is_slower(
    compiled, tmp_path, compiler, cause
):
    require_device("cpu:0")
    code = """
        import json, support
        with support.opencl_engine(gpu_c=False) as engine:
            print(json.dumps(support.checked_run(engine, 70, 50, 30).notes))
    """
    child = run_python(code, env={"CC": compiler, "CALDGEMM_CACHE_DIR": str(tmp_path)})
    (note,) = json.loads(child.stdout)
    assert "copied more slowly" in note
    assert cause in note


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 300)) | st.just((301, 290)),
    offset=st.integers(0, 8),
    triangle=st.none()
    | st.builds(Triangle, st.sampled_from(["lower", "upper"]), st.integers(-80, 300)),
    beta=st.sampled_from([0.0, -0.3]),
)
@settings(max_examples=40)
def test_a_triangle_and_its_mirror_image_are_all_that_changes(
    copiers, shape, offset, triangle, beta
):
    rows, columns = shape
    random = np.random.default_rng(columns)
    memory, source = random.standard_normal((2, 320, 320)), random.standard_normal(shape)
    expected, mask = memory.copy(), not triangle or triangle.holds(*np.indices(shape))

    def windows(memory):
        return memory[0, :rows, offset:][:, :columns], memory[1, :, offset:].T[:rows, :columns]

    c, mirror = windows(expected)
    np.copyto(c, beta * c + source, where=mask)
    np.copyto(mirror, source, where=mask & (beta == 0))
    c, mirror = windows(memory)
    copiers.merge(Destination(c, triangle, None if beta else mirror), source, beta)
    np.testing.assert_array_equal(memory, expected)


@pytest.mark.parametrize("blocks", [(1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize("shape", [(1, 1), (3, 2100), (333, 131)])
@pytest.mark.parametrize("order", "CF")
def test_parts_are_interleaved_with_their_signs(copiers, blocks, shape, order):
    high, wide = blocks
    parts = [[integers(*shape, 2 * i + j).copy(order) for j in range(wide)] for i in range(high)]
    signs = np.array([[1.0, -1.0], [-1.0, 1.0]])[:high, :wide]
    expected = np.einsum("stij,st->isjt", np.array(parts), signs).reshape(high * shape[0], -1)
    memory = np.full(np.add(expected.shape, 4), np.nan)
    copiers.merge(memory[1:-3, 1:-3], Interleaved(parts, signs), 0.0)
    np.testing.assert_array_equal(memory[1:-3, 1:-3], expected)
    assert np.isfinite(memory).sum() == expected.size
