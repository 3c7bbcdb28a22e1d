"""Building, verifying and timing a plugin in a child process, for `caldgemm plugin check`."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.backends.opencl.link import OpenCLLink
from caldgemm.backends.selection import chosen_devices
from caldgemm.config import Config
from caldgemm.diagnostics.conformance import Conformance, NonconformanceError, allowed_sizes
from caldgemm.diagnostics.verification import QuickCheck, check_elements, fill_random
from caldgemm.engine import Engine
from caldgemm.engine.profiles import load_profile
from caldgemm.errors import PluginError
from caldgemm.families.defaults import Builtin
from caldgemm.interfaces.kernel import Kernel, KernelFacts, Plugin, Target
from caldgemm.on_device.trial import TrialProduct
from caldgemm.plugins.loading import load_plugin
from caldgemm.system.child import START_SECONDS, Child, TrialError, describe_exit, send_progress

_CPU_SIZE, _GPU_SIZE = 512, 4096
_TIMED_SECONDS = 0.2


def check_plugin(
    say: Callable[[str], object], timeout: float, size: int | None, **settings: Any
) -> None:
    """Check a plugin under Config's `settings`. A PluginError opens with the step that failed."""
    progress = _Progress(timeout)

    def follow(message: tuple[str, str | None]) -> None:
        progress.step, line = message
        if line is not None:
            say(line)

    with tempfile.TemporaryDirectory() as scratch:
        environment = {
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": scratch,  # a killed child cannot clean up
            "CUDA_CACHE_DISABLE": "1",  # NVIDIA's cache does not notice a changed header
        }
        try:
            with closing(Child(environment=environment, shows_output=True)) as child:
                child.call(
                    _check, progress, size, settings, seconds=START_SECONDS, on_progress=follow
                )
                if (status := child.close(timeout)) != 0:
                    raise TrialError("crashed" if status else "hung", describe_exit(status or 0))
        except TrialError as error:
            seconds = START_SECONDS if progress.step == "start" else timeout
            too_long = f"timed out after {seconds:g} s, so it hangs or is slow"
            cause = too_long if error.status == "hung" else error
            raise PluginError(f"{progress.step}: {cause}") from None


@dataclass
class _Progress:
    step_seconds: float
    step: str = "start"

    def begin(self, step: str) -> None:
        self.step = step
        self.say(None)

    def say(self, line: str | None) -> None:
        send_progress((self.step, line), self.step_seconds)

    def show(self, outcome: str) -> None:
        self.say(f"  {self.step:17}{outcome}")


def _check(progress: _Progress, size: int | None, settings: dict[str, Any]) -> None:
    config = Config(**settings, use_blas=False)
    assert config.plugin is not None
    devices = chosen_devices(config)
    progress.begin("load")
    plugin = load_plugin(config.plugin)
    for device in {device.key: device for device in reversed(devices)}.values():
        progress.say(f"{device.name} ({device.platform_name})")
        target = replace(
            device.target(devices),
            work_group=config.work_group,
            plugin_transpose=bool(config.plugin_transpose),
        )
        edge = size or (_CPU_SIZE if device.type == "cpu" else _GPU_SIZE)
        _check_on(progress, config, plugin, target, Builtin(load_profile(device).kernel), edge)
    progress.begin("exit")


def _check_on(
    progress: _Progress, config: Config, plugin: Plugin, target: Target, builtin: Plugin, edge: int
) -> None:
    progress.begin("build")
    kernel = plugin.build(target)
    facts = kernel.facts
    multiples = f"{facts.row_multiple} x {facts.column_multiple} x {facts.depth_multiple}"
    progress.show(f"ok: m, n and k are padded to multiples of {multiples}")
    steps = Conformance(target, kernel).steps()
    for name, step in (steps | {"in the engine": lambda: _run_tiled(config, facts)}).items():
        progress.begin(name)
        step()
        progress.show("ok")

    progress.begin("speed")
    m, n, k = allowed_sizes(facts, edge, edge, edge)
    a, b = fill_random(np.empty((m, k)), 1), fill_random(np.empty((k, n)), 2)
    gflops = _verified_gflops(target, kernel, a, b)
    progress.show(f"{gflops:.1f} GFLOP/s at {m} x {n} x {k}, on the device")
    progress.begin("built-in kernel")
    reference = builtin.build(Target(context=target.context, device=target.device))
    theirs = _verified_gflops(target, reference, a, b)
    progress.show(f"{theirs:.1f} GFLOP/s, so the plugin reaches {gflops / theirs:.0%} of it")
    progress.begin("unload")


def _run_tiled(config: Config, facts: KernelFacts) -> None:
    """Run many tiles and slices at once, on every selected device."""
    rows, columns, depth = allowed_sizes(facts, 48, 48, 40)
    a, b, c = (fill_random(np.empty(shape), shape) for shape in ((150, 90), (90, 110), (150, 110)))
    with Engine(replace(config, tile=min(rows, columns), k_tile=depth, gpu_c=True)) as engine:
        verdict = check_elements(-1.0, a, b, 1.0, c, engine.dgemm(-1.0, a, b, 1.0, c))
    if not verdict.passed:
        raise NonconformanceError(
            f"{verdict.wrong} of {verdict.checked} elements are wrong when tiles run side by side; "
            "operations on different queues must not share scratch memory"
        )


def _verified_gflops(target: Target, kernel: Kernel, a: Matrix, b: Matrix) -> float:
    product = TrialProduct(OpenCLLink(target), kernel, a, b)
    end, seconds = time.perf_counter() + _TIMED_SECONDS, product.run()
    while time.perf_counter() < end:
        seconds = min(seconds, product.run())
    if not (verdict := QuickCheck(1.0, a, b).check(product.result())).passed:
        raise NonconformanceError(
            f"{verdict.wrong} of the product's {verdict.checked} rows are wrong"
        )
    return float(2 * a.size * b.shape[1] / seconds / 1e9)
