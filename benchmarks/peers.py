"""The CUDA libraries that caldgemm is compared with, each used as well as we know how.

PyTorch and CuPy get their device arrays made beforehand, outside the timing.
"""

import ctypes
import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_double, c_int, c_size_t, c_void_p
from typing import Any

from harness import Referee

from caldgemm.arrays import Matrix
from caldgemm.execution.problem import Operands

_XT_BLOCKS = (16384, 8192, 4096, 2048, 1024)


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


def share_pin(memory: Matrix) -> None:
    """Make sure that CUDA, too, knows this memory as pinned."""
    torch = library("torch")
    if torch is None or torch.from_numpy(memory).is_pinned():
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

    def with_pytorch(self) -> Matrix:
        self.upload()
        self.multiply()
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
    def __init__(self, cublas: ctypes.CDLL, operands: Operands) -> None:
        self._cublas, self._operands, self._handle = cublas, operands, c_void_p()
        self._call("Create", byref(self._handle))
        self._call("DeviceSelect", self._handle, 1, (c_int * 1)(0))
        self.block = 0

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
        (m, k), n = operands.a.shape, operands.b.shape[1]
        a, b, c = (c_void_p(x.ctypes.data) for x in (operands.a, operands.b, operands.c))
        alpha, beta = byref(c_double(operands.alpha)), byref(c_double(operands.beta))
        rows, columns, depth = map(c_size_t, (n, m, k))  # of the transposed product
        self._call("SetBlockDim", self._handle, self.block)
        self._call(
            "Dgemm",
            self._handle,
            0,
            0,
            rows,
            columns,
            depth,
            alpha,
            b,
            rows,
            a,
            depth,
            beta,
            c,
            rows,
        )
        return operands.c

    def close(self) -> None:
        self._call("Destroy", self._handle)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._cublas, f"cublasXt{name}")(*arguments):
            raise SystemExit(f"cublasXt{name} failed with status {status}")


@contextmanager
def cuda_peers(referee: Referee) -> Iterator[tuple[dict[str, Callable[[], Matrix]], int | None]]:
    """The peers that this machine has, by name, and the block size that suits cuBLASXt."""
    peers: dict[str, Callable[[], Matrix]] = {}
    cublas, torch = _cublas(), library("torch")
    xt = CublasXt(cublas, referee.operands) if cublas is not None else None
    if xt is not None:
        xt.choose_block(referee)
        peers["cuBLASXt"] = xt.run
    if torch is not None:
        peers["PyTorch"] = (on_device := OnDevice(referee.operands)).with_pytorch
        if library("cupy") is not None:
            peers["CuPy"] = on_device.with_cupy
        del on_device
    try:
        yield peers, xt.block if xt else None
    finally:
        peers.clear()
        if xt is not None:
            xt.close()
        if torch is not None:
            torch.cuda.empty_cache()
