"""Stacks, mid-size products and kept arrays, against PyTorch, CuPy and NumPy. All are verified."""

import argparse
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from harness import Referee, against, print_header, print_row, run_script, seconds_of
from peers import OnDevice, library, share_pin

import caldgemm
from caldgemm.arrays import Matrix
from caldgemm.diagnostics.verification import fill_random, project_rows
from caldgemm.execution.problem import Operands

Shapes = tuple[tuple[int, ...], tuple[int, ...]]  # of A and B

PARTS = ("stacks", "link", "sizes", "kept", "numpy")
STACKS = ((64, 1024), (512, 512), (16, 2048))
SIZES = (2048, 3072, 4096, 6144, 8192)
KEPT = 32768, 256
# Near these, a product or a stack changes hands between BLAS and the device.
SMALL_SIZES = (16, 128, 512, 1024, 1536, 2048)
SMALL_STACKS = ((8, 16), (50_000, 8), (8192, 48), (4096, 100), (1024, 128), (128, 256), (8, 1024))
# The parts that run on each kind of memory, with their ratios.
PINNED_TARGETS = {"stacks": 1.2, "link": 0.9, "sizes": 1.0, "kept": 6.0}
PLAIN_TARGETS = {"stacks": 3.0, "sizes": 2.5, "kept": 6.0}
_ROW = 4096


class StackReferee(Referee):
    """This referee compares C x with A (B x) for every matrix of a stack."""

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        _, n, k = operands.sizes
        self._x = np.random.default_rng(0).uniform(0.5, 1.0, n)
        self._expected = (operands.a @ (operands.b @ self._x)[..., None]).reshape(-1)
        self._tolerance = 1e-12 * math.sqrt(n * k)

    def verify(self, name: str, result: Matrix) -> None:
        rows = result.reshape(-1, result.shape[-1])
        found = project_rows(rows, self._x, self._x)[0]
        if not (np.abs(found - self._expected) <= self._tolerance).all():
            raise SystemExit(f"{name} gave a wrong result for a stack of {result.shape}")
        rows[::7, 0] = np.nan  # so that the next run must write every matrix


def result_shape(shapes: Shapes) -> tuple[int, ...]:
    return *shapes[0][:-1], shapes[1][-1]


class Memory:
    """This block has random operands in its first part, and room for any result in its second."""

    def __init__(self, cases: list[Shapes], pinned: bool) -> None:
        self._inputs = max(sum(map(math.prod, shapes)) for shapes in cases) // _ROW * _ROW + _ROW
        outputs = max(math.prod(result_shape(shapes)) for shapes in cases)
        shape = (self._inputs + outputs) // _ROW + 1, _ROW
        self._block = fill_random((caldgemm.empty if pinned else np.empty)(shape), 0).reshape(-1)
        if pinned:
            share_pin(self._block)

    def referee(self, shapes: Shapes) -> Referee:
        starts = 0, math.prod(shapes[0]), self._inputs
        a, b, c = (
            self._block[start : start + math.prod(shape)].reshape(shape)
            for start, shape in zip(starts, (*shapes, result_shape(shapes)), strict=True)
        )
        return (StackReferee if c.ndim > 2 else Referee)(Operands(1.0, a, b, 0.0, c))


def ours(engine: caldgemm.Engine, operands: Operands) -> Callable[[], Matrix]:
    return partial(engine.matmul, operands.a, operands.b, operands.c)


def against_peers(engine: caldgemm.Engine, referee: Referee) -> tuple[float, str, float]:
    """Return our seconds, and the best peer with its seconds. NumPy stands in for absent peers."""
    operands = referee.operands
    contenders = {"caldgemm": ours(engine, operands)}
    if library("torch") is None:
        contenders["NumPy"] = partial(np.matmul, operands.a, operands.b, out=operands.c)
    else:
        on_device = OnDevice(operands)
        contenders["PyTorch"] = on_device.with_pytorch
        if library("cupy") is not None:
            contenders["CuPy"] = on_device.with_cupy
    for run in contenders.values():
        run()  # the race would count a peer's first call, which loads its kernels
    timings = referee.race(contenders, seconds_each=0.25, rounds=7)
    seconds = timings.pop("caldgemm").seconds
    best = min(timings, key=lambda name: timings[name].seconds)
    return seconds, best, timings[best].seconds


