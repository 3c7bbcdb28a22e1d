"""A call explained: its plan, its limiting bound, and the likeliest improvement."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from caldgemm.arrays import DOUBLE_BYTES
from caldgemm.config import Config
from caldgemm.engine.adaptive_planner import AdaptivePlanner
from caldgemm.engine.calibration import LEAST_BUDGET_BYTES
from caldgemm.planning.plan import DevicePlan, Plan, WorkerPlan
from caldgemm.report import Report, WorkerReport

KERNEL, LINK, HOST = "kernel", "link", "host memory"
# A search of kernel parameters is assumed to gain this much, when weighed against other changes.
_TUNING_GAIN = 0.05


@dataclass(frozen=True)
class _Load:
    """How long the model keeps a device's resources busy with the work that it did."""

    worker: WorkerPlan
    device: DevicePlan
    done: WorkerReport

    @property
    def busy(self) -> dict[str, float]:
        estimate = self.device.estimate
        # The estimate is for the whole rectangle of tiles that holds this worker's.
        share = self.worker.seconds / estimate.seconds * self.done.flops / self.worker.flops
        return {
            KERNEL: share * estimate.kernel_seconds,
            LINK: share * estimate.link_seconds,
            HOST: share * estimate.host_seconds,
        }

    @property
    def bound(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)

    @property
    def seconds(self) -> float:
        return self.busy[self.bound]


def explain(plan: Plan, report: Report, config: Config) -> str:
    """Explain the call as it ran, which after work stealing is not as it was planned."""
    done = {worker.name: worker for worker in report.workers if worker.flops}
    loads = [
        _Load(w, w.device, done[w.name])
        for w in plan.workers
        if w.device is not None and w.flops and w.name in done
    ]
    lines = list(_plan_lines(plan, done))
    if not loads and any(worker.kind != "blas" for worker in done.values()):
        lines.append(f"Bound: none for tiles that were not planned; {report.gflops:,.1f} GFLOP/s")
        return "\n".join([*lines, "Try: a larger first share for the devices (gpu_ratio, -j)"])
    if not loads:
        lines.append(f"Bound: CPU BLAS alone, which reached {report.gflops:,.1f} GFLOP/s")
        return "\n".join([*lines, f"Try: {_advice_without_devices(plan, config)}"])

    if any(load.device.emulates for load in loads):
        emulated = sum(worker.emulated_flops for worker in report.workers)
        lines.append(f"Emulated: {emulated / report.flops:.0%} of the flops, on INT8")
    slowest = max(loads, key=lambda load: load.seconds)
    seconds = max(report.seconds - report.setup_seconds, 1e-9)
    # A worker counts at the rate that it showed, unless the model allows its device more.
    busy_seconds = {name: min(one.seconds or seconds, seconds) for name, one in done.items()}
    is_outrun = any(load.seconds > 1.05 * busy_seconds[load.done.name] for load in loads)
    for load in loads:
        busy_seconds[load.done.name] = min(busy_seconds[load.done.name], load.seconds)
    ceiling = sum(worker.flops / busy_seconds[name] for name, worker in done.items())
    share = report.flops / seconds / ceiling
    times = ", ".join(f"{name} {_time(busy)}" for name, busy in slowest.busy.items())
    lines.append(f"Bound: {slowest.bound}, at {ceiling / 1e9:,.1f} GFLOP/s (busy: {times})")
    lines.append(
        f"Reached: {share:.0%} of that bound, {report.flops / seconds / 1e9:,.1f} GFLOP/s in "
        f"{_time(seconds)}, not counting {_time(report.setup_seconds)} of set-up"
    )
    budget = config.device_memory or LEAST_BUDGET_BYTES
    is_measured = AdaptivePlanner(config).wants_measured_rates(plan.shape.flops, len(plan.devices))
    if not is_measured or budget < LEAST_BUDGET_BYTES:
        lines.append("  The bound rests on nominal rates: none are measured for a call like this.")
    elif is_outrun:
        lines.append("  The stored rates are too low; `caldgemm tune` measures them again.")
    slack = max(0.0, 1 - share) * seconds
    _, advice = max(_changes(plan, slowest, report, config, slack), key=lambda change: change[0])
    return "\n".join([*lines, f"Try: {advice}"])


