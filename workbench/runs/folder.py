"""A run's folder on disk: who may write to it, and what is kept there. See docs/runs.md."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench._base import files
from workbench.distributed.ranks import on_first_rank
from workbench.runs import checkpoints

RUN_FILES = ("config.json", "metrics.jsonl", "summary.json", "model", "checkpoints", "rollouts")


def claim(out: str | os.PathLike[str], resume: bool) -> Path:
    """The folder for a run, made if need be. Raises if a run in it would be overwritten."""
    path = Path(out).expanduser()
    if resume and not path.is_dir():
        raise FileNotFoundError(f"There is no run folder {path} to resume. Check the path.")
    found = [name for name in RUN_FILES if (path / name).exists()]
    if found and not (resume and "config.json" in found):
        raise FileExistsError(
            f"{path} already holds a run ({found[0]}). Choose another folder"
            + ("." if resume else ", or continue that run with --resume (resume=True).")
        )
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"{path} cannot be made a folder: {error.strerror}. Choose another."
        ) from None
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{path} cannot be written to. Choose another folder.")
    return path


def free(path: Path) -> bool:
    """Take an empty run out of its folder, so that the same command can be run again."""
    if (path / "rollouts").exists():
        return False
    for name in ("metrics.jsonl", "summary.json", "config.json"):
        (path / name).unlink(missing_ok=True)
    return True


def latest_checkpoint(path: Path) -> Path | None:
    found = (path / "checkpoints").glob("step-*")
    return max(found, key=lambda folder: int(folder.name.removeprefix("step-")), default=None)


def save_checkpoint(path: Path, step: int, state: Any) -> None:
    """Write the checkpoint of a step, then remove the earlier ones."""
    folder = path / "checkpoints" / f"step-{step:06d}"

    def remove_others() -> None:
        for other in folder.parent.iterdir():
            if other != folder:
                shutil.rmtree(other, ignore_errors=True)

    if not on_first_rank(folder.exists):
        checkpoints.save(folder, step, state)
        on_first_rank(remove_others)


def save_model(path: Path, save: Callable[[Path], Any]) -> None:
    with files.replacing(path / "model") as draft:
        save(draft)
