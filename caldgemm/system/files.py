"""Writing a file whole or not at all, with its name in any error."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Put `path` in the block's OSErrors, since a failed write, as on a full disk, names none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def replace_file(path: Path, content: bytes) -> None:
    with naming(path), replacing(path) as draft:
        draft.write(content)


def append_to_file(path: Path, content: bytes) -> None:
    with naming(path), path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while content:
                content = content[file.write(content) :]
        except BaseException:
            file.truncate(size)
            raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a draft, which replaces `path` in one step if the block succeeds.

    The draft has no name until then, so the system removes it however the process ends.
    """
    with naming(path):
        draft = _unnamed_file(path.parent)
    try:
        with suppress(OSError):
            os.fchmod(draft.fileno(), stat.S_IMODE(path.stat().st_mode))
        yield draft
        with naming(path):
            draft.flush()
            _publish(draft, path)
    finally:
        with suppress(OSError):  # closing would repeat a failed write
            draft.close()


def _unnamed_file(folder: Path) -> BinaryIO:
    with suppress(OSError, AttributeError):  # NFS, for one, has no O_TMPFILE
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    name = _spare_name(folder)
    draft = name.open("x+b")
    name.unlink()
    return draft


def _publish(draft: BinaryIO, path: Path) -> None:
    name, descriptor = _spare_name(path.parent), draft.fileno()
    try:
        try:
            # Without a dir_fd, which the absolute path overrides, Python would link the symlink.
            os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor)
        except OSError:  # a file that once had a name cannot get another
            with name.open("xb") as copy:
                with suppress(OSError):
                    os.fchmod(copy.fileno(), stat.S_IMODE(os.fstat(descriptor).st_mode))
                draft.seek(0)
                shutil.copyfileobj(draft, copy)
        name.replace(path)
    finally:
        name.unlink(missing_ok=True)


def _spare_name(folder: Path) -> Path:
    return folder / f".caldgemm-{secrets.token_hex(8)}"
