"""``workbench tutorials``."""

import shutil
from pathlib import Path

from tyro.conf import Positional

_PACKAGE = Path(__file__).parents[1]


def tutorials(folder: Positional[Path]) -> None:
    """Copy the tutorials into a folder, as notebooks and as scripts. Nothing is overwritten.

    Args:
        folder: Where to put them. It is made if need be.
    """
    # A wheel has them inside the package, and a clone has them beside it.
    sources = [
        path
        for place in (_PACKAGE, _PACKAGE.parent)
        if place == _PACKAGE or (place / "pyproject.toml").exists()
        for path in sorted(place.glob("notebooks/[0-9][0-9]_*.*"))
    ]
    if not sources:
        raise FileNotFoundError(f"{_PACKAGE} has no notebooks. Install the package again.")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Name a folder for the tutorials.")
    folder.mkdir(parents=True, exist_ok=True)
    new = [source for source in sources if not (folder / source.name).exists()]
    for source in new:
        shutil.copyfile(source, folder / source.name)
    print(f"Copied {len(new)} files to {folder}.")
    if len(new) < len(sources):
        print(f"{len(sources) - len(new)} were there already, and are left as they are.")
    print("Open them with `jupyter lab`. They need the extras lab, gym and ray.")
