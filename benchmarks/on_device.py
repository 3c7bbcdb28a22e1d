"""The kernels alone, packing included, beside cuBLAS and CLBlast."""

import runpy
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import peers
import pyopencl as cl
from harness import Referee, Timing, against, print_header, print_row

from caldgemm import PluginError
from caldgemm.arrays import Matrix
from caldgemm.execution.problem import Operands
from caldgemm.families.defaults import default_variants
from caldgemm.families.tensor_core import TensorCore
from caldgemm.interfaces.device import Device
from caldgemm.on_device.trial import TrialProduct, open_alone

_CLBLAST_PLUGIN = Path(__file__).parents[1] / "thirdparty_plugins" / "clblast_plugin.py"
# At its power cap a GPU's clock follows the last second's work, so turns are long and alternate.
_TURN_SECONDS = 0.5
_ROUNDS = 7
_TARGETS = (
    ("tensor_core", "cuBLAS", 1.0),
    ("portable", "cuBLAS", 0.3),
    ("portable", "CLBlast", 1.6),
)

# Runs the product some number of times; fetches the result.
Contender = tuple[Callable[[int], object], Callable[[], Matrix]]


def race_kernels(device: Device, operands: Operands) -> None:
    contenders: dict[str, Contender] = {}
    for variant in default_variants(device):
        if variant.family not in contenders:
            product = TrialProduct(*open_alone(device, variant), operands.a, operands.b)
            contenders[variant.family] = product.run, product.result
    if peers.library("torch") is not None:
        (cublas := peers.OnDevice(operands)).upload()
        contenders["cuBLAS"] = cublas.multiply, cublas.download
    if clblast := _clblast(device, operands):
        contenders["CLBlast"] = clblast

    fast = {
        name: contenders.pop(name) for name in (TensorCore.family, "cuBLAS") if name in contenders
    }
    timings = _take_turns(fast, operands, _ROUNDS) | _take_turns(contenders, operands, 3)
    print_header(["On the device, 8192", "TFLOP/s", "Ratios"])
    for name in dict.fromkeys([*timings, "cuBLAS", "CLBlast"]):
        ratios = [
            f"{against(timings[peer].seconds / timings[name].seconds, target)} {peer}"
            for ours, peer, target in _TARGETS
            if ours == name and peer in timings
        ]
        print_row([name, timings.get(name, "missing"), "; ".join(ratios) or "-"])


def _take_turns(
    contenders: dict[str, Contender], operands: Operands, rounds: int
) -> dict[str, Timing]:
    def seconds_each(name: str, repeats: int) -> float:
        start = time.perf_counter()
        contenders[name][0](repeats)
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name in contenders:
        seconds_each(name, 1)
        repeats[name] = max(1, round(_TURN_SECONDS / seconds_each(name, 1)))
        seconds_each(name, 2 * repeats[name])
    timings = {name: Timing(operands.flops) for name in contenders}
    for _ in range(rounds):
        for name, timing in timings.items():
            timing.samples.append(seconds_each(name, repeats[name]))
    referee = Referee(operands)
    for name, (_, result) in contenders.items():
        referee.verify(name, result())
    return timings


def _clblast(device: Device, operands: Operands) -> Contender | None:
    binding = runpy.run_path(str(_CLBLAST_PLUGIN))
    if device.backend != "opencl":
        return None
    try:
        binding["load_dgemm"]()
    except PluginError:
        return None
    context = device.target().context
    queue, (m, k), n = cl.CommandQueue(context), operands.a.shape, operands.b.shape[1]
    result = np.zeros((m, n))
    a, b, c = (
        cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=matrix)
        for matrix in (operands.a, operands.b, result)
    )

    def run(repeats: int) -> None:
        for _ in range(repeats):
            binding["enqueue_dgemm"](queue, m, n, k, 1.0, a, b, 0.0, c)
        queue.finish()

    def fetch() -> Matrix:
        cl.enqueue_copy(queue, result, c)
        return result

    return run, fetch
