"""CALDGEMM's dumps and NumPy's .npy files, which are read by mapping."""

import itertools
import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, open_memmap, write_array_header_1_0

from caldgemm.arrays import DOUBLE_BYTES, INT32_MAX, Matrix, cuts
from caldgemm.errors import CaldgemmError
from caldgemm.system.files import naming, replacing

# Three meaningless pointers; alpha, beta; m, k, n; the pitches of A, B and C.
_DUMP_HEADER = struct.Struct("=24x2d6i")
_WRITE_ELEMENTS = 1 << 22


class FileError(CaldgemmError):
    """A file cannot be read or written as what the flag says it is."""


@dataclass(frozen=True)
class Dump:
    alpha: float
    beta: float
    a: Matrix
    b: Matrix
    pitches: tuple[int, int, int]


def read_dump(path: Path) -> Dump:
    header, size = _beginning(path, _DUMP_HEADER.size), path.stat().st_size
    if len(header) < _DUMP_HEADER.size:
        raise FileError(f"{path} is too short for a dump: its header alone takes 64 bytes")
    if header.startswith(MAGIC_PREFIX):
        raise FileError(f"{path} is a .npy file, not a dump: read it with --a, --b or --c")
    alpha, beta, m, k, n, lda, ldb, ldc = _DUMP_HEADER.unpack(header)
    if min(m, k, n) < 0 or lda < k or min(ldb, ldc) < n or not math.isfinite(alpha * 0 + beta):
        raise FileError(
            f"{path} is not a consistent dump: its header has m={m}, k={k}, n={n}, lda={lda}, "
            f"ldb={ldb}, ldc={ldc}, alpha={alpha}, beta={beta}"
        )
    if size != (expected := _DUMP_HEADER.size + DOUBLE_BYTES * (m * k + k * n)):
        raise FileError(
            f"{path} has {size} bytes, but a dump with m={m}, k={k}, n={n} has {expected}"
        )
    values = np.memmap(path, np.float64, "r")[_DUMP_HEADER.size // DOUBLE_BYTES :]
    a, b = values[: m * k].reshape(m, k), values[m * k :].reshape(k, n)
    return Dump(alpha, beta, a, b, (lda, ldb, ldc))


def write_dump(dump: Dump) -> Path:
    sizes = (*dump.a.shape, dump.b.shape[1], *dump.pitches)
    if max(sizes) > INT32_MAX:
        raise FileError(f"a dump's sizes have 32 bits, which is too few for {max(sizes)}")
    path, file = _first_free_dump()
    try:
        with naming(path), file:
            file.write(_DUMP_HEADER.pack(dump.alpha, dump.beta, *sizes))
            for matrix in (dump.a, dump.b):
                for rows in cuts(len(matrix), _WRITE_ELEMENTS // max(1, matrix.shape[1]) or 1):
                    file.write(np.asarray(matrix[rows], np.float64).tobytes())
    except BaseException:
        path.unlink()
        raise
    return path


def read_npy(path: Path) -> Matrix:
    if _beginning(path, len(MAGIC_PREFIX)) != MAGIC_PREFIX:
        raise FileError(f"{path} is not a .npy file: write the matrix with numpy.save")
    try:
        matrix: Matrix = open_memmap(path, "r")  # refuses objects, so it never unpickles
    except (ValueError, OverflowError, SyntaxError, TypeError, TokenError) as error:
        cause = "it is cut short" if "mmap length" in str(error) else str(error).split("\n")[0]
        raise FileError(f"{path} cannot be read as a matrix of numbers: {cause}") from error
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise FileError(
            f"{path} must hold a matrix of real numbers, not {matrix.dtype} of shape {matrix.shape}"
        )
    return matrix


def check_destination(path: Path) -> None:
    """Raise before the run if its result could not be written."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise FileError(f"cannot write {path}: it is not a regular file")
    if not folder.is_dir():
        raise FileError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise FileError(f"cannot write {path}: the folder {folder} is read-only")


@contextmanager
def writing_npy(path: Path, shape: tuple[int, int]) -> Iterator[Matrix]:
    """Yield a mapped matrix, which replaces `path` in one step if the block succeeds."""
    header = {"descr": np.dtype(np.float64).str, "fortran_order": False, "shape": shape}
    with replacing(path.resolve()) as draft:  # through a link, not over it
        with naming(path):
            write_array_header_1_0(draft, header)
            draft.flush()
            offset = draft.tell()
            # A full disk under a sparse, mapped file would end the process with SIGBUS.
            os.posix_fallocate(draft.fileno(), 0, offset + DOUBLE_BYTES * math.prod(shape))
            matrix = np.memmap(draft, np.float64, "r+", offset, shape)
        yield matrix
        with naming(path):
            matrix.flush()


def _beginning(path: Path, length: int) -> bytes:
    if not path.is_file():
        cause = "it is not a regular file" if path.exists() else "there is no such file"
        raise FileError(f"cannot read {path}: {cause}")
    with path.open("rb") as file:
        return file.read(length)


def _first_free_dump() -> tuple[Path, BinaryIO]:
    numbers = itertools.count()
    while True:
        path = Path(f"dump{next(numbers)}.out")
        with suppress(FileExistsError):
            return path, path.open("xb")
