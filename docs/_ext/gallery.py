"""Sphinx-Gallery for jupytext notebooks.

``python docs/_ext/gallery.py [NUMBER ...]`` runs the notebooks whose code has changed, each in a
process and a folder of its own, and keeps their outputs in ``docs/tutorials``. The site is then
built from those, so a change to a notebook's prose does not run it again.
"""

import ast
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import indent
from typing import Any

import jupytext
from docutils import nodes
from docutils.utils import new_document
from myst_parser.parsers.sphinx_ import MystParser
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx_gallery import gen_rst, py_source_parser
from sphinx_gallery.py_source_parser import Block

DOCS = Path(__file__).resolve().parents[1]
NOTEBOOKS, GALLERY = DOCS.parent / "notebooks", DOCS / "tutorials"
NOT_RUN = ".. note:: This page was built without running the notebook, so it shows no outputs.\n\n"
_execute_script = gen_rst.execute_script


class Markdown(SphinxDirective):
    """Markdown inside the reST that Sphinx-Gallery writes."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        outer = self.state.document
        document = new_document(outer["source"], outer.settings)
        MystParser().parse("\n".join(self.content), document)
        return document.children


def prose(markdown: str) -> str:
    """A Markdown cell as reST. Only its headings need converting, for the page's outline."""
    parts, rst = re.split(r"(?ms)(^```.*?^```$|^#{1,4} [^\n]*)", markdown), ""
    for part in filter(str.strip, parts):
        if heading := re.fullmatch(r"(#{1,4}) (.*)", part):
            title = heading[2].replace("`", "``")
            rst += f"{title}\n{'=-~^'[len(heading[1]) - 1] * len(title)}\n\n"
        else:
            rst += f".. markdown::\n\n{indent(part.strip(), '   ')}\n\n"
    return rst


def split(source: str | Path, return_node: bool = True) -> tuple[dict[str, Any], list[Block], Any]:
    """A notebook's cells, as Sphinx-Gallery's blocks. The title gets the notebook's number."""
    source = Path(source)
    text, cells = source.read_text("utf-8"), jupytext.read(source).cells
    cells[0].source = cells[0].source.replace("# ", f"# {int(source.name[:2])}. ", 1)
    blocks = []
    for cell in cells:
        if cell.cell_type == "markdown":
            blocks.append(Block("text", prose(cell.source), 1))
        elif cell.source.strip():
            line = text.count("\n", 0, max(text.find(cell.source), 0)) + 1
            blocks.append(Block("code", cell.source + "\n", line))
    return {}, blocks, ast.parse(text)


def checksum(blocks: list[Block]) -> str:
    code = [ast.dump(ast.parse(block.content)) for block in blocks if block.type == "code"]
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()


def kept(source: Path, gallery: Path = GALLERY) -> list[str] | None:
    """The output of each code cell, if the code as it stands has been run."""
    path = gallery / f"{source.stem}.outputs.json"
    record = json.loads(path.read_text("utf-8")) if path.exists() else {}
    return record["outputs"] if record.get("checksum") == checksum(split(source)[1]) else None


def execute(
    blocks: list[Block], variables: dict[str, Any], *settings: Any
) -> tuple[list[str], float]:
    """Run a notebook and record its outputs, or else give back those on record."""
    outputs, seconds = _execute_script(blocks, variables, *settings)
    target = Path(variables["target_file"])
    code = [i for i, block in enumerate(blocks) if block.type == "code"]
    if variables.get("passing"):
        record = {"checksum": checksum(blocks), "outputs": [outputs[i] for i in code]}
        target.with_suffix(".outputs.json").write_text(json.dumps(record), "utf-8")
    recorded = kept(target, target.parent)
    if recorded is None:
        blocks[0] = blocks[0]._replace(content=blocks[0].content + NOT_RUN)
    for i, output in zip(code, recorded or [], strict=False):
        outputs[i] = re.sub(r"(?m)^.*\r(?!\n)", "", output)  # A progress bar's last state.
    return outputs, seconds


def download(source: Path) -> dict[str, Any]:
    notebook = jupytext.read(source)
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"cell-{number}", {}
    return notebook


def run(source: Path, scratch: Path, short: bool = False) -> None:
    """Run a notebook through Sphinx-Gallery. Only a full run is kept for the site."""
    for folder in ("docs", "notebooks"):
        (scratch / folder).mkdir(parents=True)
    shutil.copy(source, scratch / "notebooks")
    # The real index links to notebooks that are not in this build.
    (scratch / "notebooks" / "README.rst").write_text("Tutorials\n=========\n", "utf-8")
    options = ["-q", "-c", DOCS, "-D", "plot_gallery=1", "-D", "root_doc=tutorials/index"]
    subprocess.run(
        [sys.executable, "-m", "sphinx", *options, scratch / "docs", scratch / "html"],
        env=os.environ | {"WORKBENCH_SHORT": str(int(short)), "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        check=True,
    )
    if not short:
        made = scratch / "docs" / "tutorials"
        for old in GALLERY.glob(f"images/**/sphx_glr_{source.stem}_*"):
            old.unlink()
        shutil.copytree(made / "images", GALLERY / "images", dirs_exist_ok=True)
        shutil.copy(made / f"{source.stem}.outputs.json", GALLERY)


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("markdown", Markdown)
    py_source_parser.split_code_and_text_blocks = split
    gen_rst.execute_script = execute
    # The download is the notebook itself, not one made again from the page.
    sources: list[Path] = []
    generate = gen_rst.generate_file_rst

    def generate_file(name: str, target: Path, folder: Path, conf: dict[str, Any]) -> Any:
        sources[:] = [Path(folder, name)]
        return generate(name, target, folder, conf)

    gen_rst.generate_file_rst = generate_file
    gen_rst.jupyter_notebook = lambda *_: download(sources[0])
    return {"parallel_read_safe": True}


if __name__ == "__main__":
    for number in sys.argv[1:] or [""]:
        found = sorted(NOTEBOOKS.glob(f"{number}*.py"))
        if not found:
            sys.exit(f"No notebook's name starts with {number!r}. Give two digits, as in 02.")
        for notebook in found:
            if kept(notebook) is None:
                print(f"Running {notebook.name}", flush=True)
                with tempfile.TemporaryDirectory() as temporary:
                    run(notebook, Path(temporary))
