"""From `Config.plugin` to a Plugin."""

import os

from caldgemm.errors import PluginError
from caldgemm.plugins.contract import Plugin


def load_plugin(reference: str | os.PathLike[str] | Plugin) -> Plugin:
    if isinstance(reference, str | os.PathLike):
        raise PluginError(f"cannot load {reference}: pass a plugin object")
    return reference
