"""The cost model's few rates, measured for each machine and stored.

A first measurement is provisional, since the machine may have been busy. So is a correction. Such
rates are measured again after an hour, and those that two measurements agree on after a week.
"""

import math
import platform
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, astuple, fields, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.cpu.copiers import Copiers, compiled
from caldgemm.interfaces.device import Device, Link
from caldgemm.interfaces.emulation import EmulatingKernel
from caldgemm.interfaces.kernel import Kernel, KernelFacts
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.on_device.trial import TrialProduct
from caldgemm.planning import corrections
from caldgemm.planning.facts import DeviceRates, EmulationRates, HostRates
from caldgemm.system.cache import Record, UnreadableRecordError, stored_field
from caldgemm.system.lifecycle import RUNTIME

Rates = TypeVar("Rates", DeviceRates, EmulationRates, HostRates)

FORMAT_VERSION = 1
NOMINAL_HOST_RATES = HostRates(blas_flops_per_thread=30e9, copy_per_thread=5e9, copy_total=30e9)
# The kernel's rates in these two are for one compute unit.
_NOMINAL_CPU_RATES = DeviceRates(25e9, upload=8e9, download=8e9, duplex=10e9)
_NOMINAL_GPU_RATES = DeviceRates(40e9, upload=25e9, download=25e9, duplex=40e9)
# The most FP64 flops a second of one multiprocessor, by NVIDIA's generation. Others have far less.
_NVIDIA_FP64 = {(6, 0): 80e9, (7, 0): 85e9, (8, 0): 160e9, (9, 0): 400e9, (10, 0): 230e9}
_OTHER_NVIDIA_FP64 = 10e9
_NOMINAL_PACKED_ELEMENTS = 0.35e9  # a second, for one compute unit that emulates
_NOMINAL_DEPTH_OVERHEAD = 600.0
# Under a smaller budget, the sizes that fit are too small to tell anything.
LEAST_BUDGET_BYTES = 256 << 20
_LONG_ENOUGH_SECONDS = 0.015
_SUSTAINED_SECONDS = 0.25  # integer products reach the power cap, which a short burst escapes
# BLAS's threads spin on every core for up to this long after a call, which slows the copiers.
_BLAS_SPIN_SECONDS = 0.2
_COPY_ELEMENTS = 1 << 23
_COPY_ROW = 4096
_REPEATS = 3
_PROVISIONAL_SECONDS, KEPT_SECONDS = 3600, 7 * 24 * 3600

_known: dict[Record, tuple[Any, float]] = {}  # with the time from which the file decides again


def nominal_device_rates(device: Device, kernel: Kernel) -> DeviceRates:
    """Guess the rates, alike on every run. A built-in kernel's family declares its own rate."""
    usual = _NOMINAL_CPU_RATES if device.type == "cpu" else _NOMINAL_GPU_RATES
    per_unit = getattr(kernel, "nominal_flops_per_unit", usual.kernel_flops)
    flops = per_unit * device.compute_units
    if device.capability:
        flops = min(flops, nominal_card_flops(device.capability, device.compute_units))
    return replace(usual, kernel_flops=flops)


def nominal_card_flops(capability: tuple[int, int], compute_units: int) -> float:
    """Guess the FP64 rate of a good kernel on an NVIDIA card."""
    return _NVIDIA_FP64.get(capability, _OTHER_NVIDIA_FP64) * compute_units


def nominal_emulation_rates(device: Device, kernel_flops: float) -> EmulationRates:
    packed_elements = _NOMINAL_PACKED_ELEMENTS * device.compute_units
    return EmulationRates(kernel_flops, _NOMINAL_DEPTH_OVERHEAD, packed_elements)


def device_record(device: Device, kernel: KernelFacts) -> Record:
    key = (*device.key, str(device.compute_units), repr(kernel))
    return Record("calibration", FORMAT_VERSION, key, KEPT_SECONDS)


