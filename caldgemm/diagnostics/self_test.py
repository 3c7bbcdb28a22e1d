"""A test of every kernel on every device, for a bug report.

Each trial runs in a child process, so that a crash or a hang is reported like any other failure.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from importlib import metadata
from typing import NamedTuple

import numpy as np

from caldgemm import __version__
from caldgemm.arrays import Matrix
from caldgemm.backends import cuda
from caldgemm.backends.discovery import all_devices
from caldgemm.backends.selection import chosen_devices, filter_for, names_devices, why_no_cuda
from caldgemm.config import Config
from caldgemm.diagnostics import linpack
from caldgemm.diagnostics.verification import QuickCheck, Verdict, check_elements
from caldgemm.engine import Engine, calibration
from caldgemm.errors import DeviceError
from caldgemm.execution.device_state import memory_budget
from caldgemm.families import ozaki
from caldgemm.families.base import Variant
from caldgemm.families.defaults import Builtin, default_variants
from caldgemm.interfaces.device import Device
from caldgemm.on_device.trial import TrialProduct, open_alone
from caldgemm.system.child import START_SECONDS, Child, TrialError
from caldgemm.system.topology import processor_model

_PACKAGES = (
    *("numpy", "scipy", "pyopencl", "pocl-binary-distribution"),
    *("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"),
)
_ALPHA, _BETA = -1.5, 0.75
_MEASURING_BYTES = 2 << 30

Figures = dict[str, float]


class _Sizes(NamedTuple):
    """None is a multiple of any kernel's block, so that every edge is padded."""

    kernel: int
    engine: int


_GPU_SIZES, _CPU_SIZES = _Sizes(kernel=1031, engine=6007), _Sizes(kernel=131, engine=401)


@dataclass(frozen=True)
class Trial:
    name: str
    figures: Figures = field(default_factory=dict)
    cause: str | None = None  # of its failure
    parameters: str | None = None  # of a kernel


@dataclass(frozen=True)
class Subject:
    """A device, as the child has found it."""

    name: str
    filter: str
    platform: str
    driver: str
    backend: str
    capability: tuple[int, int] | None
    compute_units: int
    memory_bytes: int
    kernels: list[Variant | ozaki.Ozaki]


