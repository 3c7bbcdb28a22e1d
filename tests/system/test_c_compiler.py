"""Compiling the package's C libraries into the cache folder."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from support import require, run_python
from threadpoolctl import threadpool_info

from caldgemm import CaldgemmError
from caldgemm.cpu import copiers
from caldgemm.dropin.launch import SHIM
from caldgemm.system import permissions
from caldgemm.system.c_compiler import CLibrary
from caldgemm.system.cache import Record


@pytest.fixture
def compiler():
    return require(sys.platform == "linux" and shutil.which("cc"), "a C compiler for Linux")


@pytest.fixture
def library(compiler, tmp_path, monkeypatch):
    """An empty cache, and a library of one line."""
    (tmp_path / "one.c").write_text("int version = 1;")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    return CLibrary(name="one", sources=(tmp_path / "one.c",), preloaded=True)


def test_only_new_source_needs_a_compiler(library, monkeypatch):
    path = library.built()
    monkeypatch.setenv("PATH", "")
    assert library.built() == path
    library.sources[0].write_text("int version = 2;")
    for variable, message in (
        ("", "needs a C compiler"),
        ("no-such-cc -O1", "'no-such-cc', which is not installed"),
        ("'cc", "CC is not a command line"),
    ):
        monkeypatch.setenv("CC", variable)
        with pytest.raises(CaldgemmError, match=message):
            library.built()
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_build_shows_the_compilers_words(library):
    library.sources[0].write_text("#error no headers here")
    with pytest.raises(CaldgemmError, match="no headers here"):
        library.built()


@pytest.mark.parametrize("kept_bytes", [0, 4, 4096])
def test_a_damaged_library_is_built_again(library, tmp_path, monkeypatch, kept_bytes):
    good = library.built()
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "compiled").mkdir()
    (damaged := tmp_path / "compiled" / good.name).write_bytes(good.read_bytes()[:kept_bytes])
    assert library.built() == damaged
    assert damaged.stat().st_size == good.stat().st_size


def test_a_compiler_that_writes_nothing_has_failed(library, monkeypatch):
    monkeypatch.setenv("CC", "true")
    with pytest.raises(CaldgemmError, match="true cannot compile"):
        library.built()


def test_flags_in_cc_neither_change_the_process_nor_outlast_the_variable(library, monkeypatch):
    usual = library.built()
    monkeypatch.setenv("CC", "cc -ffast-math -fsanitize=address")
    code = f"""
        from pathlib import Path
        from caldgemm.system.c_compiler import CLibrary
        print(CLibrary(name="one", sources=(Path({str(library.sources[0])!r}),)).built())
        print(float("1e-310") * float("1"))
    """
    path, subnormal = run_python(code).stdout.split()
    assert (path != str(usual), subnormal) == (True, "1e-310")


@pytest.mark.parametrize("cache", ["with space", "with:colon", "one.c/under-a-file"])
def test_an_unusable_cache_gives_way_to_a_private_folder(library, tmp_path, monkeypatch, cache):
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path / cache))
    folder = library.built().parent
    assert folder == tmp_path / f"caldgemm-{os.getuid()}"
    folder.chmod(0o777)
    with pytest.raises(CaldgemmError, match="not private"):
        library.built()


def test_a_library_that_is_not_preloaded_may_lie_under_spaces(library, tmp_path, monkeypatch):
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path / "with space"))
    assert replace(library, preloaded=False).built().is_relative_to(tmp_path / "with space")


def test_a_cache_named_in_latin_1_leaves_threadpoolctl_working(library, tmp_path, monkeypatch):
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path / os.fsdecode(b"caf\xe9")))
    assert replace(library, preloaded=False).built().parent == tmp_path / f"caldgemm-{os.getuid()}"
    assert threadpool_info()


@pytest.mark.parametrize("ours", [SHIM, copiers.LIBRARY], ids=lambda ours: ours.name)
def test_our_sources_compile_without_warnings(compiler, ours):
    if ours is copiers.LIBRARY and not copiers.IS_SUPPORTED:
        pytest.skip("needs x86-64")
    flags = "-std=gnu11", "-Wall", "-Wextra", "-fsyntax-only"
    sources = [source for source in ours.sources if source.suffix == ".c"]
    result = subprocess.run([compiler, *flags, *sources], capture_output=True)
    assert sources
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("mode", [0o775, 0o777])
@pytest.mark.parametrize("shared", ["cache", "cache/compiled"])
def test_no_code_comes_from_a_folder_that_others_can_write(
    library, tmp_path, monkeypatch, shared, mode
):
    monkeypatch.setattr(permissions, "_is_personal_group", lambda number: False)
    assert library.built().is_relative_to(tmp_path / "cache")
    (tmp_path / shared).chmod(mode)
    assert library.built().parent == tmp_path / f"caldgemm-{os.getuid()}"


def test_no_code_comes_from_another_users_folder(library, tmp_path, monkeypatch):
    lstat, cache = Path.lstat, tmp_path / "cache"

    def lstat_with_another_owner(path):
        mode, inode, device, links, owner, *rest = lstat(path)
        owner = os.getuid() + 1 if path == cache else owner
        return os.stat_result((mode, inode, device, links, owner, *rest))

    monkeypatch.setattr(Path, "lstat", lstat_with_another_owner)
    assert not library.built().is_relative_to(cache)


def test_a_library_that_others_can_write_is_built_again(library):
    path = library.built()
    path.write_bytes(b"other code" + hashlib.sha256(b"other code").digest())
    path.chmod(0o666)
    assert library.built() == path
    assert (path.read_bytes()[:4], path.stat().st_mode & 0o777) == (b"\x7fELF", 0o755)


def test_a_generous_umask_leaves_a_new_cache_usable(library, tmp_path):
    umask = os.umask(0o002)
    try:
        Record("probes", 1, ("first",)).write({})
        assert library.built().is_relative_to(tmp_path / "cache")
    finally:
        os.umask(umask)
