"""A model, not a measurement, of pdgemm's efficiency on a cluster. Prints docs/mpi.md's table.

It follows the algorithm: the first panels are gathered in the open, and every later gather runs
beside a product. Efficiency is the modelled speed over that of the same nodes working alone.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace

NODES = (4, 16, 64, 256, 1024)
DOUBLE_BYTES = 8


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


def table(cluster: Cluster, networks_gbits: list[float]) -> str:
    problems: dict[str, Callable[[int], int]] = {
        "n = 65536·√nodes (96 GiB a node)": lambda nodes: 65536 * math.isqrt(nodes),
        "n = 32768·√nodes (24 GiB a node)": lambda nodes: 32768 * math.isqrt(nodes),
        "n = 131072": lambda nodes: 131072,
    }
    rows = [["Problem", "Network", *(f"{nodes} nodes" for nodes in NODES)]]
    rows.append(["-"] * len(rows[0]))
    for name, size_on in problems.items():
        for gbits in networks_gbits:
            wired = replace(cluster, network_gbits=gbits)
            shares = (efficiency(wired, nodes, size_on(nodes)) for nodes in NODES)
            rows.append([name, f"{gbits:g} Gb/s", *(f"{share:.0%}" for share in shares)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text}")
    return value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    for assumption in fields(Cluster):
        if meaning := assumption.metadata.get("meaning"):
            flag = "--" + assumption.name.replace("_", "-")
            parser.add_argument(flag, type=positive, default=assumption.default, help=meaning)
    parser.add_argument(
        "--networks", type=positive, nargs="+", default=[100, 400], help="a node's link, Gb/s"
    )
    assumptions = vars(parser.parse_args())
    networks_gbits = assumptions.pop("networks")
    print("Modelled efficiency, not measured\n")
    print(table(Cluster(**assumptions), networks_gbits))


if __name__ == "__main__":
    main()
