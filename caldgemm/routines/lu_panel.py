"""This module factors an LU panel: on all cores with lu_panel.c, or else with LAPACK."""

import ctypes
import functools
import sys
from ctypes import c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path

import numpy as np

from caldgemm.arrays import Matrix
from caldgemm.errors import CaldgemmError
from caldgemm.routines import lapack
from caldgemm.routines.host import Host
from caldgemm.routines.lapack import Pivots
from caldgemm.system.c_compiler import CLibrary
from caldgemm.system.lifecycle import RUNTIME

LIBRARY = CLibrary(name="panel", sources=(Path(__file__).with_suffix(".c"),), options=("-O3",))
# LAPACK factors a panel of fewer flops sooner than a team can gather.
_SMALLEST_SHARED_FLOPS = 1 << 25


class _Panel(ctypes.Structure):
    """This is `struct panel` in lu_panel.c."""

    _fields_ = (
        *((name, c_void_p) for name in ("a", "pivots")),
        *((name, c_int64) for name in ("rows", "columns", "pitch", "members", "info")),
        *((name, c_void_p) for name in ("dgemm", "dtrsm", "stop")),
    )


def flops(rows: int, columns: int) -> int:
    order = min(rows, columns)
    return max(rows, columns) * order**2 - order**3 // 3


def factor(host: Host, panel: Matrix) -> tuple[Pivots, int]:
    """Factor a column-major panel that is not wide, and return the pivots and LAPACK's info."""
    work = flops(*panel.shape)
    if work < _SMALLEST_SHARED_FLOPS or sys.byteorder != "little":
        return host.run(work, partial(lapack.getrf, panel))
    if isinstance(library := RUNTIME.without_fork(_compiled), str):
        host.notes.add(library)
        return host.run(work, partial(lapack.getrf, panel), host.threads)
    pivots = np.zeros(panel.shape[1], np.int64)
    team = ctypes.create_string_buffer(c_size_t.in_dll(library, "team_bytes").value)
    fields = _Panel.from_buffer(team)
    fields.a, fields.pitch = panel.ctypes.data, lapack.window(panel)[1]
    fields.rows, fields.columns = panel.shape
    fields.pivots, fields.members = pivots.ctypes.data, host.threads
    fields.dgemm = ctypes.cast(lapack.symbol("dgemm"), c_void_p)
    fields.dtrsm = ctypes.cast(lapack.symbol("dtrsm"), c_void_p)
    fields.stop = ctypes.addressof(host.stop)

    def join(*in_use: object) -> None:  # a second Ctrl-C must not free what the team writes
        library.team_join(team)

    host.run_all(work, [partial(join, panel, pivots)] * host.threads)
    return pivots, fields.info


@functools.cache
def _compiled() -> ctypes.CDLL | str:
    """Return the library, or a note on why there is none."""
    try:
        return ctypes.CDLL(str(LIBRARY.built()))
    except CaldgemmError as error:
        return f"LU's panels are factored more slowly, because {error}"
