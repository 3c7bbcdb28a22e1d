"""What to multiply and how it will lie in memory, before anything is allocated."""

import math
import secrets
from dataclasses import dataclass, replace

from caldgemm.arrays import DOUBLE_BYTES, Matrix, round_up
from caldgemm.cli.bench import files
from caldgemm.cli.bench.options import Options
from caldgemm.diagnostics.workload import Workload
from caldgemm.errors import ConfigError

Shape = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Inputs:
    workload: Workload
    stored_k: int  # the workload's k, or with -W a larger one
    storage: dict[str, Shape]  # the row-major arrays to allocate: a, b and c, or hpl for all three
    seed: int | None = None  # None if A and B are not random
    a: Matrix | None = None  # op(A), from a file
    b: Matrix | None = None
    c: Matrix | None = None

    @property
    def storage_bytes(self) -> int:
        return DOUBLE_BYTES * sum(map(math.prod, self.storage.values()))


def workload_of(options: Options) -> Workload:
    names = ("m", "n", "k", "alpha", "beta", "trans_a", "trans_b", "pinned")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    workload = Workload(**given)
    if options.reduced_k is None:
        return workload
    if options.reduced_k > workload.k:
        raise ConfigError(f"-W {options.reduced_k} must not exceed -w {workload.k}")
    return replace(workload, k=options.reduced_k)


def find_inputs(options: Options) -> Inputs:
    if options.load_dump:
        return _from_dump(options, files.read_dump(options.load_dump))
    if options.a and options.b:
        c = files.read_npy(options.c) if options.c else None
        return _from_npy(options, files.read_npy(options.a), files.read_npy(options.b), c)
    workload = workload_of(options)
    stored = replace(workload, k=Workload.k if options.k is None else options.k)
    storage = _hpl_storage(stored, options.hpl_pitch) if options.hpl else _padded_storage(stored)
    seed = None if options.unfilled else options.seed or 1 + secrets.randbelow(2**31 - 1)
    return Inputs(workload=workload, stored_k=stored.k, storage=storage, seed=seed)


def padded_pitch(columns: int) -> int:
    """Round up to an odd number of cache lines, so that a column spreads over the cache's sets."""
    return round_up(columns, 8) | 8


def _padded_storage(workload: Workload) -> dict[str, Shape]:
    m, n, k = workload.m, workload.n, workload.k
    shapes = {
        "a": (k, m) if workload.trans_a else (m, k),
        "b": (n, k) if workload.trans_b else (k, n),
        "c": (m, n),
    }
    return {name: (rows, padded_pitch(columns)) for name, (rows, columns) in shapes.items()}


def _hpl_storage(workload: Workload, pitch: int | None) -> dict[str, Shape]:
    height = workload.m + workload.k
    if pitch is not None and pitch < height:
        raise ConfigError(f"-P {pitch} must be at least m + k, which is {height}")
    return {"hpl": (workload.n + workload.k, pitch or round_up(height, 8))}


def _from_dump(options: Options, dump: files.Dump) -> Inputs:
    (m, k), n = dump.a.shape, dump.b.shape[1]
    workload = Workload(m=m, n=n, k=k, alpha=dump.alpha, beta=dump.beta, pinned=options.pinned)
    storage = dict(zip("abc", zip((m, k, m), dump.pitches, strict=True), strict=True))
    return Inputs(workload=workload, stored_k=k, storage=storage, a=dump.a, b=dump.b)


def _from_npy(options: Options, a: Matrix, b: Matrix, c: Matrix | None) -> Inputs:
    a, b = a.T if options.trans_a else a, b.T if options.trans_b else b
    (m, k), n = a.shape, b.shape[1]
    if k != len(b):
        raise ConfigError(
            f"op(A) of {options.a} is {a.shape} and op(B) of {options.b} is {b.shape}: their inner "
            "sizes differ; -1 and -2 transpose"
        )
    if c is not None and c.shape != (m, n):
        raise ConfigError(f"{options.c} is {c.shape}, but the product is {(m, n)}")
    for name, size in {"m": m, "n": n, "k": k}.items():
        if getattr(options, name) not in (None, size):
            flag = options.given[name]
            raise ConfigError(f"{flag} sets {name}={getattr(options, name)}; the files have {size}")
    if "alpha" not in options.given:
        options.remarks.append("alpha is -1, as always unless -3 or --alpha sets it")
    workload = replace(workload_of(options), m=m, n=n, k=k)
    storage = _padded_storage(workload)
    if not options.pinned:  # the engine works on the files where they lie
        storage = {} if options.out else {"c": storage["c"]}
    return Inputs(workload=workload, stored_k=k, storage=storage, a=a, b=b, c=c)
