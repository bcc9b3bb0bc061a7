"""Pick the largest of four numbers. A 135M model learns it in minutes."""

import random
from typing import Any

from workbench.tasks.catalog import Task

_EXAMPLES = [[34, 81, 17, 65], [23, 48, 12, 59]]


def largest_number(train: int = 2048, held_out: int = 256) -> Task:
    """The demo's task. No set of four numbers occurs twice, in any order.

    Two worked examples give the untrained model the format, so what it gains is skill.
    """
    if min(train, held_out) < 0 or train + held_out > 10**6:
        raise ValueError(f"Ask for 0 to a million rows in all, not {train} and {held_out}.")
    generator = random.Random(0)
    seen = {frozenset(numbers) for numbers in _EXAMPLES}
    opening = [{"role": "system", "content": "Answer with the number only."}]
    for numbers in _EXAMPLES:
        opening += [_question(numbers), {"role": "assistant", "content": str(max(numbers))}]
    rows: list[dict[str, Any]] = []
    while len(rows) < held_out + train:
        numbers = generator.sample(range(10, 100), 4)
        if frozenset(numbers) not in seen:
            seen.add(frozenset(numbers))
            rows.append({"messages": [*opening, _question(numbers)], "answer": str(max(numbers))})
    return Task(rows[held_out:], rows[:held_out], correct)


def correct(response: str, answer: str, stop_reason: str) -> float:
    """1 for the right number and then a stop."""
    return float(stop_reason == "stop" and response.strip() == answer)


def _question(numbers: list[int]) -> dict[str, str]:
    return {"role": "user", "content": f"Which is the largest: {', '.join(map(str, numbers))}?"}