def host_record(threads: int, blas_threads: int) -> Record:
    key = ("host", platform.node(), np.__version__, str(threads), str(blas_threads))
    copier = "C" if compiled().library else "NumPy"
    return Record("calibration", FORMAT_VERSION, (*key, copier), KEPT_SECONDS)


def remembered(record: Record, kind: type[Rates], measure: Callable[[], Rates]) -> Rates:
    """Return the rates that this process knows, else the stored ones, else measure them now."""

    def measure_with_content() -> tuple[Rates, dict[str, Any]]:
        rates, is_confirmed = measure(), False
        with suppress(UnreadableRecordError):
            if earlier := replace(record, lifetime_seconds=math.inf).read(partial(_parse, kind)):
                low, high = sorted(astuple(one)[0] for one in (rates, earlier))  # of arithmetic
                is_confirmed = high < corrections.MARGIN * low
        return rates, asdict(rates) if is_confirmed else _provisional(rates)

    known: Rates | None = _known_now(record)
    read = partial(_in_force, kind)
    return known or _learn(record, record.read_or_measure(read, measure_with_content))


def recalled(record: Record, kind: type[Rates]) -> Rates | None:
    """Return the rates if they are known without measuring."""
    with suppress(UnreadableRecordError):
        if not _known_now(record) and (stored := record.read(partial(_in_force, kind))):
            _learn(record, stored)
    known: Rates | None = _known_now(record)
    return known


def correct(record: Record, rates: Rates) -> None:
    """Replace the known and the stored rates by those that a real call has proven."""
    _learn(record, rates)
    with suppress(UnreadableRecordError, OSError):
        record.read(partial(_parse, type(rates)))  # an unreadable file is left alone
        record.write(_provisional(rates))


def forget(record: Record) -> None:
    """Have these rates measured again."""
    _known.pop(record, None)
    with suppress(OSError):
        record.path.unlink()


