"""`caldgemm tune`: search for each device's best settings, and store them."""

import argparse
import sys
from collections.abc import Iterator, Sequence

from caldgemm.diagnostics.workload import Workload
from caldgemm.tuning.axes import label
from caldgemm.tuning.tuner import DEFAULT_SECONDS, TuneResult, tune


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    sizes = options.m, options.n, options.k
    workload = None
    if None not in sizes:
        m, n, k = sizes
        workload = Workload(m=m, n=n, k=k, beta=options.beta or 0.0, pinned=options.pinned)
    elif sizes != (None, None, None) or options.beta is not None or options.pinned:
        parser.error("a product to tune on needs all of -m, -n and -k")
    results = tune(
        options.devices,
        seconds=options.seconds,
        workload=workload,
        progress=lambda line: print(line, file=sys.stderr, flush=True),
    )
    for result in results:
        print("\n".join(_outcome(result)))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="caldgemm tune",
        description="Search kernel parameters and then engine settings. What beats the defaults "
        "when measured again is stored in a profile, which later calls use with no flag.",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        help="the most time to take, for all devices together (default: %(default)g)",
    )
    parser.add_argument(
        "--devices", metavar="FILTER", help="which to tune (default: the GPUs, or else the CPU)"
    )
    product = parser.add_argument_group(
        "the product that engine settings are tuned on",
        "By default it is square, in plain memory, with beta 0, and sized to suit the device.",
    )
    product.add_argument("-m", type=int, help="rows of C")
    product.add_argument("-n", type=int, help="columns of C")
    product.add_argument("-k", type=int, help="the inner dimension")
    product.add_argument("--beta", type=float, help="the factor of C (default: 0)")
    product.add_argument("--pinned", action="store_true", help="use pinned matrices")
    return parser


def _outcome(result: TuneResult) -> Iterator[str]:
    default, tuned = result.default_gflops, result.tuned_gflops
    if default is None:
        yield (
            f"{result.device}: could not measure, since time ran out; raise --seconds, or tune "
            "when the machine is idle"
        )
    elif tuned is None:
        yield f"{result.device}: nothing beat the defaults' {default:.1f} GFLOP/s beyond noise"
    else:
        yield (
            f"{result.device}: {tuned:.1f} GFLOP/s, against {default:.1f} with the defaults "
            f"({tuned / default - 1:+.1%})"
        )
        yield f"  kernel: {label(result.kernel or {}) or 'the default'}"
        yield f"  settings: {label(result.settings) or 'the defaults'}"
    yield f"  profile: {result.path}" if result.path else "  no profile was changed"
