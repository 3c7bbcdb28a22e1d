"""Give this virtual environment the OpenCL that the machine lacks, without root.

`make demo` needs any device. `make test` needs PoCL's CPU device, and the headers.
What cannot be fetched is reported and is no error: the demo then uses BLAS, and tests skip.
"""

import argparse
import importlib.resources
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

POCL_FOLDER = Path(sys.prefix, "pocl")
INCLUDE_FOLDER = Path(sys.prefix, "include")  # tests/conftest.py gives it to the compiler
# Khronos's headers in a small wheel. It needs neither CUDA nor a particular distribution.
HEADERS_WHEEL = "nvidia-cuda-opencl"
# The system's sources, with private lists and downloads, and no hooks, which write elsewhere.
APT_SETTINGS = """
Dir::State::Lists "{scratch}/lists"; Dir::Cache "{scratch}"; Dir::Cache::Archives "{scratch}";
Debug::NoLocking "true"; Acquire::Languages "none"; Acquire::Retries "1";
#clear APT::Update;
#clear APT::Install;
"""


def run(*command: str | Path, **variables: str) -> str:
    """The command's output. Its failure is an OSError with the last thing that it said."""
    environment = os.environ | variables
    child = subprocess.run(command, env=environment, input="", capture_output=True, text=True)
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise OSError(f"{Path(command[0]).name} failed ({last_line})")
    return child.stdout


def check_device(devices: str | None) -> None:
    """Multiply, since a runtime may list a device for which it builds nothing.

    A process reads its drivers once, so this takes a child. Variables must not hide any device.
    """
    code = f"""if True:
        import numpy, caldgemm
        with caldgemm.Engine(caldgemm.Config(devices={devices!r}, use_blas=False)) as engine:
            engine.matmul(numpy.eye(8), numpy.eye(8))
    """
    unset = dict.fromkeys(["CALDGEMM_BACKEND", "CALDGEMM_DEVICES", "CALDGEMM_DRIVERS"], "")
    run(sys.executable, "-c", code, POCL_DEVICES="pthread", **unset)


def check_headers() -> None:
    run("cc", "-I", INCLUDE_FOLDER, "-include", "CL/cl.h", "-E", "-")


def fetch_headers(scratch: Path) -> None:
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", scratch, HEADERS_WHEEL)
    for folder in scratch.glob("**/CL"):
        shutil.copytree(folder, INCLUDE_FOLDER / "CL", dirs_exist_ok=True)


def fetch_pocl(scratch: Path) -> None:
    """Unpack the distribution's PoCL, with those of its dependencies that are not installed."""
    if not shutil.which("apt-get"):
        raise OSError("this system has no apt-get")
    (scratch / "lists").mkdir()
    settings = scratch / "apt.conf"
    settings.write_text(APT_SETTINGS.format(scratch=scratch))
    # One dead source makes this fail, although the others may serve.
    subprocess.run(["apt-get", "-c", settings, "update"], input=b"", capture_output=True)
    # PoCL's own packages, whose names vary, are wanted even if the system has them.
    needed = run("apt-cache", "-c", settings, "depends", "-i", "--recurse", "pocl-opencl-icd")
    own = [line for line in needed.splitlines() if line.startswith(("pocl", "libpocl"))]
    if not own:
        raise OSError("apt's sources are out of reach, or have no PoCL")
    options = "--download-only", "--reinstall", "--no-install-recommends", "--yes"
    run("apt-get", "-c", settings, "install", *options, *own)
    shutil.rmtree(POCL_FOLDER, ignore_errors=True)
    for package in scratch.glob("*.deb"):
        run("dpkg-deb", "--extract", package, POCL_FOLDER)
    if (pocl := next(POCL_FOLDER.glob("usr/lib/*/libpocl.so.2"), None)) is None:
        raise OSError("apt-get downloaded no PoCL")
    # pyopencl's loader reads this file. The PoCL wheel's entry, which did not work, gives way.
    icd_file = Path(str(importlib.resources.files("pyopencl")), ".libs", "pocl.icd")
    icd_file.write_text(f"{link_stub(pocl)}\n")


def link_stub(pocl: Path) -> Path:
    """An empty library that loads PoCL and all that it needs, in place of LD_LIBRARY_PATH."""
    folder = pocl.parent
    listed = run("ldd", pocl, LD_LIBRARY_PATH=str(folder)).splitlines()
    libraries = [folder / line.split()[0] for line in listed if f"=> {folder}/" in line]
    stub = folder / "libpocl-stub.so"
    options = "-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN"
    run("cc", "-shared", options, "-o", stub, pocl, *libraries)
    return stub


def provide(
    what: str, check: Callable[[], None], fetch: Callable[[Path], None], package: str
) -> None:
    with suppress(OSError):
        check()
        return
    print(f"This machine lacks {what}. Fetching into {sys.prefix} ...", flush=True)
    try:
        with tempfile.TemporaryDirectory(dir=sys.prefix) as scratch:
            fetch(Path(scratch))
        check()
        print(f"Fetched {what}.")
    except OSError as error:
        print(f"Going on without {what}: {error}.")
        print(f"Install a C toolchain and {package} (its name on Debian and Ubuntu).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=["demo", "test"])
    testing = parser.parse_args().purpose == "test"
    if sys.prefix == sys.base_prefix:
        parser.error("run this with the Python of a virtual environment")
    devices = "pocl:cpu" if testing else None
    provide("a working PoCL", lambda: check_device(devices), fetch_pocl, "pocl-opencl-icd")
    if testing:
        provide("the OpenCL headers", check_headers, fetch_headers, "opencl-c-headers")


if __name__ == "__main__":
    main()
