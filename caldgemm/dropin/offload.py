"""This module runs a program's DGEMM call on the engine. BLAS has no way to return an error."""

import ctypes
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from caldgemm.arrays import DOUBLE_BYTES, Matrix, array_at
from caldgemm.backends.selection import chosen_devices
from caldgemm.config import Config
from caldgemm.engine import Engine
from caldgemm.engine.engine import ImplicitEngine
from caldgemm.engine.node_share import launcher_rank, share_of_node
from caldgemm.errors import CaldgemmWarning, DeviceError, PartialResultError
from caldgemm.execution.watch import Watch, watching


class BlasCall(ctypes.Structure):
    """This holds the arguments of one call, laid out as `Product` in shim.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("m", "n", "k", "lda", "ldb", "ldc")),
        *((name, ctypes.c_double) for name in ("alpha", "beta")),
        *((name, ctypes.c_void_p) for name in ("a", "b", "c")),
        *((name, ctypes.c_int) for name in ("trans_a", "trans_b")),
        ("thread", ctypes.c_ulong),
        *((name, ctypes.c_double) for name in ("device_flops", "emulated_flops")),
    )


class Offloader:
    def __init__(
        self, settings: Mapping[str, Any], by_model: bool, disable: Callable[[str], None]
    ) -> None:
        self._by_model, self._disable = by_model, disable
        config = Config(**settings)
        if rank := launcher_rank():
            config = share_of_node(config, *rank)
        if by_model and not chosen_devices(config):
            raise DeviceError("there is no GPU to offload to; see `caldgemm devices`")
        self._engine = ImplicitEngine(config)

    def multiply(self, address: int) -> bool:
        """Return whether C holds the result. If not, or if this raises, BLAS can start afresh."""
        call = BlasCall.from_address(address)
        if _comes_from_an_engine(call) or (self._by_model and not self._uses_a_device(call)):
            return False
        a, b, c = _operands(call)
        try:
            with watching(watch := Watch()):
                self._engine.dgemm(call.alpha, a, b, call.beta, c, overwrite_c=True)
            if report := self._engine.last_report:
                call.device_flops = sum(one.flops for one in report.workers if one.kind != "blas")
                call.emulated_flops = sum(one.emulated_flops for one in report.workers)
        except CaldgemmWarning:
            pass  # the program turns warnings into errors; this one comes once C is whole
        except BaseException as error:
            # A device's failure that changed any of C is a PartialResultError.
            untouched = not watch.plans or isinstance(error, DeviceError)
            if call.beta == 0 or (untouched and not isinstance(error, PartialResultError)):
                raise
            _finish(error, call.alpha, a, b, call.beta, c)
            self._disable(str(error.__cause__ or error))
        return True

    def _uses_a_device(self, call: BlasCall) -> bool:
        plan = self._engine.plan(call.m, call.n, call.k, call.beta, call.trans_a, call.trans_b)
        return bool(plan.devices)


def _comes_from_an_engine(call: BlasCall) -> bool:
    """Tell whether the caller is caldgemm, whose CPU tiles and calibration belong on the CPU."""
    frame = sys._current_frames().get(call.thread)
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("caldgemm.")


def _operands(call: BlasCall) -> tuple[Matrix, Matrix, Matrix]:
    """Return op(A), op(B) and C, as views of the program's memory."""
    depth = call.k if call.alpha != 0 else 0  # A and B need not exist then
    return (
        _view(call.a, call.m, depth, call.lda, call.trans_a),
        _view(call.b, depth, call.n, call.ldb, call.trans_b),
        _view(call.c, call.m, call.n, call.ldc, transposed=False),
    )


def _view(address: int, rows: int, columns: int, pitch: int, transposed: bool) -> Matrix:
    if transposed:
        return _view(address, columns, rows, pitch, transposed=False).T
    if not rows or not columns:
        return np.empty((rows, columns))
    strides = pitch * DOUBLE_BYTES, DOUBLE_BYTES
    return array_at(address, np.float64, shape=(rows, columns), strides=strides)


def _finish(
    error: BaseException, alpha: float, a: Matrix, b: Matrix, beta: float, c: Matrix
) -> None:
    """Compute only what is missing: starting again would apply beta twice to the rest."""
    if not isinstance(error, PartialResultError) or error.damaged:
        _abort(error)
    try:
        with Engine(Config(devices="none")) as cpu:
            for rows, columns in error.untouched:
                cpu.dgemm(alpha, a[rows], b[:, columns], beta, c[rows, columns], overwrite_c=True)
    except BaseException as second_error:
        _abort(second_error)


def _abort(error: BaseException) -> NoReturn:
    """Abort the process, since the program must not go on with wrong numbers."""
    try:
        os.write(2, f"caldgemm: aborting, since dgemm lost part of C: {error!r}\n".encode())
    finally:
        os.abort()
