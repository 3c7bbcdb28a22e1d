"""A program's calls on the engine, whose failures BLAS and LAPACK have no way to report."""

import ctypes
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

from caldgemm.arrays import INT32_MAX
from caldgemm.backends.discovery import may_have_gpu
from caldgemm.backends.selection import chosen_devices, names_devices
from caldgemm.config import Config
from caldgemm.dropin import python_calls
from caldgemm.dropin.request import Outcome, Request
from caldgemm.dropin.routines import Job, job_for
from caldgemm.dropin.sharing import SharedDevices
from caldgemm.engine import Engine
from caldgemm.errors import CaldgemmWarning, DeviceError, PartialResultError
from caldgemm.execution.problem import Problem
from caldgemm.report import Report
from caldgemm.routines import lapack
from caldgemm.routines.call import Call, run

_NO_GPU = "there is no GPU to offload to; see `caldgemm devices`"


class Offloader:
    def __init__(self, settings: Mapping[str, Any], disable: Callable[[str], None]) -> None:
        self._disable = disable
        self._devices = SharedDevices(Config(**settings))
        config = self._devices.config
        # A GPU's drivers start beside the work, so only a later call can find that they offer none.
        if (names_devices(config) or not may_have_gpu()) and not chosen_devices(config):
            raise DeviceError(_NO_GPU)

    def serve(self, address: int) -> bool:
        """Return whether the call is done. If not, or if this raises, it can start afresh."""
        request = Request.from_address(address)
        if request.python_call:
            python_call = ctypes.cast(request.python_call, ctypes.py_object).value
            return self._run(request, partial(python_calls.answer, python_call), can_restart=True)
        if _comes_from_an_engine(request):
            request.outcome = Outcome.FROM_AN_ENGINE
            return False
        job = job_for(request)
        if job is None or (job.product is None and not _suits_lapack(request)):
            request.outcome = Outcome.UNSUITABLE
            return False
        # The program's BLAS can do all of a product again if it does not read C.
        can_restart = job.product is not None and job.product.beta == 0
        return self._run(request, partial(_answer, request, job), can_restart)

    def _run(self, request: Request, answer: Callable[[Call], bool], can_restart: bool) -> bool:
        is_done = False

        def routine(call: Call) -> None:
            nonlocal is_done
            is_done = answer(call)
            request.outcome = _offloaded(request) if is_done else Outcome.NO_GAIN
            if call.lacks_devices:
                self._disable(_NO_GPU)

        with self._devices.engine() as engine:
            try:
                run(engine, routine, None if can_restart else partial(self._recover, request))
            except BaseException as error:
                # By any other Exception, the engine says that the arguments are as they were.
                is_lost = isinstance(error, PartialResultError) or not isinstance(error, Exception)
                if is_lost and not is_done and not can_restart:
                    _abort(request, error)
                # A program may turn warnings into errors, and the engine's come at the very end.
                if not is_done and not isinstance(error, CaldgemmWarning):
                    raise
            if is_done and (report := engine.last_report):
                _count(request, report)
        return is_done

    def _recover(self, request: Request, error: Exception, product: Problem | None) -> None:
        """Finish a product on the CPU, where a solver goes on by itself, and take no more calls."""
        if product is not None:
            try:
                with Engine(Config(devices="none")) as cpu:
                    for part in _missing_parts(product, error):
                        run(cpu, partial(Call.multiply, problem=part))
            except Exception as failure:
                _abort(request, failure)
        self._disable(str(error.__cause__ or error))


def _answer(request: Request, job: Job, call: Call) -> bool:
    if not job.pays(call):
        return False
    info = job.run(call)
    if request.arguments.info:
        request.integers("info", 1)[0] = info or 0
    return True


def _offloaded(request: Request) -> Outcome:
    return Outcome.OFFLOADED_FROM_PYTHON if request.python_call else Outcome.OFFLOADED


def _missing_parts(product: Problem, error: Exception) -> list[Problem]:
    """Return what is left of a product: starting again would apply beta twice to the rest."""
    if product.beta == 0 or not isinstance(error, PartialResultError):
        return [product]
    if error.damaged:
        raise error
    return [product.part(*block[::-1] if product.swapped else block) for block in error.untouched]


def _comes_from_an_engine(request: Request) -> bool:
    """Tell whether the caller is caldgemm, whose CPU tiles and calibration belong on the CPU."""
    frame = sys._current_frames().get(request.thread)
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("caldgemm.")


def _suits_lapack(request: Request) -> bool:
    """Tell whether the engine has a LAPACK that could finish a call of these sizes."""
    try:
        lapack.library()
    except Exception:
        return False
    x = request.arguments
    return bool(max(x.m, x.n, x.nrhs, x.lda, x.ldc) <= INT32_MAX)


def _count(request: Request, report: Report) -> None:
    devices = [one for one in report.workers if one.kind != "blas"]
    if not any(one.flops or one.bytes_to_device for one in devices):
        request.outcome = Outcome.LEFT_BY_DEVICES
    if request.python_call:  # whose method was the engine's choice
        request.work.flops = report.flops
    flops = max(report.flops, 1)
    request.device_share = sum(one.flops for one in devices) / flops
    request.emulated_share = sum(one.emulated_flops for one in devices) / flops


def _abort(request: Request, error: BaseException) -> NoReturn:
    """Abort the process, since the program must not go on with wrong numbers."""
    try:
        reason = f"{request.routine.decode()} lost part of its result: {error!r}"
        os.write(2, f"caldgemm: aborting, since {reason}\n".encode())
    finally:
        os.abort()
