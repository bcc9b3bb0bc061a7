"""Write the API reference from ``workbench.__all__``, with a page for each topic."""

import inspect
import re
from pathlib import Path
from textwrap import indent
from typing import Any, Protocol

from sphinx.application import Sphinx

import workbench

# Each page's title, and the folders and modules whose names it holds.
PAGES = {
    "wrappers": ("Policies", ["wrappers", "chat.policy"]),
    "chat": ("Conversations", ["chat"]),
    "interfaces": ("Interfaces", ["chat.interfaces", "chat.sources"]),
    "tasks": ("Prompts and tasks", ["data", "tasks"]),
    "envs": ("Envs", ["envs"]),
    "transforms": ("Transforms and rewards", ["transforms", "envs.graph"]),
    "objectives": ("Objectives and returns", ["objectives"]),
    "training": ("Training and runs", ["training", "runs"]),
    "scaling": ("Ray and sharding", ["cluster", "distributed", "wrappers.sharded"]),
    "views": ("Views", ["views"]),
    "buffers": ("Replay buffers", ["buffers"]),
    "classic": ("Classic objectives", ["objectives.classic"]),
}
# What these declare is for the buffer to call.
INTERNAL = ("Sampler", "Storage")
# Hooks that torch calls.
HIDDEN = ("get_extra_state", "set_extra_state")
HEADER = """{title}
{rule}

.. currentmodule:: workbench

.. autosummary::
   :signatures: none

{names}
"""


def page_of(name: str) -> str:
    """The page of a public name: the one that lists the innermost folder or module around it."""
    value = getattr(workbench, name)
    module = value.__name__ if inspect.ismodule(value) else value.__module__
    places = {f"workbench.{part}.": page for page, (_, parts) in PAGES.items() for part in parts}
    if not (around := list(filter(f"{module}.".startswith, places))):
        raise ValueError(f"wb.{name} is from {module}, which is on no page. Add it to PAGES.")
    return places[max(around, key=len)]


def members(cls: type, public: list[Any]) -> list[str]:
    """A class's methods and properties, less those that a public base class documents.

    A protocol lists all of its own, because they are what a class of the user's has to provide.
    """
    names: dict[str, None] = {}
    for owner in reversed(cls.__mro__):
        for name, value in vars(owner).items():
            function = getattr(value, "fget", None) or getattr(value, "__func__", value)
            code = getattr(inspect.unwrap(function), "__code__", None)
            if (
                code is None
                or Path(workbench.__file__).parent not in Path(code.co_filename).parents
            ):
                continue
            if name in HIDDEN or name in getattr(cls, "__dataclass_fields__", ()):
                continue
            if name.startswith("_") and not (name == "__call__" and function.__doc__):
                continue
            inherited = any(
                hasattr(base, name)
                for base in cls.__mro__[1:]
                if base in public or base.__name__ in INTERNAL
            )
            if not inherited or Protocol in cls.__bases__ or (owner is cls and function.__doc__):
                names[name] = None
    return list(names)


def entry(name: str, value: Any, public: list[Any]) -> str:
    if inspect.ismodule(value):
        functions = (f".. autofunction:: workbench::{name}.{each}\n" for each in value.__all__)
        text = indent(inspect.getdoc(value), "   ")
        return f".. py:data:: {name}\n\n{text}\n\n" + "\n".join(functions)
    if not inspect.isclass(value):
        return f".. autofunction:: {name}\n"
    kind = "exception" if issubclass(value, Exception) else "class"
    # A protocol is never constructed, so it is shown with no arguments.
    text = f".. auto{kind}:: {name}{'()' if Protocol in value.__bases__ else ''}\n"
    if names := members(value, public):
        text += f"   :members: {', '.join(names)}\n"
    if bases := [base for base in value.__mro__[1:] if base in public]:
        text += f"\n   It has all the methods of :class:`{bases[0].__name__}`.\n"
    return text


def write_pages(app: Sphinx) -> None:
    if app.config.root_doc != "index":  # One notebook is being run.
        return
    values = {name: getattr(workbench, name) for name in sorted(workbench.__all__, key=str.lower)}
    (app.srcdir / "api").mkdir(exist_ok=True)
    for page, (title, _) in PAGES.items():
        names = [name for name in values if page_of(name) == page]
        listed = "".join(f"   {name}\n" for name in names)
        text = HEADER.format(title=title, rule="=" * len(title), names=listed)
        text += "\n".join(entry(name, values[name], list(values.values())) for name in names)
        (app.srcdir / "api" / f"{page}.rst").write_text(text, "utf-8")


def link_pages(
    app: Sphinx, what: str, name: str, value: Any, options: Any, lines: list[str]
) -> None:
    lines[:] = [re.sub(r"`*docs/([\w/]+)\.md`*", r":doc:`/\1`", line) for line in lines]


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("builder-inited", write_pages, priority=100)
    app.connect("autodoc-process-docstring", link_pages)
    return {"parallel_read_safe": True}
