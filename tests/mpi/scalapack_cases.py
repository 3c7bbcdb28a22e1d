"""Run on every rank by test_mpi.py: ScaLAPACK's own pdgemm_, on the same local arrays."""

import ctypes
import ctypes.util

import numpy as np
from mpi4py import MPI

from caldgemm import Config
from caldgemm.mpi import DistributedMatrix, Grid, pdgemm

PADDING = 3


def references(*values):
    kinds = {int: ctypes.c_int, float: ctypes.c_double}
    return [ctypes.byref(kinds[type(value)](value)) for value in values]


class Scalapack:
    def __init__(self, shape, order):
        flavour = "openmpi" if MPI.get_vendor()[0] == "Open MPI" else "mpich"
        # Its MPI calls go to the library that mpi4py has started, which has the same ABI.
        ctypes.CDLL(MPI.__file__, ctypes.RTLD_GLOBAL)
        self.library = library = ctypes.CDLL(ctypes.util.find_library(f"scalapack-{flavour}"))
        self.shape, self.context = shape, ctypes.c_int()
        library.Cblacs_get(-1, 0, ctypes.byref(self.context))
        library.Cblacs_gridinit(ctypes.byref(self.context), order, *shape)
        answers = [ctypes.c_int() for _ in range(4)]
        library.Cblacs_gridinfo(self.context, *map(ctypes.byref, answers))
        self.place = answers[2].value, answers[3].value

    def random_array(self, shape, block, source):
        """A descriptor and its local memory, both sized by ScaLAPACK."""
        rows, columns = (
            self.library.numroc_(*references(*axis))
            for axis in zip(shape, block, self.place, source, self.shape, strict=True)
        )
        descriptor, status = (ctypes.c_int * 9)(), ctypes.c_int(-1)
        layout = references(*shape, *block, *source, self.context.value, rows + PADDING)
        self.library.descinit_(descriptor, *layout, ctypes.byref(status))
        assert status.value == 0
        random = np.random.default_rng((*shape, *self.place))
        return descriptor, np.asfortranarray(random.uniform(-1, 1, (rows + PADDING, columns)))

    def pdgemm(self, flags, sizes, alpha, a, b, beta, c):
        def operand(descriptor, memory, corner):
            return [memory.ctypes, *references(corner[0] + 1, corner[1] + 1), descriptor]

        factors = [*references(*sizes, alpha), *operand(*a), *operand(*b)]
        self.library.pdgemm_(*flags, *factors, *references(beta), *operand(*c))


def case_scalapack_agrees(grid):
    m, n, k = 37, 29, 45
    for order, blacs_order, flags in ("C", b"R", (b"N", b"T")), ("F", b"C", (b"T", b"N")):
        peer = Scalapack(grid.shape, blacs_order)
        trans_a, trans_b = (flag == b"T" for flag in flags)
        shapes = (k, m) if trans_a else (m, k), (n, k) if trans_b else (k, n), (m, n)
        a, b, c = arrays = (
            (*peer.random_array((50, 51), (4, 5), (1, 0)), (0, 2)),
            (*peer.random_array((52, 53), (3, 3), (0, 1)), (5, 0)),
            (*peer.random_array((54, 55), (4, 6), (1, 1)), (7, 9)),
        )
        before, theirs = c[1].copy(), c[1].copy(order="F")
        peer.pdgemm(flags, (m, n, k), -1.5, a, b, 0.5, (c[0], theirs, c[2]))
        with Grid(grid.shape, order=order, config=Config(devices="none")) as ours:
            assert ours.coordinates == peer.place
            left, right, result = (
                DistributedMatrix.from_descriptor(ours, desc, memory)[i : i + rows, j : j + columns]
                for (desc, memory, (i, j)), (rows, columns) in zip(arrays, shapes, strict=True)
            )
            pdgemm(-1.5, left, right, 0.5, result, trans_a, trans_b, depth=16)
        assert np.count_nonzero(theirs != before) == result.local.size > 0
        bound = 2 * (k + 2) * np.finfo(float).eps * (1.5 * k + 0.5)
        np.testing.assert_allclose(c[1], theirs, rtol=0, atol=bound)
