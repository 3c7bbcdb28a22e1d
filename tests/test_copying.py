"""The host's large copies: the compiled ones give NumPy's bits, and NumPy steps in for them."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import integers, require, require_device, run_python

from caldgemm.execution import copying


@pytest.fixture(scope="module")
def compiled():
    if not copying.IS_SUPPORTED:
        pytest.skip("needs x86-64")
    require(shutil.which("cc"), "a C compiler")
    assert copying.streaming().merge is not None, copying.streaming().problem


@given(
    rows=st.integers(1, 5),
    columns=st.integers(1, 40) | st.integers(500, 1100),
    offsets=st.tuples(st.integers(0, 8), st.integers(0, 8)),
    gaps=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    beta=st.sampled_from([0.0, 1.0, -0.3]),
)
def test_every_alignment_gives_numpys_bits_and_nothing_else_changes(
    compiled, rows, columns, offsets, gaps, beta
):
    def window(memory, side):
        pitch = columns + gaps[side]
        return memory[offsets[side] :][: rows * pitch].reshape(rows, pitch)[:, :columns]

    target, source = np.random.default_rng(columns).standard_normal((2, rows * (columns + 9) + 20))
    target[::7], source[::11], source[::13] = np.nan, np.inf, -0.0
    expected = target.copy()
    old, new = window(expected, 0), window(source, 1)
    old[...] = beta * old + new if beta else new
    copying.merge(window(target, 0), new, beta)
    np.testing.assert_array_equal(target.view(np.uint64), expected.view(np.uint64))


@pytest.mark.parametrize(
    "layout",
    [np.asfortranarray, lambda x: x[::-1], lambda x: x.astype(">f8"), lambda x: x.astype(np.int8)],
)
def test_other_layouts_are_copied_by_numpy(compiled, layout):
    source, target = layout(integers(9, 33)), np.full((9, 33), np.nan)
    copying.merge(target, source)
    np.testing.assert_array_equal(target, source)


def test_the_compiled_copy_is_given_only_what_it_can_write(compiled):
    with pytest.raises(ValueError, match="cannot merge"):
        copying.merge(np.empty((2, 8)), np.ones((3, 8)))
    with pytest.raises(ValueError, match="read-only"):
        copying.merge(np.frombuffer(bytes(4096)).reshape(8, -1), np.ones((8, 64)))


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
