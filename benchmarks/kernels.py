"""The kernels with their data on the device, packing and certifying included."""

from collections.abc import Callable, Iterator

from benchmarks.harness import peers, rows
from benchmarks.harness.bench import Bench
from benchmarks.harness.operands import Arena, ProductReferee, cube
from benchmarks.harness.rows import Row, row
from benchmarks.harness.timing import BenchmarkError, Contender, Pace, ready
from caldgemm.arrays import Matrix
from caldgemm.execution.problem import Operands
from caldgemm.families import ozaki
from caldgemm.families.defaults import Builtin, default_variants
from caldgemm.interfaces.device import Device
from caldgemm.interfaces.kernel import Plugin
from caldgemm.on_device.trial import TrialProduct, open_alone

PRODUCT = cube(8192)
# At its power cap a GPU's clock follows the last second's work, so the bursts are long.
PACE = Pace(samples=1, burst_seconds=0.5)


class ResidentReferee:
    """The referee of calls that leave their result on the device, and return how to fetch it."""

    def __init__(self, operands: Operands) -> None:
        self._on_host = ProductReferee(operands)

    def prepare(self) -> None:
        self._on_host.prepare()

    def error(self, fetch: Callable[[], Matrix]) -> float:
        return self._on_host.error(fetch())


def measure(bench: Bench) -> Iterator[Row]:
    """Each kernel alone, beside cuBLAS."""
    device, operands = bench.device, Arena(bench, [PRODUCT], pinned=False).operands(PRODUCT)
    contenders: dict[str, Contender] = {}
    for variant in default_variants(device):
        if (name := f"FP64 {variant.family.replace('_', ' ')}") not in contenders:
            contenders[name] = native(device, variant, operands)
    for one in ozaki.candidates(device):
        if (name := f"int8 {one.name}, {one.block.rows} × {one.block.columns}") not in contenders:
            contenders[name] = emulating(device, one, operands)
    peer = "PyTorch" if device.type == "cpu" else "cuBLAS"
    if torch := peers.Torch.beside(device):
        (tensors := peers.Tensors(torch, operands)).upload()
        contenders[peer] = _resident(tensors.multiply, tensors.download)
    timings = bench.race(contenders, ResidentReferee(operands), PACE)
    for name, timing in timings.items():
        rate, gain = (
            rows.teraflops(operands.flops, timing),
            rows.speed_up(timing, timings.get(peer)),
        )
        yield row("Kernels", {"Kernel": name, "TFLOP/s": rate, f"To {peer}": gain})


def native(device: Device, variant: Plugin, operands: Operands) -> Contender:
    product = TrialProduct(*open_alone(device, variant), operands.a, operands.b)
    return _resident(product.run, product.result)


def emulating(device: Device, variant: ozaki.Ozaki, operands: Operands) -> Contender:
    link, fallback = open_alone(device, Builtin())
    kernel = variant.build(device.target(), fallback)
    product = TrialProduct(link, kernel, operands.a, operands.b)
    if not product.certificate.moduli:
        raise BenchmarkError(f"{kernel.facts.name} rejects the data, so it would run in FP64")
    return _resident(product.run, product.result)


def _resident(multiply: Callable[[], object], fetch: Callable[[], Matrix]) -> Contender:
    def run() -> Callable[[], Matrix]:
        multiply()
        return fetch

    return ready(run)
