"""Making and saving figures with matplotlib, which is optional."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING

from caldgemm.errors import CaldgemmError, ConfigError
from caldgemm.system.files import naming

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOTE_COLOUR = "#666666"


def require_matplotlib() -> None:
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise CaldgemmError(
            f"pictures need matplotlib ({error}): pip install 'caldgemm[plot]'"
        ) from error


def picture_format(path: Path) -> str:
    """Return the format that the file's name asks for, or raise if it cannot be written."""
    require_matplotlib()
    from matplotlib.backend_bases import FigureCanvasBase

    name = path.suffix[1:].lower() or "png"
    if name not in FigureCanvasBase.get_supported_filetypes():
        raise ConfigError(f"cannot draw {path}: its name should end in .png, .svg or .pdf")
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise ConfigError(f"cannot draw {path}: {cause}")
    return name


def new_figure(width: float, height: float) -> Figure:
    """Make a figure without pyplot, so no window opens and the caller's figures are untouched."""
    require_matplotlib()
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def save_figure(figure: Figure, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=picture_format(path))
    with naming(path):
        path.write_bytes(picture.getvalue())
