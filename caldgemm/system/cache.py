"""The package's files: versioned JSON and temporary folders."""

import encodings.utf_8_sig  # noqa: F401  (or a call would import it, perhaps during a fork)
import hashlib
import json
import logging
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from caldgemm.errors import CaldgemmError
from caldgemm.system.files import replace_file

_log = logging.getLogger(__name__)

T = TypeVar("T")


class UnreadableRecordError(CaldgemmError):
    """A stored file is damaged, or comes from a newer release."""


def user_cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111


def cache_folder() -> Path:
    return Path(os.environ.get("CALDGEMM_CACHE_DIR") or user_cache_home() / "caldgemm")


def temporary_folder() -> tuple[Path, Callable[[], None]]:
    """Return a new folder, and a function that removes it except in a forked child."""
    folder, owner = Path(tempfile.mkdtemp(prefix="caldgemm-")), os.getpid()

    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return folder, remove


def make_folder(folder: Path) -> None:
    """Make a folder and its parents. Whatever the umask, no one else can write the new ones."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(0o755, exist_ok=True)


def stored_field(stored: Mapping[str, Any], name: str, *kinds: type) -> Any:
    """Return a field of a record's content. The error for a missing or mistyped one names it."""
    if name not in stored:
        raise ValueError(f"the field {name} is missing")
    if type(stored[name]) not in kinds:
        raise ValueError(f"the field {name} cannot be {stored[name]!r}")
    return stored[name]


@dataclass(frozen=True)
class Record:
    """The cached file of one kind for one key, such as a device and its driver."""

    kind: str
    version: int
    key: tuple[str, ...]
    lifetime_seconds: float = math.inf

    @property
    def path(self) -> Path:
        label = re.sub(r"[^a-z0-9]+", "-", self.key[0].lower()).strip("-")[:48]
        digest = hashlib.sha256("\0".join(self.key).encode()).hexdigest()[:12]
        return cache_folder() / self.kind / f"{label}-{digest}.json"

    def read(self, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """Return what `parse` makes of the content, or None if the file is missing or expired."""
        try:
            stored = json.loads(self.path.read_text(encoding="utf-8-sig"))
            if not isinstance(stored, dict):
                raise ValueError("it holds no JSON object")
            if stored_field(stored, "version", int) > self.version:
                raise UnreadableRecordError(
                    f"{self.path} has format version {stored['version']}, and this release reads "
                    f"up to {self.version}"
                )
            value, age = parse(stored), time.time() - self.path.stat().st_mtime
            return value if age <= self.lifetime_seconds else None
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError, KeyError, OverflowError) as error:
            raise UnreadableRecordError(f"{self.path} is damaged: {error}") from error

    def write(self, content: Mapping[str, Any]) -> None:
        header = {"format": f"caldgemm {self.kind}", "version": self.version, "key": self.key}
        self.make_folder()
        replace_file(self.path, f"{json.dumps(header | dict(content), indent=2)}\n".encode())

    def make_folder(self) -> None:
        make_folder(cache_folder())
        self.path.parent.mkdir(exist_ok=True)

    def read_or_measure(
        self,
        parse: Callable[[dict[str, Any]], T | None],
        measure: Callable[[], tuple[T, Mapping[str, Any] | None]],
    ) -> T:
        """Return the stored value, or else measure one, and store any content that comes with it.

        An unreadable file is reported and left in place. A read-only cache only costs time.
        """
        is_unreadable = False
        try:
            if (stored := self.read(parse)) is not None:
                return stored
        except UnreadableRecordError as error:
            _log.warning("%s; measuring again, and leaving that file alone", error)
            is_unreadable = True
        value, content = measure()
        if content is not None and not is_unreadable:
            try:
                self.write(content)
            except OSError as error:
                _log.info("cannot store %s: %s", self.path, error)
        return value
