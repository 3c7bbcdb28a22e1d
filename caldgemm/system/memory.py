"""The memory that the machine's and the container's limits leave us, and its sizes as text."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

from caldgemm.errors import CaldgemmError
from caldgemm.system import topology

PROC = Path("/proc")


def total_bytes() -> int:
    """Return the machine's memory, or the job's limit if that is less."""
    limits = [limit for limit, _ in _control_groups()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def spare_address_bytes() -> int:
    """Return how much more this process may map under `ulimit -v`."""
    with suppress(OSError, ValueError):  # "unlimited"
        used = 1024 * _read_number(PROC / "self/status", "VmSize:")
        return _read_number(PROC / "self/limits", "Max address space") - used
    return sys.maxsize


def available_bytes() -> int:
    """Return how much more this process can fill without swapping or being killed."""
    return min(_headrooms())


def require_memory(needed_bytes: int, size_flags: str = "-m, -n or -w") -> None:
    """Refuse a benchmark that the system would otherwise kill halfway through filling it."""
    if needed_bytes > (available := available_bytes()):
        raise CaldgemmError(
            f"this problem needs {_format_bytes(needed_bytes)} of host memory, but only "
            f"{_format_bytes(available)} are available; lower {size_flags}"
        )


def parse_bytes(text: str) -> int:
    """Parse a size such as 512MiB or 4GB. A bare prefix, as in 4G, is binary."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d)?) *(?:([kmgt])(ib|b)?|b)?", text.lower())
    if match is None:
        raise ValueError(text)
    number, prefix, unit = match.groups()
    return int(float(number) * (1000 if unit == "b" else 1024) ** " kmgt".index(prefix or " "))


def _format_bytes(count: int) -> str:
    return f"{count} bytes ({count >> 30}.{(10 * count >> 30) % 10} GiB)"


def _headrooms() -> Iterator[int]:
    with suppress(OSError, ValueError):
        yield 1024 * _read_number(PROC / "meminfo", "MemAvailable:")
    yield spare_address_bytes()
    for limit, used in _control_groups():
        yield max(0, limit - used)


def _control_groups() -> Iterator[tuple[int, int]]:
    """Yield each control group's limit and use, without its page cache, which it can free."""
    versions = ("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")
    for folder, (limit_file, usage) in product(topology.cgroup_folders("memory"), versions):
        with suppress(OSError, ValueError):  # no such controller, or "max"
            limit, used = int((folder / limit_file).read_text()), 0
            with suppress(OSError, ValueError):
                used = _read_number(folder / "memory.stat", usage)
            yield limit, used


def _read_number(file: Path, label: str) -> int:
    match = re.search(rf"^{label}\s+(\S+)", file.read_text(), re.MULTILINE)
    return int(match[1] if match else "")
