"""Random data for the examples, made on every core so that it takes little of their time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

PARTS = 64


def uniform(rows, columns, seed=0):
    """Return a matrix of numbers from -0.5 to 0.5, the same for the same arguments."""
    matrix = np.empty((rows, columns))

    def fill(part, generator):
        generator.random(out=part)
        part -= 0.5

    with ThreadPoolExecutor() as pool:
        generators = np.random.default_rng(seed).spawn(PARTS)
        list(pool.map(fill, np.array_split(matrix, PARTS), generators))
    return matrix
