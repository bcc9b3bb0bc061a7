"""The site. Build it with ``make docs``."""

import logging
import sys
from pathlib import Path

import workbench

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "_ext"))
# The theme turns on INFO logging, which would list every request to the model hub.
for client in ("httpx", "httpx2"):
    logging.getLogger(client).setLevel(logging.WARNING)

project = html_title = "workbench"
release = workbench.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_gallery.gen_gallery",
    "gallery",
    "mathml",
    "reference",
]
exclude_patterns = ["_build", "tutorials/*.ipynb"]

myst_enable_extensions = ["dollarmath"]
myst_dmath_allow_digits = myst_dmath_allow_space = False  # So that prices stay text.
myst_heading_anchors = 3

default_role = "code"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autosummary_generate = add_module_names = False
napoleon_use_ivar = True
python_maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_math_renderer = "mathml"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_show_copyright = html_copy_source = False

sphinx_gallery_conf = {
    "examples_dirs": "../notebooks",
    "gallery_dirs": "tutorials",
    "filename_pattern": "",
    "within_subsection_order": "FileNameSortKey",
    "plot_gallery": "False",  # _ext/gallery.py runs each notebook, in a process of its own.
    "abort_on_example_error": True,
    "image_scrapers": ("outputs.scrape",),
    "reset_modules": ("matplotlib", "outputs.watch"),
    "default_thumb_file": str(HERE / "images" / "token-view.png"),
    "inspect_global_variables": False,
    "write_computation_times": False,
    "show_signature": False,
}