def versions() -> dict[str, str]:
    found = {"caldgemm": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    processor = processor_model().rpartition(": ")[2]
    return found | {"system": platform.platform(), "processor": processor}


def find_subjects(devices: str | None) -> list[Subject]:
    """Return the devices to check. If there is none, TrialError says why."""
    with closing(Child()) as child:
        return child.call(_subjects, devices, seconds=START_SECONDS)


def try_kernels(child: Child, subject: Subject) -> Iterator[Trial]:
    for variant in subject.kernels:
        if isinstance(variant, Variant):
            facts = variant.facts
            name = f"{facts.name} {facts.row_multiple}x{facts.column_multiple}"
            yield _try(child, name, _native, subject.filter, variant)
        else:
            name = f"int8 {variant.name} {variant.block.rows}x{variant.block.columns}"
            yield _try(child, name, _emulating, subject.filter, variant)


def try_engine(child: Child, subject: Subject) -> Iterator[Trial]:
    yield _try(child, "product", _product, subject.filter)
    yield _try(child, "LU", _lu, subject.filter)


def _try(
    child: Child, name: str, trial: Callable[..., Figures], device: str, *variant: object
) -> Trial:
    parameters = repr(*variant) if variant else None
    try:
        return Trial(
            name, child.call(trial, device, *variant, seconds=START_SECONDS), None, parameters
        )
    except TrialError as error:
        return Trial(name, {}, error.summary, parameters)


# The rest runs in the child.


def _subjects(devices: str | None) -> list[Subject]:
    config = Config(devices=devices, use_blas=False)
    chosen = chosen_devices(config)
    if not names_devices(config) and chosen[0].type == "cpu":  # it must not pass for a broken card
        causes = [
            f"{one.name}: {one.defect}" for one in all_devices() if one.type != "cpu" and one.defect
        ]
        causes += [f"CUDA: {why_no_cuda()}"] if cuda.driver_version() else []
        if causes:
            raise DeviceError(f"no GPU is usable ({'; '.join(causes)})")
    return [
        Subject(
            name=device.name,
            filter=str(filter_for(device)),
            platform=device.platform_name,
            driver=device.driver,
            backend=device.backend,
            capability=device.capability,
            compute_units=device.compute_units,
            memory_bytes=device.memory_bytes,
            kernels=[*default_variants(device), *ozaki.candidates(device)],
        )
        for device in chosen
    ]


def _native(name: str, variant: Variant) -> Figures:
    device = _device(name)
    link, kernel = open_alone(device, variant)
    a, b, c = _operands(_sizes(device).kernel)
    error = _error_of(TrialProduct(link, kernel, a, b), a, b, c)
    rates = calibration.measure_device(link, kernel, device.pinned_doubles, _budget(device))
    link_rates = {
        f"{way}_gb_per_second": getattr(rates, way) / 1e9 for way in ("upload", "download")
    }
    return {"gflops": rates.kernel_flops / 1e9, "error": error, **link_rates}


def _emulating(name: str, variant: ozaki.Ozaki) -> Figures:
    device = _device(name)
    link, native = open_alone(device, Builtin())
    kernel = variant.build(device.target(), native)
    a, b, c = _operands(_sizes(device).kernel)
    product = TrialProduct(link, kernel, a, b)
    if reason := product.certificate.reason:
        raise TrialError("wrong", f"it rejects ordinary data, since {reason}")
    error = _error_of(product, a, b, c)
    rates = calibration.measure_emulation(link, kernel, _budget(device))
    return {"gflops": rates.kernel_flops / 1e9, "error": error}


def _product(name: str) -> Figures:
    a, b, c = _operands(n := _sizes(_device(name)).engine)
    check = QuickCheck(_ALPHA, a, b, _BETA, c)
    with Engine(Config(devices=name, use_blas=False)) as engine:
        for _ in range(2):  # the second is timed
            check.rebase(c)
            error = _passed(check.check(engine.dgemm(_ALPHA, a, b, _BETA, c, overwrite_c=True)))
    assert engine.last_report is not None
    return {"n": n, "gflops": engine.last_report.gflops, "error": error}


def _lu(name: str) -> Figures:
    problem = linpack.Linpack(n := _sizes(_device(name)).engine)
    with Engine(Config(devices=name, use_blas=False)) as engine:
        linpack.prepare(engine, n)
        seconds = problem.solve(engine)
    error = problem.residual() / linpack.RESIDUAL_LIMIT
    if not error < 1:
        raise TrialError("wrong", f"its residual is {error:.3g} times HPL's limit")
    return {"n": n, "gflops": linpack.hpl_flops(n) / seconds / 1e9, "error": error}


def _device(name: str) -> Device:
    return chosen_devices(Config(devices=name))[0]


def _sizes(device: Device) -> _Sizes:
    return _CPU_SIZES if device.type == "cpu" else _GPU_SIZES


def _budget(device: Device) -> int:
    return min(_MEASURING_BYTES, memory_budget(device, Config()))


def _operands(n: int) -> tuple[Matrix, Matrix, Matrix]:
    a, b, c = np.random.default_rng(0).standard_normal((3, n, n))
    return a, b, c


def _error_of(product: TrialProduct, a: Matrix, b: Matrix, c: Matrix) -> float:
    return _passed(check_elements(_ALPHA, a, b, _BETA, c, product.result(_ALPHA, _BETA, c)))


def _passed(verdict: Verdict) -> float:
    """Return the worst error as a share of its bound, if the result is right."""
    if not verdict.passed:
        example = f"{verdict.found!r} at {verdict.where} should be {verdict.expected!r}"
        raise TrialError("wrong", f"{verdict.wrong} of {verdict.checked} are wrong: {example}")
    return verdict.worst
