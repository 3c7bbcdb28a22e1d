"""A check that a built variant computes and certifies rightly on its device."""

import numpy as np

from caldgemm.backends.discovery import context_of
from caldgemm.families.ozaki.kernel import OzakiKernel
from caldgemm.interfaces.kernel import Target
from caldgemm.on_device.trial import TrialProduct

_DEPTH = 640  # enough to go round every variant's stages


def self_check(kernel: OzakiKernel, target: Target) -> str | None:
    """Return what went wrong, if anything did."""
    link, rng = context_of(target).device.link(target, serial=True), np.random.default_rng(0)
    rows, columns = kernel.facts.row_multiple, kernel.facts.column_multiple
    # FP64 holds these sums exactly. Only the product bound can pass rows of A that are so sparse.
    a = rng.integers(-(2**21), 2**21, (rows, _DEPTH)) * (np.arange(_DEPTH) % 9 == 0) * 1.0
    b = rng.integers(-(2**21), 2**21, (_DEPTH, columns)) * 1.0
    a[:, 1], b[1] = 2.0**-80, 0  # makes A inexact, but leaves the product as it is
    exact = a @ b
    for one in (kernel, kernel.always_with_strassen()):
        step = TrialProduct(link, one, a, b)
        if not step.certificate.moduli:
            return f"it rejects an accurate product, since {step.certificate.reason}"
        if not np.array_equal(step.result(), exact):
            return "its product of integers is wrong"
    b[::9, -1], b[1, -1] = 0, 1  # now one column of the product is only what rounding would lose
    if TrialProduct(link, kernel, a, b).certificate.moduli:
        return "it certifies an inaccurate product"
    return None
