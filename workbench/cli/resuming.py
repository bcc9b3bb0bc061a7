"""A command's run folder, and the flags that it records so that ``--resume`` needs no others."""

import dataclasses
import inspect
import itertools
import json
import os
import shlex
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import workbench as wb
from workbench._base import files

# What the command that is running was given. `train_and_save` writes it into the run's record.
_command: dict[str, Any] = {}


def remembering(name: str, command: Callable[..., Any], arguments: Sequence[str]) -> Any:
    """The command, with the flags of the run that ``arguments`` resume as its defaults."""
    signature = inspect.signature(command)

    @wraps(command)
    def call(*args: Any, **kwargs: Any) -> Any:
        flags = signature.bind(*args, **kwargs).arguments
        flags = {key: value for key, value in flags.items() if key not in ("out", "resume")}
        _command.update(name=name, flags=_as_json(flags))
        return command(*args, **kwargs)

    if "resume" not in signature.parameters:
        return command
    saved = _recorded(name, arguments) if [name] == list(arguments[:1]) else {}
    call.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[
            each.replace(default=_like(each.default, saved[key])) if key in saved else each
            for key, each in signature.parameters.items()
        ]
    )
    return call


def claim(out: Path | None, name: str, resume: bool) -> Path:
    """The run's folder: ``out``, or a new one under ``runs/``."""
    from workbench.distributed import ranks

    return ranks.on_first_rank(_new_folder, out, name, resume)


def train_and_save(trainer: "wb.Loop", steps: int) -> "wb.Run":
    """Train. If that stops early, say what the folder holds, and how to go on."""
    from workbench.distributed import ranks
    from workbench.runs import folder

    run = trainer.run
    if _command and run.path:
        # The first way to the working folder holds when a whole project is moved or copied.
        folders = [os.path.relpath(os.getcwd(), run.path.resolve()), os.getcwd()]
        run.config["command"] = _command | {"folders": folders}
    try:
        return trainer.train(steps)
    except BaseException:
        if run.metrics and run.path and not ranks.rank():
            words = f"Stopped after step {len(run.metrics)}. {folder.describe(run.path)}"
            if _command and run.checkpoint_steps:
                again = ["workbench", _command["name"], "--resume", "--out", str(run.path)]
                words += f" To go on: {shlex.join(again)}"
            with suppress(OSError):  # After SIGHUP there is no terminal.
                print(words, file=sys.stderr)
        raise


def _new_folder(out: Path | None, name: str, resume: bool) -> Path:
    from workbench.runs import folder

    if out is None and resume:
        raise ValueError("--resume needs --out, the folder of the run to continue.")
    if out is None:
        Path("runs").mkdir(exist_ok=True)
        stamp = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for number in itertools.count(1):
            with suppress(FileExistsError):
                (out := Path("runs", stamp + f"-{number}" * (number > 1))).mkdir()
                break
    assert out is not None
    return folder.claim(out, resume)


def _recorded(name: str, arguments: Sequence[str]) -> Mapping[str, Any]:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", nargs="?")
    out = parser.parse_known_args(arguments)[0].out
    if "--resume" not in arguments or not out:
        return {}
    if not (config := Path(out).expanduser() / "config.json").is_file():
        return {}
    if (command := files.read_json(config).get("command")) is None:
        print(f"{out} does not record its flags, so give those that it had.", file=sys.stderr)
        return {}
    if command["name"] != name:
        raise ValueError(f"{out} is a run of `workbench {command['name']}`. Resume it with that.")

    def find(key: str, value: Any) -> Any:
        """A file that the run named, as seen from here."""
        paths = ("data", "eval", "examples", "model", "teacher", "reward", "correct", "game")
        if key in paths and value:
            file = value.rpartition(":")[0] if ".py:" in value else value
            for folder in (os.path.realpath(config.parent / each) for each in command["folders"]):
                if Path(folder, file).exists():
                    return value if folder == os.getcwd() else str(Path(folder, value))
        return value

    return {key: find(key, value) for key, value in command["flags"].items()}


def _as_json(flags: Mapping[str, Any]) -> Any:
    def plain(value: Any) -> Any:
        return vars(value) if dataclasses.is_dataclass(value) else str(value)

    return json.loads(json.dumps(flags, default=plain))


def _like(default: Any, saved: Any) -> Any:
    """A recorded value as the kind of object that the flag's default is."""
    if not dataclasses.is_dataclass(default) or isinstance(default, type):
        return saved
    # Where and how fast a model runs is a matter of this machine, and not of the run.
    saved = {key: value for key, value in saved.items() if key != "device"}
    for key, value in saved.items():
        if value is not None and key.endswith("folder"):
            saved[key] = Path(value)
        elif isinstance(value, list):
            saved[key] = tuple(value)
    return dataclasses.replace(default, **{k: v for k, v in saved.items() if v is not None})
