"""This module times variants against each other, on a device where none is known to be faster."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES, round_up
from caldgemm.errors import BuildError
from caldgemm.families.base import Variant
from caldgemm.interfaces.kernel import Panel, Product, Target
from caldgemm.system.cache import Record, UnreadableRecordError

# This gives a few work-groups to each compute unit of a large GPU, and takes milliseconds there.
_EDGE, _DEPTH = 4096, 256
_REPEATS = 3


def fastest(variants: Sequence[Variant], target: Target) -> Variant:
    """Return the fastest variant. The answer is stored, so that every run rounds alike."""
    names = [repr(variant) for variant in variants]
    record = Record("kernels", 1, (target.device.name, target.device.driver_version, *names))
    try:
        if known := record.read(lambda stored: variants[names.index(stored["fastest"])]):
            return known
        may_store = True
    except UnreadableRecordError:
        may_store = False
    times = {}
    for variant in variants:
        with suppress(BuildError):
            times[variant] = seconds_of(variant, replace(target, work_group=None))
    winner = min(times, key=times.__getitem__, default=variants[0])
    if may_store and len(times) == len(variants):
        record.write_if_possible({"fastest": repr(winner)})
    return winner


def seconds_of(variant: Variant, target: Target) -> float:
    """Time one product of panels of ones, which look alike in every layout."""
    kernel, facts = variant.build(target), variant.facts
    queue = cl.CommandQueue(target.context, target.device)

    def ones(count: int) -> cl.Buffer:
        buffer = cl.Buffer(target.context, cl.mem_flags.READ_WRITE, count * DOUBLE_BYTES)
        cl.enqueue_fill_buffer(queue, buffer, np.ones(1), 0, buffer.size).wait()
        return buffer

    rows, columns = round_up(_EDGE, facts.row_multiple), round_up(_EDGE, facts.column_multiple)
    a, b = (Panel(ones(extent * _DEPTH), extent, _DEPTH) for extent in (rows, columns))
    product, times = Product(a, b, ones(rows * columns), 1.0, 0.0), []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        kernel.multiply(queue, product, []).wait()
        times.append(time.perf_counter() - start)
    return min(times)
