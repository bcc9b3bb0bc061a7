"""Have Sphinx-Gallery show what Jupyter would: plots, views, dashboards and a cell's value."""

from textwrap import indent
from typing import Any

from IPython.lib.pretty import pretty
from matplotlib.figure import Figure
from sphinx_gallery.scrapers import figure_rst, matplotlib_scraper

_views: list[Any] = []
_runs: dict[int, Any] = {}


class Value:
    """A cell's value, in the form that Jupyter would pick."""

    def __init__(self, value: Any) -> None:
        rich = hasattr(type(value), "_repr_html_")
        self.html = value._repr_html_() if rich else None
        self.text = "" if self.html else pretty(value, max_width=90)

    def _repr_html_(self) -> str | None:
        return self.html

    def __repr__(self) -> str:
        return self.text


def watch(conf: dict[str, Any], name: str) -> None:
    """Before a notebook runs: collect views and dashboards, which would print or draw nothing."""
    from workbench.views.dashboard import Dashboard
    from workbench.views.page import View

    View.display = lambda view: _views.append(view)
    Dashboard.__call__ = lambda _, run: _runs.setdefault(id(run), run) and None


def scrape(block: Any, variables: dict[str, Any], conf: dict[str, Any]) -> str:
    """After a cell has run. Sphinx-Gallery holds its value under the name ``___``."""
    from workbench.views.page import page
    from workbench.views.run import overview

    scope = variables["example_globals"]
    value = scope.get("___")
    rst = matplotlib_scraper(block, variables, conf, dpi=130, bbox_inches="tight")
    if isinstance(value, Figure) and not rst:
        path = next(variables["image_path_iterator"])
        value.savefig(path, dpi=130, bbox_inches="tight", transparent=True)
        rst = figure_rst([path], conf["src_dir"], "A plot")
    scope["___"] = None if value is None or isinstance(value, Figure | Value) else Value(value)
    fragments = [page(overview(run)) for run in _runs.values()]
    fragments += [view.html for view in _views if view is not value]
    _runs.clear()
    _views.clear()
    return rst + "".join(f"\n.. raw:: html\n\n{indent(html, '    ')}\n\n" for html in fragments)
