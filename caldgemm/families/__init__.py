"""A family is the host side of one built-in kernel in kernels/: its variants and its launches."""

import caldgemm.backends.opencl  # noqa: F401  (it must be the first to import pyopencl)
