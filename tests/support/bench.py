"""Running dgemm_bench in this process."""

import io
import json
import shlex
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from caldgemm.cli import bench_main
from caldgemm.cli.bench.combinations import reconcile
from caldgemm.cli.bench.inputs import workload_of
from caldgemm.cli.bench.parser import parse
from caldgemm.cli.bench.settings import configure
from support import require_device

SMALL = "-m 150 -n 100 -w 40 -h 64"


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def results(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return [json.loads(line, parse_constant=refuse) for line in self.out.splitlines()]

    @property
    def result(self):
        (only,) = self.results
        return only


def bench(line, status=0):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        run = Run(bench_main(shlex.split(line)), out.getvalue(), err.getvalue())
    assert run.status == status, run.out + run.err
    return run


def on_pocl(line):
    return bench(f"--devices {require_device('cpu:0')} {line}")


def refusal(line):
    """The one line that dgemm_bench refuses this with."""
    run = bench(line, status=1)
    assert not run.out
    (message,) = run.err.splitlines()
    return message


def settled(line):
    """The workload, settings and remarks that a line comes to."""
    options = parse(shlex.split(line))
    reconcile(options)
    workload = workload_of(options)
    return workload, configure(options, workload), options.remarks


def tiles_by_kind(result):
    kinds = {worker["kind"] for worker in result["workers"]}
    return {k: sum(w["tiles"] for w in result["workers"] if w["kind"] == k) for k in kinds}
