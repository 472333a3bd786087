"""`workbench lab`: JupyterLab on a copy of the notebooks."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench.core.errors import Unavailable

_PACKAGE = Path(__file__).parent
NOTEBOOKS = _PACKAGE / "notebooks" if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent / "notebooks"
TOUR = "tour.ipynb"


def copy_notebooks(folder: Path) -> list[str]:
    """Copies the notebooks and their sources, and returns the names. An existing file is never touched."""
    if folder.resolve() == NOTEBOOKS.resolve():
        raise FileExistsError("it holds the originals")
    folder.mkdir(parents=True, exist_ok=True)
    files = sorted(path for path in NOTEBOOKS.iterdir() if path.suffix in (".ipynb", ".py", ".cu", ".cuh", ".json"))
    missing = [path for path in files if not os.path.lexists(folder / path.name)]
    for path in missing:
        with (folder / path.name).open("xb") as copy:
            copy.write(path.read_bytes())
    return [path.name for path in missing]


def lab_command(folder: Path, options: Sequence[str]) -> list[str]:
    """The command that starts JupyterLab. It sets no authentication options, so Jupyter's default stays on."""
    if not importlib.util.find_spec("jupyterlab"):
        raise Unavailable("JupyterLab is not installed: pip install jupyterlab")
    start = [f"--ServerApp.root_dir={folder.resolve()}", f"--LabApp.default_url=/lab/tree/{TOUR}"]
    return [sys.executable, "-m", "jupyterlab", *start, *options]
