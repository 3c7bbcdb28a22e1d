"""How each matrix travels to and from a device: directly, or through host threads."""

from dataclasses import dataclass
from functools import partial

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.config import Config, Output
from caldgemm.planning.facts import DeviceFacts, Shape, Storage


@dataclass(frozen=True)
class Routes:
    direct_a: bool
    direct_b: bool
    direct_c: bool
    host_share: float  # of the tiles, for which the host applies beta: GPU_C=0
    output: Output

    def merges_on_host(self, ordinal: int) -> bool:
        """Say whether the host merges a device's n-th tile. Modes alternate, to keep both busy."""
        return int((ordinal + 1) * self.host_share) > int(ordinal * self.host_share)

    @property
    def stages(self) -> bool:
        """Whether anything passes through staging memory."""
        direct_result = self.direct_c and self.host_share == 0
        return not (self.direct_a and self.direct_b and direct_result)

    def staged_bytes(self, shape: Shape) -> tuple[int, int, int]:
        """Return the bytes of A, B and C that cannot be copied directly."""
        a, b, c = (count * DOUBLE_BYTES for count in shape.elements)
        return a * (not self.direct_a), b * (not self.direct_b), c * (not self.direct_c)

    def c_uploads(self, shape: Shape) -> float:
        """Return the share of C that is uploaded."""
        return (1 - self.host_share) * shape.reads_c

    def c_host_passes(self) -> float:
        """Return the share of the result that host threads write."""
        return self.host_share if self.direct_c and self.output == "device" else 1.0


def choose_routes(shape: Shape, config: Config, device: DeviceFacts, copy_rate: float) -> Routes:
    def is_direct(operand: Storage) -> bool:
        is_reachable = operand.window and (operand.pinned or device.is_cpu)
        return config.gpu_c is not False and is_reachable and not shape.is_complex

    direct_a, direct_b = is_direct(shape.a), is_direct(shape.b)
    direct_c = is_direct(shape.c) and not shape.needs_host_merge
    integrated = device.shares_host_memory and not device.is_cpu
    output = config.output or ("host" if integrated else "device")
    routes = partial(Routes, direct_a, direct_b, direct_c, output=output)
    if shape.needs_host_merge:
        return routes(host_share=1.0)
    if config.gpu_c is not None:
        return routes(host_share=0.0 if config.gpu_c else 1.0)
    if not direct_c or output == "host":
        return routes(host_share=1.0)
    if device.is_cpu or not shape.reads_c:
        return routes(host_share=0.0)

    # Uploading C loads the link and merging it loads the host: balance the two.
    a_bytes, b_bytes = shape.m * shape.k * DOUBLE_BYTES, shape.k * shape.n * DOUBLE_BYTES
    c_bytes = shape.m * shape.n * DOUBLE_BYTES
    staged_bytes = a_bytes * (not direct_a) + b_bytes * (not direct_b)
    rates = device.rates

    def seconds(host_share: float) -> float:
        up = a_bytes + b_bytes + (1 - host_share) * c_bytes
        link = max(up / rates.upload, c_bytes / rates.download, (up + c_bytes) / rates.duplex)
        host = (staged_bytes + host_share * c_bytes) / copy_rate
        # Uploads come first, so merging starts late.
        merged_by = (a_bytes + b_bytes) / rates.upload + host_share * c_bytes / copy_rate
        return max(shape.flops / rates.kernel_flops, link, host, merged_by)

    return routes(host_share=min((0.0, 0.25, 0.5, 0.75, 1.0), key=seconds))
