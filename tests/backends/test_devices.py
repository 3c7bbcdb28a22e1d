"""Choosing devices: filters, the two variables, awkward machines, and `caldgemm devices`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support import STRICT, checked_run, require_device, run_python
from support.bench import SMALL, bench, refusal, tiles_by_kind
from support.mock_platforms import AMD, INTEL, NVIDIA, card, hide_cuda, install, platform, processor
from support.mock_platforms import install_four_gpus_and_a_cpu as install_five

import caldgemm
from caldgemm import Config, ConfigError, DeviceError, Engine
from caldgemm.backends import selection
from caldgemm.backends.opencl import devices, drivers
from caldgemm.backends.selection import chosen_devices
from caldgemm.cli import main


def names(text=None, **settings):
    return " ".join(device.name for device in chosen_devices(Config(devices=text, **settings)))


@pytest.fixture
def listing(capsys):
    def run(status=0):
        assert main(["devices"]) == status
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, "N0 N1 N2 A0"),
        ("gpu:3,1", "A0 N1"),
        (" NVIDIA : Gpu : 0, 2 ", "N0 N2"),
        ("accelerated parallel:gpu", "A0"),
        ("2:all", "A0"),
        ("cpu; amd:gpu;", "Xeon A0"),
        ("gpu:1,1;nvidia:gpu", "N1 N0 N2"),
        ("all", "Xeon N0 N1 N2 A0"),
        ("None", ""),
    ],
)
def test_a_filter_means_the_same_as_argument_and_as_variable(monkeypatch, text, expected):
    install_five(monkeypatch)
    assert names(text) == expected
    monkeypatch.setenv("CALDGEMM_DEVICES", text or " ")
    assert names() == expected


@pytest.mark.parametrize("text", ["", "gup", "nvidia", "gpu:", "gpu:-1", "gpu:0:1", "none;gpu"])
def test_a_bad_filter_is_refused_with_the_syntax(text):
    with pytest.raises(ConfigError, match=r"\[platform:\]type\[:indices\]"):
        Config(devices=text)


@pytest.mark.parametrize("variable", ["none", "cpu", "gpu:9", "nonsense"])
def test_an_explicit_choice_ignores_the_variable(monkeypatch, variable):
    install_five(monkeypatch)
    monkeypatch.setenv("CALDGEMM_DEVICES", variable)
    assert names("gpu:1") == "N1"
    assert [d.filter for d in caldgemm.devices()][:2] == ["intel:cpu:0", "nvidia:gpu:0"]


@pytest.mark.parametrize("variable", ["gpu:9", "nonsense"])
def test_a_bad_variable_is_named(monkeypatch, listing, variable):
    install_five(monkeypatch)
    monkeypatch.setenv("CALDGEMM_DEVICES", variable)
    with pytest.raises(caldgemm.CaldgemmError, match=f"CALDGEMM_DEVICES.*{variable}"):
        names()
    text = listing(status=1)
    assert "N2" in text and "default fails: CALDGEMM_DEVICES" in text


@pytest.mark.parametrize("text", ["gpu:4", "intel:gpu", "accelerator", "gpu;apple:gpu"])
def test_a_missing_device_is_an_error_that_lists_the_others(monkeypatch, text):
    install_five(monkeypatch)
    with pytest.raises(DeviceError, match=r"intel:cpu:0 \(Xeon\).*amd:gpu:0 \(A0\)"):
        Engine(Config(devices=text))


@pytest.mark.parametrize(
    ("platforms", "expected"),
    [
        ([platform(NVIDIA, card("H", 1), card("H", 2))], "H H"),
        ([platform(AMD, card("M"), card("M"))], "M M"),
        ([platform(NVIDIA, card("H", 1)), platform(NVIDIA, card("H", 2))], "H H"),
        ([platform(NVIDIA, card("H", 1), card("H", 2))] * 2, "H H"),
        ([platform(NVIDIA, card("H", 1)), platform("Other", card("Same", 1))], "H"),
        ([platform(NVIDIA, card("H", 1, fp64=False)), platform("Other", card("Same", 1))], "Same"),
        ([platform(INTEL, processor()), platform("Other", processor("Same"))], "Xeon"),
        ([platform("Oclgrind", card("Simulator")), platform(INTEL, processor())], "Xeon"),
    ],
)
def test_each_processor_counts_once(monkeypatch, platforms, expected):
    install(monkeypatch, *platforms)
    assert names("all") == expected
    for device in devices.all_devices():
        assert bool(selection.why_skipped(device)) == (device not in selection.select("all"))
        if not device.defect:
            assert selection.select(selection.filter_for(device)) == [device]


def test_a_platform_with_only_a_gpu_runs(monkeypatch):
    (real,) = selection.select(require_device("cpu:0"))
    monkeypatch.setattr(devices, "_devices", [replace(real, type="gpu")])
    hide_cuda(monkeypatch)
    run = bench(f"{SMALL} -_ -Ox 0 -e --json")
    assert run.result["verified"] and tiles_by_kind(run.result) == {"opencl": 6} and not run.err


def test_two_identical_devices_work_alone_and_together():
    for text in ("cpu:0", "cpu:1", "cpu:0,1", "cpu:1"):
        with Engine(
            Config(devices=require_device(text), use_blas=False, tile=2, dynamic=False)
        ) as e:
            workers = checked_run(e, 4, 5, 6).workers
        assert len({worker.name for worker in workers if worker.tiles}) == text.count(",") + 1


def test_without_a_gpu_the_bench_takes_the_opencl_cpu_and_the_library_blas(monkeypatch):
    monkeypatch.setattr(devices, "_devices", selection.select(require_device("cpu:0")))
    hide_cuda(monkeypatch)
    run = bench(f"-B {SMALL} -7 --json")
    assert run.err.startswith("dgemm_bench: no usable GPU, so running on the OpenCL CPU device")
    assert run.result["verified"] and tiles_by_kind(run.result) == {"opencl": 6}
    assert "asks for 'gpu', but the usable devices are" in refusal("--devices gpu")
    assert names() == ""


@pytest.mark.parametrize(
    ("platforms", "reason"),
    [
        ([], "no OpenCL device"),
        ([platform(NVIDIA)], "no OpenCL device"),
        ([platform(INTEL, card("Iris", fp64=False))], "no FP64"),
        ([platform(AMD, card("Busy", available=False))], "unavailable"),
        ([platform("Portable Computing Language", processor("basic-haswell"))], "deadlocks"),
    ],
)
def test_without_a_usable_device_blas_runs_and_says_why(monkeypatch, listing, platforms, reason):
    install(monkeypatch, *platforms)
    monkeypatch.setattr(drivers, "nvidia_lacks_icd_file", lambda: False)
    run = bench(f"-g {SMALL} -e --json")
    assert run.err.startswith("dgemm_bench: running on CPU BLAS") and reason in run.err
    assert run.result["verified"] and tiles_by_kind(run.result).keys() == {"blas"}
    assert all(reason in refusal(line) for line in ("--devices gpu", "-y 0", "-Ol kernel.so"))
    assert names() == ""
    with pytest.raises(DeviceError, match=reason):
        names(use_blas=False)
    text = listing()
    assert all(part in text for part in (reason, "CPU BLAS alone", "caldgemm[pocl]", "ROCm"))


def test_the_listing_describes_each_device(monkeypatch, listing):
    install(monkeypatch, platform(NVIDIA, card("H100", 1), card("H100", 2)))
    monkeypatch.setenv("CALDGEMM_DEVICES", "gpu:1")
    text = listing()
    assert "CALDGEMM_DEVICES=gpu:1" in text and "default: nvidia:gpu:1," in text
    assert "nvidia:gpu:0  H100" in text and text.count("FP64 yes, 80.0 GiB, kernel tensor") == 2
    assert "install" not in text


@pytest.mark.parametrize("announced", [False, True])
def test_an_nvidia_driver_without_an_icd_file_is_noticed(monkeypatch, listing, tmp_path, announced):
    install(monkeypatch)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    monkeypatch.setattr(drivers.ctypes, "CDLL", lambda name: name)
    if announced:
        (tmp_path / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")
    assert ("export CALDGEMM_DRIVERS=libnvidia-opencl.so.1" in listing()) is not announced


def test_an_unknown_driver_is_refused_with_those_installed(monkeypatch, tmp_path):
    (tmp_path / "acme.icd").write_text("libacme.so\n")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.setenv("CALDGEMM_DRIVERS", "acne")
    with pytest.raises(ConfigError, match=r"CALDGEMM_DRIVERS names 'acne'.*acme"):
        drivers.load_platforms()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's /proc")
@pytest.mark.parametrize("variable", ["none", " PoCL "])
def test_drivers_that_are_not_named_never_load(tmp_path, variable):
    require_device("cpu:0")
    # The loader opens whatever an ICD file names, and nothing else here wants this library.
    (tmp_path / "broken.icd").write_text("libanl.so.1\n")
    for number, library in enumerate(drivers.installed_drivers().values()):
        (tmp_path / f"{number}.icd").write_text(library + "\n")
    child = run_python(
        """
        import os, caldgemm
        before = os.environ["OCL_ICD_VENDORS"]
        print({device.platform for device in caldgemm.devices()})
        assert os.environ["OCL_ICD_VENDORS"] == before
        maps = open("/proc/self/maps").read()
        print("libanl" in maps, "libpocl" in maps, "libnvidia-opencl" in maps)
        """,
        env={"CALDGEMM_DRIVERS": variable, "OCL_ICD_VENDORS": str(tmp_path)},
    )
    with_pocl = ["{'Portable Computing Language'}", "False True False"]
    assert child.stdout.splitlines() == (
        ["set()", "False False False"] if variable == "none" else with_pocl
    )


def test_a_pocl_that_aborts_gives_blas_and_a_reason(tmp_path):
    require_device("cpu:0")
    (tmp_path / "numpy.py").write_text("raise SystemExit('the probe imported from here')")
    child = run_python(
        f"""
        import os, sys, numpy, caldgemm.cli
        sys.path.remove("")
        os.chdir({str(tmp_path)!r})
        sys.exit(caldgemm.cli.bench_main("{SMALL} -e --json".split()))
        """,
        env={"PATH": "", "CALDGEMM_DRIVERS": "pocl", "POCL_CACHE_DIR": str(tmp_path / "cache")},
    )
    result = json.loads(child.stdout)
    assert result["verified"] and "imported from here" not in child.stderr
    if tiles_by_kind(result).keys() == {"opencl"} and not STRICT:
        pytest.skip("this PoCL needs no linker on the PATH")
    assert "running on CPU BLAS" in child.stderr and "install binutils" in child.stderr


def test_without_pyopencl_blas_runs_and_says_why():
    child = run_python(
        f"""
        import sys, caldgemm.cli
        sys.modules["pyopencl"] = None
        assert caldgemm.devices() == []
        assert caldgemm.cli.main(["devices"]) == 1
        sys.exit(caldgemm.cli.bench_main("{SMALL} -e".split()))
        """,
        env={"CALDGEMM_DRIVERS": "none"},  # or CUDA would step in
    )
    assert "Passed!" in child.stdout and child.stderr.count("pyopencl cannot be imported") == 2
