"""Write the API reference from ``workbench.__all__``, a page for each folder of the package."""

import inspect
import re
from pathlib import Path
from textwrap import indent
from typing import Any

from sphinx.application import Sphinx

import workbench

# A name goes on the page of the longest prefix of its module.
TITLES = {
    "wrappers": "Policies",
    "chat": "Conversations",
    "tasks": "Prompts and tasks",
    "envs": "Envs",
    "transforms": "Transforms and rewards",
    "objectives": "Objectives and returns",
    "training": "Training",
    "views": "Views",
    "buffers": "Replay buffers",
    "objectives.classic": "Classic objectives",
}
# What these declare is for the buffer to call.
INTERNAL = ("Sampler", "Storage")
# Hooks that the loss and torch call.
HIDDEN = ("accumulating", "keep_activations", "get_extra_state", "set_extra_state")
HEADER = """{title}
{rule}

.. currentmodule:: workbench

.. autosummary::
   :signatures: none

{names}
"""


def members(cls: type, public: list[Any]) -> list[str]:
    """A class's methods and properties, less those that a public base class documents."""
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
            if not inherited or (owner is cls and function.__doc__):
                names[name] = None
    return list(names)


def entry(name: str, value: Any, public: list[Any]) -> str:
    if inspect.ismodule(value):
        functions = (f".. autofunction:: workbench::{name}.{each}\n" for each in value.__all__)
        text = indent(inspect.getdoc(value), "   ")
        return f".. py:data:: {name}\n\n{text}\n\n" + "\n".join(functions)
    if not inspect.isclass(value):
        return f".. autofunction:: {name}\n"
    text = f".. auto{'exception' if issubclass(value, Exception) else 'class'}:: {name}\n"
    if names := members(value, public):
        text += f"   :members: {', '.join(names)}\n"
    if bases := [base for base in value.__mro__[1:] if base in public]:
        text += f"\n   It has all the methods of :class:`{bases[0].__name__}`.\n"
    return text


def write_pages(app: Sphinx) -> None:
    if app.config.root_doc != "index":  # One notebook is being run.
        return
    values = {name: getattr(workbench, name) for name in sorted(workbench.__all__, key=str.lower)}
    pages: dict[str, list[str]] = {folder: [] for folder in TITLES}
    for name, value in values.items():
        module = inspect.getmodule(value).__name__.removeprefix("workbench.")
        pages[max(filter(module.startswith, TITLES), key=len)].append(name)
    (app.srcdir / "api").mkdir(exist_ok=True)
    for folder, names in pages.items():
        title, listed = TITLES[folder], "".join(f"   {name}\n" for name in names)
        text = HEADER.format(title=title, rule="=" * len(title), names=listed)
        text += "\n".join(entry(name, values[name], list(values.values())) for name in names)
        (app.srcdir / "api" / f"{folder.split('.')[-1]}.rst").write_text(text, "utf-8")


def link_pages(
    app: Sphinx, what: str, name: str, value: Any, options: Any, lines: list[str]
) -> None:
    lines[:] = [re.sub(r"`*docs/([\w/]+)\.md`*", r":doc:`/\1`", line) for line in lines]


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("builder-inited", write_pages, priority=100)
    app.connect("autodoc-process-docstring", link_pages)
    return {"parallel_read_safe": True}
