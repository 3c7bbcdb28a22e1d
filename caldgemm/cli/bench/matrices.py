"""Allocating and filling the benchmark's matrices."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from caldgemm.api import empty_for
from caldgemm.arrays import Matrix
from caldgemm.cli.bench.inputs import Inputs, Shape
from caldgemm.config import Config
from caldgemm.cpu.elementwise import copy_into
from caldgemm.diagnostics.verification import fill_random
from caldgemm.execution.problem import Operands
from caldgemm.system import topology


def allocate(inputs: Inputs, config: Config, result_file: Matrix | None) -> Operands:
    """Return the stored product, unfilled. What `inputs.storage` omits stays in its file."""
    w, k = inputs.workload, inputs.stored_k
    arrays = {name: _empty(shape, w.pinned, config) for name, shape in inputs.storage.items()}
    if "hpl" in arrays:
        whole = arrays["hpl"].T[: k + w.m]
        return Operands(w.alpha, whole[k:, :k], whole[:k, k:], w.beta, whole[k:, k:])

    def window(name: str, shape: Shape, transposed: bool, file: Matrix | None) -> Matrix:
        if name not in arrays:
            return np.asarray(file)
        return (arrays[name].T if transposed else arrays[name])[: shape[0], : shape[1]]

    a = window("a", (w.m, k), w.trans_a, inputs.a)
    b = window("b", (k, w.n), w.trans_b, inputs.b)
    return Operands(w.alpha, a, b, w.beta, window("c", (w.m, w.n), False, result_file))


def fill_operands(inputs: Inputs, product: Operands) -> None:
    for number, (matrix, file) in enumerate([(product.a, inputs.a), (product.b, inputs.b)]):
        if inputs.seed is not None:
            fill_random(matrix, (inputs.seed, number))
        elif file is None:
            copy_into(matrix, _zeros(matrix.shape))
        elif "a" in inputs.storage:
            copy_into(matrix, file)


def first_c(inputs: Inputs, zero: bool) -> Matrix:
    """Return C's first values, in a form that takes no memory."""
    m, n = inputs.workload.m, inputs.workload.n
    if inputs.c is not None:
        return inputs.c
    if zero or inputs.seed is None:
        return _zeros((m, n))
    return sliding_window_view(np.arange(m + n) % 16.0, n)[:m]  # (i + j) mod 16


def _zeros(shape: tuple[int, ...]) -> Matrix:
    return np.broadcast_to(0.0, shape)


def _empty(shape: Shape, pinned: bool, config: Config) -> Matrix:
    array = empty_for(config, shape) if pinned else np.empty(shape)
    if config.placement is not None and config.placement.interleave:
        topology.interleave(array)
    return array
