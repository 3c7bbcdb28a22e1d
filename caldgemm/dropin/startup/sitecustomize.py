"""The start of every Python under `caldgemm run`, of any version. It leaves only an import hook."""

import os
import sys

if sys.version_info >= (3, 10):  # noqa: UP036
    __import__("caldgemm_import_hook").install()
    del sys.modules["caldgemm_import_hook"]
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120

# The user's own takes this one's place. If there is none, `site` expects the ImportError.
_this = sys.modules.pop(__name__)
__import__(__name__)
