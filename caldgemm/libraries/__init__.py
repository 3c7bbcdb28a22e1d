"""CuPy's arrays and PyTorch's tensors. An adapter is imported when its library's array is seen."""

import functools
import importlib
import sys
from typing import Any

from caldgemm.libraries.base import Library

__all__ = ["Library", "library_of"]

_ADAPTERS = {"cupy": ("ndarray", "cupy_arrays"), "torch": ("Tensor", "torch_tensors")}


def library_of(*values: Any) -> Library | None:
    """Return the library and the place that the result belongs to, or None if it is NumPy's."""
    found = None
    for value in values:
        if (adapter := _adapter_for(value.__class__)) is None:
            continue
        own = adapter.of(value)
        if found is None or found.is_host:
            found = own
        elif own is not found and not own.is_host:
            raise ValueError(f"the arguments lie in two places: {found}, and {own}")
    return found


@functools.lru_cache(maxsize=256)
def _adapter_for(kind: type) -> type[Library] | None:
    for name, (array_type, module) in _ADAPTERS.items():
        if issubclass(kind, getattr(sys.modules.get(name), array_type, ())):
            adapter: type[Library] = importlib.import_module(f"{__name__}.{module}").Adapter
            return adapter
    return None
