"""Find the parts of an interactive view as a user would, by their labels."""


def walk(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from walk(child)


def controls(view, *names):
    """For each name, the control that has that label, or else is of that class."""
    parts = list(walk(view.widget))
    return [
        next(p for p in parts if name in (getattr(p, "description", None), type(p).__name__))
        for name in names
    ]


def screen(view):
    """The HTML under the controls."""
    return view.widget.children[-1].value
