from pathlib import Path

from workbench.cli.main import main

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
FIRST = "01_grpo_in_ten_minutes.ipynb"


def test_every_notebook_is_copied_and_an_edited_one_is_kept(tmp_path, capsys):
    folder = tmp_path / "my course"
    assert main(["tutorials", str(folder)]) == 0
    for source in NOTEBOOKS.glob("[0-9]*.ipynb"):
        assert (folder / source.name).read_bytes() == source.read_bytes()
    (folder / FIRST).write_text("mine")
    (folder / FIRST).with_suffix(".py").unlink()
    assert main(["tutorials", str(folder)]) == 0
    assert (folder / FIRST).read_text() == "mine"
    assert "Copied 1 " in capsys.readouterr().out


def test_a_file_in_place_of_the_folder_is_refused(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert main(["tutorials", str(tmp_path / "notes")]) == 1
    assert "is a file" in capsys.readouterr().err
