"""The Engine, which takes each call through four stages: validate, plan, execute and report."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from caldgemm.arrays import Matrix, is_transpose
from caldgemm.config import Config, forces_planning, with_environment
from caldgemm.cpu.blas import BLAS_THREADS
from caldgemm.engine import errstate, stacks
from caldgemm.engine.adaptive_planner import FLOP_FLOOR
from caldgemm.engine.call_log import CallLog
from caldgemm.engine.device_set import Internals
from caldgemm.engine.kept_blocks import KEPT_BLOCKS, KeptBlock
from caldgemm.engine.on_card import CardCall, checked
from caldgemm.engine.profiles import Profile
from caldgemm.engine.resources import EngineResources
from caldgemm.engine.scheduler import Scheduler
from caldgemm.engine.set_up import awaiting_set_up
from caldgemm.engine.submissions import DgemmFuture
from caldgemm.execution.arguments import (
    DgemmCall,
    check_dgemm,
    check_dsyrk,
    check_zgemm,
    imagined_shape,
)
from caldgemm.execution.device_state import DeviceState
from caldgemm.execution.problem import Problem
from caldgemm.libraries import Library, library_of
from caldgemm.planning import unused_settings
from caldgemm.planning.blas_pieces import PIECE_FLOPS_PER_THREAD
from caldgemm.planning.plan import Plan
from caldgemm.report import BLAS_NAME, Report, WorkerReport
from caldgemm.system.lifecycle import RUNTIME

T = TypeVar("T")


class Engine:
    """The kernels, buffers and threads that serve products under one set of settings.

    Make one to choose settings or to read reports. It keeps its device memory until it is closed or
    dropped. Threads may share it, and their calls take turns on its devices.

    Parameters
    ----------
    config : Config, optional
        The settings. By default, caldgemm chooses them all.

    Raises
    ------
    TypeError
        If `config` is not a `Config`.
    ConfigError, DeviceError, PluginError
        If a device, plugin or size that the settings name cannot be used.

    Examples
    --------
    >>> with caldgemm.Engine(caldgemm.Config(devices="cpu", use_blas=False)) as engine:
    ...     engine.matmul(np.ones((2, 3)), np.ones((3, 2)))
    array([[3., 3.],
           [3., 3.]])
    >>> engine.last_report.flops
    24
    """

    _internals = Internals()

    def __init__(self, config: Config | None = None) -> None:
        if not isinstance(config, Config | None):
            raise TypeError(f"config must be a caldgemm.Config, not {config!r}")
        self._given_config = config or Config()
        self._config = config = with_environment(self._given_config)
        self._always_plans = forces_planning(config)
        self._last = threading.local()
        self._resources = resources = EngineResources(config, self._internals)
        # The collector may run on one of our own threads, which cannot wait for itself.
        self._release = weakref.finalize(self, resources.close_in_background)
        self._release.atexit = False
        try:
            self._open_early()
        except BaseException:
            self.close()
            raise

    @property
    def config(self) -> Config:
        """The settings, as they were given."""
        return self._given_config

    @property
    def last_report(self) -> Report | None:
        """The calling thread's last call, or None if it failed or is of a kind never offloaded."""
        last: Report | tuple[int, float] | None = getattr(self._last, "call", None)
        if not isinstance(last, tuple):
            return last
        flops, seconds = last
        blas = WorkerReport(name=BLAS_NAME, kind="blas", tiles=1, flops=flops, seconds=seconds)
        blas = replace(blas, threads=self._config.blas_threads or 0)
        notes = unused_settings.notes_on_blas(self._config)
        return Report(seconds=seconds, workers=(blas,), notes=notes)

    def matmul(self, a: ArrayLike, b: ArrayLike, out: Matrix | None = None, **keywords: Any) -> Any:
        """Compute `caldgemm.matmul` on this engine, with the same parameters, result and errors."""
        self._begin_call()
        left: Any = a
        right: Any = b
        flops = stacks.matrix_flops(left, right)
        if flops is None or keywords or not (out is None or isinstance(out, np.ndarray)):
            if (library := library_of(a, b, out)) is not None:
                return self._matmul_in(library, a, b, out, keywords)
            return np.matmul(a, b, **keywords) if out is None else _matmul(a, b, out, **keywords)
        start = perf_counter()
        count = stacks.most_matrices(left, right) if left.ndim + right.ndim > 4 else 1
        if not self._suits_numpy(flops, count, left, right):
            result = stacks.result_for(left, right, out)
            if result is not None and self._offloads(flops, left, right, result):
                problems = stacks.products(left, right, result, is_new=out is None)
                log = CallLog(start)
                self._resources.admit(self._compute, problems, log)
                self._last.call = log.finish()
                return result
        if threads := self._config.blas_threads:
            product = BLAS_THREADS.call_with(threads, _with_numpy, left, right, out, flops, count)
        else:
            product = _with_numpy(left, right, out, flops, count)
        # NumPy itself is exactly symmetric only where it can call dsyrk.
        has_dsyrk = left.flags.forc and left.dtype == np.float64 and out is None
        if not has_dsyrk and is_transpose(left, right) and type(product) is np.ndarray:
            stacks.mirror(product)
        # A Report takes longer to make than a small product, so it is made on demand.
        each = 8 if product.dtype.kind == "c" else 2
        self._last.call = each * product.size * left.shape[-1], perf_counter() - start
        return product

    def dgemm(
        self,
        alpha: float,
        a: ArrayLike,
        b: ArrayLike,
        beta: float = 0.0,
        c: ArrayLike | None = None,
        trans_a: int = False,
        trans_b: int = False,
        overwrite_c: int = False,
    ) -> Matrix:
        """Compute `caldgemm.dgemm` on this engine, with the same parameters, result and errors."""
        options = {"trans_a": trans_a, "trans_b": trans_b, "overwrite_c": overwrite_c}
        return self._call(check_dgemm, alpha=alpha, a=a, b=b, beta=beta, c=c, **options)

    def zgemm(
        self,
        alpha: complex,
        a: ArrayLike,
        b: ArrayLike,
        beta: complex = 0.0,
        c: ArrayLike | None = None,
        trans_a: int = 0,
        trans_b: int = 0,
        overwrite_c: int = False,
    ) -> Matrix:
        """Compute `caldgemm.zgemm` on this engine, with the same parameters, result and errors."""
        options = {"trans_a": trans_a, "trans_b": trans_b, "overwrite_c": overwrite_c}
        return self._call(check_zgemm, alpha=alpha, a=a, b=b, beta=beta, c=c, **options)

    def dsyrk(
        self,
        alpha: float,
        a: ArrayLike,
        beta: float = 0.0,
        c: ArrayLike | None = None,
        trans: int = False,
        lower: int = False,
        overwrite_c: int = False,
    ) -> Matrix:
        """Compute `caldgemm.dsyrk` on this engine, with the same parameters, result and errors."""
        options = {"trans": trans, "lower": lower, "overwrite_c": overwrite_c}
        return self._call(check_dsyrk, alpha=alpha, a=a, beta=beta, c=c, **options)

    def submit(
        self,
        alpha: float,
        a: ArrayLike,
        b: ArrayLike,
        beta: float = 0.0,
        c: ArrayLike | None = None,
        trans_a: int = False,
        trans_b: int = False,
        overwrite_c: int = False,
    ) -> DgemmFuture:
        """Run `dgemm` in the background, after the products that were submitted before.

        Parameters
        ----------
        alpha, a, b, beta, c, trans_a, trans_b, overwrite_c
            As for `caldgemm.dgemm`. Leave the arrays alone until the future is done.

        Returns
        -------
        concurrent.futures.Future
            The result, or the error of a failed product. Its `report` is set before its result.

        Raises
        ------
        TypeError, ValueError
            At once, for the arguments that `dgemm` refuses.

        Examples
        --------
        >>> with caldgemm.Engine() as engine:
        ...     future = engine.submit(2.0, [[1, 2]], [[3], [4]])
        >>> future.result(), future.report.flops
        (array([[22.]]), 4)
        """
        if (library := library_of(a, b, c)) is not None and not library.is_host:
            raise TypeError(f"submit takes arrays on the host, not those of {library}")
        call = check_dgemm(alpha, a, b, beta, c, trans_a, trans_b, overwrite_c)
        return self._resources.admit(self._resources.submissions.add, call)

    @contextmanager
    def kept(self, *arrays: Matrix) -> Iterator[None]:
        """Open a `caldgemm.kept` block for this engine, with the same parameters and errors."""
        resources = self._resources
        resources.check_open()
        for array in arrays:
            if not isinstance(array, np.ndarray):
                raise TypeError(f"only NumPy arrays can be kept, not {type(array).__name__}")
            resources.submissions.await_writes(array)
        block = KeptBlock(arrays, keeper=resources.scheduler.device_set)

        def leave() -> None:
            # A forked child has a new scheduler, and leaves the old one's buffers.
            resources.scheduler.device_set.release(block.arrays)
            KEPT_BLOCKS.leave(block)

        try:
            KEPT_BLOCKS.enter(block)
            yield
        finally:
            try:
                leave()
            finally:  # changes nothing, unless Ctrl-C cut the first call short
                leave()

    def plan(
        self,
        m: int,
        n: int,
        k: int,
        beta: float = 0.0,
        trans_a: int = False,
        trans_b: int = False,
        pinned: bool = False,
        order: Literal["C", "F"] = "C",
    ) -> Plan:
        """Predict what `dgemm` would do with whole arrays of these sizes, without multiplying.

        Parameters
        ----------
        m, n, k : int
            op(a) is m by k, and op(b) is k by n.
        beta, trans_a, trans_b : optional
            As for `caldgemm.dgemm`.
        pinned : bool, optional
            Whether all three arrays are pinned.
        order : {"C", "F"}, optional
            The order in which all three are stored.

        Returns
        -------
        Plan
            The predicted `tiles`, `seconds`, `bytes_to_device`, `bytes_from_device`,
            `peak_device_bytes` and `peak_host_bytes`. Its `to_dict()` adds each worker's part.

        Raises
        ------
        ValueError
            If a size is negative, or `order` is neither "C" nor "F".
        ConfigError
            If the settings cannot work for this product.
        DeviceError
            If the settings demand a device, and none works.

        Examples
        --------
        >>> with caldgemm.Engine(caldgemm.Config(devices="cpu:0", use_blas=False)) as engine:
        ...     engine.plan(256, 256, 256).bytes_from_device == 256 * 256 * 8
        True
        """
        log = CallLog()
        shape = imagined_shape(m, n, k, beta, trans_a, trans_b, pinned, order)
        with awaiting_set_up():
            plan = self._resources.admit(self._resources.scheduler.plan, shape, log)
        log.warn()
        return plan

    def reserve(
        self,
        m: int,
        n: int,
        k: int,
        beta: float = 0.0,
        trans_a: int = False,
        trans_b: int = False,
        pinned: bool = False,
        order: Literal["C", "F"] = "C",
    ) -> None:
        """Make a product's kernels and buffers now, so that its first call is as fast as any.

        Parameters
        ----------
        m, n, k, beta, trans_a, trans_b, pinned, order
            As for `plan`.

        Raises
        ------
        ValueError, ConfigError, DeviceError
            As for `plan`.

        Examples
        --------
        >>> a, b = np.ones((2, 256, 256))
        >>> with caldgemm.Engine(caldgemm.Config(devices="cpu:0", use_blas=False)) as engine:
        ...     engine.reserve(256, 256, 256)
        ...     c = engine.dgemm(1.0, a, b)
        >>> engine.last_report.allocations
        0
        """
        log = CallLog()
        shape = imagined_shape(m, n, k, beta, trans_a, trans_b, pinned, order)
        self._resources.admit(self._resources.scheduler.reserve, shape, log)
        log.warn()

    def close(self) -> None:
        """Finish what is running or submitted, then free the threads and the devices' memory.

        Any thread may call it, more than once, and the end of a `with` block does. Later products
        raise `CaldgemmError`.
        """
        self._resources.close()
        self._release.detach()

    def __enter__(self) -> "Engine":
        self._resources.check_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._resources.abort()
        else:
            self.close()

    def _open_early(self) -> None:
        """Check now, not at some later call, any device, plugin or size that the user named."""
        config, scheduler, log = self._config, self._resources.scheduler, CallLog()
        if config.devices is not None or config.backend == "cuda":
            scheduler.device_set.states()
        if config.preallocate or config.plugin is not None or config.work_group is not None:
            scheduler.build(log)
        log.warn()

    def _suits_numpy(self, flops: int, count: int, a: Matrix, b: Matrix) -> bool:
        if self._always_plans or count * flops >= self._resources.scheduler.planner.flop_floor:
            return False
        # Before version 2.3, NumPy multiplies oddly strided matrices without BLAS.
        return flops < FLOP_FLOOR or (a.flags.forc and b.flags.forc)

    def _offloads(self, flops: int, a: Matrix, b: Matrix, result: Matrix) -> bool:
        if result.ndim > 2 and self._suits_numpy(
            flops, stacks.matrices_at_once(a, b, result), a, b
        ):
            return False
        return not errstate.may_signal(a, b)

    def _begin_call(self) -> None:
        self._resources.check_open()
        self._last.call = None

    def _matmul_in(self, library: Library, a: Any, b: Any, out: Any, keywords: Any) -> Any:
        """Multiply another library's arrays."""
        if library.is_host and all(map(library.suits_numpy, (a, b, out))):
            return library.through_numpy(self.matmul, a=a, b=b, out=out, **keywords)
        if out is not None:
            library.require_here("out", out)
        a, b = library.operands(a, b)
        flops, planner = library.product_flops(a, b), self._resources.scheduler.planner
        if keywords or planner.is_small(flops, library.card) or not library.may_offload(a, b, out):
            return library.matmul(a, b, out, **keywords)
        forward: Callable[..., Any] = partial(library.through_numpy, self.matmul)
        if not library.is_host:
            forward = partial(run_on_card, self, library, CardCall.matmul)
        if out is None:
            return library.tracked(forward, self.matmul, a, b)
        return forward(a=a, b=b, out=out)

    def _call(self, check: Callable[..., DgemmCall], **arguments: Any) -> Matrix:
        self._begin_call()
        if (library := library_of(*map(arguments.get, "abc"))) is not None:
            return cast(Matrix, self._call_in(library, check, arguments))
        log = CallLog(frames=2)
        problem, result = check(**arguments).start(self._resources.scheduler.planner.cores)
        self._resources.admit(self._compute, [problem], log)
        self._last.call = log.finish()
        return result

    def _call_in(self, library: Library, check: Callable[..., DgemmCall], arguments: Any) -> Any:
        library.refuse_gradients(check.__name__.removeprefix("check_"), arguments)
        if library.is_host:
            return library.through_numpy(partial(self._call, check), **arguments)
        return run_on_card(self, library, CardCall.gemm, call=checked(library, check, arguments))

    def _compute(self, problems: Iterable[Problem], log: CallLog) -> None:
        for problem in problems:
            self._resources.scheduler.compute(problem, log)


