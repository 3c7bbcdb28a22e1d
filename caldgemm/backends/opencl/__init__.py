"""The OpenCL back end. Nothing here is imported until a device is wanted."""

from caldgemm.backends.opencl.drivers import import_pyopencl

import_pyopencl()
