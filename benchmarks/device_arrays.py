"""PyTorch's tensors on the card, beside its own cuBLAS and cuSOLVER, timed until all is idle."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks.harness import peers, rows
from benchmarks.harness.bench import Bench
from benchmarks.harness.rows import Row, row
from benchmarks.harness.timing import BenchmarkError, Pace, Run, Timing, ready
from benchmarks.solvers import pivoted_rows
from caldgemm import Engine, linalg
from caldgemm.diagnostics.verification import EPSILON

PRODUCT_TARGETS = {8192: 1.35, 16384: 1.5, 32768: 1.65}
SOLVER_ORDER, SOLVER_TARGET = 32768, 1.35
SMALL_ORDERS = 64, 128, 256, 512, 1024, 2048, 3000, 4096
SMALL_RATIO, SMALL_MICROSECONDS = 1.05, 20  # our time is at most that times theirs, plus this

_SMALL_PACE = Pace(turns=4, burst_seconds=0.01)
# At its power cap a GPU's clock follows the last second's work, so the bursts are long.
_LARGE_PACE = Pace(samples=1, burst_seconds=0.4)


class Case(NamedTuple):
    """Both contenders, and two vectors of a result that must agree to n eps."""

    flops: float
    ours: Run
    theirs: Run
    projections: Callable[[Any], tuple[Any, Any]]

    def prepare(self) -> None:
        """Do nothing, since every result is a new tensor."""

    def error(self, result: Any) -> float:
        found, expected = self.projections(result)
        return float((found - expected).norm() / expected.norm()) / (len(found) * EPSILON)


class Cases:
    def __init__(self, torch: peers.Torch, engine: Engine) -> None:
        self._xp, self._engine = torch.xp, engine
        self._random = partial(torch.xp.randn, dtype=torch.xp.float64, device=torch.place)

    def matmul(self, n: int) -> Case:
        a, b, v = self._random(n, n), self._random(n, n), self._random(n)
        ours, theirs = partial(self._engine.matmul, a, b), partial(self._xp.matmul, a, b)
        return Case(2 * n**3, ours, theirs, lambda c: (c @ v, a @ (b @ v)))

    def lu_factor(self, n: int) -> Case:
        a, v = self._random(n, n), self._random(n)

        def theirs() -> tuple[Any, Any]:
            lu, pivots, _ = self._xp.linalg.lu_factor_ex(a)
            return lu, pivots - 1

        def projections(result: Any) -> tuple[Any, Any]:
            lu, pivots = result
            upper = lu.triu() @ v
            return lu.tril(-1) @ upper + upper, (a @ v)[pivoted_rows(pivots)]

        ours = partial(linalg.lu_factor, a, engine=self._engine)
        return Case(2 / 3 * n**3, ours, theirs, projections)

    def cholesky(self, n: int) -> Case:
        a, v = self._random(n, n), self._random(n)
        a = (a + a.T).contiguous()
        a.diagonal().add_(3.1 * n**0.5 + 3)  # the condition number is about 20
        ours = partial(linalg.cholesky, a, lower=True, engine=self._engine)
        theirs = partial(self._xp.linalg.cholesky, a)
        return Case(n**3 / 3, ours, theirs, lambda x: (x @ (x.T @ v), a @ v))


def measure(bench: Bench) -> Iterator[Row]:
    """Products, LU and Cholesky on tensors that lie on the card."""
    if (torch := peers.Torch.beside(bench.device)) is None:
        raise BenchmarkError("PyTorch is missing, or sees no GPU")
    torch.xp.manual_seed(0)
    with bench.engine() as engine:
        cases = Cases(torch, engine)
        for n in map(bench.edge, SMALL_ORDERS):
            ours, theirs = _race(bench, torch, cases.matmul(n), _SMALL_PACE)
            limit = SMALL_RATIO * 1e6 * theirs.seconds + SMALL_MICROSECONDS
            own, other = rows.duration(ours, 1e6).at_most(limit), rows.duration(theirs, 1e6)
            yield row("Small products on the card", {"n": n, "Ours, µs": own, "PyTorch, µs": other})

        large = [(cases.matmul, order, target) for order, target in PRODUCT_TARGETS.items()]
        large += [(make, SOLVER_ORDER, SOLVER_TARGET) for make in (cases.lu_factor, cases.cholesky)]
        for make, order, target in large:
            case = make(n := bench.edge(order))
            ours, theirs = _race(bench, torch, case, _LARGE_PACE)
            figures = {
                "caldgemm": rows.teraflops(case.flops, ours),
                "PyTorch": rows.teraflops(case.flops, theirs),
                "Ratio": rows.speed_up(ours, theirs).at_least(target),
            }
            yield row("Arrays on the card", {"Routine": f"`{make.__name__}`", "n": n, **figures})
            del case
            torch.free()


def _race(bench: Bench, torch: peers.Torch, case: Case, pace: Pace) -> list[Timing]:
    def until_idle(run: Run) -> Any:
        result = run()
        torch.synchronize()
        return result

    runs = {"caldgemm": case.ours, "PyTorch": case.theirs}
    contenders = {name: ready(partial(until_idle, run)) for name, run in runs.items()}
    return list(bench.race(contenders, case, pace).values())
