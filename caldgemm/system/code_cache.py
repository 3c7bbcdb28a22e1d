"""Compiled code in the cache, which is used only if it is whole and nobody else could change it."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from caldgemm.system.cache import cache_folder, make_folder
from caldgemm.system.files import naming, replacing
from caldgemm.system.permissions import others_can_write, require_own_folder

_log = logging.getLogger(__name__)

_DIGEST_BYTES = 32


def code_folder() -> Path:
    return cache_folder() / "compiled"


def private_temporary_folder() -> Path:
    """Return a folder that only this user can write. It outlives us, as a preload must."""
    folder = Path(tempfile.gettempdir(), f"caldgemm-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private to this user")
    return folder


def read_code(file: Path) -> bytes | None:
    """Return what `write_code` wrote, unless it is missing, damaged or open to others."""
    try:
        content = b"" if others_can_write(file) else file.read_bytes()
    except OSError:
        return None
    code, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def write_code(file: Path, make: Callable[[], bytes]) -> None:
    """Write new code. If the folder is read-only, this raises before any is made."""
    with naming(file), replacing(file) as draft:
        os.fchmod(draft.fileno(), 0o755)
        code = make()
        # A loader ignores the digest, which detects a cut file that would crash it.
        draft.write(code + hashlib.sha256(code).digest())


class KernelImage:
    """The stored binary of one program. Its key names everything that the binary depends on."""

    def __init__(self, *key: object) -> None:
        self._name = f"kernel-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.bin"

    def read(self) -> bytes | None:
        return next(filter(None, (read_code(folder / self._name) for folder in _folders())), None)

    def write(self, image: bytes) -> None:
        """Store the binary if there is any place for it. Without one, it is only built again."""
        for folder in _folders():
            try:
                write_code(folder / self._name, lambda: image)
                return
            except OSError as error:
                _log.info("cannot store a kernel: %s", error)


def _folders() -> Iterator[Path]:
    """Yield the folders that can be trusted, up to the first that can be written."""
    for find in code_folder, private_temporary_folder:
        try:
            make_folder(folder := Path(os.path.realpath(find())))
            require_own_folder(folder)
        except OSError as error:
            _log.info("passing over a folder for kernels: %s", error)
        else:
            yield folder
            if os.access(folder, os.W_OK):
                return
