"""Compiling the shim, once for each version of its source."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from caldgemm.errors import CaldgemmError
from caldgemm.store import cache_folder, replacing

SOURCES = Path(__file__).with_name("shim")
SHIM_PREFIX = "libcaldgemm-shim-"
# What the dynamic linker would split LD_PRELOAD at, or expand.
_UNPRELOADABLE = re.compile(r"[\s:$]")
_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")
_LIBRARIES = ("-ldl", "-lm")


def shim_library() -> Path:
    """The compiled shim: in the cache folder if it can be preloaded from there."""
    try:
        return _built_in(cache_folder().absolute() / "dropin")
    except OSError as cache_error:
        try:
            return _built_in(_private_temporary_folder())
        except OSError as error:
            raise CaldgemmError(
                f"there is nowhere to keep the preloaded library ({cache_error}; {error}); "
                "set CALDGEMM_CACHE_DIR"
            ) from error


def _built_in(folder: Path) -> Path:
    if _UNPRELOADABLE.search(str(folder)):
        raise OSError(f"LD_PRELOAD cannot name a file in {folder}")
    library = folder / f"{SHIM_PREFIX}{_fingerprint()}.so"
    try:
        ctypes.CDLL(str(library))
    except OSError:  # missing or damaged
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(library) as draft:
            draft.touch()  # a read-only folder is no fault of the compiler's
            _compile(draft)
        ctypes.CDLL(str(library))  # fails where the file system forbids running code
    return library


def _fingerprint() -> str:
    """Nodes of different kinds may share one home folder."""
    digest = hashlib.sha256(repr((platform.machine(), platform.libc_ver(), _FLAGS)).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def _compile(output: Path) -> None:
    sources = sorted(map(str, SOURCES.glob("*.c")))
    command = [*_compiler(), *_FLAGS, "-o", str(output), *sources, *_LIBRARIES]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise CaldgemmError(
            f"{command[0]} cannot compile the preloaded library:\n{result.stderr.rstrip()}"
        )


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CC", "")):
        if not shutil.which(chosen[0]):
            raise CaldgemmError(f"CC names the C compiler {chosen[0]!r}, which is not installed")
        return chosen
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    raise CaldgemmError("the first run needs a C compiler: install gcc or clang, or set CC")


def _private_temporary_folder() -> Path:
    """It outlives us, since we become the program. Nobody else may put code in it."""
    folder = Path(tempfile.gettempdir(), f"caldgemm-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private to this user")
    return folder
