"""Refusing a problem that the kernel would otherwise kill halfway through filling it."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from caldgemm import host
from caldgemm.errors import CaldgemmError

PROC = Path("/proc")


def require_memory(needed_bytes: int) -> None:
    available_bytes = min(_limits(), default=sys.maxsize)
    if needed_bytes > available_bytes:
        raise CaldgemmError(
            f"this problem needs {_spelt(needed_bytes)} of host memory, but only "
            f"{_spelt(available_bytes)} are available; lower -m, -n or -w"
        )


def _spelt(count: int) -> str:
    return f"{count} bytes ({count >> 30}.{(10 * count >> 30) % 10} GiB)"


def _limits() -> Iterator[int]:
    with suppress(OSError, ValueError):
        yield 1024 * _figure(PROC / "meminfo", "MemAvailable:")
    with suppress(OSError, ValueError):  # ulimit -v
        used = 1024 * _figure(PROC / "self/status", "VmSize:")
        yield _figure(PROC / "self/limits", "Max address space") - used
    # What a control group holds as page cache, it can give back.
    groups = [(folder / "memory.max", "anon") for folder in host.cgroup_folders()]
    groups.append((host.CGROUP_ROOT / "memory/memory.limit_in_bytes", "total_rss"))
    for limit_file, usage in groups:
        with suppress(OSError, ValueError):  # no such controller, or "max"
            limit = int(limit_file.read_text())
            with suppress(OSError, ValueError):
                limit -= _figure(limit_file.with_name("memory.stat"), usage)
            yield max(0, limit)


def _figure(file: Path, label: str) -> int:
    match = re.search(rf"^{label}\s+(\S+)", file.read_text(), re.MULTILINE)
    return int(match[1] if match else "")