class TrialEngine(Engine):
    """The tuner's engine, which takes a given profile in place of the stored one."""

    def __init__(self, config: Config, profile: Profile | None) -> None:
        self._internals = Internals(profile=profile, always_waits=True)
        super().__init__(config)


class ImplicitEngine(Engine):
    """An engine that the program cannot close, so it gives the devices' memory back itself."""

    _internals = Internals(is_implicit=True)


def _with_numpy(a: Matrix, b: Matrix, out: Any, flops_each: int, count: int) -> Matrix:
    if (
        count > 1
        and count * flops_each > PIECE_FLOPS_PER_THREAD
        and (result := stacks.result_for(a, b, out)) is not None
    ):
        for portion in stacks.portions(a, b, result, max(1, PIECE_FLOPS_PER_THREAD // flops_each)):
            RUNTIME.without_fork(_matmul, *portion)
        return result
    multiply = np.matmul if out is None else partial(_matmul, out=out)
    product: Matrix = RUNTIME.without_fork(multiply, a, b)
    return product


def _matmul(a: Any, b: Any, out: Any, **keywords: Any) -> Any:
    try:
        return np.matmul(a, b, **keywords, out=out)
    finally:
        KEPT_BLOCKS.note_write(out[0] if isinstance(out, tuple) and out else out)


def run_routine(engine: Engine, routine: Callable[[Scheduler, CallLog], T]) -> T:
    """Run a routine, which may compute many products, as one call with one report."""
    engine._begin_call()
    log, resources = CallLog(), engine._resources
    result = resources.admit(routine, resources.scheduler, log)
    engine._last.call = log.finish()
    return result


def run_on_card(engine: Engine, library: Library, routine: Callable[..., T], **arguments: Any) -> T:
    """Run `routine(call, **arguments)` likewise, for arrays that are on a card."""
    with library.current():
        return run_routine(engine, lambda *own: routine(CardCall(library, *own), **arguments))


def device_states_of(engine: Engine) -> list[DeviceState]:
    """Return an engine's devices, for the package's tools that inspect what they hold."""
    return engine._resources.scheduler.device_set.states()
