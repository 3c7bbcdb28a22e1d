"""caldgemm with default settings beside its peers, from host memory to host memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import peers
from harness import Arena, Referee, Timing, against, multiply, print_header, print_row, seconds_of
from roofline import Ceilings

import caldgemm
from caldgemm.arrays import Matrix
from caldgemm.diagnostics.workload import Workload
from caldgemm.execution.problem import Operands

PEERS = ("cuBLASXt", "PyTorch", "CuPy", peers.EMULATED, "NumPy")
_NUMPY_MOST_FLOPS = 2 * 8192**3


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    target: float  # times the best peer
    roofline_target: float | None = None  # where the roofline is a target of its own


@dataclass(frozen=True)
class Result:
    case: Case
    timings: dict[str, Timing]


def product(m: int, n: int, k: int, scale: int) -> Workload:
    return Workload(m=m // scale, n=n // scale, k=k // scale, alpha=1.0, beta=0.0)


def cases(scale: int) -> list[Case]:
    update = replace(product(32768, 32768, 1920, scale), alpha=-1.0, beta=1.0)
    table = [
        ("8192", product(8192, 8192, 8192, scale), 1.5, 3.0, None),
        ("16384", product(16384, 16384, 16384, scale), 1.25, 3.7, None),
        ("32768", product(32768, 32768, 32768, scale), 1.25, 3.3, None),
        ("update", update, 1.4, 6.0, None),
        ("deep", product(2048, 2048, 500_000, scale), 1.0, 1.0, 0.85),
        ("tall", product(500_000, 2048, 2048, scale), 1.0, 1.0, 0.85),
    ]
    return [
        Case(name, replace(workload, pinned=pinned), on_pinned if pinned else on_plain, roofline)
        for pinned in (True, False)
        for name, workload, on_pinned, on_plain, roofline in table
    ]


def memory_of(workload: Workload) -> str:
    return "pinned" if workload.pinned else "plain"


def race_peers(
    chosen: Sequence[Case], arenas: dict[bool, Arena], ceilings: Ceilings, with_peers: bool
) -> list[Result]:
    ratios = "To best peer", "FP64 roofline", "To roofline"
    print_header(["Case", "Memory", "caldgemm", *PEERS, *ratios])
    results = []
    for case in chosen:
        workload = case.workload
        referee = Referee(operands := arenas[workload.pinned].operands(workload))
        block = None
        with caldgemm.Engine() as engine:  # the device cannot hold its buffers and the peers' too
            timings = referee.race({"caldgemm": partial(multiply, engine, operands)})
        if with_peers:
            with peers.cuda_peers(referee) as (others, block):
                timings |= referee.race(others | _numpy(operands), needs_set_up=False)
        seconds = timings["caldgemm"].seconds
        best = min((t.seconds for name, t in timings.items() if name in PEERS), default=None)
        cells = {name: str(timings.get(name, "missing" if with_peers else "-")) for name in PEERS}
        cells["cuBLASXt"] += f" ({block})" if block else ""
        cells["NumPy"] = str(timings.get("NumPy", "-"))
        least, wanted = ceilings.seconds(workload), case.roofline_target
        print_row(
            [
                *(case.name, memory_of(workload), timings["caldgemm"], *cells.values()),
                against(best / seconds, case.target) if best else "-",
                f"{operands.flops / least / 1e12:.3g}",
                against(least / seconds, wanted) if wanted else f"{least / seconds:.2f}×",
            ]
        )
        results.append(Result(case, timings))
    return results


def against_resident_cublas(operands: Operands) -> None:
    print_header(["32768, pinned", "cuBLAS, data on the device", "Ratio"])
    if peers.library("torch") is None:
        print_row(["-", "missing", "-"])
        return
    referee, resident = Referee(operands), peers.OnDevice(operands)
    resident.upload()
    ours, theirs = Timing(operands.flops), Timing(operands.flops)
    with caldgemm.Engine(caldgemm.Config(emulation=False)) as engine:
        referee.time("caldgemm", partial(multiply, engine, operands))
        for _ in range(2):
            theirs.samples.append(seconds_of(resident.multiply, repeats=1))
            multiply(engine, operands)  # like cuBLAS just now, it starts on a hot device
            ours.samples.append(referee.time("caldgemm", partial(multiply, engine, operands)))
    referee.verify("cuBLAS", resident.download())
    print_row([ours, theirs, against(theirs.seconds / ours.seconds, 0.95)])


def awkward_shapes(arenas: dict[bool, Arena], scale: int) -> None:
    """Odd sizes in every orientation, and a result that the call allocates."""
    square, odd = product(16384, 16384, 16384, scale), product(16001, 15013, 17011, scale)
    print_header(["Case", "Memory", "caldgemm", "To 16384"])
    for pinned, arena in arenas.items():
        memory = "pinned" if pinned else "plain"
        with caldgemm.Engine() as engine:
            operands = arena.operands(square)
            contenders = {
                "out=": partial(engine.matmul, operands.a, operands.b, operands.c),
                "allocated": partial(engine.matmul, operands.a, operands.b),
            }
            base, allocated = Referee(operands).race(contenders).values()
            print_row(["16384, `out=`", memory, base, "-"])
            ratio = against(base.seconds / allocated.seconds, 0.85)
            print_row(["16384, result allocated", memory, allocated, ratio])
            for name in ("NN", "NT", "TN", "TT", "Fortran"):
                turned = replace(odd, trans_a=name[0] != "N", trans_b=name[1] != "N")
                operands = arena.operands(turned, fortran_c=name == "Fortran")
                ours = {"caldgemm": partial(multiply, engine, operands)}
                timing = Referee(operands).race(ours, rounds=3)["caldgemm"]
                ratio = against(timing.teraflops / base.teraflops, 0.9)
                print_row([f"16001×15013×17011, {name}", memory, timing, ratio])


def host_memory(operands: Operands) -> None:
    """How far a new engine's first call raises the process's peak resident memory."""

    def kibibytes(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field))

    referee = Referee(operands)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kibibytes("VmRSS")
    with caldgemm.Engine() as engine:
        multiply(engine, operands)
    grown = (kibibytes("VmHWM") - before) / 2**20
    referee.verify("caldgemm", operands.c)
    verdict = "meets" if grown < 2 else "MISSES"
    print(f"\nHost memory beyond plain operands at 32768: {grown:.2f} GiB ({verdict} 2 GiB)")


def _numpy(operands: Operands) -> dict[str, Callable[[], Matrix]]:
    if operands.flops > _NUMPY_MOST_FLOPS or operands.beta:
        return {}
    return {"NumPy": partial(np.matmul, operands.a, operands.b, out=operands.c)}
