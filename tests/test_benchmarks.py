import runpy
from pathlib import Path

import pytest

HARNESS = Path(__file__).parents[1] / "benchmarks" / "harness.py"


@pytest.mark.parametrize(
    ("options", "samples"), [({}, [3.0, 4.0]), ({"needs_set_up": False}, [9.0, 3.0])]
)
def test_a_slow_warm_up_is_a_sample_only_where_nothing_is_set_up(options, samples):
    harness = runpy.run_path(str(HARNESS))
    workload = harness["Workload"](m=8, n=8, k=8)
    referee = harness["Referee"](harness["Arena"]([workload], pinned=False).operands(workload))
    seconds = iter([9.0, 3.0, 4.0])
    referee.time = lambda *_: next(seconds)
    assert referee.race({"an engine": None}, **options)["an engine"].samples == samples
