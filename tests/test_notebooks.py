"""nbmake runs the .ipynb files, and would pass one that has fallen behind its source."""

import shutil
from pathlib import Path

import jupytext
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NAMES = sorted({path.stem for path in FOLDER.iterdir() if path.suffix in (".py", ".ipynb")})


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_has_the_cells_of_its_source(name):
    source, notebook = (
        [(cell.cell_type, cell.source) for cell in jupytext.read(FOLDER / f"{name}{suffix}").cells]
        for suffix in (".py", ".ipynb")
    )
    assert notebook == source, "Run `make sync`."


def test_saving_in_jupyterlab_changes_both_files(tmp_path):
    """`make lab` serves the notebooks' folder, so the pairing must be found inside it."""
    served = shutil.copytree(FOLDER, tmp_path / "served", ignore=shutil.ignore_patterns("runs"))
    (served / f"{NAMES[0]}.ipynb").touch()
    contents = jupytext.TextFileContentsManager(root_dir=str(served))
    model = contents.get(f"{NAMES[0]}.ipynb")
    model["content"].cells[0].source = "# An edit"
    contents.save(model, f"{NAMES[0]}.ipynb")
    for suffix in (".py", ".ipynb"):
        assert jupytext.read(served / f"{NAMES[0]}{suffix}").cells[0].source == "# An edit"
