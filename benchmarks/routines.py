"""A Gram matrix beside the general product, and a complex product beside PyTorch and CuPy.

Times are from plain host memory to plain host memory, on normal random data: the median, and half
the range of the runs. Every result is verified.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
from harness import Referee, Timing, against, fill_normal, print_header, print_row, run_script
from peers import OnDevice, library

from caldgemm import Engine
from caldgemm.arrays import Matrix
from caldgemm.cpu.elementwise import for_row_chunks
from caldgemm.diagnostics.verification import QuickCheck
from caldgemm.execution.problem import Operands

_GRAM_TARGET, _COMPLEX_TARGET = 1.6, 3.0
_ROUNDS = 7


class ComplexReferee(Referee):
    """This checks the real product [Ar Ai] [[Br Bi] [-Bi Br]], in which C's parts alternate."""

    def __init__(self, operands: Operands) -> None:
        self.operands, b = operands, operands.b
        blocks, pair = np.empty((len(b), 2, b.shape[1]), complex), np.array([[1], [1j]])
        for_row_chunks(b, lambda rows: np.multiply(b[rows, None], pair, out=blocks[rows]))
        real_b = blocks.reshape(2 * len(b), -1).view(np.float64)
        self._check = QuickCheck(1.0, operands.a.view(np.float64), real_b, 0.0)

    def verify(self, name: str, result: Matrix) -> None:
        super().verify(name, result.view(np.float64))


def main() -> None:
    rows = {"gram": _gram, "complex": _complex}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=rows, default=rows, help="rows to run")
    parser.add_argument(
        "--scale", type=int, default=1, help="divide every size by this, to try the script"
    )
    options = parser.parse_args()
    print_header(["Case", "caldgemm, ms", "Against, ms", "Ratio"])
    for name in options.only:
        rows[name](options.scale)


def _gram(scale: int) -> None:
    a = fill_normal(np.empty((32768 // scale, 16384 // scale)), seed=1)
    c = np.zeros((a.shape[1],) * 2)
    case = f"`a.T @ a` of {len(a)} × {len(c)}"
    referee = Referee(Operands(1.0, a.T, a, 0.0, c))
    with Engine() as symmetric, Engine() as general:
        for out, label in ((c, f"{case}, with `out`"), (None, case)):
            contenders = {
                "general": partial(general.dgemm, 1.0, a.T, a, c=out, overwrite_c=True),
                "caldgemm": partial(symmetric.matmul, a.T, a, out=out),
            }
            _print(label, referee.race(contenders, rounds=_ROUNDS), _GRAM_TARGET)
        _check_symmetry(symmetric.matmul(a.T, a, out=c))


def _check_symmetry(c: Matrix) -> None:
    unequal: list[bool] = []
    for_row_chunks(c, lambda rows: unequal.append(not np.array_equal(c[rows], c[:, rows].T)))
    if any(unequal):
        raise SystemExit("the Gram matrix is not exactly symmetric")


def _complex(scale: int) -> None:
    n = 8192 // scale
    a, b, c = (fill_normal(np.empty((n, 2 * n)), seed).view(complex) for seed in range(3))
    operands = Operands(1.0, a, b, 0.0, c)
    with Engine() as engine:
        contenders: dict[str, Callable[[], Matrix]] = {}
        contenders["caldgemm"] = partial(engine.matmul, a, b, out=c)
        if library("torch") is None:
            contenders["NumPy"] = partial(np.matmul, a, b, out=c)
        else:
            peer = OnDevice(operands)
            contenders["PyTorch"] = peer.with_pytorch
            if library("cupy") is not None:
                contenders["CuPy"] = peer.with_cupy
        timings = ComplexReferee(operands).race(contenders, rounds=_ROUNDS)
    _print(f"complex {n}³, with `out`", timings, _COMPLEX_TARGET)


def _print(case: str, timings: dict[str, Timing], target: float) -> None:
    ours = timings.pop("caldgemm")
    others = ", ".join(f"{name} {_milliseconds(timing)}" for name, timing in timings.items())
    ratio = min(timing.seconds for timing in timings.values()) / ours.seconds
    print_row([case, _milliseconds(ours), others, against(ratio, target)])


def _milliseconds(timing: Timing) -> str:
    return f"{1e3 * timing.seconds:.0f} ±{timing.spread:.0%}"


if __name__ == "__main__":
    run_script(main, without_gpu="--scale 32, which runs on BLAS")
