"""The errors of emulated products, beside those of the native kernel and CPU BLAS.

A product's cell is the root mean square error in eps·|A|·|B|, and in brackets the largest.
"""

import multiprocessing
from collections.abc import Iterator
from itertools import chain

import numpy as np

from benchmarks.accuracy_cases import Reference, cases
from benchmarks.accuracy_lu import lu_residual
from benchmarks.harness import rows
from benchmarks.harness.bench import Bench
from benchmarks.harness.rows import Cell, Row, row
from benchmarks.harness.timing import BenchmarkError
from caldgemm import Config, Engine
from caldgemm.arrays import Matrix
from caldgemm.families.defaults import Builtin
from caldgemm.families.ozaki import candidates
from caldgemm.on_device.trial import TrialProduct, open_alone
from caldgemm.system import topology

DEPTH, EXTENT, LU_ORDER = 4096, 32, 8192
TOLERANCE = 1.5  # times the native kernel's error, or for a product times eps if that is more

_CONTENDERS = "Emulated", "Native kernel", "CPU BLAS"
_LEAST_LU_ORDER = 64


def measure(bench: Bench) -> Iterator[Row]:
    """Emulation's errors on many kinds of data, and in an LU."""
    worse = []
    for measured, is_worse in chain(_products(bench), _lu(bench)):
        yield measured
        worse += [measured.cells["Data"].text] * is_worse
    if worse:  # unlike a speed target, this holds at any scale
        raise BenchmarkError(f"emulation is less accurate than the native kernel: {worse}")


def _products(bench: Bench) -> Iterator[tuple[Row, bool]]:
    """Yield each row, and whether emulation is beyond the tolerance there."""
    operands = cases(bench.edge(DEPTH), bench.edge(EXTENT))
    processes = topology.thread_budget(topology.allowed_cores())
    with multiprocessing.get_context("spawn").Pool(processes) as pool:  # about a second for each
        references = pool.starmap(Reference, operands.values(), chunksize=1)
    link, native = open_alone(bench.device, Builtin())
    kernel = candidates(bench.device)[0].build(bench.device.target(), native)
    for (name, (a, b)), reference in zip(operands.items(), references, strict=True):
        step, product = (TrialProduct(link, one, a, b) for one in (kernel, native))
        moduli = step.certificate.moduli
        errors = [reference.errors(result) for result in (step.result(), product.result(), a @ b)]
        if not np.max(errors) <= (a.shape[1] + 2) / 2:
            raise BenchmarkError(f"{name}: an error of {np.max(errors):.3g} is past DGEMM's bound")
        cells = dict(zip(_CONTENDERS, map(_error_cell, errors), strict=True))
        if not moduli:
            cells["Emulated"] = Cell("falls back")
        is_worse = bool(moduli) and _rms(errors[0]) > TOLERANCE * max(_rms(errors[1]), 1)
        kernels = [kernel.facts.name, native.facts.name]
        yield row("Errors", {"Data": name, "Moduli": moduli or "-", **cells}, kernels), is_worse


def _lu(bench: Bench) -> Iterator[tuple[Row, bool]]:
    order, residuals = max(_LEAST_LU_ORDER, bench.edge(LU_ORDER)), []
    on_device = [bench.config(use_blas=False, emulation=one) for one in (True, False)]
    for config in (*on_device, Config(devices="none")):
        with Engine(config) as engine:
            residuals.append(lu_residual(engine, order))
    cells = {name: rows.number(x, ".2g") for name, x in zip(_CONTENDERS, residuals, strict=True)}
    is_worse = not residuals[0] <= TOLERANCE * residuals[1]
    yield row("HPL's residual", {"Data": f"recursive LU, n = {order}", **cells}), is_worse


def _error_cell(errors: Matrix) -> Cell:
    return Cell(f"{_rms(errors):.2g} ({errors.max():.2g})", _rms(errors))


def _rms(errors: Matrix) -> float:
    return float(np.sqrt(np.mean(errors**2)))