def _plan_lines(plan: Plan, done: Mapping[str, WorkerReport]) -> Iterator[str]:
    tiling, order = plan.tiling, -1 if plan.shape.swapped else 1
    rows, columns = (tiling.tile_rows, tiling.tile_columns)[::order]
    yield (
        f"Plan: {_count(plan.tiles, 'tile')} of {rows} x {columns}, k in "
        f"{_count(tiling.slices, 'slice')} of {tiling.k_tile}"
        + (", with work stealing" if plan.dynamic else "")
    )
    for worker in plan.workers:
        did = done.get(worker.name) or WorkerReport(name=worker.name, kind=worker.kind)
        head = f"  {worker.name}: {_count(did.tiles, 'tile')}"
        head += f" ({worker.tiles} planned)" * (did.tiles != worker.tiles)
        if (device := worker.device) is None:
            yield f"{head} on {_count(worker.threads, 'thread')}"
            continue
        routes, slots = device.routes, device.slots
        direct = {"A": routes.direct_a, "B": routes.direct_b, "C": routes.direct_c}
        staged = ", ".join(name for name, is_direct in direct.items() if not is_direct)
        yield f"{head}, kernel {device.kernel.name}, {device.walk}"
        yield (
            f"    {_size(did.bytes_to_device)} up and {_size(did.bytes_from_device)} down, "
            + (f"{staged} staged by {_count(worker.threads, 'thread')}" if staged else "all direct")
            + f"; GPU_C for {1 - routes.host_share:.0%} of the tiles"
        )
        yield (
            f"    {_size(device.peak_device_bytes)} on the device: {slots.a} + {slots.b} panels "
            f"and {_count(slots.c, 'tile')}"
        )


def _changes(
    plan: Plan, load: _Load, report: Report, config: Config, slack: float
) -> Iterator[tuple[float, str]]:
    """Yield each change that could help, with roughly the seconds that it would save."""
    busy, device, shape = load.busy, load.device, plan.shape
    over_kernel = load.seconds - busy[KERNEL]
    if report.allocations:
        yield (
            report.setup_seconds,
            "preallocate (-Op) or call Engine.reserve: this call also had to make its buffers",
        )
    if device.emulates:
        native = sum(w.flops - w.emulated_flops for w in report.workers if w.kind != "blas")
        advice = "scale or clean the data that the notes name, so that more of it is certified"
        yield 2 * slack * native / report.flops, advice
    elif config.emulation is False and load.bound == KERNEL:
        yield 2 * _TUNING_GAIN * busy[KERNEL], "leave emulation (--emulation) unset"
    if not device.overlap:
        hidden = sum(busy.values()) - load.seconds
        yield hidden + slack, "let transfers overlap the kernels (overlap, -A)"
    if not device.simple_queuing:
        yield slack, "enqueue ahead (simple_queuing, -Oq), so that no step waits for the host"

    repeated = _repeated_upload_share(plan, load)
    if repeated and (config.bbuffers or config.device_memory):
        limit = "bbuffers (-bb)" if config.bbuffers else "device_memory (--device-memory)"
        # Little room also means small launches, which slow the kernel itself.
        saving = repeated * (2 * over_kernel + slack + 2 * _TUNING_GAIN * busy[KERNEL])
        yield saving, f"raise {limit}: {repeated:.0%} of the uploads repeat earlier ones"

    host_cost = min(busy[HOST], over_kernel + slack)
    operands = shape.a, shape.b, shape.c
    if config.gpu_c is False:
        yield host_cost, "leave gpu_c (-Oc) unset, so that less passes through host threads"
    elif not all(operand.window for operand in operands):
        yield host_cost, "store the matrices as native float64 with one unit stride"
    elif not (device.routes.direct_a and device.routes.direct_b and device.routes.direct_c):
        yield host_cost, "pin the matrices (caldgemm.empty, caldgemm.pinned or -_) to skip staging"
    if load.bound == HOST and config.copy_threads:
        yield host_cost, "leave copy_threads (-=) unset, so that every core can copy"

    if load.bound != KERNEL:
        yield over_kernel / 2, "multiply with a larger k, which does more work for each byte of C"
    if config.tile or config.k_tile:
        yield slack / 2, "leave tile (-h) and k_tile unset, so that the planner chooses them"
    yield slack / 3, "other tile sizes (--sweep tile=...); --timeline shows where the device idles"
    if config.plugin is not None:
        kernel_advice = "a faster kernel: compare the plugin with the built-in one"
    elif config.work_group is not None:
        kernel_advice = "leave work_group unset, or sweep it"
    else:
        kernel_advice = "a faster kernel (`caldgemm tune`) or one more device"
    yield _TUNING_GAIN * busy[KERNEL] * (load.bound == KERNEL), kernel_advice


def _repeated_upload_share(plan: Plan, load: _Load) -> float:
    tiles = [tile for batch in load.worker.batches for tile in batch]
    rows, columns = {t.row: t.rows for t in tiles}, {t.column: t.columns for t in tiles}
    needed = (sum(rows.values()) + sum(columns.values())) * plan.shape.k
    needed += plan.shape.reads_c * sum(
        tile.area for i, tile in enumerate(tiles) if not load.device.routes.merges_on_host(i)
    )
    return max(0.0, 1 - needed * DOUBLE_BYTES / load.device.bytes_to_device)


def _advice_without_devices(plan: Plan, config: Config) -> str:
    if config.gpu_ratio == 0:
        return "leave gpu_ratio (-j) unset, so that a device can take part"
    if plan.devices:
        return "a larger product, or no work stealing (dynamic, -s 0): BLAS took every tile"
    if AdaptivePlanner(config).is_small(plan.shape.flops):
        return "a larger product: no device gains on one this small"
    return "a GPU, or a larger product if there is one: `caldgemm devices` lists what is usable"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.1f} ms"


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
