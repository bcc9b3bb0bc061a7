"""A training run and its folder. docs/runs.md describes the format."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from tensordict import TensorDict

from workbench._base import files
from workbench.buffers.ragged_storage import RaggedTokenStorage
from workbench.buffers.replay_buffer import ReplayBuffer
from workbench.runs import checkpoints, owned
from workbench.runs.diagnosis import Diagnosis, diagnose

FORMAT = 2
# A run with no folder keeps the episodes of its first step and of this many last steps.
KEPT_IN_MEMORY = 16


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

    def model_folder(self, step: int | Literal["best"]) -> Path:
        """Where the model of a kept checkpoint is, for ``from_pretrained`` or ``--model``."""
        path = self.path
        kept = (
            [checkpoints.folder_of(path, n) for n in self.checkpoint_steps] + [path] if path else []
        )
        found = {n: each / "model" for each in kept if (n := step_of_model(each / "model"))}
        number = self.best_step if step == "best" else step
        if number is None or number not in found:
            raise KeyError(
                f"This run has models for the steps {sorted(found)}, and none for {step!r}. Train "
                "with keep_checkpoints or keep_best to keep more."
            )
        return found[number]

    def diagnose(self) -> Diagnosis:
        """Why the run is not learning, in plain words, with the evidence and a thing to try."""
        return diagnose(self.metrics, self.summary, self.config)

    def to_pandas(self) -> Any:
        """The metrics as a DataFrame, indexed by step."""
        try:
            import pandas
        except ImportError:
            raise ImportError("This needs pandas. Install it with: pip install pandas") from None
        return pandas.DataFrame(self.metrics or {"step": []}).set_index("step")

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


def step_of_model(folder: Path) -> int:
    """The step whose whole model is in a folder, or 0 if that is not known."""
    known = owned.is_complete(folder) and (folder / "step.json").is_file()
    return files.read_json(folder / "step.json")["step"] if known else 0


def save_batch(batch: TensorDict, folder: Path) -> None:
    """Write episodes as a saved buffer."""
    buffer = ReplayBuffer(RaggedTokenStorage(len(batch)), seed=0)
    buffer.extend(batch)
    try:
        buffer.save(folder)
    except TypeError:
        if "row" not in batch:
            raise
        save_batch(batch.exclude("row"), folder)  # A data row may hold any Python object.


def load_batch(folder: Path, count: int) -> TensorDict:
    return ReplayBuffer(RaggedTokenStorage(count), seed=0).load(folder)[:]
