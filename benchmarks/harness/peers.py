"""The libraries that caldgemm is compared with, each used as well as we know how.

They get their device arrays and handles outside the timing. Beside a CPU device, PyTorch works on
the CPU too, and the others are missing.
"""

import ctypes
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_double, c_int, c_size_t, c_void_p
from functools import partial
from typing import Any

from benchmarks.harness.timing import BenchmarkError, Contender, Run
from caldgemm.arrays import Matrix
from caldgemm.execution.problem import Operands
from caldgemm.interfaces.device import Device

XT, TORCH, CUPY, EMULATED = "cuBLASXt", "PyTorch", "CuPy", "cuBLAS emulated"
versions: dict[str, str] = {}  # of those that have been loaded

_MODULES = {TORCH: "torch", CUPY: "cupy"}
_FP64_EMULATED_FIXEDPOINT_MATH, _EMULATION_STRATEGY_EAGER = 8, 2


def library(name: str, device: Device) -> Any:
    """Return PyTorch or CuPy, or None if it is missing or cannot work on this kind of device."""
    if device.type == "cpu" and name != TORCH:
        return None
    with suppress(ImportError, RuntimeError):
        module = importlib.import_module(_MODULES[name])
        if device.type == "cpu" or module.cuda.is_available():
            versions[name] = str(module.__version__)
            return module
    return None


class Torch:
    """PyTorch on the device's side of the link."""

    def __init__(self, module: Any, device: Device) -> None:
        self.xp, self.place = module, "cpu" if device.type == "cpu" else "cuda"
        self.synchronize: Callable[[], None] = getattr(module, self.place).synchronize
        if self.place == "cuda":
            _cublas()  # for its version

    @classmethod
    def beside(cls, device: Device) -> "Torch | None":
        module = library(TORCH, device)
        return None if module is None else cls(module, device)

    def free(self) -> None:
        self.xp.cuda.empty_cache()


class Tensors:
    """Device arrays for one C-ordered product or stack, and the ways to use them."""

    def __init__(self, torch: Torch, operands: Operands) -> None:
        self._torch, self._operands = torch, operands
        self._host = [torch.xp.from_numpy(x) for x in (operands.a, operands.b, operands.c)]
        # Zeros, since the memory may hold another peer's result.
        self.on_device = [torch.xp.zeros_like(x, device=torch.place) for x in self._host]

    def upload(self) -> None:
        for index in range(3 if self._operands.beta else 2):
            self.on_device[index].copy_(self._host[index], non_blocking=True)

    def multiply(self) -> None:
        a, b, c = self.on_device
        update = c.addmm_ if c.ndim == 2 else c.baddbmm_
        update(a, b, beta=self._operands.beta, alpha=self._operands.alpha)
        self._torch.synchronize()

    def download(self) -> Matrix:
        self._host[2].copy_(self.on_device[2])
        return self._operands.c

    def with_pytorch(self) -> Matrix:
        self.upload()
        self.multiply()
        return self.download()

    def with_cublas(self, handle: c_void_p) -> Matrix:
        """The handle uses the default stream, as PyTorch's copies do."""
        self.upload()
        _dgemm("cublasDgemm_v2_64", handle, self._operands, (x.data_ptr() for x in self.on_device))
        return self.download()

    def with_cupy(self, cupy: Any) -> Matrix:
        operands = self._operands
        a, b, c = map(cupy.from_dlpack, self.on_device)
        a.set(operands.a)
        b.set(operands.b)
        if operands.beta:
            c.set(operands.c)
        if c.ndim > 2:  # a stack has alpha 1 and beta 0
            cupy.matmul(a, b, out=c)
        else:  # CuPy's wrapper is column-major, so it is given the transposed product
            gemm = importlib.import_module("cupy.cublas").gemm
            gemm("N", "N", b.T, a.T, out=c.T, alpha=operands.alpha, beta=operands.beta)
        c.get(out=operands.c)
        return operands.c


