"""The check that code is loaded only from places that no other user but root can change."""

import grp
import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path

_UNMAPPED_ROOT = 65534  # the owner of the host's folders, as a rootless container sees it


def require_own_folder(folder: Path) -> None:
    """Raise if another user could put code in the folder, or put another folder in its place."""
    real = folder.resolve()
    for path in (real, *real.parents, *(one.resolve() for one in folder.absolute().parents)):
        if others_can_write(path, is_parent=path != real):
            raise PermissionError(f"other users can write to {path}")


def others_can_write(path: Path, is_parent: bool = False) -> bool:
    status = path.lstat()
    if status.st_uid not in (os.getuid(), 0, *[_UNMAPPED_ROOT] * is_parent):
        return True
    if is_parent and status.st_mode & stat.S_ISVTX:  # nobody can replace another's entry
        return False
    by_group = status.st_mode & stat.S_IWGRP and not _is_personal_group(status.st_gid)
    return bool(by_group or status.st_mode & stat.S_IWOTH)


def _is_personal_group(number: int) -> bool:
    """Tell whether this is the group that many systems make for the user alone."""
    with suppress(KeyError):
        group = grp.getgrgid(number)
        return {group.gr_name, *group.gr_mem} == {pwd.getpwuid(os.getuid()).pw_name}
    return False
