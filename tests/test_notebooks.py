"""What nbmake cannot see: that the notebooks agree with their sources and with the index."""

import re
import shutil
import tomllib
from pathlib import Path

import jupytext
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NAMES = sorted({path.stem for path in FOLDER.iterdir() if path.suffix in (".py", ".ipynb")})
INDEX = (FOLDER / "README.rst").read_text("utf-8")
CORE = re.findall(r":doc:`(\w+)`", INDEX.partition("Electives")[0])


def cells_of(name):
    return [cell.source for cell in jupytext.read(FOLDER / f"{name}.py").cells]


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


@pytest.mark.parametrize("name", NAMES)
def test_the_index_lists_a_notebook_once(name):
    assert INDEX.count(f":doc:`{name}`") == 1


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_opens_with_the_time_that_the_index_gives(name):
    (row,) = (line for line in INDEX.splitlines() if line.startswith(f":doc:`{name}`"))
    time, cores = re.split(" {2,}", row)[2:]
    machine = {"1": "one core", "2": "two cores"}[cores]
    assert f" {time} to run on {machine}" in " ".join(cells_of(name)[0].split())


def test_the_core_path_is_the_notebooks_with_exercises():
    assert [name for name in NAMES if "course.check(" in "".join(cells_of(name))] == CORE != []


@pytest.mark.parametrize("name", CORE)
def test_a_core_notebook_ends_in_exercises_and_names_the_next(name):
    *cells, last = cells_of(name)
    (start,) = (i for i, cell in enumerate(cells) if cell.startswith("## Exercises"))
    code = cells[start + 1 :: 2]
    assert len(code) in (2, 3) and all("course.check(" in cell for cell in code)
    if name != CORE[-1]:
        following = CORE[CORE.index(name) + 1]
        title = cells_of(following)[0].splitlines()[0].removeprefix("# ")
        assert f"notebook {int(following[:2])}, *{title}*" in last


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_says_how_to_install_before_it_imports(name):
    _, advice, *others = cells_of(name)
    commands = re.findall(r'pip install "?([^"`]+)', "\n".join([advice, *others]))
    assert "pip install" in advice
    project = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text("utf-8"))["project"]
    for command in commands:
        # By its name alone, pip would fetch another project from PyPI.
        assert "workbench" not in command or " @ " in command
    for extras in re.findall(r"\[(.*?)\]", advice):
        assert set(extras.split(",")) <= set(project["optional-dependencies"])
        assert ("ray" in extras) == ("start_ray" in "".join(others))


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_that_plots_takes_the_style_for_both_themes(name):
    source = "\n".join(cells_of(name))
    assert ("pyplot" in source) == ("course.style_plots()" in source)
