"""PoCL's cache folder, where it compiles kernels into libraries and loads whatever it finds."""

import os
import tempfile
from pathlib import Path

from caldgemm.system.cache import user_cache_home
from caldgemm.system.permissions import require_own_folder


def configured_folder() -> Path:
    return Path(os.environ.get("POCL_CACHE_DIR") or user_cache_home() / "pocl" / "kcache")


def obstacle(folder: Path) -> str | None:
    """Return why PoCL must not keep its libraries in this folder, which is made if need be."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # or else PoCL lists no device
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:  # PoCL would abort at the first launch
            return f"{folder} is on a noexec mount"
        require_own_folder(folder)
    except OSError as error:
        return str(error)
    return None
