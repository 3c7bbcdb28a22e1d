"""Large products from host to host in TFLOP/s: the defaults, the native kernel and the peers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.harness import peers, rows
from benchmarks.harness.bench import Bench
from benchmarks.harness.operands import Arena, Product, ProductReferee, cube, fill_normal, multiply
from benchmarks.harness.rows import Cell, Row, row
from benchmarks.harness.timing import Pace, Timing
from caldgemm.cpu.elementwise import for_row_chunks
from caldgemm.execution.problem import Operands

TABLE = "Large products"
PEERS = peers.XT, peers.TORCH, peers.CUPY, peers.EMULATED
HEADLINE, HEADLINE_TARGET = "32768³", 1.82  # from plain arrays, against the native kernel
SHARE_FOR_PYTORCH = 0.9  # of the card, straight after that product

WITH_PEERS = {
    "8192³": cube(8192),
    "16384³": cube(16384),
    HEADLINE: cube(32768),
    "update": Product(32768, 32768, 1920, alpha=-1.0, beta=1.0),  # as in HPL
}
ODD, REJECTED = Product(30001, 33013, 31007), cube(16384)

_PACE = Pace()
_PEERS_PACE = Pace(turns=1, samples=2, turn_seconds=0.3)
_SLOW_PEER_SECONDS = 0.8  # which hides a first call's allocations
_XT_BLOCKS = 16384, 8192, 4096
_GRADING = 1e6  # spans the scales of A's columns, whose inverses scale B's rows


def plain(bench: Bench) -> Iterator[Row]:
    """Large products on plain arrays, beside the native kernel and the peers."""
    arena = Arena(bench, [*WITH_PEERS.values(), ODD], pinned=False)
    yield _memory_left(bench, arena.operands(WITH_PEERS[HEADLINE]))  # before any peer holds some
    yield from _with_peers(bench, arena)
    yield from _compare(bench, "odd", arena.memory, arena.operands(ODD))
    yield from _rejected_data(bench, arena)


def pinned(bench: Bench) -> Iterator[Row]:
    """Those that have peers, on pinned arrays."""
    arena = Arena(bench, WITH_PEERS.values(), pinned=True)
    arena.show_to_peers()
    yield from _with_peers(bench, arena)


def _with_peers(bench: Bench, arena: Arena) -> Iterator[Row]:
    peers_pace = _PEERS_PACE
    for name, product in WITH_PEERS.items():
        yield from _compare(bench, name, arena.memory, arena.operands(product), peers_pace)
        # The peers have loaded their kernels by now, so a slow call need not be made twice.
        peers_pace = replace(_PEERS_PACE, slow_seconds=_SLOW_PEER_SECONDS)


def _rejected_data(bench: Bench, arena: Arena) -> Iterator[Row]:
    """Spoil the arena's operands, so that emulation's certificate fails."""
    operands = arena.operands(REJECTED)
    spoilers: dict[str, Callable[[Operands], None]] = {"graded": _grade, "outliers": _add_outliers}
    for name, spoil in spoilers.items():
        fill_normal(operands.a, seed=1)
        fill_normal(operands.b, seed=2)
        spoil(operands)
        yield from _compare(bench, f"{REJECTED.m}³, {name}", arena.memory, operands)


def _compare(
    bench: Bench, name: str, memory: str, operands: Operands, peers_pace: Pace | None = None
) -> Iterator[Row]:
    is_headline = (name, memory) == (HEADLINE, "plain")
    referee, job = ProductReferee(operands), partial(multiply, operands)
    engines = {"Default": bench.on_engine(job), "Native": bench.on_engine(job, emulation=False)}
    default, native = bench.race(engines, referee, _PACE, with_energy=is_headline).values()
    case: dict[str, Cell | str] = {"Case": name, "Memory": memory}
    cells = case | {
        "Default": rows.teraflops(operands.flops, default),
        "Emulated": rows.emulated(engines["Default"].report),
        "Native": rows.teraflops(operands.flops, native),
        "To native": rows.speed_up(default, native).at_least(
            HEADLINE_TARGET if is_headline else None
        ),
    }
    if peers_pace:
        cells |= _against_peers(bench, memory, operands, referee, peers_pace, default)
    yield row(TABLE, cells, details={"m, n, k": operands.sizes})
    if is_headline:
        energy = {"Default, J": rows.joules(default), "Native, J": rows.joules(native)}
        yield row("Energy of one product", case | energy)


def _against_peers(
    bench: Bench, memory: str, operands: Operands, referee: ProductReferee, pace: Pace, ours: Timing
) -> dict[str, Cell]:
    # Plain arrays cross the link so slowly that the block with the fewest transfers wins.
    fitting = [block for block in map(bench.edge, _XT_BLOCKS) if block <= max(operands.sizes)]
    blocks = fitting[: 2 if memory == "pinned" else 1]
    contenders = peers.cublas_routines(bench.device, operands, blocks)
    timings = bench.race(contenders | peers.array_libraries(bench.device, operands), referee, pace)
    cells = {name: rows.teraflops(operands.flops, timings.get(name)) for name in PEERS}
    if xt := rows.fastest({name: one for name, one in timings.items() if peers.XT in name}):
        rate = rows.teraflops(operands.flops, timings[xt])
        cells[peers.XT] = replace(rate, text=f"{rate.text} ({xt.split()[-1]})")
    best = rows.fastest(timings)
    return cells | {"To best peer": rows.speed_up(ours, timings[best] if best else None)}


def _memory_left(bench: Bench, operands: Operands) -> Row:
    answer = "missing"
    if torch := peers.Torch.beside(bench.device):
        zeros = partial(torch.xp.zeros, dtype=torch.xp.uint8, device=torch.place)
        zeros(1)  # PyTorch's start would otherwise give the engine time to fall idle
        with bench.engine() as engine:
            multiply(operands, engine)
            try:
                zeros(bench.budget(int(SHARE_FOR_PYTORCH * bench.device.memory_bytes)))
                answer = "yes"
            except torch.xp.cuda.OutOfMemoryError:
                answer = "no"
        torch.free()
    column = f"PyTorch can allocate {SHARE_FOR_PYTORCH:.0%} of the card"
    verdict = Cell(answer, target="yes", is_met=answer == "yes")
    return row("Sharing the card", {"Straight after": HEADLINE, column: verdict})


def _grade(operands: Operands) -> None:
    """Scale along k, which leaves the product as it is. The host's samples see this."""
    a, b = operands.a, operands.b
    scale = _GRADING ** np.random.default_rng(0).random(a.shape[1])
    for_row_chunks(a, lambda chunk: np.multiply(a[chunk], scale, out=a[chunk]))
    for_row_chunks(b, lambda chunk: np.divide(b[chunk], scale[chunk, None], out=b[chunk]))


def _add_outliers(operands: Operands) -> None:
    """Let outliers meet zeros in every step, too rarely for the host's samples to see them."""
    operands.a[1::256, ::256], operands.b[::256, 1::256] = 1e12, 0.0
