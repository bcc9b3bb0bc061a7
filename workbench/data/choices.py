"""Multiple choice and lists of answers, and the ways in which their golds can be read.

Readings map the name of each way to the answer that it gives. The name "" marks a certain one.
"""

import re
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from workbench.data.columns import Cells, as_text, find, parsed, with_dotted_names

_LISTS = ("choices", "options", "endings", "answer_choices", "question.choices")
_ONE_CHOICE = re.compile(r"(?i)(?:option|choice|ending|sol)[ _]?[a-j\d]|(?:op|answer_?)?[a-j]")


class Choices(NamedTuple):
    """The columns that hold a row's choices, their texts, and the data's own labels for them."""

    columns: list[str]
    texts: list[str]
    labels: list[str]

    def lettered(self) -> str:
        return "\n".join(f"{LETTERS[i]}. {text}" for i, text in enumerate(self.texts))

    def are_lettered_in(self, prompt: str) -> bool:
        return self.lettered() in prompt or all(
            text in prompt and re.search(rf"\b{letter}\W{{1,4}}{re.escape(text)}", prompt, re.I)
            for letter, text in zip(LETTERS, self.texts, strict=False)
        )

    def are_missing_from(self, prompt: str, gold: str) -> bool:
        """Whether ``gold`` names one of them, and the prompt does not show enough to give it."""
        ways = self.readings(gold)
        if gold in ("", *self.texts) and all(text in prompt for text in self.texts):
            ways = {way: letter for way, letter in ways.items() if way.startswith("positions")}
        elif not gold:
            return True
        return bool(ways) and not self.are_lettered_in(prompt)

    def readings(self, gold: str) -> dict[str, str]:
        """For each way in which ``gold`` can name a choice, that choice's letter."""
        gold, texts = gold.casefold(), [text.casefold() for text in self.texts]
        label = re.fullmatch(r"\(?(\w+)(?:[.):]\s*(.*))?", gold)
        for labels in (self.labels, list(LETTERS[: len(texts)])):
            if label and label[1].upper() in labels and label[2] in (None, "", *texts):
                return {"": LETTERS[labels.index(label[1].upper())]}
        ways = {
            "positions from 0": [str(i) for i in range(len(texts))],
            "the choices' texts" if gold.isdigit() else "": texts,
            "positions from 1": [str(i + 1) for i in range(len(texts))],
        }
        return {way: LETTERS[names.index(gold)] for way, names in ways.items() if gold in names}


def list_readings(column: str, gold: Any, question: str) -> Cells:
    """The readings of a gold that lists answers. A vector or a sorted list is one answer."""
    items, is_certain = parsed(gold), column.casefold().endswith(("answers", "aliases", ".text"))
    items = with_dotted_names(items) if isinstance(items, dict) else items
    if isinstance(items, dict) and (key := find(items, ("aliases", "text", "target"))):
        best, is_certain = items.get(find(items, ("value",)) or ""), True
        items = [best, *items[key]] if isinstance(items[key], list) else None
    if not isinstance(items, list):
        return {}
    texts = [as_text(x.get("text", x) if is_certain and isinstance(x, dict) else x) for x in items]
    accepted = list(dict.fromkeys(filter(None, texts)))
    if is_certain or (len(items) == 1 and gold == accepted):
        return {"": accepted or None}
    is_number = len(items) == 1 and isinstance(items[0], int | float)  # [3] may stand for 3.
    if not accepted or not (is_number or all(isinstance(item, str) for item in items)):
        return {}
    is_one = all(x in question for x in texts) or not re.search(r"[^\W\d]", "".join(texts))
    whole = {"one answer each": as_text(gold)} if is_one or isinstance(gold, str) else {}
    return whole | {"lists of accepted answers": accepted}


def find_choices(cells: Cells, gold: str) -> Choices | None:
    found: Any
    if key := find(cells, _LISTS):
        columns, found = [key], parsed(cells[key])
    else:
        if not (columns := sorted(filter(_ONE_CHOICE.fullmatch, cells), key=str.casefold)):
            return None
        if any(len(key) == 1 for key in columns) and not re.fullmatch(r"\(?[A-Ja-j]\W?", gold):
            columns = [key for key in columns if key.isupper() and "D" in columns]  # Not operands.
        order = "".join(key[-1] for key in columns).lower()
        in_order = any(
            names.startswith(order) for names in ("abcdefghij", "0123456789", "123456789")
        )
        found = [cells[key] for key in columns if in_order]
        while found and not as_text(found[-1]):
            found.pop()
    labels: Any = []
    if isinstance(found, dict) and "text" in found:
        labels, found = found.get("label"), found["text"]
    elif isinstance(found, dict) and all(len(str(label)) == 1 for label in found):
        labels, found = list(found), list(found.values())
    elif isinstance(found, list) and all(isinstance(x, dict) and "text" in x for x in found):
        labels, found = [x.get("label") for x in found], [x["text"] for x in found]
    if not isinstance(found, list) or not 2 <= len(found) <= len(LETTERS):
        return None
    texts = [as_text(choice) for choice in found]
    bare = [re.sub(rf"(?i)^\(?{LETTERS[i]} ?[.):]\s*", "", text) for i, text in enumerate(texts)]
    if all(map(str.__ne__, bare, texts)):  # They came with letters, as in "A)21".
        texts = bare
    labels = labels[: len(texts)] if isinstance(labels, list) else []
    return Choices(columns, texts, [as_text(label).upper() for label in labels])
