"""The means to write a plugin in Python: from one source file, or from parts."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyopencl as cl

from caldgemm.backends.opencl import programs
from caldgemm.errors import CaldgemmWarning, PluginError
from caldgemm.families.packing import DEPTH_CONTIGUOUS, EXTENT_CONTIGUOUS, PackedBuffers
from caldgemm.interfaces.kernel import Kernel, KernelFacts, Product, Target
from caldgemm.plugins.guard import is_pair_of_counts
from caldgemm.plugins.includes import self_contained
from caldgemm.plugins.launching import cleared_if_beta_is_zero
from caldgemm.plugins.options import CompilerOptions

_ARGUMENT_TYPES = (None, None, None, *[np.int32] * 3, np.float64, np.float64)


def build_program(
    target: Target, source: str | os.PathLike[str], options: Sequence[str] = ()
) -> cl.Program:
    """Build an OpenCL program. A changed source or header is always rebuilt.

    Parameters
    ----------
    target : Target
        The device to build for.
    source : str or Path
        OpenCL C as text, or its file. Headers are sought beside the file, or for text in the
        current folder, and then under `-I`.
    options : sequence of str, optional
        The compiler's options. A folder or a macro's value may hold spaces, and needs no quotes.

    Returns
    -------
    pyopencl.Program
        The built program.

    Raises
    ------
    PluginError
        If `source` is a file's name as a str.
    DeviceError
        If the program does not build. The message holds the build log.
    """
    parsed = CompilerOptions.of(options)
    if isinstance(source, str):
        if source.endswith(".cl") and "\n" not in source:
            raise PluginError(f"a str is OpenCL C, so name the file as Path({source!r})")
        text, folder = source, Path.cwd()
    else:
        file = Path(source)
        text, folder = file.read_text(encoding="utf-8-sig", errors="replace"), file.parent
    text = parsed.prelude + self_contained(text, folder, parsed.folders)
    with parsed.for_driver() as words:
        return programs.build_program(target, text, words)


class PlainPanels(PackedBuffers):
    """A base class that gives a kernel `allocate_panel` and `pack`, for dense row-major panels.

    Parameters
    ----------
    target : Target
        The device to build the packing kernels for.
    transpose_a, transpose_b : bool, optional
        Whether to transpose that panel. Otherwise A is rows by depth, and B is depth by columns.
    """

    def __init__(
        self, target: Target, *, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        super().__init__(
            target,
            EXTENT_CONTIGUOUS if transpose_a else DEPTH_CONTIGUOUS,
            DEPTH_CONTIGUOUS if transpose_b else EXTENT_CONTIGUOUS,
        )


@dataclass(frozen=True, kw_only=True)
class SourcePlugin:
    """A plugin made of one OpenCL kernel on `PlainPanels`.

    The kernel takes the example's arguments. Dimension 0 of its range runs along c's columns. It
    may read c when beta is 0.

    Parameters
    ----------
    name : str
        The plugin's name in plans and reports.
    source, options
        As for `build_program`.
    kernel : str, optional
        The kernel's name in the source.
    work_group : (int, int), optional
        The local size, along columns and rows.
    item_block : (int, int), optional
        The columns and rows of c for one work-item.
    depth_multiple : int, optional
        The multiple to which depth is padded.
    transpose_a, transpose_b : bool, optional
        As for `PlainPanels`.

    Raises
    ------
    PluginError
        If `work_group` or `item_block` is not a tuple of two positive ints.

    Examples
    --------
    >>> source = '''
    ... __kernel void multiply(__global double* c, __global const double* a,
    ...                        __global const double* b, int rows, int columns, int depth,
    ...                        double alpha, double beta) {
    ...     int j = get_global_id(0), i = get_global_id(1);
    ...     double sum = 0;
    ...     for (int p = 0; p < depth; p++) sum += a[i * depth + p] * b[p * columns + j];
    ...     c[i * columns + j] = alpha * sum + beta * c[i * columns + j];
    ... }'''
    >>> plugin = caldgemm.plugins.SourcePlugin(name="naive", source=source)
    >>> with caldgemm.Engine(caldgemm.Config(devices="cpu:0", plugin=plugin)) as engine:
    ...     engine.dgemm(1.0, [[1, 2]], [[3], [4]])
    array([[11.]])
    """

    name: str
    source: str | os.PathLike[str]
    options: Sequence[str] = ()
    kernel: str = "multiply"
    work_group: tuple[int, int] = (8, 8)
    item_block: tuple[int, int] = (1, 1)
    depth_multiple: int = 1
    transpose_a: bool = False
    transpose_b: bool = False

    def __post_init__(self) -> None:
        for field in ("work_group", "item_block"):
            if not is_pair_of_counts(value := getattr(self, field)):
                raise PluginError(
                    f"{field} of the plugin {self.name} must be a tuple of two positive ints, not "
                    f"{value!r}"
                )

    def build(self, target: Target) -> Kernel:
        if target.plugin_transpose:
            notice = f"plugin_transpose has no effect, since {self.name} has no such kernel"
            warnings.warn(notice, CaldgemmWarning, stacklevel=2)
        return _SourceKernel(self, target)


class _SourceKernel(PlainPanels):
    def __init__(self, plugin: SourcePlugin, target: Target) -> None:
        program = build_program(target, plugin.source, plugin.options)
        names = [name for name in program.kernel_names.split(";") if name]
        if plugin.kernel not in names:
            raise PluginError(
                f"the source of the plugin {plugin.name} has no kernel {plugin.kernel}; it has "
                f"{', '.join(names) or 'none'}"
            )
        if (count := cl.Kernel(program, plugin.kernel).num_args) != len(_ARGUMENT_TYPES):
            raise PluginError(
                f"the kernel of the plugin {plugin.name} has {count} arguments, "
                "and must have c, a, b, rows, columns, depth, alpha and beta"
            )
        self._multiply = programs.typed_kernel(program, plugin.kernel, _ARGUMENT_TYPES)
        super().__init__(target, transpose_a=plugin.transpose_a, transpose_b=plugin.transpose_b)
        self._block = plugin.item_block
        self.facts = KernelFacts(
            name=plugin.name,
            column_multiple=plugin.work_group[0] * plugin.item_block[0],
            row_multiple=plugin.work_group[1] * plugin.item_block[1],
            depth_multiple=plugin.depth_multiple,
            work_group=plugin.work_group,
        )

    def multiply(
        self, queue: cl.CommandQueue, product: Product, wait_for: Sequence[cl.Event]
    ) -> cl.Event:
        return self._multiply(
            queue,
            (product.columns // self._block[0], product.rows // self._block[1]),
            self.facts.work_group,
            *(product.c, product.a.memory, product.b.memory),
            *(product.rows, product.columns, product.depth, product.alpha, product.beta),
            wait_for=cleared_if_beta_is_zero(queue, product, wait_for),
        )
