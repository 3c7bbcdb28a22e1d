"""Variants timed against each other, on a device where none is known to be faster."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from caldgemm.backends.discovery import context_of
from caldgemm.errors import BuildError
from caldgemm.families.base import Variant
from caldgemm.interfaces.kernel import Target
from caldgemm.on_device.trial import TrialProduct
from caldgemm.system.cache import Record

# A few work-groups for each compute unit of a large GPU, where it takes milliseconds.
_EDGE, _DEPTH = 4096, 256
_REPEATS = 3


def fastest(variants: Sequence[Variant], target: Target) -> Variant:
    """Return the fastest variant. The answer is stored, so that every run rounds alike."""
    names = [repr(variant) for variant in variants]
    device = context_of(target).device
    record = Record("kernels", 1, (device.name, device.driver, *names))

    def race() -> tuple[Variant, dict[str, str] | None]:
        times = {}
        for variant in variants:
            with suppress(BuildError):
                times[variant] = seconds_of(variant, replace(target, work_group=None))
        winner = min(times, key=times.__getitem__, default=variants[0])
        return winner, {"fastest": repr(winner)} if len(times) == len(variants) else None

    return record.read_or_measure(lambda stored: variants[names.index(stored["fastest"])], race)


def seconds_of(variant: Variant, target: Target) -> float:
    """Time one product, packing included."""
    link, ones = context_of(target).device.link(target), np.ones((_EDGE, _DEPTH))
    product = TrialProduct(link, variant.build(target), ones, ones.T)
    return min(product.run() for _ in range(_REPEATS))
