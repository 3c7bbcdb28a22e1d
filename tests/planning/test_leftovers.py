"""Joined tiles cover what the tiles did, in blocks that are products themselves."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caldgemm.planning.leftovers import joined
from caldgemm.planning.tiling import Tiling

TILINGS = [
    Tiling(14, 11, 1, 3, 2, 1),
    Tiling(5, 5, 1, 3, 2, 1, count=4),
    Tiling(5, 4, 1, 5, 4, 1, count=11, group=2),
    *(Tiling(14, 14, 1, 3, 3, 1, triangle=uplo) for uplo in ("lower", "upper")),
    Tiling(7, 14, 1, 2, 4, 1, count=2, triangle="lower"),
]


def coverage(tiling, tiles):
    counts = np.zeros((tiling.count, tiling.m, tiling.n), int)
    for tile in tiles:
        counts[tile.matrix : tile.matrix + tile.matrices, tile.block[0], tile.block[1]] += 1
    rows, columns = np.ogrid[: tiling.m, : tiling.n]
    offset = rows - columns * tiling.m // tiling.n
    return counts * {None: 1, "lower": offset >= 0, "upper": offset <= 0}[tiling.triangle]


@given(st.sampled_from(TILINGS), st.data())
def test_blocks_cover_each_element_that_is_left_once(tiling, data):
    done = data.draw(st.sets(st.sampled_from(tiling.tiles())))
    left = [tile for tile in tiling.tiles() if tile not in done]
    blocks = joined(tiling, left)
    np.testing.assert_array_equal(coverage(tiling, blocks), coverage(tiling, left))
    for block in blocks if tiling.triangle else []:
        rows, (start, stop) = block.block[0], (block.left, block.left + block.columns)
        columns = slice(start * tiling.m // tiling.n, stop * tiling.m // tiling.n)
        assert rows == columns or rows.stop <= columns.start or columns.stop <= rows.start


@pytest.mark.parametrize("tiling", TILINGS)
def test_the_rest_of_a_run_in_order_is_a_few_blocks(tiling):
    tiles = tiling.tiles()
    assert len(joined(tiling, tiles)) == 1
    assert max(len(joined(tiling, tiles[done:])) for done in range(len(tiles))) <= 4
