"""`caldgemm linpack`: solve and check HPL's problem, for this machine's Linpack figure."""

import argparse
import json
import math
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from caldgemm import __version__
from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.cli.console import Console
from caldgemm.cli.options import add_emulation_and_memory, positive_integer
from caldgemm.config import BACKENDS, EMULATION_WORDS, Config
from caldgemm.device_filter import parse_filter
from caldgemm.diagnostics import linpack
from caldgemm.engine.engine import Engine, device_states_of
from caldgemm.errors import CaldgemmError, ConfigError
from caldgemm.execution.watch import Watch, watching

JSON_VERSION = 1
_DEVICE_SETTINGS = "backend", "emulation", "device_memory"


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        config = _config(options)
    except ConfigError as error:
        parser.error(str(error))
    if options.n:
        linpack.require_memory(options.n)  # before any driver starts
    console = Console(parser.prog, options.json)
    with console.keeping_stdout_for_json(), console.relaying_library():
        try:
            result = _measure(config, options.n, console)
        except MemoryError as error:
            raise CaldgemmError(f"host memory ran out: {error}; lower -n") from error
        console.notice(*result.report.notes)
        if options.json:
            console.json(_as_json(result))
        console.result("\n".join(_lines(result)))
    return int(not result.passed)


def _measure(config: Config, n: int | None, console: Console) -> linpack.Result:
    with Engine(config) as engine:
        with console.progress(lambda: "Setting up"):
            n = n or linpack.default_order(engine)
            is_on_device = linpack.prepare(engine, n)
        if not is_on_device:
            console.notice(*_notes_on_lapack(engine))
        console.result(f"Order     {n} ({DOUBLE_BYTES * n**2 / 2**30:.1f} GiB)")
        with console.progress(lambda: "Making the matrix"):
            problem = linpack.Linpack(n)
        finished: list[int] = []

        def describe() -> str:
            share = min(1.0, sum(finished) / linpack.hpl_flops(n))
            return f"Solving: {share:.0%}" if is_on_device else "Solving on LAPACK"

        interruptible = nullcontext() if is_on_device else _ending_at_ctrl_c()
        with interruptible, console.progress(describe), watching(Watch(progress=finished.append)):
            seconds = problem.solve(engine)
        assert engine.last_report is not None
        with console.progress(lambda: "Checking the residual"):
            return linpack.Result(n, seconds, problem.residual(), engine.last_report)


@contextmanager
def _ending_at_ctrl_c() -> Iterator[None]:
    """Let SIGINT end the process, since Python's handler would wait for LAPACK to return."""
    handler = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_DFL if callable(handler) else handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _notes_on_lapack(engine: Engine) -> Iterator[str]:
    why = "no device is faster at this order" if device_states_of(engine) else "there is no device"
    yield f"{why}, so this runs on the host's LAPACK"
    for name in _DEVICE_SETTINGS:
        if getattr(engine.config, name):
            yield f"--{name.replace('_', '-')} has no effect without a device"


def _lines(result: linpack.Result) -> Iterator[str]:
    workers = [
        f"{one.name}, back end {one.backend}" if one.backend else "the host's LAPACK"
        for one in result.report.workers
    ]
    yield f"Ran on    {'; '.join(workers)}"
    yield f"Time      {result.seconds:.3f} s"
    yield f"Rate      {result.gflops:.1f} GFLOP/s"
    if result.emulated_share:
        yield f"Emulated  {result.emulated_share:.1%} of the flops; --emulation off is all FP64"
    else:
        yield "Emulated  none of the flops"
    verdict = "PASSED" if result.passed else "FAILED"
    yield f"Residual  {result.residual:.3g} (limit {linpack.RESIDUAL_LIMIT:g}): {verdict}"


def _as_json(result: linpack.Result) -> str:
    devices = [one for one in result.report.workers if one.backend]
    fields = {
        "version": JSON_VERSION,
        "release": __version__,
        "n": result.n,
        "seconds": result.seconds,
        "gflops": result.gflops,
        "residual": result.residual if math.isfinite(result.residual) else None,
        "passed": result.passed,
        "emulated_share": result.emulated_share,
        "devices": [{"name": d.name, "backend": d.backend, "kernel": d.kernel} for d in devices],
        "report": result.report.to_dict(),
    }
    return json.dumps(fields)


def _config(options: argparse.Namespace) -> Config:
    # Whoever names a device wants its figure, and never LAPACK's in its place.
    names_a_device = options.devices is not None and parse_filter(options.devices)
    return Config(
        devices=options.devices,
        use_blas=False if names_a_device else None,
        backend=options.backend,
        emulation=EMULATION_WORDS[options.emulation],
        device_memory=options.device_memory,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="caldgemm linpack",
        description="Solve HPL's random system from host memory, and time and check it as HPL "
        "does. The exit status is 0 only if the residual passes.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n",
        type=positive_integer,
        help="the order (default: a large one that fits, for a minute at most)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    parser.add_argument(
        "--devices",
        metavar="FILTER",
        help="such as gpu, nvidia:gpu:0, cpu or none (default: the fastest GPU, or else LAPACK)",
    )
    parser.add_argument("--backend", choices=BACKENDS, help="default: the faster for each card")
    add_emulation_and_memory(parser, "the most memory to use on the device, as in 24GiB")
    return parser
