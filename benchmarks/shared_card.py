"""The default engine beside PyTorch on one card: the memory that it leaves, and what that costs.

Rates are in TFLOP/s, from plain arrays. Every timed result is verified.
"""

import argparse
from functools import partial

from harness import Arena, Referee, Timing, against, fill_normal, run_script

import caldgemm
from caldgemm.diagnostics.workload import Workload

_SHARE_FOR_PYTORCH, _SPEED_TARGET, _REPEATS = 0.9, 1.65, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=32768, help="the order of the matrices")
    n = parser.parse_args().n
    import torch

    wanted_bytes = int(_SHARE_FOR_PYTORCH * torch.cuda.mem_get_info()[1])
    workload = Workload(m=n, n=n, k=n, alpha=1.0, beta=0.0)
    operands = Arena([workload], pinned=False, fill=fill_normal).operands(workload)
    referee, arrays = Referee(operands), (operands.a, operands.b, operands.c)

    def timed(name: str, run: partial[caldgemm.arrays.Matrix]) -> Timing:
        samples = [referee.time(name, run) for _ in range(1 + _REPEATS)]
        return Timing(operands.flops, samples[1:])

    default = timed("default", partial(caldgemm.matmul, *arrays))
    caldgemm.matmul(*arrays)
    torch.zeros(wanted_bytes, dtype=torch.uint8, device="cuda")
    print(f"PyTorch got {_SHARE_FOR_PYTORCH:.0%} of the card straight after a product.")
    torch.cuda.empty_cache()
    with caldgemm.Engine(caldgemm.Config(emulation=False)) as engine:
        native = timed("native", partial(engine.matmul, *arrays))
    ratio = against(native.seconds / default.seconds, _SPEED_TARGET)
    print(f"Repeated, it runs at {default}, against {native} natively: {ratio}")


if __name__ == "__main__":
    run_script(main, without_gpu="emulation.py --scale 64, since this script needs one")
