"""nbmake runs the .ipynb files, and would pass one that has fallen behind its source."""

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