def against_copies(engine: caldgemm.Engine, referee: Referee) -> tuple[float, str, float]:
    (on_device := OnDevice(referee.operands)).with_pytorch()
    runs = {"caldgemm": ours(engine, referee.operands), "copies": on_device.copy_only}
    product, copies = referee.race(runs, seconds_each=0.25, rounds=7).values()
    return product.seconds, "the copies alone", copies.seconds


def against_not_keeping(engine: caldgemm.Engine, referee: Referee) -> tuple[float, str, float]:
    race = partial(referee.race, {"caldgemm": ours(engine, referee.operands)}, seconds_each=0.5)
    streamed = race()["caldgemm"].seconds
    with engine.kept(referee.operands.a):
        return race()["caldgemm"].seconds, "not kept", streamed


def repeated(run: Callable[[], Matrix], calls: int) -> Matrix:
    for _ in range(calls - 1):
        run()
    return run()


def race_numpy(engine: caldgemm.Engine, cases: dict[str, Shapes]) -> None:
    print_header(["Case", "NumPy, µs", "caldgemm", "Runs on", "1.1× + 10 µs"])
    memory = Memory(list(cases.values()), pinned=False)
    for name, shapes in cases.items():
        referee = memory.referee(shapes)
        operands = referee.operands
        numpy = partial(np.matmul, operands.a, operands.b, out=operands.c)
        calls = max(1, min(200, int(1e-3 / seconds_of(numpy, 1))))  # in a sample of a short product
        runs: dict[str, Callable[[], Matrix]] = {"caldgemm": ours(engine, operands), "NumPy": numpy}
        runs = {name: partial(repeated, run, calls) for name, run in runs.items()}
        timings = referee.race(runs, seconds_each=0.1, rounds=15)
        mine, theirs = (1e6 * timing.seconds / calls for timing in timings.values())
        where = "device" if engine.last_report and engine.last_report.bytes_to_device else "BLAS"
        verdict = "meets" if mine <= 1.1 * theirs + 10 else "MISSES"
        print_row([name, f"{theirs:.0f}", f"{mine:.0f}", where, verdict])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scale", type=float, default=1.0, help="of every matrix's edges")
    parser.add_argument("--devices", help="a device filter; by default every GPU")
    options = parser.parse_args()

    def scaled(edge: int) -> int:
        return max(1, round(edge * options.scale))

    def cubes(stacks: list[tuple[int, ...]]) -> dict[str, Shapes]:
        shapes = ((*count, scaled(n), scaled(n)) for *count, n in stacks)
        return {" of ".join(map(str, shape[:-1])) + "³": (shape, shape) for shape in shapes}

    edge, width = map(scaled, KEPT)
    parts: dict[str, dict[str, Shapes]] = {
        "stacks": cubes(list(STACKS)),
        "link": cubes(list(STACKS) if library("torch") else []),
        "sizes": cubes([(n,) for n in SIZES]),
        "kept": {f"kept {edge}² times {edge} × {width}": ((edge, edge), (edge, width))},
    }
    races = {"link": against_copies, "kept": against_not_keeping}
    parts = {part: cases for part, cases in parts.items() if part in options.only and cases}
    with caldgemm.Engine(caldgemm.Config(devices=options.devices)) as engine:
        if parts:
            print_header(["Case", "Memory", "caldgemm, ms", "Against", "Its ms", "Ratio"])
        # Both blocks live throughout: CUDA's pin of the first would outlast its memory.
        every_case = [one for cases in parts.values() for one in cases.values()]
        blocks = {pinned: Memory(every_case, pinned) for pinned in (True, False) if parts}
        for pinned, memory in blocks.items():
            for part, target in (PINNED_TARGETS if pinned else PLAIN_TARGETS).items():
                for name, shapes in parts.get(part, {}).items():
                    race = races.get(part, against_peers)
                    seconds, other, its_seconds = race(engine, memory.referee(shapes))
                    ratio = against(its_seconds / seconds, target)
                    times = f"{1e3 * seconds:.1f}", other, f"{1e3 * its_seconds:.1f}"
                    print_row([name, "pinned" if pinned else "plain", *times, ratio])
        if "numpy" in options.only:
            cases = cubes([*((n,) for n in SMALL_SIZES), *SMALL_STACKS])
            n = scaled(512)
            race_numpy(engine, cases | {f"(200, 8, {n}) @ ({n}, {n})": ((200, 8, n), (n, n))})


if __name__ == "__main__":
    run_script(main, without_gpu="--devices cpu --scale 0.1")
