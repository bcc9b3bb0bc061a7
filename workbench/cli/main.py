"""The command line. Each subcommand imports torch only once its arguments are read."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tyro

from workbench._base.terminal import without_escapes
from workbench.cli import (
    distillation,
    export,
    inspection,
    selftest,
    supervised,
    training,
    tutorials,
)
from workbench.cli.resuming import remembering


def main(arguments: Sequence[str] | None = None) -> int:
    commands: dict[str, Callable[..., Any]] = {
        "demo": training.demo,
        "train": training.train,
        "sft": supervised.sft,
        "dpo": supervised.dpo,
        "distill": distillation.distill,
        "reward": supervised.reward,
        "eval": inspection.evaluate,
        "export": export.export,
        "data": inspection.data,
        "check": inspection.check,
        "selftest": selftest.selftest,
        "tutorials": tutorials.tutorials,
    }
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A reply may hold any character, whatever the locale.
            stream.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    warnings.formatwarning = lambda message, *_, **__: f"warning: {without_escapes(str(message))}\n"
    try:
        status: int | None = tyro.extras.subcommand_cli_from_dict(
            {name: remembering(name, command, arguments) for name, command in commands.items()},
            args=arguments,
            prog="workbench",
            description="Reinforcement learning on language models.",
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff),
        )
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `workbench data FILE | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if os.environ.get("WORKBENCH_TRACEBACK") or not _is_explained(error):
            raise
        _explain(error)
        return 1
    return status or 0


def _is_explained(error: Exception) -> bool:
    """Whether workbench raised it on purpose. Anything else is a bug, and keeps its traceback."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    on_purpose = _is_ours(last) and (last.line or "").startswith("raise")
    return on_purpose or isinstance(error, OSError)


def _explain(error: Exception) -> None:
    """The message, after the part of the traceback that lies in the user's own code."""
    cause = error.__cause__
    if cause is not None:
        frames = traceback.extract_tb(cause.__traceback__)
        theirs = [f for f in frames if not _is_ours(f) and not f.filename.startswith("<frozen")]
        if theirs and not Path(theirs[0].filename).is_relative_to(sys.prefix):
            print("Traceback (most recent call last):", file=sys.stderr)
            print("".join(traceback.format_list(theirs)), end="", file=sys.stderr)
    message = error.args[0] if isinstance(error, KeyError) else error
    text = "\n".join([f"error: {message}", *getattr(error, "__notes__", ())])
    print(without_escapes(text), file=sys.stderr)


def _is_ours(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(Path(__file__).parents[1])
