"""How much memory this process may count on, under its machine's and its container's limits."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from caldgemm.errors import CaldgemmError
from caldgemm.system import topology

PROC = Path("/proc")


def total_bytes() -> int:
    """The machine's memory, or the job's limit if that is less."""
    limits = [limit for limit, _ in _control_groups()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def require_memory(needed_bytes: int) -> None:
    """Refuse a benchmark that the system would otherwise kill halfway through filling it."""
    available_bytes = min(_headrooms(), default=sys.maxsize)
    if needed_bytes > available_bytes:
        raise CaldgemmError(
            f"this problem needs {_spelt(needed_bytes)} of host memory, but only "
            f"{_spelt(available_bytes)} are available; lower -m, -n or -w"
        )


def _spelt(count: int) -> str:
    return f"{count} bytes ({count >> 30}.{(10 * count >> 30) % 10} GiB)"


def _headrooms() -> Iterator[int]:
    with suppress(OSError, ValueError):
        yield 1024 * _figure(PROC / "meminfo", "MemAvailable:")
    with suppress(OSError, ValueError):  # ulimit -v
        used = 1024 * _figure(PROC / "self/status", "VmSize:")
        yield _figure(PROC / "self/limits", "Max address space") - used
    for limit, used in _control_groups():
        yield max(0, limit - used)


def _control_groups() -> Iterator[tuple[int, int]]:
    """Each one's limit and use. What it holds as page cache, it can give back."""
    groups = [(folder / "memory.max", "anon") for folder in topology.cgroup_folders()]
    groups.append((topology.CGROUP_ROOT / "memory/memory.limit_in_bytes", "total_rss"))
    for limit_file, usage in groups:
        with suppress(OSError, ValueError):  # no such controller, or "max"
            limit, used = int(limit_file.read_text()), 0
            with suppress(OSError, ValueError):
                used = _figure(limit_file.with_name("memory.stat"), usage)
            yield limit, used


def _figure(file: Path, label: str) -> int:
    match = re.search(rf"^{label}\s+(\S+)", file.read_text(), re.MULTILINE)
    return int(match[1] if match else "")
