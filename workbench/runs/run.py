"""A training run and its folder. docs/runs.md describes the format."""

import copy
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import torch
from tensordict import TensorDict
from torch import Tensor

from workbench._base import files
from workbench.buffers.codec import encode
from workbench.buffers.ragged_storage import RaggedTokenStorage
from workbench.buffers.replay_buffer import ReplayBuffer
from workbench.chat.ragged import column, has, values
from workbench.runs import checkpoints, owned
from workbench.runs.diagnosis import Diagnosis, diagnose

FORMAT = 2
# A run with no folder keeps the episodes of its first step and of this many last steps.
KEPT_IN_MEMORY = 16
# A step's data rows are saved without their repeats if that spares this many bytes.
WORTH_SPARING = 2**18


class Run:
    """What happened in a run. A trainer's ``train`` returns one, and ``Run.load`` opens one.

    Attributes:
        path: The run's folder, or ``None`` if it has none.
        config: The settings, with seeds and versions.
        metrics: A dict for each step.
        summary: The evaluations ``before`` and ``after``, or ``None`` for each.
    """

    def __init__(self, config: Mapping[str, Any], path: Path | None = None) -> None:
        self.path = path
        self.config: dict[str, Any] = {"format": FORMAT, **config}
        self.metrics: list[dict[str, Any]] = []
        self.summary: dict[str, Any] = {"before": None, "after": None}
        self._rollouts: dict[int, TensorDict] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a run folder, also one whose run was killed or is still going."""
        path = Path(path).expanduser()
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"{path} has no config.json. Give the folder of a run.")
        run = cls(files.read_json(path / "config.json", newest=FORMAT), path)
        if (path / "summary.json").is_file():
            run.summary = files.read_json(path / "summary.json")
        if (path / "metrics.jsonl").is_file():
            run.metrics = files.read_lines(path / "metrics.jsonl")
        return run

    @property
    def rollout_steps(self) -> list[int]:
        """The steps whose episodes ``rollout`` can return."""
        if self.path is None:
            return sorted(self._rollouts)
        steps = [row["step"] for row in self.metrics]
        return [n for n in steps if n in self._rollouts or self._rollout_folder(n).is_dir()]

    def rollout(self, step: int = -1) -> TensorDict:
        """The episodes of a step, with their advantages. -1 is the last step."""
        steps = self.rollout_steps
        step = steps[step] if -len(steps) <= step < 0 else step
        if step not in steps:
            raise KeyError(f"This run has no episodes for step {step}. It has them for {steps}.")
        if step in self._rollouts:
            return self._rollouts[step]
        return load_batch(self._rollout_folder(step), self.metrics[step - 1]["episodes"])

    @property
    def checkpoint_steps(self) -> list[int]:
        """The steps that have a checkpoint."""
        return checkpoints.steps_in(self.path) if self.path else []

    @property
    def best_step(self) -> int | None:
        """With ``keep_best``, the step whose evaluation was the best."""
        return checkpoints.kept(self.path).get("best", {}).get("step") if self.path else None

    @property
    def models(self) -> dict[int, Path]:
        """The folder of each model that the run has kept, by its step."""
        if (path := self.path) is None:
            return {}
        kept = [checkpoints.folder_of(path, step) for step in self.checkpoint_steps] + [path]
        found = {n: each / "model" for each in kept if (n := step_of_model(each / "model"))}
        # Format 1 does not note the model's step, but a run that has finished saved its last.
        if self.config["format"] == 1 and self.is_finished and (path / "model").is_dir():
            return {len(self.metrics): path / "model"} | found
        return found

    @property
    def is_finished(self) -> bool:
        """Whether the run took all the steps that it was asked for, and any last evaluation."""
        evaluated = bool(self.summary.get("after")) or not self.summary.get("before")
        return evaluated and len(self.metrics) >= (self.config.get("steps") or 0)

    def model_folder(self, step: int | Literal["best"]) -> Path:
        """Where the model of a kept checkpoint is, for ``from_pretrained`` or ``--model``."""
        found, number = self.models, self.best_step if step == "best" else step
        if number is None or number not in found:
            raise KeyError(
                f"This run has models for the steps {sorted(found)}, and none for {step!r}. Train "
                "with keep_checkpoints or keep_best to keep more."
            )
        return found[number]

    @property
    def held_out_metric(self) -> str | None:
        """The name of the evaluations' first figure, as ``eval/NAME`` if training logs NAME too."""
        before, after = self.summary.get("before"), self.summary.get("after")
        if (name := next(iter(before or after or ()), None)) is None or not self.metrics:
            return name
        if any(f"eval/{name}" in row for row in self.metrics):
            return f"eval/{name}"
        # A figure that every step has is training's own, unless every step was evaluated.
        evaluated = self.config.get("eval_every") == 1 or (
            after and after[name] == self.metrics[-1].get(name)
        )
        is_trainings = all(name in row for row in self.metrics) and not evaluated
        return f"eval/{name}" if is_trainings else name

    def measured(self, key: str) -> dict[int, float]:
        """A metric by step, where it was measured. The evaluation before training is at step 0."""
        found = {row["step"]: row.get(key) for row in self.metrics}
        if key == self.held_out_metric:
            for when, step in (("before", 0), ("after", max(found, default=0))):
                if figures := self.summary.get(when):
                    found[step] = next(iter(figures.values()))
        # With no reference, in the loss or in a reward term, GRPO logs a KL of 0.
        no_reference = self.config.get("kl") == 0 and "kl" not in self.config.get("rewards", ())
        if key == "kl" and no_reference and not any(found.values()):
            return {}
        return {
            step: value
            for step, value in sorted(found.items())
            if isinstance(value, int | float) and math.isfinite(value)
        }

    def diagnose(self) -> Diagnosis:
        """Why the run is not learning, in plain words, with the evidence and a thing to try."""
        return diagnose(self.metrics, self.summary, self.config)

    def to_pandas(self, rows: Literal["steps", "episodes"] = "steps") -> Any:
        """A DataFrame of the metrics, indexed by step, or of the episodes that the run has kept.

        Its ``attrs`` hold the ``config`` and the ``summary``. ``wb.to_pandas`` takes several runs.
        """
        pandas = import_pandas()
        if rows == "steps":
            frame = pandas.DataFrame(self.metrics or {"step": []}).set_index("step")
            frame = frame.astype({key: float for key in frame if frame[key].isna().all()})
        elif rows != "episodes":
            raise ValueError(f"rows must be 'steps' or 'episodes', not {rows!r}.")
        elif steps := self.rollout_steps:
            parts = {step: pandas.DataFrame(_columns(self.rollout(step))) for step in steps}
            frame = pandas.concat(parts, names=["step", "episode"])
        else:
            raise ValueError("This run has kept no episodes. Its metrics are in to_pandas().")
        frame.attrs = copy.deepcopy({"config": self.config, "summary": self.summary})
        return frame

    def record(self, metrics: dict[str, Any], episodes: TensorDict | None = None) -> None:
        """Add a step, with its episodes if it has any. If writing fails, ``write`` tries again."""
        if episodes is not None:
            metrics["episodes"] = len(episodes)
            self._rollouts[metrics["step"]] = episodes
        self.metrics.append(metrics)
        if self.path is None:
            for old in sorted(self._rollouts)[1:-KEPT_IN_MEMORY]:
                del self._rollouts[old]
        elif (self.path / "metrics.jsonl").exists():
            self._write_rollouts()
            files.append_line(self.path / "metrics.jsonl", metrics)
        else:
            self.write()

    def write(self) -> None:
        """Bring the folder's config, metrics and summary up to date."""
        if self.path is not None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._write_rollouts()
            files.write_json(self.path / "config.json", self.config)
            files.write_lines(self.path / "metrics.jsonl", self.metrics)
            files.write_json(self.path / "summary.json", self.summary)

    def __repr__(self) -> str:
        parts = [f"{len(self.metrics)} steps"]
        for when in ("before", "after"):
            if score := self.summary.get(when):
                name, value = next(iter(score.items()))
                style = "" if value is None else ".1%" if name == "accuracy" else ".3g"
                parts.append(f"{when} {value:{style}}")
        return f"Run({', '.join(parts + ([str(self.path)] if self.path else []))})"

    def _repr_html_(self) -> str:
        from workbench.views.run import run_html

        return run_html(self)

    def _write_rollouts(self) -> None:
        for step in list(self._rollouts):
            save_batch(self._rollouts[step], self._rollout_folder(step))
            del self._rollouts[step]

    def _rollout_folder(self, step: int) -> Path:
        assert self.path is not None
        return self.path / "rollouts" / f"step-{step:06d}"


