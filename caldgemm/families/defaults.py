"""Which built-in kernel a device gets."""

import logging
from dataclasses import dataclass

import pyopencl as cl

from caldgemm.errors import BuildError
from caldgemm.families.base import Cpu, Portable, TensorCore, Variant
from caldgemm.interfaces.kernel import Kernel, Target

_log = logging.getLogger(__name__)


def default_variants(device: cl.Device) -> list[Variant]:
    """The variants that may work on the device, fastest first."""
    variants: list[Variant] = []
    if device.type & cl.device_type.CPU:
        # Twelve sums suit AVX2's 16 registers, and sixteen suit the 32 of AVX-512 and NEON.
        width = device.native_vector_width_double
        wide = Cpu(item_rows=8, item_columns=16, width=8, group_columns=4)
        narrow = Cpu(item_rows=4, item_columns=8, width=2)
        variants.append(wide if width >= 8 else Cpu() if width >= 4 else narrow)
    elif "cl_nv_device_attribute_query" in device.extensions:
        capability = device.compute_capability_major_nv, device.compute_capability_minor_nv
        if capability >= (9, 0):
            variants.append(TensorCore("M16N8K8"))
        elif capability == (8, 0):
            variants.append(TensorCore("M8N8K4"))
        variants.append(
            Portable(group_columns=8, group_rows=8, item_rows=8, item_columns=8, step=16)
        )
    variants += [Portable(), Portable(group_columns=8, group_rows=8)]
    return [variant for variant in variants if not variant.obstacle(device)]


@dataclass(frozen=True)
class Builtin:
    """The plugin in force when the user names none: the first variant that builds."""

    tuned: Variant | None = None

    def build(self, target: Target) -> Kernel:
        failure = BuildError(f"no built-in kernel fits the limits of {target.device.name}")
        for variant in filter(None, [self.tuned, *default_variants(target.device)]):
            try:
                return variant.build(target)
            except BuildError as error:
                _log.warning("trying the next kernel, since %s", error)
                failure = error
        raise failure
