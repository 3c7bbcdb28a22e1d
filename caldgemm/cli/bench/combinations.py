"""Flags that make sense only with, or only without, certain others."""

from pathlib import Path

from caldgemm.cli.bench import flags
from caldgemm.cli.bench.options import Options
from caldgemm.errors import ConfigError

_GENERATED = ("hpl", "reduced_k", "torture")
# What a sweep or an MPI run would have to drop, changing what is measured or written.
_ONE_ENGINE = (
    *flags.targets(flags.FILES),
    *("hpl", "torture", "side_queue", "inner_repeats", "stages", "explain", "trace", "timeline"),
)
_NEEDS = {
    "a": "b",
    "b": "a",
    "c": "a",
    **dict.fromkeys(("csv", "plot", "rank_by", "point_seconds"), "sweep"),
    **dict.fromkeys(("grid", "block"), "mpi"),
}
_EXCLUDES = {
    "a": ("load_dump", *_GENERATED),
    "load_dump": _GENERATED,
    "sweep": ("mpi", *_ONE_ENGINE),
    "mpi": _ONE_ENGINE,
    "auto": ("cpu", "gpu"),
}


def reconcile(options: Options) -> None:
    """Refuse a line that contradicts itself, and drop the flags that have no effect on it."""
    for target, needed in _NEEDS.items():
        if options.typed(target) and not options.typed(needed):
            raise ConfigError(f"{options.given[target]} needs --{needed}")
    for target, others in _EXCLUDES.items():
        if options.typed(target) and (clashes := options.typed(*others)):
            raise ConfigError(f"{options.given[target]} cannot be combined with {clashes[0]}")
    _refuse_overwriting(options)

    if options.hpl:
        options.disregard("with -L", "trans_a", "trans_b")
    else:
        options.disregard("without -L", "hpl_pitch")
    if not options.side_queue:
        options.disregard("without -Oa", "side_threshold")
    if options.torture:
        options.disregard("in the torture test", "alpha", "beta", "unfilled")
    if options.verify or options.quick_verify:
        options.disregard("with -e or -7, since zeros would pass any check", "unfilled")
    if options.load_dump:
        described = ("m", "n", "k", "alpha", "beta", "trans_a", "trans_b", "repeats")
        options.disregard("with a dump", *described, "seed", "unfilled")
    if options.a:
        options.disregard("with .npy files", "seed", "unfilled")
    if options.sweep or options.mpi:
        unused = ("unfilled", "no_warm_up", "extra_figures", "quiet", "quiet_driver")
        options.disregard("with --sweep or --mpi", *unused)
        options.disregard("with --sweep or --mpi, which check every call as -7 does", "verify")
    if options.sweep:
        options.disregard("with --sweep", "seed")


def _refuse_overwriting(options: Options) -> None:
    """Raise if a trace or a timeline would replace another of the line's files."""
    paths = {name: getattr(options, name) for name in flags.targets(flags.FILES, flags.OUTPUT)}
    named = {name: path.resolve() for name, path in paths.items() if isinstance(path, Path)}
    for output in named.keys() & {"trace", "timeline"}:
        for other, path in named.items():
            if other != output and path == named[output]:
                raise ConfigError(
                    f"cannot write {paths[output]}: {options.given[other]} names it too"
                )
