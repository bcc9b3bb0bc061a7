"""Flags that several commands share, and the objects that they describe."""

import importlib.util
import json
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import workbench as wb

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Columns:
    """How to read the data."""

    prompt_column: str | None = None
    """The column with the prompts, if it has an unusual name. A nested one is a.b."""
    prompt_template: str | None = None
    """Text that is the prompt once its columns are filled in, such as '{Body} {Question}'."""
    answer_column: str | None = None
    """The column with the answers, if it has an unusual name."""
    columns: tuple[str, ...] | None = None
    """The column names of a table that has no header, with spaces or commas between them."""
    encoding: str | None = None
    """The encoding of a text file that is not Unicode."""

    def read(self, source: str, loader: Callable[..., list[Any]]) -> list[dict[str, Any]]:
        """What ``loader`` makes of the source, with its warnings and errors worded for a shell."""
        options = vars(self).copy()
        options["columns"] = [name for word in self.columns or () for name in word.split(",")]
        with warnings.catch_warnings(record=True) as doubts:
            try:
                rows = loader(source, **options)
            except ValueError as error:
                raise ValueError(self._with_flags(error)) from None
        for doubt in doubts:
            print(f"warning: {self._with_flags(doubt.message)}", file=sys.stderr)
        return rows

    def load(
        self, source: str, *checks: str | None, examples: str | None = None, held_out: bool = False
    ) -> list[dict[str, Any]]:
        """The source's rows, each of which opens with the solved rows of ``examples``."""
        rows = self.read(source, wb.load_prompts)
        if "answer" in checks and all(row["answer"] is None for row in rows):
            raise ValueError(
                f"{source} has no answers to check. Its other columns are {list(rows[0])[2:]}. "
                "Name one with --answer-column, or give FILE.py:FUNCTION in place of 'answer', as "
                "in --reward FILE.py:FUNCTION."
            )
        if examples is not None:
            solved = self.read(examples, wb.load_prompts)
            if held_out and (shown := {*map(_question, solved)} & {*map(_question, rows)}):
                raise ValueError(
                    f"{len(shown)} of the --examples are also in {source}, as is "
                    f"{min(shown)!r:.80}, so the model would be shown answers that it is tested "
                    "on. Take the examples from the training data."
                )
            show_examples(rows, solved)
        return rows

    def _with_flags(self, message: object) -> str:
        """The message with each keyword, such as ``prompt_column=NAME``, written as its flag."""
        keyword = rf"\b({'|'.join(vars(self))})=(?=[A-Z]{{4}})"
        return re.sub(keyword, lambda found: f"--{found[1].replace('_', '-')} ", str(message))


@dataclass(frozen=True)
class Hardware:
    """Where and how the model runs."""

    device: str | None = None
    """By default CUDA, then MPS, then the CPU."""
    dtype: str | None = None
    """By default float32 weights, with bfloat16 arithmetic on a GPU, except in the demo."""
    token_budget: int | None = None
    """Tokens in one pass through the model. By default it is planned from the free memory."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""

    def load(self, model: str, **options: Any) -> "wb.TransformersWrapper":
        from transformers.utils import logging

        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        return wb.TransformersWrapper.from_pretrained(model, **vars(self), **options)


@dataclass(frozen=True)
class Backend:
    """What does the sampling."""

    backend: Literal["transformers", "vllm"] = "transformers"
    """The model that is trained, or a vLLM engine that gets its weights after each step."""
    url: str | None = None
    """A `vllm serve` to use, in place of an engine in this process. It implies --backend vllm."""
    engine_options: str = "{}"
    """JSON for vllm.LLM, such as '{"gpu_memory_utilization": 0.5}'."""
    sync_folder: Path | None = None
    """Where weights are written for vLLM to read. By default, the temporary folder."""
    timeout: float = 600.0
    """Seconds to wait for each answer of the server."""

    def check(self) -> None:
        """Refuse what cannot work, before a model is loaded."""
        from workbench.wrappers.vllm import versions

        self._options()
        if self.backend == "vllm" and self.url is None:
            versions.installed()
        elif self.url is None and self != Backend():
            raise ValueError("--engine-options, --sync-folder and --timeout need --backend vllm.")

    def load(self, policy: "wb.TransformersWrapper") -> "wb.vLLMWrapper | None":
        if self.backend != "vllm" and self.url is None:
            return None
        return wb.vLLMWrapper.from_pretrained(
            policy.model.config.name_or_path,
            url=self.url,
            tokenizer=policy.format,
            engine_options=self._options(),
            sync_folder=self.sync_folder,
            timeout=self.timeout,
            temperature=policy.temperature,
            max_new_tokens=policy.max_new_tokens,
        )

    def _options(self) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(options := json.loads(self.engine_options), dict):
                return options
        raise ValueError(f"--engine-options must be a JSON object, not {self.engine_options!r}.")


def _question(row: dict[str, Any]) -> str:
    """What a row asks, whatever its system message, letter case and spacing."""
    said = (str(turn.get("content")) for turn in row["messages"] if turn["role"] != "system")
    return " ".join(" ".join(said).casefold().split())


def show_examples(rows: list[dict[str, Any]], examples: list[dict[str, Any]]) -> None:
    """Put each example's prompt and answer after every row's system message, as earlier turns."""
    from workbench.tasks.answers import accepted

    turns = []
    for number, example in enumerate(examples, 1):
        if example["answer"] in (None, []):
            raise ValueError(f"Row {number} of --examples has no answer to show. Give it one.")
        turns += [message for message in example["messages"] if message["role"] != "system"]
        turns.append({"role": "assistant", "content": accepted(example["answer"])[0]})
    for row in rows:
        start = int(row["messages"][0]["role"] == "system")
        row["messages"] = [*row["messages"][:start], *turns, *row["messages"][start:]]


def at_least(least: int, **flags: int) -> None:
    for name, value in flags.items():
        if value < least:
            raise ValueError(f"--{name.replace('_', '-')} must be {least} or more, not {value}.")


def append_rewards(env: "wb.EnvBase", reward: str, correct: str | None = None) -> "wb.EnvBase":
    """The env with ``--reward``, and with ``--correct`` as a term that adds nothing to it."""
    load = cache(_import)  # Both may name one file, which may load a model.

    def find(flag: str, name: str) -> tuple[Any, str]:
        if name == "answer":
            return wb.AnswerReward(), "correct"
        file, _, function = name.rpartition(":")
        if not file.endswith(".py") or not function:
            raise ValueError(f"{flag} must be 'answer' or FILE.py:FUNCTION, not {name!r}.")
        path = Path(file).expanduser()
        return _member(load(path), path, function), function

    found, label = find("--reward", reward)
    term = found if isinstance(found, wb.Transform) else wb.Reward(found, name=label)
    env = env.append_transform(term)
    if not correct:
        return env
    if correct == "answer":
        return env.append_transform(wb.AnswerReward(weight=0))
    judge, _ = find("--correct", correct)
    if isinstance(judge, wb.Transform):
        raise ValueError(f"--correct takes a plain function, and {correct} is a transform.")
    return env.append_transform(wb.Reward(judge, weight=0, name="correct"))


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("workbench_reward", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"There is no reward file {path}. Check the path.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # For the modules that lie beside it.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ImportError(f"{path} cannot be run: {type(error).__name__}: {error}") from error
    return module


def _member(module: ModuleType, path: Path, name: str) -> Any:
    if not hasattr(module, name):
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise ValueError(f"{path} has no function {name!r}. It has: {', '.join(own) or 'none'}.")
    return getattr(module, name)
