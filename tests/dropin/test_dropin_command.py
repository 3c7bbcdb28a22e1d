"""`caldgemm run` itself: its flags, and what the program inherits."""

import shutil
import signal
import sys

import pytest
from support import require
from support.dropin import counts, run

from caldgemm import Config, cli
from caldgemm.dropin.launch import SHIM, preloading_environment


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


def test_other_preloads_stay_and_an_outer_shim_goes(monkeypatch):
    require(sys.platform == "linux" and shutil.which("cc"), "a C compiler for Linux")
    shim = SHIM.built()
    monkeypatch.setenv("LD_PRELOAD", f"liba.so /old/{SHIM.file_prefix}0.so:libb.so")
    environment = preloading_environment(Config(), min_size=None, stats=False)
    assert environment["LD_PRELOAD"] == f"liba.so:libb.so:{shim}"


def test_another_system_is_told_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert cli.main(["run", "--", "false"]) == 1
    assert "needs Linux" in capsys.readouterr().err


@pytest.mark.parametrize(("given", "expected"), [("", "0x1"), ("glibc.malloc.hugetlb=0", "0x0")])
def test_malloc_takes_huge_pages_unless_the_user_says_otherwise(given, expected):
    loader = shutil.which("ld.so")
    require(loader, "glibc 2.35")
    result = run([], loader, "--list-tunables", launcher=("env", f"GLIBC_TUNABLES={given}"))
    assert f"glibc.malloc.hugetlb: {expected} " in result.stdout


def test_no_tunable_is_empty_since_glibc_would_then_ignore_them_all(monkeypatch):
    require(sys.platform == "linux" and shutil.which("cc"), "a C compiler for Linux")
    monkeypatch.setenv("GLIBC_TUNABLES", "")
    environment = preloading_environment(Config(), min_size=None, stats=False)
    assert environment["GLIBC_TUNABLES"] == "glibc.malloc.hugetlb=1"
