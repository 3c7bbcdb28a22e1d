"""The package's C sources, compiled into the cache folder once for each version."""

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
from caldgemm.system.cache import make_folder
from caldgemm.system.code_cache import code_folder, private_temporary_folder, read_code, write_code
from caldgemm.system.permissions import require_own_folder

_OPTIONS = (
    *("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"),
    # Undo flags in CC that are meant for other code, and would change the loading process.
    *("-fno-fast-math", "-fno-unsafe-math-optimizations", "-fno-sanitize=all"),
)
_TIME_LIMIT_SECONDS = 120
# The dynamic linker would split LD_PRELOAD at these characters, or expand them.
_UNPRELOADABLE = re.compile(r"[\s:$]")
# ctypes and threadpoolctl raise on bytes that are not text in a loaded library's path.
_UNDECODABLE = re.compile(r"[\udc80-\udcff]")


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
        """Return the path of a library that loads, in the cache folder if it can be kept there."""
        try:
            return self._built_in(code_folder())
        except OSError as cache_error:
            try:
                return self._built_in(private_temporary_folder())
            except OSError as error:
                raise CaldgemmError(
                    f"there is nowhere to keep the {self.name} library ({cache_error}; {error}); "
                    "set CALDGEMM_CACHE_DIR"
                ) from error

    def _built_in(self, folder: Path) -> Path:
        folder = Path(os.path.realpath(folder))  # a link could be changed after the checks
        if self.preloaded and _UNPRELOADABLE.search(str(folder)):
            raise OSError(f"LD_PRELOAD cannot name a file in {folder}")
        if _UNDECODABLE.search(str(folder)):
            raise OSError(f"the name of {str(folder)!a} is not valid text")
        make_folder(folder)
        require_own_folder(folder)
        library = folder / f"{self.file_prefix}{self._fingerprint()}.so"

        def make() -> bytes:
            with tempfile.TemporaryDirectory(prefix="caldgemm-") as scratch:
                return self._compile(self._compiler(), Path(scratch, library.name))

        if read_code(library) is None:
            write_code(library, make)
        ctypes.CDLL(str(library))  # fails where the file system forbids running code
        return library

    def _fingerprint(self) -> str:
        """Hash the sources and the system, since nodes of different kinds may share one cache."""
        system = platform.machine(), platform.libc_ver(), os.getenv("CC"), _OPTIONS, self.options
        digest = hashlib.sha256(repr(system).encode())
        for source in sorted(self.sources):
            digest.update(source.read_bytes())
        return digest.hexdigest()[:12]

    def _compile(self, compiler: list[str], output: Path) -> bytes:
        sources = sorted(str(source) for source in self.sources if source.suffix == ".c")
        command = [*compiler, *_OPTIONS, "-o", str(output), *sources, *self.options]
        failure = f"{compiler[0]} cannot compile the {self.name} library"
        try:
            result = subprocess.run(
                command,
                env=os.environ | {"LSAN_OPTIONS": "detect_leaks=0"},  # a sanitizer may be preloaded
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIME_LIMIT_SECONDS,
                start_new_session=True,  # Ctrl-C is for us, and must not look like its failure
            )
        except subprocess.TimeoutExpired:
            raise CaldgemmError(f"{failure} within {_TIME_LIMIT_SECONDS} s") from None
        # A host that ignores SIGCHLD sees every status as 0.
        if result.returncode or not (output.exists() and output.stat().st_size):
            raise CaldgemmError(f"{failure}:\n{result.stderr.rstrip()}")
        return output.read_bytes()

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
