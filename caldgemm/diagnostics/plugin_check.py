"""What `caldgemm plugin check` does in its child process."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.backends.discovery import chosen_devices
from caldgemm.backends.opencl.devices import context_for
from caldgemm.backends.opencl.link import Link
from caldgemm.config import Config
from caldgemm.diagnostics.conformance import Conformance, NonconformanceError, allowed_sizes
from caldgemm.diagnostics.verification import QuickCheck, check_elements, fill_random
from caldgemm.engine.engine import Engine
from caldgemm.engine.profiles import load_profile
from caldgemm.families.defaults import Builtin
from caldgemm.families.standalone import StandaloneProduct
from caldgemm.interfaces.kernel import Kernel, KernelFacts, Plugin, Target
from caldgemm.plugins.child import Progress
from caldgemm.plugins.loading import load_plugin

_CPU_SIZE, _GPU_SIZE = 512, 4096
_TIMED_SECONDS = 0.2


def check_plugin(progress: Progress, size: int | None, **settings: Any) -> None:
    """`settings` are Config's, and name the plugin."""
    config = Config(**settings, use_blas=False)
    assert config.plugin is not None
    devices = chosen_devices(config)
    progress.begin("load")
    plugin = load_plugin(config.plugin)
    for device in {device.key: device for device in reversed(devices)}.values():
        progress.say(f"{device.name} ({device.platform_name})")
        target = Target(
            context=context_for(device, devices, exclude_cpu=True),
            device=device.handle,
            work_group=config.work_group,
            plugin_transpose=bool(config.plugin_transpose),
        )
        edge = size or (_CPU_SIZE if device.type == "cpu" else _GPU_SIZE)
        _check_on(progress, config, plugin, target, Builtin(load_profile(device).kernel), edge)
    progress.begin("exit")


def _check_on(
    progress: Progress, config: Config, plugin: Plugin, target: Target, builtin: Plugin, edge: int
) -> None:
    progress.begin("build")
    kernel = plugin.build(target)
    facts = kernel.facts
    multiples = f"{facts.row_multiple} x {facts.column_multiple} x {facts.depth_multiple}"
    _show(progress, "build", f"ok: m, n and k are padded to multiples of {multiples}")
    steps = Conformance(target, kernel).steps()
    for name, step in (steps | {"in the engine": lambda: _run_tiled(config, facts)}).items():
        progress.begin(name)
        step()
        _show(progress, name, "ok")

    progress.begin("speed")
    m, n, k = allowed_sizes(facts, edge, edge, edge)
    a, b = fill_random(np.empty((m, k)), 1), fill_random(np.empty((k, n)), 2)
    gflops = _verified_gflops(target, kernel, a, b)
    _show(progress, "speed", f"{gflops:.1f} GFLOP/s at {m} x {n} x {k}, on the device")
    progress.begin("built-in kernel")
    reference = builtin.build(Target(context=target.context, device=target.device))
    theirs = _verified_gflops(target, reference, a, b)
    comparison = f"{theirs:.1f} GFLOP/s, so the plugin reaches {gflops / theirs:.0%} of it"
    _show(progress, "built-in kernel", comparison)
    progress.begin("unload")


def _run_tiled(config: Config, facts: KernelFacts) -> None:
    """Many tiles and slices at once, on every selected device."""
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
    product = StandaloneProduct(Link(target, kernel), a, b)
    product.run()
    end, seconds = time.perf_counter() + _TIMED_SECONDS, product.run()
    while time.perf_counter() < end:
        seconds = min(seconds, product.run())
    if not (verdict := QuickCheck(1.0, a, b).check(product.result())).passed:
        raise NonconformanceError(
            f"{verdict.wrong} of the product's {verdict.checked} rows are wrong"
        )
    return float(product.flops / seconds / 1e9)


def _show(progress: Progress, step: str, outcome: str) -> None:
    progress.say(f"  {step:17}{outcome}")
