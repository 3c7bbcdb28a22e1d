"""This module chooses the built-in kernel that a device gets."""

import logging
from dataclasses import dataclass

import pyopencl as cl

from caldgemm.errors import BuildError
from caldgemm.families.base import Variant
from caldgemm.families.cpu import Cpu
from caldgemm.families.portable import Portable
from caldgemm.families.tensor_core import TensorCore
from caldgemm.interfaces.kernel import Kernel, Target

_log = logging.getLogger(__name__)

# Where two families suit a device, the earlier one is the faster.
FAMILIES: dict[str, type[Variant]] = {kind.family: kind for kind in (Cpu, TensorCore, Portable)}


def default_variants(device: cl.Device) -> list[Variant]:
    """Return the variants that may work on the device, fastest first."""
    variants = (variant for kind in FAMILIES.values() for variant in kind.defaults_for(device))
    return [variant for variant in variants if not variant.obstacle(device)]


@dataclass(frozen=True)
class Builtin:
    """This plugin is in force when the user names none. It takes the first variant that builds."""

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
