"""The CUDA libraries that caldgemm is compared with, each used as well as we know how.

PyTorch and CuPy get their device arrays made beforehand, outside the timing.
"""

import ctypes
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_double, c_int, c_size_t, c_void_p
from typing import Any

from harness import Referee

from caldgemm.arrays import Matrix
from caldgemm.execution.problem import Operands

_XT_BLOCKS = (16384, 8192, 4096, 2048, 1024)
_FP64_EMULATED_FIXEDPOINT_MATH, _EMULATION_STRATEGY_EAGER = 8, 2
EMULATED = "cuBLAS emulated"


@functools.cache
def library(name: str) -> Any:
    """torch or cupy, or None if it is missing or sees no GPU."""
    with suppress(ImportError, RuntimeError):
        module = importlib.import_module(name)
        if module.cuda.is_available():
            return module
    return None


@functools.cache
def _cublas() -> ctypes.CDLL | None:
    library("torch")  # which loads the cuBLAS that it ships
    for version in (13, 12, 11):
        with suppress(OSError):
            return ctypes.CDLL(f"libcublas.so.{version}")
    return None


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_cublas(), name)(*arguments):
        raise SystemExit(f"{name} failed with status {status}")


def _dgemm(name: str, handle: c_void_p, operands: Operands, addresses: Iterable[int]) -> None:
    """cuBLAS is column-major, so it is given the transposed product."""
    (a, b, c), (m, n, k) = map(c_void_p, addresses), map(c_size_t, operands.sizes)
    alpha, beta = byref(c_double(operands.alpha)), byref(c_double(operands.beta))
    _call(name, handle, 0, 0, n, m, k, alpha, b, n, a, k, beta, c, n)


def share_pin(memory: Matrix) -> None:
    """Make sure that CUDA, too, knows this memory as pinned."""
    if (torch := library("torch")) is None:
        return
    torch.cuda.init()  # until then, `is_pinned` is always false
    if torch.from_numpy(memory).is_pinned():
        return
    portable = 1
    torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, portable)
    if not torch.from_numpy(memory).is_pinned():
        raise SystemExit("CUDA does not see the pinned arrays as pinned, which would be unfair")


class OnDevice:
    """Device arrays for one C-ordered product or stack, and the ways to use them."""

    def __init__(self, operands: Operands) -> None:
        self._operands, self._torch = operands, library("torch")
        self._host = [self._torch.from_numpy(x) for x in (operands.a, operands.b, operands.c)]
        self._device = [self._torch.empty_like(x, device="cuda") for x in self._host]
        self._side_stream = self._torch.cuda.Stream()

    def upload(self) -> None:
        for device, host in zip(
            self._device, self._host[: 2 + bool(self._operands.beta)], strict=False
        ):
            device.copy_(host, non_blocking=True)

    def multiply(self, repeats: int = 1) -> None:
        a, b, c = self._device
        update = c.addmm_ if c.ndim == 2 else c.baddbmm_
        for _ in range(repeats):
            update(a, b, beta=self._operands.beta, alpha=self._operands.alpha)
        self._torch.cuda.synchronize()

    def download(self) -> Matrix:
        self._host[2].copy_(self._device[2])
        return self._operands.c

    def copy_only(self) -> Matrix:
        """Upload beside the download of the last result, which no product can do faster."""
        with self._torch.cuda.stream(self._side_stream):
            self._host[2].copy_(self._device[2], non_blocking=True)
        self.upload()
        self._torch.cuda.synchronize()
        return self._operands.c

    def with_pytorch(self) -> Matrix:
        self.upload()
        self.multiply()
        return self.download()

    def with_cublas(self, handle: c_void_p) -> Matrix:
        """The handle uses the default stream, as PyTorch's copies do."""
        self.upload()
        _dgemm("cublasDgemm_v2_64", handle, self._operands, (x.data_ptr() for x in self._device))
        return self.download()

    def with_cupy(self) -> Matrix:
        cupy, operands = library("cupy"), self._operands
        a, b, c = map(cupy.from_dlpack, self._device)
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


class CublasXt:
    def __init__(self, handle: c_void_p, operands: Operands) -> None:
        self._handle, self._operands, self.block = handle, operands, 0
        _call("cublasXtDeviceSelect", handle, 1, (c_int * 1)(0))

    def choose_block(self, referee: Referee) -> None:
        """From the largest block down, until smaller ones get clearly slower."""
        longest = max(*self._operands.a.shape, *self._operands.b.shape)
        seconds: dict[int, float] = {}
        for self.block in [block for block in _XT_BLOCKS if block <= longest] or [longest]:
            seconds[self.block] = referee.time("cuBLASXt", self.run)
            if seconds[self.block] < 0.5:  # long runs hide a block size's first allocations
                seconds[self.block] = referee.time("cuBLASXt", self.run)
            if seconds[self.block] > 1.2 * min(seconds.values()):
                break
        self.block = min(seconds, key=seconds.__getitem__)

    def run(self) -> Matrix:
        operands = self._operands
        _call("cublasXtSetBlockDim", self._handle, self.block)
        addresses = (x.ctypes.data for x in (operands.a, operands.b, operands.c))
        _dgemm("cublasXtDgemm", self._handle, operands, addresses)
        return operands.c


@contextmanager
def cuda_peers(referee: Referee) -> Iterator[tuple[dict[str, Callable[[], Matrix]], int | None]]:
    """The peers that this machine has, by name, and the block size that suits cuBLASXt."""
    peers: dict[str, Callable[[], Matrix]] = {}
    cublas, torch, block = _cublas(), library("torch"), None
    with ExitStack() as stack:

        def new_handle(create: str, destroy: str) -> c_void_p:
            _call(create, byref(handle := c_void_p()))
            stack.callback(_call, destroy, handle)
            return handle

        if cublas is not None:
            xt = CublasXt(new_handle("cublasXtCreate", "cublasXtDestroy"), referee.operands)
            xt.choose_block(referee)
            peers["cuBLASXt"], block = xt.run, xt.block
        if torch is not None:
            stack.callback(torch.cuda.empty_cache)
            peers["PyTorch"] = (on_device := OnDevice(referee.operands)).with_pytorch
            if library("cupy") is not None:
                peers["CuPy"] = on_device.with_cupy
            if hasattr(cublas, "cublasSetFixedPointEmulationMantissaControl"):
                handle = new_handle("cublasCreate_v2", "cublasDestroy_v2")
                _call("cublasSetMathMode", handle, _FP64_EMULATED_FIXEDPOINT_MATH)
                _call("cublasSetEmulationStrategy", handle, _EMULATION_STRATEGY_EAGER)
                peers[EMULATED] = functools.partial(on_device.with_cublas, handle)
            del on_device
        stack.callback(peers.clear)
        yield peers, block