def measure_host(threads: int, blas_threads: int) -> HostRates:
    def multiply(size: int) -> float:
        a, b, c = _noise(size), _noise(size), np.empty((size, size))
        return _best_seconds(lambda: RUNTIME.without_fork(np.matmul, a, b, c))

    blas_flops = _flops_per_second(multiply, largest=2048)
    blas_idle_at = time.perf_counter() + _BLAS_SPIN_SECONDS
    # The arrays are larger than a cache, as when staging.
    source, target = np.empty((2, 4 * _COPY_ELEMENTS // _COPY_ROW, _COPY_ROW))

    def copy_rate(copiers: Copiers, rows: int, beta: float) -> float:
        merge = partial(copiers.merge, target[:rows], source[:rows], beta)
        return source[:rows].nbytes / _best_seconds(merge)

    with closing(Copiers(threads)) as together, closing(Copiers(1)) as alone:
        together.merge(source, np.broadcast_to(1.0, source.shape), 0.0)
        while time.perf_counter() < blas_idle_at:  # a warm-up, since new threads start slowly
            together.merge(target, source, 0.0)
        copy_total, add_total = (copy_rate(together, len(source), beta) for beta in (0.0, 1.0))
        copy_per_thread = copy_rate(alone, len(source) // 8, 0.0)
    return HostRates(blas_flops / blas_threads, copy_per_thread, copy_total, copy_total / add_total)


def measure_device(
    link: Link, kernel: Kernel, pinned: Callable[[int], Matrix], budget_bytes: int
) -> DeviceRates:
    def multiply(size: int) -> float:
        RUNTIME.end_if_exiting()
        product = TrialProduct(link, kernel, _noise(size), _noise(size))
        return min(product.run() for _ in range(_REPEATS - 1))

    # The budget must hold two raw panels, two packed ones and C.
    facts, fitting = kernel.facts, math.isqrt(budget_bytes // (6 * 8))
    largest = min(filter(None, (4096, fitting, facts.max_tile, facts.max_depth)))
    kernel_flops = _flops_per_second(multiply, largest)

    up, down = pinned(2 * _COPY_ELEMENTS).reshape(2, 1, _COPY_ELEMENTS)
    up.fill(1.0)
    upload = partial(link.upload, up, DeviceMatrix.in_rows(link.allocate(up.nbytes), up.shape))
    download = partial(
        link.download, down, DeviceMatrix.in_rows(link.allocate(up.nbytes), up.shape)
    )
    return DeviceRates(
        kernel_flops,
        upload=up.nbytes / _best_seconds(lambda: link.wait([upload()])),
        download=up.nbytes / _best_seconds(lambda: link.wait([download()])),
        duplex=2 * up.nbytes / _best_seconds(lambda: link.wait([upload(), download()])),
    )


def measure_emulation(link: Link, kernel: EmulatingKernel, budget_bytes: int) -> EmulationRates:
    """Time a deep step and a shallow one, whose difference is the integer products alone."""

    def time_step(size: int, depth: int, seconds: float) -> tuple[float, float]:
        RUNTIME.end_if_exiting()
        a = _noise(size)[:, :depth]
        product = TrialProduct(link, kernel, a, a[::-1].T)
        whole = min(product.run() for _ in range(_REPEATS))
        once = min(product.run_packed() for _ in range(_REPEATS))
        return whole - once, product.run_packed(math.ceil(seconds / once)) if seconds else once

    # Two raw panels, two packed ones and C, and the residues of the last three.
    element_bytes = 3 * 8 + 2 * kernel.facts.panel_element_bytes + 3 * kernel.residues.moduli
    size, largest = 256, min(4096, math.isqrt(budget_bytes // element_bytes))
    while time_step(size, size, 0.0)[1] < _LONG_ENOUGH_SECONDS and 2 * size <= largest:
        size *= 2
    packing, deep = time_step(size, size, _SUSTAINED_SECONDS)
    _, shallow = time_step(size, size // 4, _SUSTAINED_SECONDS / 2)
    # On a busy machine, the differences could be anything.
    per_depth = min(max((deep - shallow) / (size - size // 4), deep / size / 2), deep / (size + 1))
    packing = max(packing, deep / size)
    return EmulationRates(2 * size**2 / per_depth, deep / per_depth - size, 2 * size**2 / packing)


def _flops_per_second(seconds_at: Callable[[int], float], largest: int) -> float:
    """Measure a rate, doubling the size until the time is long enough to trust."""
    size = min(256, largest)
    while (seconds := seconds_at(size)) < _LONG_ENOUGH_SECONDS and 2 * size <= largest:
        size *= 2
    return 2 * size**3 / seconds


def _best_seconds(operation: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        operation()
        times.append(time.perf_counter() - start)
    return min(times)


def _noise(size: int) -> Matrix:
    """Return a matrix that is random enough to draw real power, and quick to make."""
    return np.resize(np.random.default_rng(0).standard_normal(65521), (size, size))


def _known_now(record: Record) -> Any:
    rates, until = _known.get(record, (None, 0.0))
    return rates if time.time() < until else None


def _learn(record: Record, rates: Rates) -> Rates:
    _known[record] = rates, time.time() + _PROVISIONAL_SECONDS
    return rates


def _provisional(rates: Rates) -> dict[str, Any]:
    return asdict(rates) | {"provisional_until": round(time.time()) + _PROVISIONAL_SECONDS}


def _in_force(kind: type[Rates], stored: dict[str, Any]) -> Rates | None:
    rates = _parse(kind, stored)
    return rates if time.time() < stored.get("provisional_until", math.inf) else None


def _parse(kind: type[Rates], stored: dict[str, Any]) -> Rates:
    values = {one.name: float(stored_field(stored, one.name, float, int)) for one in fields(kind)}
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"the field {name} must be positive and finite, not {value}")
    return kind(**values)
