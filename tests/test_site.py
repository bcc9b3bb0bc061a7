"""The site shows a notebook's outputs only while they belong to its code."""

import importlib.util
import json
from pathlib import Path

import pytest

SOURCE = "# %% [markdown]\n# # Title\n#\n# Prose.\n\n# %%\nx = 1\n\n# %%\nx + 1\n"


@pytest.mark.parametrize(
    ("old", "new", "outputs"),
    [
        ("Prose.", "Other prose.", ["", "2"]),
        ("x = 1", "x = 1  # A comment.", ["", "2"]),
        ("x = 1", "x = 2", None),
        ("\n# %%\nx + 1", "x + 1", None),
    ],
)
def test_outputs_are_kept_until_the_code_changes(tmp_path, old, new, outputs):
    path = Path(__file__).parents[1] / "docs" / "_ext" / "gallery.py"
    spec = importlib.util.spec_from_file_location("gallery", path)
    spec.loader.exec_module(gallery := importlib.util.module_from_spec(spec))
    source = tmp_path / "01_title.py"
    source.write_text(SOURCE)
    record = {"checksum": gallery.checksum(gallery.split(source)[1]), "outputs": ["", "2"]}
    source.with_suffix(".outputs.json").write_text(json.dumps(record))
    source.write_text(SOURCE.replace(old, new))
    assert gallery.kept(source, tmp_path) == outputs
