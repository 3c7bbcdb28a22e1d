"""Trying out a library that has undefined symbols.

CALDGEMM binds lazily, so a library may refer to functions that it never calls and nothing defines.
But calling one ends the process, so a child goes through the library's life first.
"""

from pathlib import Path

from caldgemm.backends.opencl.devices import all_devices
from caldgemm.backends.selection import filter_for
from caldgemm.config import Config
from caldgemm.engine.engine import Engine
from caldgemm.errors import PluginError
from caldgemm.interfaces.kernel import Target
from caldgemm.plugins.child import Progress, run_in_child

_TIME_LIMIT_SECONDS = 120.0


def survives_lazy_binding(path: Path, target: Target) -> bool:
    devices = next(filter_for(one) for one in all_devices() if one.handle == target.device)
    options = {"path": str(path), "devices": devices, "transpose": target.plugin_transpose}
    try:
        list(run_in_child(f"{__name__}:rehearse", _TIME_LIMIT_SECONDS, **options))
    except PluginError:
        return False
    return True


def rehearse(progress: Progress, path: str, devices: str, transpose: bool) -> None:
    from caldgemm.plugins.c_library.adapter import SharedLibraryPlugin

    progress.begin("rehearsal")
    plugin = SharedLibraryPlugin(Path(path), lazy=True)
    with Engine(Config(devices=devices, plugin=plugin, plugin_transpose=transpose)) as engine:
        engine.plan(64, 64, 64)
