"""The built-in checker as a reward term, and warnings for right answers that would go unpaid."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from workbench.chat.ragged import values
from workbench.chat.rollouts import Episodes
from workbench.tasks.answers import accepted, answers_match, gold_answer, standing, stated_answer
from workbench.tasks.numerals import plain_text
from workbench.transforms import reward

_DENIAL = re.compile(r"\b(?:not|no|non|never|neither|nor|cannot|than|instead of)\b|n't")
_CLAUSE_END = re.compile(r"[.,;:!?\n]|\b(?:but|so|because)\b")


def golds_of(row: Mapping[str, Any]) -> list[str]:
    """The final answers that a row accepts. A row with no answer has none."""
    return [] if row.get("answer") is None else [*map(gold_answer, accepted(row["answer"]))]


def _labels_among(golds: Sequence[str]) -> set[str]:
    """The answers as labels, if they are a few short names that recur."""
    labels = {*map(_spaced, golds)}
    few = 2 <= len(labels) <= min(max(len(golds) / 2, 2), 200)
    named = all(re.fullmatch(r"(?=.{,60}$)(?:\d+ )?[^\W\d][^\\^=]*", label) for label in labels)
    # `answers_match` reads these by position, since "a" and "no" are also ordinary words.
    options = labels <= {"yes", "no"} or all(len(label) == 1 for label in labels)
    return labels if few and named and not options else set()


def _spaced(text: str) -> str:
    """A text in which ``Card_arrival`` and ``card-arrival`` both read ``card arrival``."""
    return re.sub(r"[ _]+|(?<=\w)-", " ", plain_text(text).casefold()).strip(" .?")


def _named(text: str, labels: Collection[str]) -> set[str]:
    """The labels that a text names and does not deny. A label inside a longer one is not named."""
    longest_first = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    pieces = re.split(rf"(?<!\w)({longest_first})(?!\w)", _spaced(text))
    return {
        label
        for before, label, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False)
        if not _DENIAL.search(_CLAUSE_END.split(before)[-1])
        and not re.match(r" (?:is|would be) (?:not|wrong|incorrect)|\? no\b", after)
    }


class AnswerCheck:
    """A reward function that gives 1 for a right reply, and None to a row with no answer."""

    __name__ = "correct"

    def __init__(self, labels: Iterable[str] | None = None) -> None:
        if isinstance(labels, str):
            raise TypeError(f"labels must be a list of strings, such as [{labels!r}, ...].")
        self.labels = {_spaced(str(label)) for label in (() if labels is None else labels)}
        self._given, self._size, self._warned = labels is not None, 0, False

    def __call__(self, response: str, answer: Any, prompt: str = "") -> float | None:
        if answer is None:
            return None
        stated, golds = stated_answer(standing(response)), golds_of({"answer": answer})
        if self.labels:
            right = {*map(_spaced, golds)} - {""}
            named = _named(stated, self.labels | right)
            return float(bool(named) and named <= right)
        # A formula that the question gives, such as one to simplify, equals the answer in value.
        said, asked, *wanted = (
            "".join(plain_text(text).split()).rstrip(".") for text in (stated, prompt, *golds)
        )
        copied = re.search(r"[\\^/+]", said) and said in asked
        if copied and not any(gold in asked for gold in wanted if re.search(r"[\\^/+]", gold)):
            return 0.0
        return float(answers_match(response, answer))

    def read(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Find the labels among the rows' answers, and warn of answers that cannot be paid."""
        golds = [gold for row in rows for gold in golds_of(row)]
        # Held-out rows are judged by the labels of the training rows, of which there are more.
        alike = 2 * sum(_spaced(gold) in self.labels for gold in golds) > len(golds)
        if not self._given and (not alike or len(golds) > self._size):
            self.labels, self._size = _labels_among(golds), len(golds)
        unpaid = [] if self._warned else [i for i, row in enumerate(rows) if not _payable(row)]
        if unpaid:
            self._warned = True
            warnings.warn(
                f"In {len(unpaid)} of {len(rows)} rows the built-in checker finds no final answer "
                f"that it could pay, as in row {unpaid[0]}: {rows[unpaid[0]]['answer']!r:.100}. "
                "Name a column of short answers with answer_column= (--answer-column), or write a "
                "reward function.",
                stacklevel=2,
            )


def _payable(row: Mapping[str, Any]) -> bool:
    """Whether a row's own answer is paid. A passage or a record is paid only if it is recited."""
    short = [g for g in golds_of(row) if not re.match(r"""\[?\{["']|(?:.*?\b[a-z]{2,} ){12}""", g)]
    return row.get("answer") is None or any(answers_match(gold, gold) for gold in short)


class CheckedReward(reward.Reward):
    """A reward that shows its env's rows to its function, if that is an ``AnswerCheck``."""

    _rows: object = None

    def bind(self, env: Any, policy: Any) -> None:
        super().bind(env, policy)
        if isinstance(self.fn, AnswerCheck) and env.prompts is not self._rows:
            self.fn.read(env.prompts)
            self._rows = env.prompts


# An env's saved state lists its transforms by class name, and runs hold this term as "Reward".
class Reward(CheckedReward):
    """The term ``correct``: 1 for a reply that gives the row's answer, by ``answers_match``.

    Where the rows' answers are a small set of labels, a reply is right if it names its row's label
    and no other. Before the first step, it warns of answers that it could not pay.

    Args:
        weight: Its weight in the reward; 0 only logs it.
        labels: The labels to look for. By default they are found in the data, and ``()`` means
            that the answers are not labels.
    """

    def __init__(self, weight: float = 1.0, *, labels: Iterable[str] | None = None) -> None:
        super().__init__(AnswerCheck(labels), weight)


AnswerReward = Reward


def warn_of_unpaid_answers(batch: Episodes) -> None:
    """Warn if many replies hold their row's answer and earn nothing, whatever the reward is."""
    scores = batch["reward"].fmin(batch.get(("rewards", "correct"), batch["reward"])).tolist()
    holding = [
        (score, reply, gold)
        for row, reply, score in zip(
            values(batch, "row"), values(batch, "response"), scores, strict=True
        )
        for gold in [gold for gold in golds_of(row) if _holds(standing(reply), gold)][:1]
    ]
    unpaid = [(reply, gold) for score, reply, gold in holding if score <= 0]
    if len(unpaid) >= max(4, len(scores) / 5, len(holding) / 2):
        warnings.warn(
            f"{len(unpaid)} of {len(scores)} replies hold their row's answer and earned nothing, "
            f"such as {unpaid[0][0][-200:]!r} for {unpaid[0][1]!r:.80}. If they are right, ask in "
            "the prompt for the form that the reward reads, or change the reward. "
            "wb.probe_reward(env) shows what it pays for.",
            stacklevel=2,
        )


def _holds(reply: str, gold: str) -> bool:
    if len(gold) > 1:  # The option "A" is not the word "a".
        reply, gold = _spaced(reply), _spaced(gold)
    return bool(gold and re.search(rf"(?<![\w-])(?<!\d[.,]){re.escape(gold)}(?!\w|[.,]\d)", reply))
