"""Products other than one large real one, each beside what a user would do otherwise."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.harness import peers, rows
from benchmarks.harness.bench import Bench
from benchmarks.harness.operands import Arena, MatmulReferee, Product, cube, multiply
from benchmarks.harness.rows import Row, row
from benchmarks.harness.timing import Contender, Pace, Run, ready
from caldgemm import Engine
from caldgemm.execution.problem import Operands

SMALL = {"64³": cube(64), "512³": cube(512)}
WITH_PEERS = {
    "2048³": cube(2048),
    "4096³": cube(4096),
    "a stack of 512 of 512³": cube(512)._replace(stack=(512,)),
    "a stack of 64 of 1024³": cube(1024)._replace(stack=(64,)),
    "complex 8192³": cube(8192)._replace(is_complex=True),
}
KEPT, GRAM = Product(32768, 256, 32768), Product(16384, 16384, 32768)

_PACE = Pace(turn_seconds=0.2, burst_seconds=0.005)


def measure(bench: Bench) -> Iterator[Row]:
    """Small products, stacks, complex numbers, a kept operand and a Gram matrix."""
    arena = Arena(bench, [*SMALL.values(), *WITH_PEERS.values(), KEPT, GRAM], pinned=False)
    for name, product in SMALL.items():
        operands = arena.operands(product)
        numpy = ready(partial(np.matmul, operands.a, operands.b, out=operands.c))
        yield _compare(bench, name, arena, operands, {"NumPy": numpy})
    yield _kept(bench, arena)
    yield _gram(bench, arena)
    yield from _with_peers(bench, arena)
    arena = Arena(bench, WITH_PEERS.values(), pinned=True)
    arena.show_to_peers()
    yield from _with_peers(bench, arena)


def _with_peers(bench: Bench, arena: Arena) -> Iterator[Row]:
    for name, product in WITH_PEERS.items():
        operands = arena.operands(product)
        yield _compare(bench, name, arena, operands, peers.array_libraries(bench.device, operands))


def _kept(bench: Bench, arena: Arena) -> Row:
    @contextmanager
    def keeping() -> Iterator[Run]:
        with bench.engine() as engine, engine.kept(operands.a):
            yield partial(multiply, operands, engine)

    operands = arena.operands(KEPT)
    name = f"a kept {KEPT.m}² matrix times {KEPT.k} × {KEPT.n}"
    streaming = bench.on_engine(partial(multiply, operands))
    return _compare(bench, name, arena, operands, {"not keeping it": streaming}, keeping)


def _gram(bench: Bench, arena: Arena) -> Row:
    def general(engine: Engine) -> object:
        return engine.dgemm(1.0, gram.a, gram.b, c=gram.c, overwrite_c=True)

    operands = arena.operands(GRAM)
    gram, name = replace(operands, a=operands.b.T), f"`a.T @ a` of {GRAM.k} × {GRAM.n}"
    return _compare(bench, name, arena, gram, {"the general product": bench.on_engine(general)})


def _compare(
    bench: Bench,
    name: str,
    arena: Arena,
    operands: Operands,
    others: dict[str, Contender],
    ours: Contender | None = None,
) -> Row:
    contenders = {"caldgemm": ours or bench.on_engine(partial(multiply, operands))} | others
    timings = bench.race(contenders, MatmulReferee(operands), _PACE)
    own, best = timings.pop("caldgemm"), rows.fastest(timings)
    theirs = timings[best] if best else None
    return row(
        "Other products",
        {
            "Case": name,
            "Memory": arena.memory,
            "caldgemm, ms": rows.duration(own, 1e3),
            "Against": best or rows.MISSING,
            "Its ms": rows.duration(theirs, 1e3),
            "Ratio": rows.speed_up(own, theirs),
        },
    )
