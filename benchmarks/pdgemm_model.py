"""A model, not a measurement, of pdgemm's efficiency on a cluster.

It follows the algorithm: the first panels are gathered in the open, and every later gather runs
beside a product. Efficiency is the modelled speed over that of the same nodes working alone.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields

from benchmarks.harness import rows
from benchmarks.harness.rows import Row, row
from caldgemm.arrays import DOUBLE_BYTES

TABLE = "Modelled efficiency of pdgemm"
NODES = 4, 16, 64, 256, 1024
NETWORKS_GBITS = 100, 400


def _assumed(value: float, meaning: str) -> float:
    return field(default=value, metadata={"meaning": meaning})


@dataclass(frozen=True)
class Cluster:
    """One rank on each node, in a square grid."""

    node_tflops: float = _assumed(50, "a node's speed from host to host, TFLOP/s")
    link_gbytes: float = _assumed(40, "C's way to the GPU and back, GB/s in each direction")
    pack_gbytes: float = _assumed(10, "copying a rank's blocks into a panel, GB/s")
    latency_microseconds: float = _assumed(5, "of one message")
    block: float = _assumed(512, "edge of the layout's blocks")
    depth: float = _assumed(8192, "of a panel")
    network_gbits: float = 100


def broadcast_seconds(cluster: Cluster, size_bytes: float, messages: int, ranks: int) -> float:
    """A scatter, then a ring allgather: what MPI libraries do with long messages."""
    hops = math.ceil(math.log2(ranks)) + ranks - 1
    moved_bits = 8 * size_bytes * 2 * (ranks - 1) / ranks
    latency = cluster.latency_microseconds * 1e-6
    return messages * hops * latency + moved_bits / (cluster.network_gbits * 1e9)


def efficiency(cluster: Cluster, nodes: int, n: int) -> float:
    """For n by n matrices that are not transposed and share their blocks."""
    side, node_flops = math.isqrt(nodes), cluster.node_tflops * 1e12

    def largest_share(length: float) -> float:
        return min(length, math.ceil(length / cluster.block / side) * cluster.block)

    edge, steps = largest_share(n), math.ceil(n / cluster.depth)
    depth = n / steps
    holders = min(side, math.ceil(depth / cluster.block))
    pack = DOUBLE_BYTES * largest_share(depth) * edge / (cluster.pack_gbytes * 1e9)
    gather = 2 * (pack + broadcast_seconds(cluster, DOUBLE_BYTES * depth * edge, holders, side))
    pass_over_c = DOUBLE_BYTES * edge**2 / (cluster.link_gbytes * 1e9)
    product = max(2 * edge**2 * depth / node_flops, pass_over_c)
    seconds = gather + (steps - 1) * max(gather, product) + product
    return 2 * n**3 / (nodes * node_flops * seconds)


def model(_: object = None) -> Iterator[Row]:
    """The modelled efficiency of pdgemm. It needs no device."""
    problems: dict[str, Callable[[int], int]] = {
        "n = 65536·√nodes (96 GiB a node)": lambda nodes: 65536 * math.isqrt(nodes),
        "n = 32768·√nodes (24 GiB a node)": lambda nodes: 32768 * math.isqrt(nodes),
        "n = 131072": lambda nodes: 131072,
    }
    for name, size_on in problems.items():
        for gbits in NETWORKS_GBITS:
            cluster = Cluster(network_gbits=gbits)
            shares = {
                f"{nodes} nodes": rows.number(efficiency(cluster, nodes, size_on(nodes)), ".0%")
                for nodes in NODES
            }
            yield row(TABLE, {"Problem": name, "Network": f"{gbits} Gb/s", **shares})
    for assumption in fields(Cluster):
        if meaning := assumption.metadata.get("meaning"):
            value = rows.number(getattr(Cluster(), assumption.name), "g")
            yield row(
                "The model's assumptions",
                {"Name": assumption.name, "Meaning": meaning, "Value": value},
            )
