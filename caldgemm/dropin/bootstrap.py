"""The loop that runs inside the program, and takes requests from the shim.

The shim runs this file by its path, in a Python that may lack caldgemm. So it imports only the
standard library until it can turn a failure into a warning.
"""

from __future__ import annotations

import atexit
import ctypes
import importlib.util
import json
import os
import sys
import sysconfig
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from caldgemm.dropin.offload import Offloader

_REQUIREMENTS = ("numpy", "pyopencl", "threadpoolctl")


def start(settings: bytes, embedded: int) -> None:
    service = _Service(json.loads(settings))
    if embedded:
        sys.path[:] = service.settings["path"]
    threading.Thread(target=service.run, name="caldgemm-dropin", daemon=True).start()


class _Service:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self._offloader: Offloader | None = None
        self._serving = threading.Lock()
        self._process = os.getpid()
        self._shim = shim = ctypes.CDLL(None)
        shim.caldgemm_wait.restype = ctypes.c_bool
        shim.caldgemm_claim.restype = ctypes.c_void_p
        shim.caldgemm_answer.argtypes = [ctypes.c_bool]
        atexit.register(self._stop)

    def run(self) -> None:
        while self._shim.caldgemm_wait():
            with self._serving:
                if address := self._shim.caldgemm_claim():
                    self._shim.caldgemm_answer(self._serve(address))
        # A compiled program is exiting, and will not run Python's exit handlers itself.
        atexit._run_exitfuncs()
        self._shim.caldgemm_stopped()

    def _serve(self, address: int) -> bool:
        try:
            self._offloader = self._offloader or self._load()
            return self._offloader.serve(address)
        except BaseException as error:
            self._disable(str(error) or repr(error))
            return False

    def _load(self) -> Offloader:
        _import_caldgemm(self.settings)
        from caldgemm.dropin.offload import Offloader

        # Exit handlers run last first, and ours must come before the one that stops the engine.
        atexit.register(self._stop)
        return Offloader(self.settings["config"], self._disable)

    def _disable(self, reason: str) -> None:
        self._shim.caldgemm_disable(" ".join(reason.split()).encode(errors="replace"))

    def _stop(self) -> None:
        """Let a daemon thread's call finish, and take no more."""
        if os.getpid() == self._process:
            self._shim.caldgemm_disable(None)
            with self._serving:
                pass


def _import_caldgemm(settings: dict[str, Any]) -> None:
    """Import the caldgemm that started the program, on the program's own packages if it can."""
    missing = [name for name in _REQUIREMENTS if importlib.util.find_spec(name) is None]
    if missing and sysconfig.get_config_var("SOABI") != settings["abi"]:
        raise ImportError(f"the engine needs {', '.join(missing)} installed for {sys.executable}")
    if missing:
        sys.path += [folder for folder in settings["path"] if folder not in sys.path]
    # This thread inherited its caller's binding, and BLAS and the drivers would inherit it too.
    affinity: dict[str, Any] = {}  # runpy would change the program's sys.argv for a moment
    exec((Path(settings["package"]).parent / "system/affinity.py").read_bytes(), affinity)
    with suppress(OSError):
        os.sched_setaffinity(0, affinity["process_cores"]())
    if "caldgemm" not in sys.modules:
        sys.meta_path.insert(0, finder := _PackageFinder(settings["package"]))
        try:
            importlib.import_module("caldgemm")
        finally:
            sys.meta_path.remove(finder)


class _PackageFinder:
    """A finder of caldgemm alone, whose folder may hold packages built for another Python."""

    def __init__(self, init_file: str) -> None:
        self._init_file = init_file

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "caldgemm":
            return None
        return importlib.util.spec_from_file_location(name, self._init_file)
