"""The seconds of this process's first product, and the devices' share of it."""

import json
import sys
import time

import numpy as np

from caldgemm import Config
from caldgemm.diagnostics.verification import QuickCheck, fill_random
from caldgemm.engine.engine import ImplicitEngine


def main(mode: str, edge: str, devices: str) -> None:
    n, share = int(edge), 0.0
    a, b = (fill_random(np.empty((n, n)), seed) for seed in (1, 2))
    check, start = QuickCheck(1.0, a, b), time.perf_counter()
    if mode == "numpy":
        c, seconds = a @ b, time.perf_counter() - start
    else:  # as `caldgemm.matmul` makes its engine
        engine = ImplicitEngine(Config(devices=devices, use_blas=False) if devices else None)
        c, seconds = engine.matmul(a, b), time.perf_counter() - start
        if report := engine.last_report:
            share = sum(one.flops for one in report.workers if one.backend) / report.flops
        if mode == "fill-cache":
            engine.plan(n, n, n)  # which waits for all that the call has left undone
    if not (verdict := check.check(c)).passed:
        sys.exit(f"the product is wrong: {verdict}")
    print(json.dumps([seconds, share]))


if __name__ == "__main__":
    main(*sys.argv[1:])
