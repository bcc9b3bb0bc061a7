"""Tasks that come from elsewhere: GSM8K and reasoning-gym."""

import difflib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from workbench.data.prompts import load_prompts
from workbench.tasks.answers import answers_match, gold_answer, marked_answer, standing

THINK_THEN_ANSWER = (
    "Reason step by step inside <think></think>. Then give only the final answer inside "
    "<answer></answer>."
)
Rows = list[dict[str, Any]]
_Source = str | os.PathLike[str] | Iterable[Any]


@dataclass(frozen=True, repr=False)
class Task:
    """Rows to train on, rows to evaluate on, and a reward function that is 1 for a right reply.

    ``checker_errors`` counts, by kind, the exceptions that another library's checker has raised.

    Example:
        >>> task = wb.countdown()
        >>> env = wb.ChatEnv(task.train).append_transform(wb.Reward(task.correct))
    """

    train: Rows
    held_out: Rows
    correct: Callable[..., float]
    checker_errors: Counter[str] = field(default_factory=Counter)

    def __repr__(self) -> str:
        return f"Task({len(self.train)} training rows, {len(self.held_out)} held out)"


def correct(response: str, answer: str) -> float:
    """1 if the reply's final answer is the row's answer."""
    return float(answers_match(response, answer))


def asking(question: str, system: str | None) -> list[dict[str, str]]:
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, {"role": "user", "content": question}]


def gsm8k(
    train: _Source | None = None,
    held_out: _Source | None = None,
    *,
    system: str | None = THINK_THEN_ANSWER,
) -> Task:
    """GSM8K's word problems (Cobbe et al., 2021), with ``answer`` and the worked ``solution``.

    Args:
        train: A local copy, as anything that ``load_prompts`` takes. With neither this nor
            ``held_out``, both splits of ``openai/gsm8k`` come from the hub.
        held_out: Likewise, for evaluation.
        system: The system message. By default it asks for a think block and an answer block.
    """
    if train is None and held_out is None:
        train, held_out = "openai/gsm8k:main@train", "openai/gsm8k:main@test"

    def load(source: _Source | None) -> Rows:
        rows = [] if source is None else load_prompts(source)
        for number, row in enumerate(rows, 1):
            if row["answer"] is None:
                raise ValueError(
                    f"Row {number} has no answer. GSM8K rows have 'question' and 'answer'."
                )
            row.setdefault("solution", row["answer"])
            row["answer"] = gold_answer(row["answer"])
            if system and row["messages"][0]["role"] != "system":
                row["messages"].insert(0, {"role": "system", "content": system})
        return rows

    return Task(load(train), load(held_out), correct)


def reasoning_gym(
    name: str,
    train: int = 2048,
    held_out: int = 256,
    *,
    seed: int = 0,
    system: str | None = THINK_THEN_ANSWER,
    partial_credit: bool = False,
    **settings: Any,
) -> Task:
    """A reasoning-gym task, scored by its own checker. No held-out question occurs in training.

    The checkers are reasoning-gym's code. Some evaluate the reply as an expression, and none has a
    time limit. A reply on which one raises scores 0, and is counted in ``checker_errors``.

    Args:
        name: The task, such as ``"leg_counting"``.
        train: How many training rows to generate.
        held_out: How many distinct held-out rows to generate.
        seed: Decides the questions.
        system: The system message.
        partial_credit: Pass on scores between 0 and 1. Many checkers give those to any reply that
            contains the answer, which pays a model to hedge.
        **settings: The task's own settings, such as ``max_animals=3``.
    """
    try:
        from reasoning_gym import factory
    except ImportError:
        raise ImportError("This needs reasoning-gym: pip install reasoning-gym") from None
    if name not in factory.DATASETS:
        close = difflib.get_close_matches(name, factory.DATASETS) or sorted(factory.DATASETS)
        raise ValueError(f"reasoning-gym has no task {name!r}. Try one of {close}.")
    if min(train, held_out) < 0 or train + held_out < 1:
        raise ValueError(f"Ask for at least one row, not train={train} and held_out={held_out}.")
    dataset = factory.create_dataset(name, seed=seed, size=10 * (train + held_out), **settings)
    entries: list[dict[str, Any]] = []
    reserved: set[str] = set()
    for entry in dataset:
        if entry["question"] not in reserved:
            entries.append(entry)
            if len(reserved) < held_out:
                reserved.add(entry["question"])
        if len(entries) == train + held_out:
            break
    else:
        raise ValueError(
            f"{name} has too few distinct questions to hold out {held_out}. Hold out fewer."
        )

    gullible = False
    with suppress(Exception):  # A checker that takes nonsense for the answer would teach nothing.
        gullible = dataset.score_answer("no idea", entries[0]) >= 1
    errors: Counter[str] = Counter()

    def correct(response: str, entry: int) -> float:
        if gullible:
            return float(answers_match(response, entries[entry]["answer"]))
        marked = marked_answer(response)
        reply = standing(response).strip() if marked is None else marked
        try:
            score = float(dataset.score_answer(reply, entries[entry]))
        except Exception as error:
            errors[type(error).__name__] += 1
            if errors.total() in (1, 10, 100, 1000, 10_000):
                warnings.warn(
                    f"The checker of {name} raised {error!r:.100} on the reply {reply!r:.80}. Such "
                    f"replies score 0. task.checker_errors counts them: {errors.total()} so far.",
                    stacklevel=2,
                )
            return 0.0
        return score if partial_credit else float(score >= 1)

    rows = [
        {
            "messages": asking(entry["question"], system),
            "answer": None if entry["answer"] is None else str(entry["answer"]),
            "entry": index,
        }
        for index, entry in enumerate(entries)
    ]
    return Task(rows[held_out:], rows[:held_out], correct, errors)
