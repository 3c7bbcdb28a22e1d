"""PoCL compiles kernels into libraries in a cache folder, and loads whatever it finds there."""

import grp
import os
import pwd
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from caldgemm.system.cache import user_cache_home


def configured_folder() -> Path:
    return Path(os.environ.get("POCL_CACHE_DIR") or user_cache_home() / "pocl" / "kcache")


def obstacle(folder: Path) -> str | None:
    """Return why PoCL must not keep its libraries in this folder, which is made if need be."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # or else PoCL lists no device
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:  # PoCL would abort at the first launch
            return f"{folder} is on a noexec mount"
        real = folder.resolve()
        above = {*real.parents, *folder.absolute().parents}
        if _others_can_write(real, False) or any(_others_can_write(one, True) for one in above):
            return f"other users can write to {folder}"
    except OSError as error:
        return str(error)
    return None


def _others_can_write(folder: Path, may_be_sticky: bool) -> bool:
    status = folder.stat()
    if status.st_uid not in (0, os.getuid()):
        return True
    if may_be_sticky and status.st_mode & stat.S_ISVTX:  # nobody can replace another's entry
        return False
    by_group = status.st_mode & stat.S_IWGRP and not _is_personal_group(status.st_gid)
    return bool(by_group or status.st_mode & stat.S_IWOTH)


def _is_personal_group(number: int) -> bool:
    """Tell whether this is the group that many systems make for the user alone."""
    with suppress(KeyError):
        group = grp.getgrgid(number)
        return {group.gr_name, *group.gr_mem} == {pwd.getpwuid(os.getuid()).pw_name}
    return False
