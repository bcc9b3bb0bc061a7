"""A view with controls, which a saved notebook keeps as it was last shown."""

import secrets
from collections.abc import Callable
from typing import Any

from workbench.views.page import View, escape, ipywidgets, visible

# Where JupyterLab could not draw the widget, it has put "model not found" or "Loading widget".
_HIDE_DEAD_WIDGET = (
    ".jp-OutputArea-child:not(:has(.wb-live)):has(+ .jp-OutputArea-child .wb-saved){display:none}"
)
_NOTE = "This is the view as it was last shown. Run the cell to get its controls."


class InteractiveView(View):
    """Controls above a view. ``html`` and ``text`` follow what is on the screen.

    A widget is lost with its kernel, so the cell gets a second output with the static form. The
    widget carries a style that hides that output, which so appears just when the widget is gone.
    """

    def __init__(self, opening: View, controls: list[Any]) -> None:
        widgets = ipywidgets()
        self._id = f"wb-{secrets.token_hex(8)}"
        self._output = widgets.HTML()
        self._is_displayed = False
        hider = widgets.HTML(f"<style>.{self._id}{{display:none}}</style>")
        hider.layout.display = "none"
        self.widget = widgets.VBox([*controls, hider, self._output]).add_class("wb-live")
        super().__init__("", "")
        self.redraw(lambda: opening)

    def redraw(self, draw: Callable[[], View]) -> None:
        """Show what ``draw`` returns, or else its error, as a widget's errors reach no cell."""
        try:
            view = draw()
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            view = View(f'<div class="fault">{escape(message)}</div>', visible(message))
        self.html, self.text, self._ansi = view.html, view.text, view._ansi
        self._output.value = self.html
        if self._is_displayed:
            self._publish_static_form(update=True)

    def _publish(self) -> None:
        from IPython.display import display

        display(self.widget._repr_mimebundle_() | {"text/plain": ""}, raw=True)
        self._publish_static_form(update=False)
        self._is_displayed = True

    def _publish_static_form(self, update: bool) -> None:
        from IPython.display import display

        note = f"<style>{_HIDE_DEAD_WIDGET}</style><small><i>{_NOTE}</i></small>"
        html = f'<div class="wb-saved {self._id}">{note}{self.html}</div>'
        bundle = {"text/html": html, "text/plain": self.text}
        display(bundle, raw=True, display_id=self._id, update=update)
