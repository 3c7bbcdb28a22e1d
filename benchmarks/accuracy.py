"""This prints the errors of emulated products beside those of the native kernel and CPU BLAS."""

import argparse

import numpy as np
from accuracy_cases import Reference, cases
from harness import print_header, print_row, run_script

from caldgemm.arrays import Matrix
from caldgemm.backends.selection import select
from caldgemm.families.defaults import Builtin
from caldgemm.families.ozaki import candidates
from caldgemm.families.standalone import StandaloneProduct, StandaloneStep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu:0", help="a device filter")
    parser.add_argument("--depth", type=int, default=4096)
    arguments = parser.parse_args()
    device = select(arguments.device)[0]
    target = device.target()
    native = Builtin().build(target)
    variant = candidates(device)[0]
    kernel, link = variant.build(target, native), device.link(target)

    print(f"{device.name}: {kernel.facts.name} beside {native.facts.name}, k = {arguments.depth}")
    print("Errors are in eps·|A|·|B|: the root mean square, and in brackets the largest.")
    print_header(["Data", "Moduli", "Emulated", "Native kernel", "CPU BLAS"])
    for name, (a, b) in cases(arguments.depth).items():
        step = StandaloneStep(link, kernel, a, b)
        product = StandaloneProduct(link, native, a, b)
        product.run()
        reference, moduli = Reference(a, b), step.certificate.moduli
        emulated, *others = (
            _summary(reference.errors(result), a.shape[1])
            for result in (step.result(), product.result(), a @ b)
        )
        print_row([name, moduli or "-", emulated if moduli else "falls back", *others])


def _summary(errors: Matrix, depth: int) -> str:
    if not errors.max() <= depth + 2:
        raise SystemExit(f"an error of {errors.max():.3g} is beyond DGEMM's bound")
    return f"{np.sqrt(np.mean(errors**2)):.2g} ({errors.max():.2g})"


if __name__ == "__main__":
    run_script(main, "--device cpu:0")