def import_pandas() -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError("This needs pandas. Install it with: pip install pandas") from None
    return pandas


def _columns(batch: TensorDict) -> dict[str, list[Any]]:
    """All that a batch has one number of for each row, and what can be read off its tokens."""
    columns = {
        key if isinstance(key, str) else "/".join(key): leaf.flatten().tolist()
        for key, leaf in batch.items(include_nested=True, leaves_only=True)
        if isinstance(leaf, Tensor) and leaf.numel() == len(batch)
    }
    if has(batch, ("masks", "full")):
        masks = values(batch, ("masks", "full"))
        columns["tokens"] = [len(mask) for mask in masks]
        columns["response_tokens"] = [int(mask.sum()) for mask in masks]
        for key in ("log_probs", "ref_log_probs", "entropy", "teacher_kl"):
            if has(batch, (key, "full")):
                rows = zip(values(batch, (key, "full")), masks, strict=True)
                columns[f"mean_{key.removesuffix('s')}"] = [float(r[m].mean()) for r, m in rows]
    if has(batch, ("history", "full")):
        histories = values(batch, ("history", "full"))
        asked = ([m.content for m in history if m.role == "user"] for history in histories)
        columns["last_user_message"] = [texts[-1] if texts else None for texts in asked]
    if has(batch, "row"):
        columns["answer"] = [(row or {}).get("answer") for row in values(batch, "row")]
    return columns | ({"response": values(batch, "response")} if has(batch, "response") else {})


