"""What a real run proves about the rates that it was planned with.

A busy machine makes a measurement too low and never too high. So a run that beats a rate disproves
it, while a slow run proves nothing, and rates only rise.
"""

from dataclasses import replace

from caldgemm.planning.facts import DeviceRates, EmulationRates, HostRates
from caldgemm.planning.plan import DevicePlan
from caldgemm.report import WorkerReport

# Easy data, such as zeros, draws less power and takes fewer moduli than the data of a measurement.
MARGIN = 1.2


def device_rates(rates: DeviceRates, seen: WorkerReport) -> DeviceRates:
    up, down = seen.bytes_to_device / seen.seconds, seen.bytes_from_device / seen.seconds
    link = _proven(max(up / rates.upload, down / rates.download, (up + down) / rates.duplex))
    kernel = _proven((seen.flops - seen.emulated_flops) / seen.seconds / rates.kernel_flops)
    return DeviceRates(
        kernel * rates.kernel_flops, link * rates.upload, link * rates.download, link * rates.duplex
    )


def emulation_rates(rates: EmulationRates, plan: DevicePlan, seen: WorkerReport) -> EmulationRates:
    assert plan.facts.emulation is not None
    depth = plan.sizes.depth
    step = replace(plan.facts.emulation, rates=rates).rates_at(depth)
    least_seconds = seen.emulated_flops * (1 + step.depth_overhead / depth) / step.kernel_flops
    factor = _proven(least_seconds / seen.seconds)
    return EmulationRates(
        factor * rates.kernel_flops, rates.depth_overhead, factor * rates.packed_elements
    )


def host_rates(rates: HostRates, seen: WorkerReport, blas_threads: int) -> HostRates:
    if seen.kind == "blas":
        # Fewer threads are each faster, so the rate is credited to all that it was measured with.
        per_thread = seen.flops / seen.seconds / max(seen.threads, blas_threads)
        factor = _proven(per_thread / rates.blas_flops_per_thread)
        return replace(rates, blas_flops_per_thread=factor * rates.blas_flops_per_thread)
    copied = seen.bytes_staged / seen.seconds
    each = _proven(copied / max(1, seen.threads) / rates.copy_per_thread)
    total = _proven(copied / rates.copy_total)
    return replace(
        rates, copy_per_thread=each * rates.copy_per_thread, copy_total=total * rates.copy_total
    )


def _proven(factor: float) -> float:
    return factor if factor > MARGIN else 1.0
