"""What the benchmarks share: random operands, and interleaved, verified timing."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import numpy as np

import caldgemm
from caldgemm.arrays import Matrix
from caldgemm.cpu.elementwise import for_row_chunks
from caldgemm.diagnostics.verification import QuickCheck, fill_random
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine.set_up import awaiting_set_up
from caldgemm.execution.problem import Operands

_ARENA_ROW = 4096
# Narrower than any tile, so that a tile which is never written keeps some NaN.
_POISON_STRIDE = 61


def multiply(engine: caldgemm.Engine, operands: Operands) -> Matrix:
    alpha, beta = operands.alpha, operands.beta
    return engine.dgemm(alpha, operands.a, operands.b, beta, operands.c, overwrite_c=True)


def fill_normal(matrix: Matrix, seed: int) -> Matrix:
    def fill(rows: slice) -> None:
        np.random.default_rng([seed, rows.start]).standard_normal(out=matrix[rows])

    for_row_chunks(matrix, fill)
    return matrix


class Arena:
    """One block of random numbers from which every product's operands are cut."""

    def __init__(
        self,
        workloads: Iterable[Workload],
        pinned: bool,
        fill: Callable[[Matrix, int], Matrix] = fill_random,
    ) -> None:
        elements = max(w.m * w.k + w.k * w.n + w.m * w.n for w in workloads)
        shape = elements // _ARENA_ROW + 1, _ARENA_ROW
        block = caldgemm.empty(shape) if pinned else np.empty(shape)
        self._fill = fill
        self.memory = fill(block, 0).reshape(-1)
        self._random_up_to = self.memory.size

    def operands(self, workload: Workload, fortran_c: bool = False) -> Operands:
        m, n, k = workload.m, workload.n, workload.k
        a_end, b_end, c_start = m * k, m * k + k * n, self.memory.size - m * n
        if self._random_up_to < b_end:  # earlier results lie there
            first = self._random_up_to // _ARENA_ROW
            self._fill(self.memory.reshape(-1, _ARENA_ROW)[first : b_end // _ARENA_ROW + 1], first)
            self._random_up_to = b_end
        self._random_up_to = min(self._random_up_to, c_start)
        a = self.memory[:a_end].reshape((m, k), order="F" if workload.trans_a else "C")
        b = self.memory[a_end:b_end].reshape((k, n), order="F" if workload.trans_b else "C")
        c = self.memory[c_start:].reshape((m, n), order="F" if fortran_c else "C")
        return Operands(workload.alpha, a, b, workload.beta, c)


@dataclass
class Timing:
    flops: int
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def teraflops(self) -> float:
        return self.flops / self.seconds / 1e12

    @property
    def spread(self) -> float:
        """Half the range of the samples, as a share of their median."""
        return (max(self.samples) - min(self.samples)) / 2 / self.seconds

    def __str__(self) -> str:
        return f"{self.teraflops:.3g}" + (f" ±{self.spread:.0%}" if len(self.samples) > 1 else "")


class Referee:
    """Times one run at a time, and verifies each."""

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        self._check = QuickCheck(operands.alpha, operands.a, operands.b, operands.beta)

    def time(self, name: str, run: Callable[[], Matrix]) -> float:
        c = self.operands.c
        if self.operands.beta:
            self._check.rebase(c)
        else:
            (c if c.flags.c_contiguous else c.T)[::_POISON_STRIDE] = np.nan
        with awaiting_set_up():
            start = time.perf_counter()
            result = run()
            seconds = time.perf_counter() - start
        self.verify(name, result)
        return seconds

    def verify(self, name: str, result: Matrix) -> None:
        if not (verdict := self._check.check(result)).passed:
            raise SystemExit(f"{name} gave a wrong result: {verdict}")

    def race(
        self,
        contenders: Mapping[str, Callable[[], Matrix]],
        seconds_each: float = 2.0,
        rounds: int = 5,
        needs_set_up: bool = True,
    ) -> dict[str, Timing]:
        """A warm-up each, then rounds in turn until each has two samples and has had its time.

        Where no contender `needs_set_up`, a warm-up that outlasts that time counts as a sample.
        """
        timings = {name: Timing(self.operands.flops) for name in contenders}
        for round_number in range(rounds + 1):
            for name, run in contenders.items():
                samples = timings[name].samples
                if len(samples) < 2 or sum(samples) < seconds_each:
                    seconds = self.time(name, run)
                    if round_number or (not needs_set_up and seconds > seconds_each):
                        samples.append(seconds)
        return timings


def seconds_of(operation: Callable[[], object], repeats: int = 3) -> float:
    """The median, after a warm-up."""
    samples = []
    with awaiting_set_up():
        for _ in range(repeats + 1):
            start = time.perf_counter()
            operation()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])


def run_script(main: Callable[[], int | None], without_gpu: str) -> NoReturn:
    try:
        with awaiting_set_up():
            sys.exit(main())
    except (caldgemm.CaldgemmError, MemoryError) as error:
        advice = f"\nWithout a GPU, try {without_gpu}" * (not has_gpu())
        sys.exit(f"{Path(sys.argv[0]).name}: {error}{advice}")


def has_gpu() -> bool:
    return any(device.type == "gpu" and device.filter for device in caldgemm.devices())


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print()
    print_row(cells)
    print("|" + "-|" * len(cells))


def against(ratio: float, target: float) -> str:
    return f"{ratio:.2f}× ({'meets' if ratio >= target else 'MISSES'} {target:g}×)"
