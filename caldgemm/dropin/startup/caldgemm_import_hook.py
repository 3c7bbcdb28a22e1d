"""An import hook that adapts a few modules once the program has imported them.

Every Python pays for this file at its start, so it imports nothing that is not there already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The file of the drop-in whose `adapt` gets each module.
_ADAPTERS = {
    "numpy.linalg": "stand_ins.py",
    "scipy.linalg": "stand_ins.py",
    "ipykernel.zmqshell": "notebook.py",
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in [name for name in _ADAPTERS if name in sys.modules]:  # by a .pth file
        _adapt(sys.modules[name])


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()  # since another hook may ask every finder in turn

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _ADAPTERS or name in self._asking:
            return None
        try:
            self._asking.add(name)
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec  # type: ignore[no-any-return]


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _adapt(module)


def _adapt(module: "ModuleType") -> None:
    """Run a module's adapter by its path, since importing caldgemm would import much else."""
    from contextlib import suppress

    # With an unknown version of the module, or with no shim, the program goes on without us.
    with suppress(Exception):
        folder = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120
        source_loader: Any = type(__spec__.loader)  # which importlib would be imported for
        loader = source_loader("adapter", f"{folder}/{_ADAPTERS.pop(module.__name__)}")
        names: dict[str, Any] = {"__name__": __name__}
        exec(loader.get_code("adapter"), names)
        names["adapt"](module)
