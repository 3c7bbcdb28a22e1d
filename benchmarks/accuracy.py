"""The errors of emulated products, beside those of the native kernel and CPU BLAS.

It fails if emulation's root mean square error is above both 1.5 times the native kernel's and
1.5 eps, or if an LU's residual is above 1.5 times the native kernel's.
"""

import argparse
import multiprocessing
import sys

import numpy as np
from accuracy_cases import Reference, cases
from accuracy_lu import lu_residual
from harness import print_header, print_row, run_script

import caldgemm
from caldgemm.arrays import Matrix
from caldgemm.backends.selection import select
from caldgemm.families.defaults import Builtin
from caldgemm.families.ozaki import candidates
from caldgemm.on_device.trial import TrialProduct

_TOLERANCE = 1.5
_PROCESSES = 8  # for the exact products, which take about a second each
_CONTENDERS = ["Emulated", "Native kernel", "CPU BLAS"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu:0", help="a device filter")
    parser.add_argument("--depth", type=int, default=4096, help="k, and half the LU's order")
    arguments = parser.parse_args()
    misses = _compare_products(arguments.device, arguments.depth)
    misses += _compare_lu(arguments.device, 2 * arguments.depth)
    for name in misses:
        print(f"Emulation is less accurate than the native kernel: {name}", file=sys.stderr)
    return int(bool(misses))


def _compare_products(device_filter: str, depth: int) -> list[str]:
    """Print a row for each kind of data, and return the names of those that miss the target."""
    device, operands = select(device_filter)[0], cases(depth)
    with multiprocessing.get_context("spawn").Pool(_PROCESSES) as pool:
        references = pool.starmap(Reference, operands.values(), chunksize=1)
    target = device.target()
    native = Builtin().build(target)
    kernel, link = candidates(device)[0].build(target, native), device.link(target)

    print(f"{device.name}: {kernel.facts.name} beside {native.facts.name}, k = {depth}")
    print("Errors are in eps·|A|·|B|: the root mean square, and in brackets the largest.")
    print_header(["Data", "Moduli", *_CONTENDERS])
    misses = []
    for (name, (a, b)), reference in zip(operands.items(), references, strict=True):
        step = TrialProduct(link, kernel, a, b)
        product = TrialProduct(link, native, a, b)
        moduli = step.certificate.moduli
        errors = [reference.errors(result) for result in (step.result(), product.result(), a @ b)]
        if not np.max(errors) <= (a.shape[1] + 2) / 2:
            raise SystemExit(f"{name}: an error of {np.max(errors):.3g} is beyond DGEMM's bound")
        emulated, *others = (f"{_rms(one):.2g} ({one.max():.2g})" for one in errors)
        print_row([name, moduli or "-", emulated if moduli else "falls back", *others])
        if moduli and _rms(errors[0]) > _TOLERANCE * max(_rms(errors[1]), 1):
            misses.append(name)
    return misses


def _compare_lu(device_filter: str, order: int) -> list[str]:
    """Print the row of an LU, and return its name if it misses the target."""
    residuals = []
    for config in (
        caldgemm.Config(devices=device_filter, use_blas=False, emulation=True),
        caldgemm.Config(devices=device_filter, use_blas=False, emulation=False),
        caldgemm.Config(devices="none"),
    ):
        with caldgemm.Engine(config) as engine:
            residuals.append(lu_residual(engine, order))
    name = f"recursive LU, n = {order}"
    print_header(["HPL's residual", *_CONTENDERS])
    print_row([name, *(f"{residual:.2g}" for residual in residuals)])
    return [] if residuals[0] <= _TOLERANCE * residuals[1] else [name]


def _rms(errors: Matrix) -> float:
    return float(np.sqrt(np.mean(errors**2)))


if __name__ == "__main__":
    run_script(main, "--device cpu:0")
