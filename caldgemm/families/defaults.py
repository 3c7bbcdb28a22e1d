"""The choice of a device's built-in kernel."""

import logging
from dataclasses import dataclass

from caldgemm.backends.discovery import context_of
from caldgemm.errors import BuildError
from caldgemm.families import timing
from caldgemm.families.base import Variant
from caldgemm.families.cpu import Cpu
from caldgemm.families.portable import Portable
from caldgemm.families.tensor_core import TensorCore
from caldgemm.interfaces.device import Device
from caldgemm.interfaces.kernel import BuiltinPlugin, Kernel, Target

_log = logging.getLogger(__name__)

# Where two families suit a device, the earlier one is the faster.
FAMILIES: dict[str, type[Variant]] = {kind.family: kind for kind in (Cpu, TensorCore, Portable)}
# Other generations have the FP64 tensor-core instruction too, but few units that run it.
_FAST_TENSOR_CORES = (8, 0), (9, 0), (10, 0)


def default_variants(device: Device) -> list[Variant]:
    """Return the variants that may work on the device, fastest first."""
    variants = (variant for kind in FAMILIES.values() for variant in kind.defaults_for(device))
    return [variant for variant in variants if not variant.obstacle(device)]


def contenders(device: Device) -> list[Variant]:
    """Return the variant that the device gets, or the two between which a measurement decides."""
    variants = default_variants(device)[:2]
    is_open = device.capability not in (None, *_FAST_TENSOR_CORES)
    has_tensor_cores = any(isinstance(variant, TensorCore) for variant in variants)
    return variants if is_open and has_tensor_cores else variants[:1]


@dataclass(frozen=True)
class Builtin(BuiltinPlugin):
    """The plugin in force when the user names none: the first variant that builds."""

    tuned: Variant | None = None

    def build(self, target: Target) -> Kernel:
        device = context_of(target).device
        failure = BuildError(f"no built-in kernel fits the limits of {device.name}")
        first = self.tuned
        if first is None and len(rivals := contenders(device)) > 1:
            first = timing.fastest(rivals, target)
        for variant in filter(None, [first, *default_variants(device)]):
            try:
                return variant.build(target)
            except BuildError as error:
                _log.warning("trying the next kernel, since %s", error)
                failure = error
        raise failure