def step_of_model(folder: Path) -> int:
    """The step whose whole model is in a folder, or 0 if that is not known."""
    known = owned.is_complete(folder) and (folder / "step.json").is_file()
    return files.read_json(folder / "step.json")["step"] if known else 0


def save_batch(batch: TensorDict, folder: Path) -> None:
    """Write episodes as a saved buffer."""
    buffer = ReplayBuffer(RaggedTokenStorage(len(batch)), seed=0)
    try:
        buffer.extend(_without_repeats(batch) if has(batch, "row") else batch)
        buffer.save(folder)
    except TypeError:
        if "row" not in batch:
            raise
        save_batch(batch.exclude("row"), folder)  # A data row may hold any Python object.


def load_batch(folder: Path, count: int) -> TensorDict:
    batch = ReplayBuffer(RaggedTokenStorage(count), seed=0).load(folder)[:]
    if not has(batch, "row_from"):
        return batch
    rows = values(batch, "distinct_row")
    own = column(copy.deepcopy(rows[source]) for source in batch["row_from"].tolist())
    return batch.exclude("row_from", "distinct_row").set("row", own)


def _without_repeats(batch: TensorDict) -> TensorDict:
    """The batch with each distinct data row once, in the first episode that has it."""
    rows, sources, spared = values(batch, "row"), [], 0
    first: dict[tuple[str, bytes], int] = {}
    for episode, row in enumerate(rows):
        # Compared as they are stored, since == takes 1 for True and fails on arrays.
        text = json.dumps(encode(row, raw := bytearray()))
        sources.append(first.setdefault((text, bytes(raw)), episode))
        spared += (len(text) + len(raw)) * (sources[-1] != episode)
    if spared < WORTH_SPARING:
        return batch
    distinct = column(row if sources[n] == n else None for n, row in enumerate(rows))
    return batch.exclude("row").set("distinct_row", distinct).set("row_from", torch.tensor(sources))
