"""Loading `Config.plugin`. A plugin is code, so only what the user named is loaded."""

import hashlib
import importlib.metadata
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from caldgemm.errors import PluginError
from caldgemm.interfaces.kernel import BuiltinPlugin, Plugin
from caldgemm.plugins.c_library.adapter import SharedLibraryPlugin
from caldgemm.plugins.c_library.private_copy import find_on_library_path
from caldgemm.plugins.guard import GuardedPlugin

ENTRY_POINT_GROUP = "caldgemm.plugins"


def load_plugin(reference: str | os.PathLike[str] | Plugin) -> Plugin:
    """Load a plugin. Files are read now, so each engine gets them as they are when it starts."""
    if isinstance(reference, BuiltinPlugin):
        return reference
    if not isinstance(reference, str | os.PathLike):
        return GuardedPlugin(reference, _label_of(reference))
    name = os.fsdecode(reference)
    try:
        return GuardedPlugin(_plugin_in(_load(name, isinstance(reference, str)), name), name)
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise PluginError(f"the plugin {name} does not load: {cause}") from error


def _load(name: str, may_be_bare: bool) -> object:
    path = Path(name).expanduser()
    if may_be_bare and os.sep not in name and path.suffix != ".py":
        installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
        if ".so" in path.suffixes:
            path = path if path.exists() else find_on_library_path(name)
        elif name in installed.names:
            return installed[name].load()
        elif not path.exists():
            raise PluginError(
                f"the plugin {name} is neither a file nor an entry point of {ENTRY_POINT_GROUP} "
                f"(installed: {', '.join(sorted(installed.names)) or 'none'})"
            )
    if not path.is_file():
        state = "is not a file" if path.exists() else "does not exist"
        raise PluginError(f"the plugin {path} {state}")
    path = path.absolute()
    return _run_module(path) if path.suffix == ".py" else SharedLibraryPlugin(path)


def _run_module(path: Path) -> ModuleType:
    """Run the file afresh, as a package, so that `from . import helper` finds its neighbours."""
    name = f"caldgemm_plugin_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    for neighbour in [known for known in list(sys.modules) if known.startswith(f"{name}.")]:
        sys.modules.pop(neighbour, None)
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__, module.__path__ = str(path), name, [str(path.parent)]
    # Not importlib, whose bytecode cache misses an edit made within the same second.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _plugin_in(loaded: Any, name: str) -> Plugin:
    for candidate in (getattr(loaded, "plugin", None), loaded):
        if callable(getattr(candidate, "build", None)):
            plugin: Plugin = candidate  # type: ignore[assignment]
            return plugin
    raise PluginError(
        f"the plugin {name} defines neither `plugin`, an object with a build method, nor a "
        "function `build`"
    )


def _label_of(plugin: object) -> str:
    return str(getattr(plugin, "name", None) or getattr(plugin, "__name__", type(plugin).__name__))
