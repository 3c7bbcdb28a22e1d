"""Large copies in host memory: by `copying.c` where it compiles, and otherwise by NumPy.

Memory bandwidth limits every product of unpinned arrays, and NumPy cannot stream its stores.
Both ways give the same bits.
"""

import ctypes
import functools
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from caldgemm import views
from caldgemm.compiler import CLibrary
from caldgemm.errors import CaldgemmError
from caldgemm.views import Matrix, row_pitch

IS_SUPPORTED = os.name == "posix" and platform.machine() in ("x86_64", "amd64")
LIBRARY = CLibrary(
    name="copying",
    sources=(Path(__file__).with_suffix(".c"),),
    options=("-ffp-contract=off",),  # NumPy rounds beta * c before it adds
)


class Streaming(NamedTuple):
    merge: Callable[..., None] | None = None
    problem: str | None = None  # why there is none, if the user can do something about it


@functools.cache
def streaming() -> Streaming:
    """The first call on a machine compiles."""
    if not IS_SUPPORTED:
        return Streaming()
    try:
        function = ctypes.CDLL(str(LIBRARY.built())).caldgemm_merge
    except CaldgemmError as error:
        return Streaming(problem=f"unpinned arrays are copied more slowly, because {error}")
    window, size = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_size_t
    function.argtypes, function.restype = (*window, *window, size, size, ctypes.c_double), None
    return Streaming(function)


def merge(target: Matrix, source: Matrix, beta: float = 0.0) -> None:
    """target = beta * target + source, for matrices of one shape that do not overlap."""
    function = streaming().merge
    target_pitch, source_pitch = row_pitch(target), row_pitch(source)
    if function is None or target_pitch is None or source_pitch is None:
        views.merge(target, source, beta)
        return
    if target.shape != source.shape or not target.flags.writeable:
        raise ValueError(f"cannot merge {source.shape} into {target.shape}, or it is read-only")
    rows, columns = target.shape
    if target_pitch == source_pitch == columns:
        rows, columns = 1, target.size
    windows = target.ctypes.data, target_pitch, source.ctypes.data, source_pitch
    function(*windows, rows, columns, beta)
