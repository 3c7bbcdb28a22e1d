"""`caldgemm jupyter`, and a real kernel that it registered."""

import importlib.util
import json
import os
import shutil
import sys
from collections import defaultdict

import pytest
from support import ROOT, require
from support.dropin import FROM_PYTHON, on_opencl

from caldgemm import cli


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    require(sys.platform == "linux" and shutil.which("cc"), "a C compiler for Linux")
    require(importlib.util.find_spec("ipykernel"), "ipykernel")
    for variable in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    return tmp_path / "kernels"


def streams(client, code):
    messages, texts = [], defaultdict(str)
    client.execute_interactive(code, output_hook=messages.append, timeout=120)
    for content in (message["content"] for message in messages if message["msg_type"] == "stream"):
        texts[content["name"]] += content["text"]
    return texts


@pytest.mark.parametrize("stats", [True, False])
def test_a_real_kernel_offloads(kernels, tmp_path, stats):
    from jupyter_client import KernelManager

    assert cli.main(["jupyter", *map(str, on_opencl(64)), *["--stats"] * stats]) == 0
    (notebooks := tmp_path / "notebooks").mkdir()
    (notebooks / "argparse.py").write_text("raise SystemExit('a module beside the notebook')")
    cell = """
        import threading, numpy as np
        x = np.linalg.solve(np.eye(64) + 1, np.full(64, 65.0))
        print(x.mean().round(9), "caldgemm-dropin" in [t.name for t in threading.enumerate()])
    """
    manager = KernelManager(kernel_name="caldgemm", transport="ipc", ip=str(tmp_path / "k"))
    # ipykernel would leave stderr alone under pytest, unlike in a user's kernel.
    environment = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    with (tmp_path / "log").open("w") as log:
        manager.start_kernel(cwd=notebooks, stderr=log, env=environment)
    client = manager.client()
    manager.shutdown_wait_time = 120
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        outputs = [streams(client, code) for code in (cell, "_ = np.eye(2) @ np.eye(2)", "pass")]
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    first, second, third = outputs
    assert first["stdout"] == "1.0 True\n" and third == {}
    assert (f"1 dgesv call, {FROM_PYTHON}" in first["stderr"]) == stats
    assert ("offloaded 0 of 1 dgemm calls" in second["stderr"]) == stats
    assert "dgesv" not in second["stderr"] and "frozen" not in (tmp_path / "log").read_text()
    assert ("offloaded 1 of 1 dgesv calls" in (tmp_path / "log").read_text()) == stats


def test_registering_again_changes_only_the_command(kernels, capsys):
    path = kernels / "gpu" / "kernel.json"
    assert cli.main(["jupyter", "--name", "GPU", "--min-size", "7"]) == 0
    assert f'"Python (gpu)" in {path.parent}' in capsys.readouterr().out
    path.write_text(json.dumps(json.loads(path.read_text()) | {"env": {"MINE": "1"}}))
    assert cli.main(["jupyter", "--emulation=off", "--name=gpu"]) == 0
    spec = json.loads(path.read_text())
    assert (spec["env"], spec["argv"][3:6]) == ({"MINE": "1"}, ["run", "--emulation=off", "--"])
    assert spec["argv"][7] == "-Xfrozen_modules=off"


def test_sys_prefix_registers_it_in_the_environment(kernels, tmp_path, monkeypatch):
    monkeypatch.setattr("jupyter_core.paths.ENV_JUPYTER_PATH", [str(tmp_path / "venv")])
    assert cli.main(["jupyter", "--sys-prefix"]) == 0
    assert (tmp_path / "venv/kernels/caldgemm/kernel.json").exists() and not kernels.exists()


@pytest.mark.parametrize("content", ['{"argv": ["julia"]}', "{", "[1]"])
def test_another_kernel_is_left_alone(kernels, capsys, content):
    (path := kernels / "caldgemm" / "kernel.json").parent.mkdir(parents=True)
    path.write_text(content)
    assert cli.main(["jupyter"]) == 1
    assert "choose another --name" in capsys.readouterr().err
    assert path.read_text() == content


@pytest.mark.parametrize("arguments", [["--name", "../up"], ["--devices", "fpga"], ["script.py"]])
def test_bad_options_register_nothing(kernels, arguments):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["jupyter", *arguments])
    assert not kernels.exists()


def test_a_python_without_ipykernel_is_told_so(kernels, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel.kernelspec", None)
    assert cli.main(["jupyter"]) == 1
    assert "install ipykernel" in capsys.readouterr().err