def array_libraries(device: Device, operands: Operands) -> dict[str, Contender]:
    """Return PyTorch and CuPy, as far as they are here. They copy, multiply and copy back."""
    if (torch := Torch.beside(device)) is None:
        return {}
    found: dict[str, Contender] = {TORCH: partial(_turn, torch, operands, Tensors.with_pytorch)}
    if cupy := library(CUPY, device):
        found[CUPY] = partial(_turn, torch, operands, partial(Tensors.with_cupy, cupy=cupy))
    return found


def cublas_routines(
    device: Device, operands: Operands, blocks: Iterable[int]
) -> dict[str, Contender]:
    """Return cuBLASXt at each block size and cuBLAS's own emulation, as far as they are here."""
    torch = Torch.beside(device)  # which loads the cuBLAS that it ships
    if device.platform != "nvidia" or (cublas := _cublas()) is None:
        return {}
    found: dict[str, Contender] = {f"{XT} {one}": partial(_xt, operands, one) for one in blocks}
    if torch and hasattr(cublas, "cublasSetFixedPointEmulationMantissaControl"):
        found[EMULATED] = partial(_emulated, torch, operands)
    return found


def share_pin(device: Device, memory: Matrix) -> None:
    """Make sure that CUDA, too, knows this memory as pinned."""
    if device.type == "cpu" or (torch := library(TORCH, device)) is None:
        return
    torch.cuda.init()  # until then, `is_pinned` is always false
    if torch.from_numpy(memory).is_pinned():
        return
    portable = 1
    torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, portable)
    if not torch.from_numpy(memory).is_pinned():
        raise BenchmarkError("CUDA does not see the pinned arrays as pinned, which would be unfair")


@contextmanager
def _turn(torch: Torch, operands: Operands, method: Callable[[Tensors], Matrix]) -> Iterator[Run]:
    tensors = Tensors(torch, operands)
    torch.synchronize()
    yield partial(method, tensors)
    tensors.on_device.clear()
    torch.free()


@contextmanager
def _emulated(torch: Torch, operands: Operands) -> Iterator[Run]:
    with _handle("cublasCreate_v2", "cublasDestroy_v2") as handle:
        _call("cublasSetMathMode", handle, _FP64_EMULATED_FIXEDPOINT_MATH)
        _call("cublasSetEmulationStrategy", handle, _EMULATION_STRATEGY_EAGER)
        with _turn(torch, operands, partial(Tensors.with_cublas, handle=handle)) as run:
            yield run


@contextmanager
def _xt(operands: Operands, block: int) -> Iterator[Run]:
    def run() -> Matrix:
        addresses = (x.ctypes.data for x in (operands.a, operands.b, operands.c))
        _dgemm("cublasXtDgemm", handle, operands, addresses)
        return operands.c

    with _handle("cublasXtCreate", "cublasXtDestroy") as handle:
        _call("cublasXtDeviceSelect", handle, 1, (c_int * 1)(0))
        _call("cublasXtSetBlockDim", handle, block)
        yield run


@contextmanager
def _handle(create: str, destroy: str) -> Iterator[c_void_p]:
    _call(create, byref(handle := c_void_p()))
    yield handle
    _call(destroy, handle)


def _dgemm(name: str, handle: c_void_p, operands: Operands, addresses: Iterable[int]) -> None:
    """cuBLAS is column-major, so it is given the transposed product."""
    (a, b, c), (m, n, k) = map(c_void_p, addresses), map(c_size_t, operands.sizes)
    alpha, beta = byref(c_double(operands.alpha)), byref(c_double(operands.beta))
    _call(name, handle, 0, 0, n, m, k, alpha, b, n, a, k, beta, c, n)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_cublas(), name)(*arguments):
        raise BenchmarkError(f"{name} failed with status {status}")


@functools.cache
def _cublas() -> ctypes.CDLL | None:
    for major in (13, 12, 11):
        with suppress(OSError):
            cublas, numbers = ctypes.CDLL(f"libcublas.so.{major}"), [c_int() for _ in range(3)]
            for kind, number in enumerate(numbers):  # major, minor and patch
                cublas.cublasGetProperty(kind, byref(number))
            versions["cuBLAS"] = ".".join(str(number.value) for number in numbers)
            return cublas
    return None
