"""`dgemm_bench`: the flags of CALDGEMM's benchmark driver, on this engine."""

from collections.abc import Sequence
from contextlib import ExitStack
from time import perf_counter

from caldgemm import __version__
from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.cli.bench import files, usage
from caldgemm.cli.bench.benchmark import Benchmark
from caldgemm.cli.bench.combinations import reconcile
from caldgemm.cli.bench.console import BenchConsole
from caldgemm.cli.bench.inputs import find_inputs, workload_of
from caldgemm.cli.bench.options import Options
from caldgemm.cli.bench.parser import parse
from caldgemm.cli.bench.settings import configure
from caldgemm.config import Config
from caldgemm.diagnostics.pictures import picture_format
from caldgemm.diagnostics.workload import Workload
from caldgemm.engine import Engine
from caldgemm.engine.node_share import launcher_rank, share_of_node
from caldgemm.errors import CaldgemmError
from caldgemm.system.memory import require_memory


def main(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    if options.help or options.version:
        print(usage.help_text() if options.help else f"dgemm_bench (caldgemm) {__version__}")
        return 0
    reconcile(options)
    for path in filter(None, (options.out, options.trace, options.timeline)):
        files.check_destination(path)
    if options.timeline:
        picture_format(options.timeline)  # raises now, not after the run
    console = BenchConsole(options)
    run = _sweep if options.sweep else _over_ranks if options.mpi else _benchmark
    with console.keeping_stdout_for_json(), console.relaying_library():
        try:
            return run(options, console)
        except MemoryError as error:
            raise CaldgemmError(f"host memory ran out: {error}") from error


def _benchmark(options: Options, console: BenchConsole) -> int:
    inputs = find_inputs(options)
    w = inputs.workload
    old_c_bytes = DOUBLE_BYTES * w.m * w.n if options.verify and w.beta != 0 else 0
    require_memory(inputs.storage_bytes + old_c_bytes)
    start = perf_counter()
    config = _announced_config(options, w, console)
    if place := launcher_rank():  # copies under a launcher divide the node between them
        config = share_of_node(config, *place)
    with Engine(config) as engine, ExitStack() as drafts:
        setup_seconds = perf_counter() - start
        result_file = None
        if options.out:
            result_file = drafts.enter_context(files.writing_npy(options.out, (w.m, w.n)))
        passed = Benchmark(options, inputs, engine, console).run(result_file, setup_seconds)
        if options.out and not passed:
            raise CaldgemmError(f"the check failed, so {options.out} is left as it was")
    return 0 if passed else 1


def _sweep(options: Options, console: BenchConsole) -> int:
    from caldgemm.cli.bench.sweep_mode import run_sweep

    workload = workload_of(options)
    return run_sweep(
        workload,
        _announced_config(options, workload, console),
        options.sweep,
        repeats=options.repeats,
        csv=options.csv,
        plot=options.plot,
        rank_by=options.rank_by,
        point_seconds=options.point_seconds,
        json_lines=options.json,
        command_line=usage.command_line,
    )


def _over_ranks(options: Options, console: BenchConsole) -> int:
    from caldgemm.cli.bench.mpi_mode import run_mpi

    workload = workload_of(options)
    place = launcher_rank()
    speaks = place is None or place[0] == 0
    return run_mpi(
        workload,
        _announced_config(options, workload, console) if speaks else configure(options, workload),
        grid=options.grid,
        block=options.block,
        repeats=options.repeats or 1,
        seed=options.seed or None,
        json_lines=options.json,
    )


def _announced_config(options: Options, workload: Workload, console: BenchConsole) -> Config:
    config = configure(options, workload)
    console.notice(*options.remarks)
    if options.show_settings:
        console.answer(f"Settings: {usage.command_line(workload, config)}")
    return config
