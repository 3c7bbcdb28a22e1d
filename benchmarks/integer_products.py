"""This times each variant's integer products beside torch._int_mm, and its whole emulated step.

The operands stay on the device. They are uniform random numbers, and for PyTorch random bytes.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import peers
from harness import Referee, Timing, print_header, print_row, run_script

from caldgemm.backends.discovery import context_of
from caldgemm.backends.selection import select
from caldgemm.diagnostics.verification import fill_random
from caldgemm.execution.problem import Operands
from caldgemm.families.defaults import Builtin
from caldgemm.families.ozaki import OzakiKernel, candidates
from caldgemm.families.ozaki.moduli import USUAL_COUNT
from caldgemm.interfaces.context import Queue
from caldgemm.interfaces.device import Link
from caldgemm.on_device.trial import TrialProduct

_PEER = "torch._int_mm"
# At its power cap a GPU's clock follows the last second's work, so turns are long and alternate.
_TURN_SECONDS = 0.5

# Enqueues the work once; waits for all that is enqueued.
Contender = tuple[Callable[[], object], Callable[[], object]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu:0", help="a device filter")
    parser.add_argument("--size", type=int, default=8192, help="m, n and k; a multiple of 256")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    device, size = select(arguments.device)[0], arguments.size
    target = device.target()
    native, queue = Builtin().build(target), context_of(target).queue()
    a, b = (fill_random(np.empty((size, size)), seed) for seed in (1, 2))
    referee = Referee(Operands(1.0, a, b, 0.0, np.empty((size, size))))

    contenders: dict[tuple[str, str], Contender] = {}
    for variant in candidates(device):
        kernel = variant.build(target, native)
        name = f"{kernel.facts.name}, {kernel.block.rows}×{kernel.block.columns}, {variant.dot}"
        products, step = _ours(kernel, device.link(target), queue, referee)
        contenders[name, "products"], contenders[name, "step"] = products, step
    if peers.library("torch") is not None:
        contenders[_PEER, "products"] = _torch(size)

    timings = {key: Timing(2 * size**3) for key in contenders}
    repeats = {key: max(1, round(_TURN_SECONDS / _turn(one, 1))) for key, one in contenders.items()}
    for _ in range(arguments.rounds):
        for key, contender in contenders.items():
            timings[key].samples.append(_turn(contender, repeats[key]))

    peer = timings.get((_PEER, "products"))
    print_header([f"{device.name}, {size}³", "Integer TOP/s", f"Over {_PEER}", "Step, TFLOP/s"])
    for name in dict.fromkeys(name for name, _ in timings):
        timing = timings[name, "products"]
        ratio = f"{peer.seconds / timing.seconds:.2f}×" if peer else "missing"
        rate = f"{USUAL_COUNT * timing.teraflops:.4g}"
        print_row([name, rate, ratio, timings.get((name, "step"), "-")])


def _turn(contender: Contender, repeats: int) -> float:
    enqueue, finish = contender
    start = time.perf_counter()
    for _ in range(repeats):
        enqueue()
    finish()
    return (time.perf_counter() - start) / repeats


def _ours(
    kernel: OzakiKernel, link: Link, queue: Queue, referee: Referee
) -> tuple[Contender, Contender]:
    """Return the integer products alone, and with the reconstruction. Neither has packing."""
    step = TrialProduct(link, kernel, referee.operands.a, referee.operands.b)
    if step.certificate.moduli != USUAL_COUNT:
        raise SystemExit(f"the product is not certified with {USUAL_COUNT} moduli")
    referee.verify(kernel.facts.name, step.result())

    (scratch,) = step.buffers["scratch"]

    def products() -> None:
        kernel.integer_products(queue, *step.panels, USUAL_COUNT, scratch, [])

    return (products, queue.finish), (step.launch_packed, link.drain)


def _torch(size: int) -> Contender:
    """Run one product for each modulus. cuBLAS is fastest with k contiguous in both operands."""
    torch = peers.library("torch")
    a, b = torch.randint(-128, 128, (2, size, size), dtype=torch.int8, device="cuda")
    b = b.T
    c = torch._int_mm(a, b)
    if not torch.equal(c.double(), a.double() @ b.double()):
        raise SystemExit(f"{_PEER} gave a wrong result")
    return lambda: [torch._int_mm(a, b, out=c) for _ in range(USUAL_COUNT)], torch.cuda.synchronize


if __name__ == "__main__":
    run_script(main, "--device cpu:0 --size 256")
