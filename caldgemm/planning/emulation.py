"""The choice between a plan on the native kernels and one that emulates."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from caldgemm.errors import ConfigError
from caldgemm.planning.facts import DeviceFacts, Shape
from caldgemm.planning.plan import Plan


def faster_plan(
    shape: Shape, devices: Sequence[DeviceFacts], plan_on: Callable[[Sequence[DeviceFacts]], Plan]
) -> Plan:
    """Plan natively, and again with each device emulating where that multiplies faster."""
    native = plan_on(devices)
    if shape.defies_emulation:
        return _noting(native, "samples fail the error bound")
    emulating = [_faster_kernel(shape, device) for device in devices]
    reason = "that would not be faster here"
    if any(device.emulation for device in emulating):
        try:
            if shape.was_rejected:
                return plan_on(list(map(_at_native_speed, devices, emulating)))
            if _is_faster(plan := plan_on(emulating), native):
                return replace(plan, ends_at_rejection=native.has_blas and native.dynamic)
        except ConfigError as error:  # its panels do not fit the budget or the user's tile
            reason = str(error)
    if native.devices and any(device.emulating for device in devices):
        return _noting(native, reason)
    return native


def _noting(native: Plan, reason: str) -> Plan:
    return replace(native, notes=(*native.notes, f"nothing is emulated, since {reason}"))


def _at_native_speed(native: DeviceFacts, emulating: DeviceFacts) -> DeviceFacts:
    """Expect every step to be rejected. If they pass after all, the device steals BLAS's tiles."""
    if (emulation := emulating.emulation) is None:
        return native
    rates = replace(emulation.rates, kernel_flops=native.rates.kernel_flops, depth_overhead=0.0)
    return replace(emulating, rates=native.rates, emulation=replace(emulation, rates=rates))


def _is_faster(plan: Plan, native: Plan) -> bool:
    """Compare the two. The cost model's benchmark replaces this, to time the loser too."""
    return plan.seconds < native.seconds


def _faster_kernel(shape: Shape, device: DeviceFacts) -> DeviceFacts:
    """Compare the two kernels on one whole step. A shallow product fails here, with no search."""
    if device.emulating is None or device.emulating.emulation is None:
        return device
    rates = device.emulating.emulation.rates
    seconds = shape.flops * (1 + rates.depth_overhead / shape.k) / rates.kernel_flops
    seconds += shape.count * (shape.m + shape.n) * shape.k / rates.packed_elements
    return device.emulating if seconds < shape.flops / device.rates.kernel_flops else device
