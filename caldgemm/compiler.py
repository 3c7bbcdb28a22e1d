"""Compiling the package's C sources into the cache folder, once for each version of them."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from caldgemm.errors import CaldgemmError
from caldgemm.store import cache_folder, replacing

_OPTIONS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden")
# What the dynamic linker would split LD_PRELOAD at, or expand.
_UNPRELOADABLE = re.compile(r"[\s:$]")


@dataclass(frozen=True, kw_only=True)
class CLibrary:
    name: str
    sources: tuple[Path, ...]  # headers too
    options: tuple[str, ...] = ()
    preloaded: bool = False

    @property
    def file_prefix(self) -> str:
        return f"libcaldgemm-{self.name}-"

    def built(self) -> Path:
        """A library that loads: in the cache folder if it can be kept there."""
        try:
            return self._built_in(cache_folder().absolute() / "compiled")
        except OSError as cache_error:
            try:
                return self._built_in(_private_temporary_folder())
            except OSError as error:
                raise CaldgemmError(
                    f"there is nowhere to keep the {self.name} library ({cache_error}; {error}); "
                    "set CALDGEMM_CACHE_DIR"
                ) from error

    def _built_in(self, folder: Path) -> Path:
        if self.preloaded and _UNPRELOADABLE.search(str(folder)):
            raise OSError(f"LD_PRELOAD cannot name a file in {folder}")
        library = folder / f"{self.file_prefix}{self._fingerprint()}.so"
        try:
            ctypes.CDLL(str(library))
        except OSError:  # missing or damaged
            compiler = self._compiler()
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(library) as draft:
                draft.touch()  # a read-only folder is no fault of the compiler's
                self._compile(compiler, draft)
            ctypes.CDLL(str(library))  # fails where the file system forbids running code
        return library

    def _fingerprint(self) -> str:
        """Nodes of different kinds may share one home folder."""
        system = platform.machine(), platform.libc_ver(), _OPTIONS, self.options
        digest = hashlib.sha256(repr(system).encode())
        for source in sorted(self.sources):
            digest.update(source.read_bytes())
        return digest.hexdigest()[:12]

    def _compile(self, compiler: list[str], output: Path) -> None:
        sources = sorted(str(source) for source in self.sources if source.suffix == ".c")
        command = [*compiler, *_OPTIONS, "-o", str(output), *sources, *self.options]
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            raise CaldgemmError(
                f"{compiler[0]} cannot compile the {self.name} library:\n{result.stderr.rstrip()}"
            )

    def _compiler(self) -> list[str]:
        try:
            chosen = shlex.split(os.environ.get("CC", ""))
        except ValueError as error:
            raise CaldgemmError(f"CC is not a command line: {error}") from None
        if chosen and not shutil.which(chosen[0]):
            raise CaldgemmError(f"CC names the C compiler {chosen[0]!r}, which is not installed")
        if found := chosen or [name for name in ("cc", "gcc", "clang") if shutil.which(name)][:1]:
            return found
        raise CaldgemmError(
            f"the {self.name} library needs a C compiler, once: install gcc or clang, or set CC"
        )


def _private_temporary_folder() -> Path:
    """It outlives this process, as a preloaded library must. Nobody else may put code in it."""
    folder = Path(tempfile.gettempdir(), f"caldgemm-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private to this user")
    return folder
