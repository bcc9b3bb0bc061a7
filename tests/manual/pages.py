"""Find the examples in a Markdown page, and run them in order, as a reader would.

Two HTML comments, which a reader does not see, steer this:

- ``<!-- set-up`` on a line of its own, then Python, then ``-->``, supplies names or files that
  the next examples take for granted.
- ``<!-- not run: REASON -->`` just above a block leaves it out. Its Python must still compile, and
  its commands must still parse.
"""

import ast
import doctest
import itertools
import re
import shlex
from dataclasses import dataclass
from functools import reduce
from textwrap import dedent

import workbench as wb
from workbench.cli.main import main

STEPS = 2
PYTHON, SHELL = ("python", "py", "pycon"), ("sh", "bash", "shell", "console", "")
_BLOCK = re.compile(
    r"^ *<!-- set-up\n(?P<set_up>.*?)-->"
    r"|(?:^ *<!-- not run: (?P<reason>[^\n]+) -->\s*?)?"
    r"^ *```(?P<language>[^\n]*)\n(?P<code>.*?)^ *```",
    re.DOTALL | re.MULTILINE,
)


@dataclass
class Block:
    language: str
    code: str
    line: int
    why_not_run: str | None = None
    is_set_up: bool = False

    def commands(self):
        """The words before ``workbench``, and its arguments, for each command that calls it."""
        lines = self.code.replace("\\\n", " ").splitlines() if self.language in SHELL else []
        if self.language == "console":  # The other lines are output.
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        for line in (each for each in lines if "workbench " in each):
            words = shlex.split(line, comments=True)
            for _, part in itertools.groupby(words, ("&&", ";", "|", ">").__contains__):
                yield from _split_at_workbench(list(part))


def _split_at_workbench(words):
    for i, word in enumerate(words[:-1]):
        starts = all("=" in each for each in words[:i]) or words[i - 1] in ("-m", "run")
        if word.rpartition("/")[2] == "workbench" and starts:
            yield words[:i], words[i + 1 :]
            return


def examples(text):
    """The page's set-ups, its Python, and its shell blocks that call ``workbench``."""
    for found in _BLOCK.finditer(text):
        is_set_up = found["set_up"] is not None
        part = "set_up" if is_set_up else "code"
        language = "python" if is_set_up else found["language"].strip()
        line = text.count("\n", 0, found.start(part)) + 1
        block = Block(language, dedent(found[part]), line, found["reason"], is_set_up)
        if language in PYTHON or any(block.commands()):
            yield block


def run(text, filename, given):
    """Run the page's examples. The Python ones share a namespace, which is returned."""
    names = {"__name__": "__main__"}
    for block in examples(text):
        if block.language in SHELL:
            _run_commands(block, filename)
            continue
        if not re.search(r"^import workbench as wb", block.code, re.MULTILINE):
            names.update(given | names)  # A page that starts with the import must need no more.
        run_block = _run_doctest if block.code.startswith(">>> ") else _run_python
        run_block(block, filename, names)
    return names


def _run_commands(block, filename):
    for before, arguments in [] if block.why_not_run else block.commands():
        where = f"{filename}:{block.line}: workbench {shlex.join(arguments)}"
        needs_more = "torchrun" in before or any(word.startswith("--url") for word in arguments)
        assert not needs_more, f"{where} needs other processes. Add <!-- not run: REASON -->."
        assert exit_status(arguments) == 0, where


def exit_status(arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code


def _run_python(block, filename, names):
    # The empty lines make a traceback point to the right line of the page.
    tree = ast.parse("\n" * (block.line - 1) + block.code, filename)
    code = compile(tree if block.is_set_up else _with_short_loops(tree), filename, "exec")
    if not block.why_not_run:
        exec(code, names)


def _with_short_loops(tree):
    """Cut each ``for`` statement to a few turns, except in functions and classes."""
    for node in tree.body:
        if isinstance(node, ast.For):
            short = f"__import__('itertools').islice(..., {STEPS})"
            call = ast.parse("\n" * (node.lineno - 1) + short, mode="eval").body
            call.args[0], node.iter = node.iter, call
        if isinstance(node, ast.For | ast.With):
            _with_short_loops(node)
    return tree


def _run_doctest(block, filename, names):
    test = doctest.DocTestParser().get_doctest(block.code, names, "page", filename, block.line - 1)
    if not block.why_not_run:
        flags, report = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE, []
        runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
        runner.run(test, out=report.append, clear_globs=False)
        assert not report, "".join(report)
        names.update(test.globs)


def unknown_names(text):
    """Each ``wb.NAME`` of the page, in prose or in code, that the package does not have."""
    unknown = []
    for name in sorted(set(re.findall(r"\bwb\.(\w+(?:\.\w+)?)", text))):
        try:
            reduce(_member, name.split("."), wb)
        except AttributeError:
            unknown.append(name)
    return unknown


def _member(owner, name):
    return None if name in getattr(owner, "__annotations__", ()) else getattr(owner, name)
