"""Countdown: reach a target by arithmetic on a few numbers."""

import ast
import operator
import random
import re
from fractions import Fraction

from workbench.tasks.answers import marked_answer, standing
from workbench.tasks.catalog import THINK_THEN_ANSWER, Rows, Task, asking

_OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SIGNS = {r"\times": "*", r"\cdot": "*", r"\div": "/", r"\left": "", r"\right": ""}
_SIGNS |= {"×": "*", "x": "*", "·": "*", "÷": "/", "−": "-"}


def countdown(
    train: int = 2048,
    held_out: int = 256,
    *,
    numbers: int = 3,
    largest: int = 25,
    seed: int = 0,
    system: str | None = THINK_THEN_ANSWER,
) -> Task:
    """Puzzles such as "make 17 from 4, 5 and 3". Any expression that works is right.

    Each row has ``numbers``, ``target`` (1 to 100), and one solution as ``answer``. No puzzle
    occurs twice, in any order of its numbers.

    Args:
        train: How many training rows to generate.
        held_out: How many held-out rows to generate.
        numbers: How many numbers a puzzle has, 2 to 8. Each must be used exactly once.
        largest: The largest of them.
        seed: Decides the puzzles.
        system: The system message.
    """
    if min(train, held_out) < 0 or not 2 <= numbers <= 8 or largest < 1:
        raise ValueError(
            "Countdown needs 0 or more rows, 2 to 8 numbers and largest >= 1, not "
            f"{train=}, {held_out=}, {numbers=} and {largest=}."
        )
    generator = random.Random(seed)
    rows: Rows = []
    seen = set()
    misses = 0
    while len(rows) < train + held_out:
        if (misses := misses + 1) > 5000:
            raise ValueError(f"Found only {len(rows)} puzzles. Ask for fewer, or raise largest.")
        given = [generator.randint(1, largest) for _ in range(numbers)]
        parts = [str(number) for number in given]
        while len(parts) > 1:
            generator.shuffle(parts)
            parts.append(f"({parts.pop()} {generator.choice('+-*/')} {parts.pop()})")
        target = _value(parts[0])
        puzzle = (target, *sorted(given))
        if target is None or target not in range(1, 101) or puzzle in seen:
            continue
        seen.add(puzzle)
        misses = 0
        question = (
            f"Write an expression that equals {target}, with + - * / and brackets. Use each of "
            f"these numbers exactly once: {', '.join(map(str, given))}."
        )
        rows.append(
            {
                "messages": asking(question, system),
                "answer": parts[0][1:-1],
                "numbers": given,
                "target": int(target),
            }
        )
    return Task(rows[held_out:], rows[:held_out], correct)


def correct(response: str, numbers: list[int], target: int) -> float:
    """1 if the final answer, or else the last line, makes the target from exactly the numbers."""
    text = marked_answer(response)
    if text is None:
        text = standing(response).strip().rpartition("\n")[2]
    for sign, plain in _SIGNS.items():
        text = text.replace(sign, plain)
    text = text.rpartition(":")[2].strip(" \n$`.")
    text = re.sub(rf"^{target} *=|= *{target}$", "", text, count=1).strip()
    if len(text) > 200 or not re.fullmatch(r"[0-9+*/() -]+", text):
        return 0.0
    used = sorted(map(int, re.findall(r"\d+", text)))
    return float(used == sorted(numbers) and _value(text) == target)


def _value(expression: str) -> Fraction | None:
    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(int(number)):
                return Fraction(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATIONS:
                return _OPERATIONS[type(sign)](value(left), value(right))
        raise SyntaxError("not arithmetic")

    try:
        return value(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ZeroDivisionError):
        return None
