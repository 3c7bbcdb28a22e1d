"""A copy of a shared library, which shares no global with any other load.

A plugin may cache one OpenCL context, and the system's loader would hand every engine the same
globals, and the same old code after a rebuild.
"""

import _ctypes
import ctypes
import os
import struct
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from caldgemm.errors import PluginError
from caldgemm.system.cache import temporary_folder
from caldgemm.system.files import naming

_ELF_MAGIC = b"\x7fELF"
_ELF_HEADER_BYTES = 64
_MACHINES = {3: "x86", 21: "POWER", 22: "s390", 40: "ARM", 62: "x86-64", 183: "AArch64"}
_UNDEFINED = "undefined symbol: "


class UndefinedSymbolError(PluginError):
    """The library uses a symbol that nothing defines. It loads only with lazy binding."""


class PrivateCopy:
    def __init__(self, path: Path, content: bytes, lazy: bool) -> None:
        _check_header(path, content)
        folder, remove = temporary_folder()
        self._remove = weakref.finalize(self, remove)
        copy = folder / path.name
        with naming(copy):
            copy.write_bytes(content)
        # The library may look for its sources, or for other libraries, beside itself.
        with suppress(OSError):
            for sibling in path.parent.iterdir():
                if sibling.name != path.name:
                    (folder / sibling.name).symlink_to(sibling)
        try:
            self.handle = _open_copy(copy, path, os.RTLD_LAZY if lazy else os.RTLD_NOW)
        except OSError as error:
            self._remove()
            cause = str(error).replace(f"{copy}: ", "").replace(f"{path}: ", "")
            if "failed to map segment" in cause:
                cause += f"; set TMPDIR to a folder that, unlike {folder.parent}, may hold programs"
            kind = UndefinedSymbolError if _UNDEFINED in cause else PluginError
            raise kind(f"the plugin {path} does not load: {cause}") from None

    def close(self) -> None:
        _unload(self.handle)
        self._remove()


def find_on_library_path(name: str) -> Path:
    """Return the file that the system's loader takes a bare name to mean."""
    try:
        library = _open(name, os.RTLD_LAZY)
    except OSError as error:
        raise PluginError(
            f"the plugin {name} is not in this folder, and the library path gives: {error}"
        ) from None
    # The loader's record of a library opens with its address and then its file's name.
    link_map, request_link_map = ctypes.POINTER(ctypes.c_char_p)(), 2
    ctypes.CDLL(None).dlinfo(
        ctypes.c_void_p(library._handle), request_link_map, ctypes.byref(link_map)
    )
    path = Path(os.fsdecode(link_map[1]))
    _unload(library)
    return path


def _open_copy(copy: Path, original: Path, binding: int) -> ctypes.CDLL:
    try:
        return _open(str(copy), binding)
    except OSError as error:
        if "cannot open shared object file" not in str(error):
            raise
    # A dependency under $ORIGIN/.. is found from the original's folder, and afterwards by name.
    in_place = _open(str(original), binding)
    try:
        return _open(str(copy), binding)
    finally:
        _unload(in_place)


def _open(name: str, binding: int) -> ctypes.CDLL:
    import pyopencl as cl

    # CALDGEMM's programs link OpenCL themselves, so a plugin need not. Lend it pyopencl's.
    ctypes.CDLL(cl._cl.__file__, os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    return ctypes.CDLL(name, binding | os.RTLD_LOCAL)


def _unload(library: ctypes.CDLL) -> None:
    _ctypes.dlclose(library._handle)


class _ElfHeader(NamedTuple):
    architecture: str
    file_bytes: int  # up to the end of the section table, which linkers put last

    @classmethod
    def of(cls, content: bytes) -> "_ElfHeader":
        is_64_bit, order = content[4] == 2, ">" if content[5] == 2 else "<"
        layout = "18xH20xQ10xHH" if is_64_bit else "18xH12xI10xHH"
        machine, table, entry_bytes, entries = struct.unpack_from(order + layout, content)
        name = _MACHINES.get(machine, f"ELF machine {machine}")
        return cls(f"{64 if is_64_bit else 32}-bit {name}", table + entry_bytes * entries)


def _check_header(path: Path, content: bytes) -> None:
    """Refuse a foreign library, which the loader calls missing, or a cut one, which crashes it."""
    if not content.startswith(_ELF_MAGIC) or len(content) < _ELF_HEADER_BYTES:
        raise PluginError(f"the plugin {path} is neither a shared library (ELF) nor a .py file")
    header = _ElfHeader.of(content)
    with Path("/proc/self/exe").open("rb") as interpreter:
        ours = _ElfHeader.of(interpreter.read(_ELF_HEADER_BYTES)).architecture
    if header.architecture != ours:
        raise PluginError(
            f"the plugin {path} has the wrong architecture: it is built for "
            f"{header.architecture}, and this process is {ours}"
        )
    if len(content) < header.file_bytes:
        raise PluginError(
            f"the plugin {path} is truncated: it has {len(content)} of {header.file_bytes} bytes"
        )
