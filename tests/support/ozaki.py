"""Built emulating kernels, and checks of a step against an exact reference."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest

from benchmarks.accuracy_cases import Reference
from caldgemm.backends import selection
from caldgemm.backends.discovery import context_of
from caldgemm.families.defaults import Builtin
from caldgemm.families.ozaki import OzakiKernel, candidates
from caldgemm.on_device.trial import TrialProduct
from caldgemm.plugins import Kernel, Target
from support import require_device


@dataclass
class Emulator:
    kernel: OzakiKernel
    target: Target

    @functools.cached_property
    def link(self):
        return context_of(self.target).device.link(self.target, serial=True)

    def step(self, a, b):
        return TrialProduct(self.link, self.kernel, a, b)

    def moduli(self, a, b):
        return self.step(a, b).certificate.moduli


@functools.cache
def native_on(device_filter) -> tuple[Target, Kernel]:
    device = selection.select(require_device(device_filter))[0]
    target = device.target()
    return target, Builtin().build(target)


def candidates_on(target):
    return candidates(context_of(target).device)


@functools.cache
def emulator_for(device_filter, name):
    target, native = native_on(device_filter)
    for variant in candidates_on(target):
        if variant.name == name:
            return Emulator(variant.build(target, native), target)
    return pytest.skip(f"{device_filter} has no {name} variant")


def normal(rows, columns, seed=0):
    return np.random.default_rng([seed, rows, columns]).standard_normal((rows, columns))


def proved_bound(a, b, moduli):
    """What the certificate promises for each element, in eps |A||B|: 2 tau, and one rounding."""
    terms = np.minimum.outer(np.count_nonzero(a, axis=1), np.count_nonzero(b, axis=0))
    additions = np.maximum(terms - 1, 0)
    two_tau = np.minimum(2 * np.sqrt(additions), additions / 2)
    return (two_tau / (1 if moduli == 16 else 4) + 0.5) * (1 + 1e-12)


def load(step, a, b, stride=1):
    """The worst error of every `stride`-th row and column, over its bound, which it must meet."""
    a, b, result = a[::stride], b[:, ::stride], step.result()[::stride, ::stride]
    moduli = step.certificate.moduli
    bound = proved_bound(a, b, moduli) if moduli else a.shape[1] / 2
    worst = (Reference(a, b).errors(result) / bound).max()
    assert worst <= 1
    return worst
