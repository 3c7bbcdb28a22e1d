"""Checks and preparations for a launch, which the adapters of outside kernels share."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.errors import ConfigError, PluginError
from caldgemm.interfaces.kernel import Product, Target


def cleared_if_beta_is_zero(
    queue: cl.CommandQueue, product: Product, wait_for: Sequence[cl.Event]
) -> Sequence[cl.Event]:
    """Zero c if beta is 0, since 0 * c would keep a NaN. Return what the kernel must wait for."""
    if product.beta != 0:
        return wait_for
    c_bytes = product.rows * product.columns * DOUBLE_BYTES
    return [cl.enqueue_fill_buffer(queue, product.c, np.zeros(1), 0, c_bytes, wait_for)]


def check_fixed_work_group(name: str, group: tuple[int, int], target: Target) -> None:
    """Raise unless the user and the device both allow a kernel's one work-group size."""
    (x, y), device = group, target.device
    if target.work_group not in (None, (x, y), x * y):
        raise ConfigError(
            f"work_group {target.work_group} cannot work for the {name} kernel; only {x}x{y} can"
        )
    limit_x, limit_y = device.max_work_item_sizes[:2]
    if x * y > device.max_work_group_size or x > limit_x or y > limit_y:
        raise PluginError(
            f"the {name} kernel needs work-groups of {x}x{y}, and those of {device.name} hold at "
            f"most {device.max_work_group_size} items, {limit_x} along x and {limit_y} along y"
        )
