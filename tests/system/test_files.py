"""Writing files: whole or not at all, and with their names in errors."""

import errno
import os

import pytest
from support.disks import room_for

from caldgemm.system.cache import Record
from caldgemm.system.files import append_to_file, replace_file, replacing


@pytest.fixture(params=["O_TMPFILE", "no O_TMPFILE"])
def path(request, tmp_path, monkeypatch):
    if request.param != "O_TMPFILE":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def test_a_draft_has_no_name_and_keeps_the_mode(path):
    path.chmod(0o640)
    with replacing(path) as draft:
        draft.write(b"new")
        assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"new")
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("write", [replace_file, append_to_file])
def test_a_failed_write_names_the_file_and_leaves_it(path, write):
    with pytest.raises(OSError, match=str(path)) as caught, room_for(10):
        write(path, b"more than ten bytes")
    assert caught.value.errno == errno.EFBIG
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


def test_a_record_that_does_not_fit_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    record = Record("profiles", 1, ("device",))
    with pytest.raises(OSError, match=record.path.name), room_for(10):
        record.write({})
