"""One benchmark: set up, fill the matrices and warm up, then time and check each call."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter

from caldgemm.arrays import Matrix, runs_along_rows
from caldgemm.cli.bench import files, matrices, results, stages
from caldgemm.cli.bench.checks import Checker, Finding, check_zero
from caldgemm.cli.bench.console import BenchConsole
from caldgemm.cli.bench.inputs import Inputs, padded_pitch
from caldgemm.cli.bench.options import Options
from caldgemm.cli.bench.results import Outcome
from caldgemm.cpu.elementwise import copy_into
from caldgemm.diagnostics import timeline
from caldgemm.diagnostics.energy import EnergyMeter
from caldgemm.diagnostics.explain import explain
from caldgemm.diagnostics.verification import UNVERIFIED_PLUGIN
from caldgemm.engine import Engine
from caldgemm.execution.problem import Operands
from caldgemm.execution.watch import Watch, watching
from caldgemm.planning.plan import Plan
from caldgemm.report import Report

# BLAS needs only its threads started, and its one tile would be the whole product.
_BLAS_WARM_UP_EDGE = 512


class Benchmark:
    def __init__(
        self, options: Options, inputs: Inputs, engine: Engine, console: BenchConsole
    ) -> None:
        self._options, self._inputs, self._engine, self._console = options, inputs, engine, console
        self._timed = bool(options.stages or options.trace or options.timeline)
        self._first_c = matrices.first_c(inputs, zero=bool(options.torture))
        self._checker = Checker(options, self._first_c)
        self._setup_seconds = 0.0
        self._activity = ""
        self._done_flops = self._call_flops = 0
        self._c_is_fresh = False

    def run(self, result_file: Matrix | None, setup_seconds: float) -> bool:
        """Tell whether every check passed. `setup_seconds` is what opening the engine took."""
        options, w = self._options, self._inputs.workload
        self._setup_seconds = setup_seconds
        with self._console.progress(self._describe):
            whole, meter = self._prepare(result_file)
            passed, flops, seconds, device_tiles = True, 0, 0.0, 0
            for number, product in enumerate(self._calls(whole), start=1):
                outcome = self._call(product, meter, f"Call {number} of {options.repeats or 1}")
                self._print(outcome, product, meter)
                passed &= outcome.verified is not False
                flops, seconds = flops + outcome.caldgemm_flops, seconds + outcome.report.seconds
                device_tiles += sum(w.tiles for w in outcome.report.workers if w.kind != "blas")
                if options.torture and not passed:
                    break
            if outcome.findings and not device_tiles:
                self._say_what_is_unverified(outcome.watch)
            self._activity = "Writing files"
            self._write_pictures(outcome.watch)
            if result_file is not None and self._inputs.storage:
                copy_into(result_file, whole.c[: w.m, : w.n])
        if options.torture:
            self._console.answer(results.torture_line(passed, flops, seconds))
        return passed

    def _prepare(self, result_file: Matrix | None) -> tuple[Operands, EnergyMeter]:
        options, inputs, w = self._options, self._inputs, self._inputs.workload
        with self._setting_up():
            stored = matrices.allocate(inputs, self._engine.config, result_file)
            whole = stored.corner(w.m, w.n, w.k)
            self._reserve(stored)
            plan = self._reserve(whole)
            meter = EnergyMeter([worker.name for worker in plan.workers])
        for line in results.running_on_lines(plan):
            self._console.engine(line)
        if not any(worker.threads for worker in plan.workers if worker.device):
            for flag in options.typed("copy_threads"):
                self._console.notice(f"{flag} has no effect where no host thread copies")

        self._activity, start = "Filling the matrices", perf_counter()
        matrices.fill_operands(inputs, whole)
        self._restore_c(whole)
        fill_seconds = perf_counter() - start
        if options.dump:
            pitches = padded_pitch(w.k), padded_pitch(w.n), padded_pitch(w.n)
            path = files.write_dump(files.Dump(w.alpha, w.beta, whole.a, whole.b, pitches))
            self._console.notice(f"wrote {path}")
        if not options.no_warm_up:
            with self._setting_up():
                self._warm_up(whole, plan)
        self._console.driver(
            f"Set-up took {self._setup_seconds:.3f} s and filling {fill_seconds:.3f} s"
            + (f", with seed {inputs.seed}" if inputs.seed else "")
        )
        return whole, meter

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        self._activity, start = "Setting up", perf_counter()
        with watching(Watch(timed=self._timed)):  # timed calls have queues of their own
            yield
        self._setup_seconds += perf_counter() - start

    def _reserve(self, product: Operands) -> Plan:
        p = self._row_major(product)
        transposes = not runs_along_rows(p.a), not runs_along_rows(p.b)
        arguments = (*p.sizes, p.beta, *transposes, self._options.pinned)
        self._engine.reserve(*arguments)
        return self._engine.plan(*arguments)

    def _warm_up(self, whole: Operands, plan: Plan) -> None:
        tiling = plan.tiling
        edge, depth = 2 * min(tiling.tile_rows, tiling.tile_columns), 2 * tiling.k_tile
        if not plan.devices:
            edge = depth = _BLAS_WARM_UP_EDGE
        corner = whole.corner(edge, edge, depth)
        # Speeds that were learnt here would replace the first share that -j gives.
        with watching(Watch(self._timed, is_warm_up=self._engine.config.gpu_ratio is not None)):
            self._multiply(corner)
        self._restore_c(corner)

    def _restore_c(self, product: Operands) -> None:
        m, n, _ = product.sizes
        copy_into(product.c, self._first_c[:m, :n])
        self._checker.restart()
        self._c_is_fresh = True

    def _calls(self, whole: Operands) -> Iterator[Operands]:
        product = whole
        for _ in range(self._options.repeats or 1):
            yield product
            if self._options.hpl and not self._options.torture:  # as LU's trailing matrix does
                m, n, k = product.sizes
                product = whole.corner(m - k, n - k, k) if min(m, n) > k else whole

    def _call(self, product: Operands, meter: EnergyMeter, title: str) -> Outcome:
        options, (m, n, k) = self._options, product.sizes
        with self._setting_up():
            self._reserve(product)
        self._console.engine(results.starting_line(self._row_major(product), options.hpl))
        alphas = ([-1.0, 1.0] if options.torture else [product.alpha]) * options.inner_repeats
        watch = Watch(timed=self._timed, progress=self._advance)
        reports, energies = [], []
        findings: list[Finding] = []
        self._done_flops, self._call_flops = 0, 2 * m * n * k * len(alphas)
        for alpha in alphas:
            step = replace(product, alpha=alpha)
            if self._inputs.a is not None and not self._c_is_fresh:
                self._restore_c(product)  # the result of files must not depend on the repeats
            self._activity, self._c_is_fresh = f"{title}: checking", False
            with self._checker.checking(step, findings), watching(watch):
                self._activity = title
                meter.start()
                reports.append(self._multiply(step))
                energies.append(meter.stop())
                self._activity = f"{title}: checking"
        if options.torture:
            findings.append(check_zero(product.c))
        setup_seconds, self._setup_seconds = self._setup_seconds, 0.0
        return Outcome(
            workload=replace(self._inputs.workload, m=m, n=n),
            reports=reports,
            watch=watch,
            findings=findings,
            setup_seconds=setup_seconds,
            joules=None if None in energies else sum(filter(None, energies)),
        )

    def _multiply(self, p: Operands) -> Report:
        if self._options.side_queue:
            future = self._engine.submit(p.alpha, p.a, p.b, p.beta, p.c, overwrite_c=True)
            future.result()
            report = future.report
        else:
            self._engine.dgemm(p.alpha, p.a, p.b, p.beta, p.c, overwrite_c=True)
            report = self._engine.last_report
        assert report is not None
        return report

    def _print(self, outcome: Outcome, product: Operands, meter: EnergyMeter) -> None:
        options, console, config = self._options, self._console, self._engine.config
        plan = next(reversed(outcome.watch.plans), None)  # an empty product has none
        console.notice(*outcome.report.notes)
        if options.json:
            console.json(results.json_line(outcome, config, self._inputs.seed, options.stages))
        if plan and options.debug:
            console.notice(f"plan: {json.dumps(plan.to_dict())}")
        if plan and plan.devices:
            console.engine(results.ratio_line(plan, config.tile))
        console.engine(results.result_line(outcome, self._row_major(product), options.side_queue))
        if plan and plan.devices and config.use_blas is not False:
            console.engine(results.shares_line(outcome, options.extra_figures))
        if outcome.joules:
            console.engine(results.energy_line(outcome, outcome.joules, meter.sources))
        if plan and plan.devices and options.stages:
            spans, k = outcome.watch.spans, outcome.workload.k
            console.engine(stages.stage_table(spans, k))
            if options.extra_figures:
                console.engine(stages.stage_line(spans, k, plan.tiling.tile_rows))
        if plan and options.explain:
            console.answer(explain(plan, outcome.reports[-1], config))
        # A call of several products gets each verdict once, and no pass beside a failure.
        shown = [f.text for f in outcome.findings if f.passed == outcome.verified]
        for text in dict.fromkeys(shown):
            (console.result if outcome.verified else console.answer)(text)

    def _say_what_is_unverified(self, watch: Watch) -> None:
        if self._engine.config.plugin is not None:
            self._console.notice(UNVERIFIED_PLUGIN)
        elif any(plan.devices for plan in watch.plans):
            self._console.notice("BLAS computed every tile, so the devices are unverified")

    def _write_pictures(self, watch: Watch) -> None:
        if self._options.trace:
            timeline.write_trace(watch, self._options.trace)
        if self._options.timeline:
            timeline.draw_timeline(watch, self._options.timeline)

    def _row_major(self, product: Operands) -> Operands:
        return product.transposed() if self._options.hpl else product

    def _advance(self, flops: int) -> None:
        self._done_flops += flops  # a lost update only makes the progress line lag

    def _describe(self) -> str:
        if 0 < self._done_flops < self._call_flops:
            return f"{self._activity}: {self._done_flops / self._call_flops:.0%}"
        return self._activity
