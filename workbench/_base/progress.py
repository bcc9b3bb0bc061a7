"""Progress bars that are saved with a notebook."""

import html
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_WIDTH = 30


@contextmanager
def bars_as_text() -> Iterator[None]:
    """In a notebook, show the tqdm bars that start here as text, whichever library starts them.

    They would be widgets, which a reopened notebook shows as "model not found".
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        yield
        return
    formatter = shell.display_formatter.ipython_display_formatter
    previous = formatter.for_type("tqdm.notebook.TqdmHBox", _show)
    try:
        yield
    finally:
        formatter.pop("tqdm.notebook.TqdmHBox", None)
        if previous:
            formatter.for_type("tqdm.notebook.TqdmHBox", previous)


def _show(box: Any) -> None:
    from IPython.display import display

    left, bar, right = box.children

    def bundle() -> dict[str, str]:
        done = round(_WIDTH * bar.value / bar.max)
        text = html.unescape(f"{left.value} {'█' * done:░<{_WIDTH}}{right.value}")
        return {"text/plain": "" if box.layout.visibility == "hidden" else text}

    output = display(bundle(), raw=True, display_id=True)
    for widget, trait in ((right, "value"), (box.layout, "visibility")):
        widget.observe(lambda _: output.update(bundle(), raw=True), trait)
