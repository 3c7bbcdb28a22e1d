"""`caldgemm run` itself: its flags, and what the program inherits."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from support import ROOT, require
from support.dropin import counts, run

from caldgemm import Config, cli
from caldgemm.dropin.launch import SHIM, preloading_environment


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a program"),
        (["--stats", "--"], "name a program"),
        (["--min-size", "-1", "false"], "at least 0"),
        (["--device-memory", "0", "false"], "a size such as 512MiB"),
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
    require(shutil.which("cc"), "a C compiler")
    shim = SHIM.built()
    monkeypatch.setenv("LD_PRELOAD", f"liba.so /old/{SHIM.file_prefix}0.so:libb.so")
    monkeypatch.setenv("PYTHONPATH", "/old/caldgemm/dropin/startup:mine:")
    environment = preloading_environment(Config(), min_size=None, stats=False)
    assert environment["PYTHONPATH"] == f"{ROOT}/caldgemm/dropin/startup:mine:"
    assert environment["LD_PRELOAD"] == f"liba.so:libb.so:{shim}"


def test_the_environment_gains_only_what_carries_the_shim():
    """A setting of malloc's, say, would change the memory of a program that never multiplies."""
    show = sys.executable, "-S", "-c", "import json, os; print(json.dumps({**os.environ}))"
    alone = json.loads(subprocess.check_output(show))
    changes = json.loads(run([], *show).stdout).items() - alone.items()
    names = {name for name, _ in changes if not name.startswith("CALDGEMM_RUN_")}
    assert names == {"LD_PRELOAD", "ASAN_OPTIONS", "PYTHONPATH"}
