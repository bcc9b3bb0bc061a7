"""A run's folder on disk: who may write to it, and what is kept there. See docs/runs.md."""

import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from workbench._base import files
from workbench.distributed import ranks
from workbench.distributed.ranks import on_first_rank
from workbench.runs import checkpoints, owned, provenance
from workbench.runs.checkpoints import SAVED
from workbench.runs.run import Run, step_of_model

logger = logging.getLogger("workbench")

RUN_FILES = (
    *("config.json", "metrics.jsonl", "summary.json", "model", "checkpoints", "rollouts"),
    *(SAVED, "learning_curve.png"),
)
_FORMAT_1 = re.compile(
    r"(state|config|generation_config|adapter_config|tokenizer|tokenizer_config)\.json"
    r"|(tensors|adapter_model|(shard-\d+-)?model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?"
    r"|chat_template\.jinja|(\d+/)?buffer\.zip"
)


def claim(out: str | os.PathLike[str], resume: bool, advice: str = "") -> Path:
    """The folder for a run, made if need be. Raises if a run in it would be overwritten."""
    path = Path(out).expanduser()
    if resume and not path.is_dir():
        raise FileNotFoundError(f"There is no run folder {path} to resume. Check the path.")
    found = [name for name in RUN_FILES if (path / name).exists()]
    if found and not (resume and "config.json" in found):
        raise FileExistsError(
            f"{path} already holds a run ({found[0]}). Choose another folder"
            + ("." if resume else f", or continue that run with --resume (resume=True){advice}.")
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


def describe(path: Path) -> str:
    """What is saved in a run's folder, as read from the disk."""
    steps, model = checkpoints.steps_in(path), step_of_model(path / "model")
    has = f"a checkpoint of step {steps[-1]}" if steps else "no checkpoint"
    return f"{path} has {has}" + (f", and the model of step {model}." if model else ".")


class RunFolder:
    """Writes a run to its folder, and never trades a later state there for an earlier one.

    Under ``torchrun``, every rank makes each call, and rank 0 does the writing.
    """

    def __init__(
        self,
        run: Run,
        path: Path,
        save_model: Callable[[Path], Any] | None,
        keep: int | None,
        keep_best: bool,
    ) -> None:
        self.run, self.path, self._save_model = run, path, save_model
        self.keep, self.keep_best = keep, keep_best
        self._lock = FileLock(path / ".lock", timeout=0)
        self._last_seen: bytes | None = None  # The end of metrics.jsonl, once the run owns it.
        self._is_open = self._is_current = False
        self._checkpointed = 0  # The step of the checkpoint that was last written or read.

    def resume(self, state: Any) -> None:
        """Restore the run, and the live objects in ``state``, from the latest checkpoint."""
        was_locked = on_first_rank((self.path / ".lock").exists)  # A refusal must add no file.
        with self._locked() if was_locked else nullcontext():
            ranks.on_each_rank(lambda: self._resume(state))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A block in which this run alone may write to the folder."""
        if self._is_open:
            yield
            return
        with self._locked():
            on_first_rank(self._open)
            self._is_open = True
            try:
                yield
            except BaseException:
                self._is_current = False  # A line of metrics may be missing, or cut off.
                raise
            finally:
                self._is_open = False
                if self._last_seen is not None:
                    self._last_seen = self._end_of_metrics()

    def is_best(self, figures: Mapping[str, Any] | None) -> bool:
        """Whether the best checkpoint is kept, and an evaluation beats it."""
        best = on_first_rank(checkpoints.kept, self.path).get("best")
        if not figures or not (self.keep_best or best) or math.isnan(score := _score(figures)):
            return False
        return best is None or score > best["score"]

    def checkpoint(
        self, state: Any, config: Mapping[str, Any], figures: Mapping[str, Any] | None = None
    ) -> None:
        """Save the run's last step, and then remove the checkpoints that are not to be kept."""
        step, saved = len(self.run.metrics), on_first_rank(checkpoints.kept, self.path)
        folder = checkpoints.folder_of(self.path, step)
        saved |= {"checkpoint": step, "keep": self.keep or saved.get("keep", 1)}
        if figures and self.is_best(figures):
            saved["best"] = {"step": step, "score": _score(figures)}
        with self._naming_failure("checkpoint"):
            if step != self._checkpointed or not on_first_rank(owned.is_complete, folder):
                now = {key: value for key, value in config.items() if key not in provenance.START}
                checkpoints.save(folder, {"step": step, "config": files.finite(now)}, state)
                self._checkpointed = step
            if saved["keep"] > 1 or saved.get("best", {}).get("step") == step:
                on_first_rank(self._write_model, folder / "model")
            on_first_rank(self._remove_others, saved)

    def finish(self, checkpoint: Callable[[], None] | None) -> None:
        """Save all that a run has achieved. With no ``checkpoint``, its update was cut off."""
        if not self.run.metrics:
            return on_first_rank(self._free)
        with self._naming_failure("metrics"):
            on_first_rank(self.run.write)
        try:
            if checkpoint:
                checkpoint()
        finally:  # The model is smaller, and may fit where the checkpoint did not.
            with self._naming_failure("model"):
                on_first_rank(self._write_last_model, checkpoint is not None)

    def _resume(self, state: Any) -> None:
        path, run = self.path, self.run
        self._last_seen = self._end_of_metrics()
        saved, step = Run.load(path), max(checkpoints.steps_in(path), default=0)
        if (reached := checkpoints.kept(path).get("checkpoint", 0)) > step > 0:
            raise FileNotFoundError(
                f"{path} had a checkpoint of step {reached}, but its latest is now of step {step}. "
                f'Restore the later one, or set "checkpoint" to {step} in {SAVED} to go back.'
            )
        if not step and (reached or (path / "model").exists()):
            raise FileNotFoundError(
                f"{path} has lost its checkpoints, so resuming would start again and replace the "
                "run. Restore checkpoints/, or start a new run in another folder from its model/."
            )
        record = checkpoints.read_record(checkpoints.folder_of(path, step)) if step else {}
        if len(saved.metrics) < step:
            raise ValueError(
                f"{path} has a checkpoint of step {step}, but metrics for only "
                f"{len(saved.metrics)} steps. Restore metrics.jsonl from a copy."
            )
        run.config |= provenance.continued(
            saved.config | record.get("config", {}), run.config, path
        )
        self._checkpointed = step
        if not step:
            logger.warning(f"{path} has no checkpoint yet, so the run starts at step 1.")
            return
        checkpoints.load(checkpoints.folder_of(path, step), record, state)
        run.metrics = saved.metrics[:step]  # Later steps are made again.
        run.summary["before"] = saved.summary["before"]
        if len(saved.metrics) == step:
            run.summary["after"] = saved.summary["after"]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        def acquire() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise BlockingIOError(
                    f"Another process is training in {self.path}. Wait for it or stop it, or "
                    "choose another folder."
                ) from None

        on_first_rank(acquire)
        try:
            yield
        finally:
            self._lock.release()

    def _open(self) -> None:
        if self._last_seen is None:
            claim(self.path, resume=False)  # Another run may have come first.
        elif self._last_seen != self._end_of_metrics():
            self._is_current, found = False, self.path / "metrics.jsonl"
            rows, own = files.read_lines(found) if found.exists() else [], self.run.metrics
            pairs = zip(rows, map(files.finite, own), strict=False)
            if len(rows) > len(own) or any(not a.items() <= b.items() for a, b in pairs):
                raise FileExistsError(
                    f"Another trainer has written to {self.path} since this one did. Make a new "
                    "trainer with resume=True to go on from that one's steps."
                )
        if not self._is_current:
            for draft in self.path.glob("checkpoints/.step-*.partial"):  # Left by a kill.
                shutil.rmtree(draft, ignore_errors=True)
            _list_files_of_format_1(self.path)
            self._last_seen = self._end_of_metrics()
            with self._naming_failure("metrics"):
                self.run.write()
            self._is_current = True

    def _end_of_metrics(self) -> bytes:
        with suppress(FileNotFoundError), (self.path / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, (size := file.seek(0, os.SEEK_END)) - 4096))
            return b"%d " % size + file.read()
        return b""

    def _remove_others(self, saved: dict[str, Any]) -> None:
        files.write_json(self.path / SAVED, saved)
        for step in checkpoints.steps_in(self.path)[: -saved["keep"]]:
            folder = checkpoints.folder_of(self.path, step)
            if step != saved.get("best", {}).get("step") and not folder.is_symlink():
                for part in (folder / "ahead", folder / "model", folder):
                    owned.remove(part)

    def _write_last_model(self, whole: bool) -> None:
        step, folder = len(self.run.metrics), self.path / "model"
        if whole and (later := step_of_model(folder)) <= step:
            self._write_model(folder)
        elif whole:
            self._write_model(other := checkpoints.folder_of(self.path, step) / "model")
            logger.warning(f"{folder} is of step {later}, and stays. This step's is {other}.")
        elif self._save_model:
            with owned.publishing(folder := self.path / "model-cut-off") as draft:
                self._save_model(draft)
            logger.warning(f"The update was cut off. {folder} has the weights as it left them.")

    def _write_model(self, folder: Path) -> None:
        if self._save_model:
            with owned.publishing(folder) as draft:
                self._save_model(draft)
                files.write_json(draft / "step.json", {"step": len(self.run.metrics)})

    def _free(self) -> None:
        """Take an empty run out of its folder, so that the same command can be run again."""
        if not (self.path / "rollouts").exists():
            for name in ("metrics.jsonl", "summary.json", "config.json", ".lock"):
                with suppress(OSError):
                    (self.path / name).unlink()
            self._last_seen, self._is_current = None, False

    @contextmanager
    def _naming_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # safetensors and tokenizers pass on the system's errors as errors of other kinds.
            if not isinstance(error, OSError) and "(os error " not in str(error):
                raise
            failure = OSError(
                f"The {what} of step {len(self.run.metrics)} could not be saved in {self.path}: "
                f"{error}. Free some space. If this process lives on, calling train again saves it."
            )
            failure.errno = getattr(error, "errno", None)
            raise (ranks.shared(failure) if ranks.is_shared(error) else failure) from error


def _score(figures: Mapping[str, Any]) -> float:
    """An evaluation's first figure, with the sign that makes more better."""
    name, value = next(iter(figures.items()))
    return math.nan if value is None else -value if "loss" in name else value


def _list_files_of_format_1(path: Path) -> None:
    """A run of format 1 has no lists of what workbench wrote. Those files have known names."""
    if not (path / "config.json").exists() or files.read_json(path / "config.json")["format"] > 1:
        return
    folders = [checkpoints.folder_of(path, step) for step in checkpoints.steps_in(path)]
    for folder in [path / "model", *folders, *(folder / "ahead" for folder in folders)]:
        if folder.is_dir():
            names = {found.relative_to(folder).as_posix(): found for found in folder.rglob("*")}
            owned.adopt(folder, [names[name] for name in names if _FORMAT_1.fullmatch(name)])
