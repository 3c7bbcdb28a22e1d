"""Sizes, strides and offsets go past 32 bits."""

import mmap

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import integers

from caldgemm import Config, Engine
from caldgemm.cpu.blas import gemm
from caldgemm.planning.blas_pieces import piece_for
from caldgemm.planning.facts import Shape


def sparse_doubles(count):
    """Address space without the memory: only the pages that are touched exist."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    return np.frombuffer(mmap.mmap(-1, 8 * count, flags), float)


@pytest.mark.parametrize("pitch", [2**28 - 8, 2**31 + 8])
@pytest.mark.parametrize("order", "CF")
def test_strides_and_offsets_past_32_bits(settings, pitch, order):
    size = 2**32 // pitch + 2
    strides = (8 * pitch, 8) if order == "C" else (8, 8 * pitch)
    memory = sparse_doubles(size * pitch)
    a, b, c = (as_strided(memory[100 * i :], (size, size), strides) for i in range(3))
    a[...], b[...], c[...] = values = [integers(size, size, seed) for seed in range(3)]
    with Engine(Config(tile=size - 1, **settings)) as engine:
        engine.dgemm(2.0, a, b, 3.0, c, overwrite_c=True)
    np.testing.assert_array_equal(c, 2 * values[0] @ values[1] + 3 * values[2])


@pytest.mark.parametrize("sizes", [(2**31 + 5, 1, 1), (1, 2**33, 1), (1, 1, 2**31 + 5)])
def test_a_dimension_past_32_bits_reaches_blas_in_pieces(sizes):
    assert max(piece_for(Shape(*sizes), threads=4096)) < 2**31


def test_blas_is_never_handed_a_pitch_that_would_wrap():
    wide = as_strided(sparse_doubles(2**31 + 10), (2, 2), (8 * (2**31 + 8), 8))
    with pytest.raises(ValueError, match="cannot take the size or pitch 2147483656"):
        gemm(2.0, wide, np.ones((2, 2)), 0.0, np.ones((2, 2)))
