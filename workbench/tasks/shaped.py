"""A reward for the right answer, with a little for the think/answer form."""

import re
from collections.abc import Callable
from typing import Any

from workbench.tasks import catalog
from workbench.tasks.correct import AnswerCheck, CheckedReward

_TAG = re.compile(r"</?(?:think|answer)>")


class ShapedCorrectnessReward(CheckedReward):
    """Three logged terms: ``correct``, ``think_block`` and ``answer_block``.

    A block earns its term if it occurs exactly once, closed, with text in it and no other tag, and
    the thinking comes first. A right answer in any form beats a wrong one in perfect form, and
    evaluation counts ``correct`` alone.

    Args:
        check: A reward function that gives 1 for a right reply and 0 for a wrong one, such as a
            task's ``correct``. By default, the check that ``AnswerReward`` makes.
        correct: The weight of being right. It must exceed the other two together.
        think_block: The weight of one ``<think>`` block.
        answer_block: The weight of one ``<answer>`` block.
    """

    def __init__(
        self,
        check: Callable[..., float | None] = catalog.correct,
        *,
        correct: float = 1.0,
        think_block: float = 0.1,
        answer_block: float = 0.1,
    ) -> None:
        weights = {"correct": correct, "think_block": think_block, "answer_block": answer_block}
        super().__init__(AnswerCheck() if check is catalog.correct else check, weights)
        if min(think_block, answer_block) < 0 or correct <= think_block + answer_block:
            raise ValueError(
                f"Being right must outweigh form, but the weights are {weights}. Make correct "
                "larger than the other two together, and neither of those negative."
            )
        self._wants_response = self._takes_all or "response" in self._parameters
        self._parameters["response"] = True

    def _call(self, calls: list[dict[str, Any]], places: list[str]) -> list[Any]:
        forms = [
            _form(call["response"] if self._wants_response else call.pop("response"))
            for call in calls
        ]
        return [
            None if right is None else {"correct": right, **form}
            for right, form in zip(super()._call(calls, places), forms, strict=True)
        ]


def _form(response: str) -> dict[str, float]:
    tags, texts = _TAG.findall(response), _TAG.split(response)

    def once(name: str) -> bool:
        pair = [f"<{name}>", f"</{name}>"]
        if [tag for tag in tags if name in tag] != pair:
            return False
        start = tags.index(pair[0])
        return tags[start + 1] == pair[1] and bool(texts[start + 1].strip())

    return {
        "think_block": float(once("think") and tags[0] == "<think>"),
        "answer_block": float(once("answer") and tags[-1] == "</answer>"),
    }
