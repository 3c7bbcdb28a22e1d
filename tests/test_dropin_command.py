"""`caldgemm run` itself: its flags, the shim's build, and what the program inherits."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest
from dropin_support import counts, require, run

from caldgemm import CaldgemmError, Config, cli
from caldgemm.dropin import build
from caldgemm.dropin.launch import preloading_environment


@pytest.fixture
def quick_build(tmp_path, monkeypatch):
    """An empty cache, and a shim of one line."""
    require(sys.platform == "linux" and shutil.which("cc"), "a C compiler for Linux")
    (tmp_path / "shim.c").write_text("int version = 1;")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a program"),
        (["--stats", "--"], "name a program"),
        (["--min-size", "-1", "false"], "at least 0"),
        (["--devices", "fpga", "false"], "not a device filter"),
        (["--devices", "none", "--no-blas", "false"], "nothing to multiply"),
    ],
)
def test_bad_flags(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", *arguments])
    assert message in capsys.readouterr().err


def test_a_program_that_cannot_run(tmp_path):
    assert "cannot run no-such-program" in run([], "no-such-program", status=127).stderr
    assert "Permission denied" in run([], tmp_path, status=126).stderr


def test_a_shell_is_unaffected():
    script = 'cat; echo "$@" "[$LC_CTYPE]"; kill -PIPE $$'
    c_locale = "env", "-u", "LC_ALL", "-u", "LC_CTYPE", "LANG=C"
    command = "sh", "-c", script, "sh", "--stats", "--"
    result = run([], *command, input="in ", launcher=c_locale, status=-signal.SIGPIPE)
    assert (result.stdout, result.stderr) == ("in --stats -- []\n", "")


def test_stats_say_so_when_no_call_was_seen():
    assert counts(run([], sys.executable, "-S", "-c", "")) == [(0, 0)]


def test_other_preloads_stay_and_an_outer_shim_goes(quick_build, monkeypatch):
    shim = build.shim_library()
    monkeypatch.setenv("LD_PRELOAD", f"liba.so /old/{build.SHIM_PREFIX}0.so:libb.so")
    environment = preloading_environment(Config(), min_size=None, stats=False)
    assert environment["LD_PRELOAD"] == f"{shim}:liba.so:libb.so"


def test_another_system_is_told_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert cli.main(["run", "--", "false"]) == 1
    assert "needs Linux" in capsys.readouterr().err


def test_only_new_source_needs_a_compiler(quick_build, tmp_path, monkeypatch):
    library = build.shim_library()
    monkeypatch.setenv("PATH", "")
    assert build.shim_library() == library
    (tmp_path / "shim.c").write_text("int version = 2;")
    with pytest.raises(CaldgemmError, match="needs a C compiler"):
        build.shim_library()
    monkeypatch.setenv("CC", "no-such-cc -O1")
    with pytest.raises(CaldgemmError, match="'no-such-cc', which is not installed"):
        build.shim_library()
    assert list(library.parent.iterdir()) == [library]


def test_a_failed_build_shows_the_compilers_words(quick_build, tmp_path):
    (tmp_path / "shim.c").write_text("#error no headers here")
    with pytest.raises(CaldgemmError, match="no headers here"):
        build.shim_library()


def test_a_damaged_shim_is_built_again(quick_build, tmp_path, monkeypatch):
    name = build.shim_library().name
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "dropin").mkdir()
    (tmp_path / "dropin" / name).write_text("junk")
    assert build.shim_library().read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize("cache", ["with space", "with:colon", "shim.c/under-a-file"])
def test_an_unusable_cache_gives_way_to_a_private_folder(quick_build, tmp_path, monkeypatch, cache):
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path / cache))
    folder = build.shim_library().parent
    assert folder == tmp_path / f"caldgemm-{os.getuid()}"
    folder.chmod(0o777)
    with pytest.raises(CaldgemmError, match="not private"):
        build.shim_library()


def test_the_shim_compiles_without_warnings():
    compiler = require(sys.platform == "linux" and shutil.which("cc"), "a C compiler for Linux")
    flags = "-std=gnu11", "-Wall", "-Wextra", "-fsyntax-only"
    result = subprocess.run([compiler, *flags, *build.SOURCES.glob("*.c")], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
