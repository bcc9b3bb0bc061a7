"""The built-in checker as a reward term, and warnings for right answers that would go unpaid."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from workbench.chat.ragged import values
from workbench.chat.rollouts import Episodes
from workbench.envs.acting import Policy
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import chat_env
from workbench.tasks import answers
from workbench.tasks.numerals import plain_text
from workbench.transforms import reward

_Rows = Sequence[Mapping[str, Any]]
_DENIAL = re.compile(r"\b(?:not|no|non|never|neither|nor|cannot|than|instead of)\b|n't|不")
_DENIED = re.compile(r" (?:is|would be) (?:not|wrong|incorrect)|\? no\b")
_CLAUSE_END = re.compile(r"[.,;:!?\n。]|\b(?:but|so|because|no doubt)\b")
_LETTER = r"[^\W\u3040-\u9fff]"  # Chinese and Japanese put no spaces between their words.


def golds_of(row: Mapping[str, Any]) -> list[str]:
    """The final answers that a row accepts. A row with no answer has none."""
    golds = [] if row.get("answer") is None else answers.accepted(row["answer"])
    return [*map(answers.gold_answer, golds)]


def best_constant(rows: _Rows) -> tuple[str, list[bool]] | None:
    """The common answer that the checker pays most often, and where. None if no row has one."""
    golds = [*filter(None, _all_golds(rows))]
    check = AnswerCheck(_labels_among(golds))
    tried = (
        (gold, [bool(check(gold, row.get("answer"))) for row in rows])
        for gold, _ in Counter(golds).most_common(10)
    )
    return max(tried, key=lambda found: sum(found[1]), default=None)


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


def _mentions(text: str, labels: Collection[str]) -> list[tuple[str, bool]]:
    """Each label in a text, and whether it is denied. One inside a longer label does not count."""
    longest_first = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    label = rf"(?<!{_LETTER})({longest_first})(?!{_LETTER}|(?<=^no) \w|(?<= no) \w)"  # "No idea."
    pieces = re.split(label, _spaced(text))
    return [
        (label, bool(_DENIAL.search(_CLAUSE_END.split(before)[-1]) or _DENIED.match(after)))
        for before, label, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False)
    ]


def _is_from(question: str, text: str) -> bool:
    """Whether a text is the question itself, or a formula that it gives, as one to simplify."""
    question, text = (re.sub(r"[\s{}]|\.$", "", plain_text(each)) for each in (question, text))
    is_inside = text in question and re.search(rf"(?<!\d){re.escape(text)}(?!\d)", question)
    return text == question or bool(is_inside and re.search(r"[\\^/+]", text))


class AnswerCheck:
    """A reward function that gives 1 for a right reply, and None to a row with no answer."""

    __name__ = "correct"

    def __init__(self, labels: Iterable[str] | None = None) -> None:
        if isinstance(labels, str):
            raise TypeError(f"labels must be a list of strings, such as [{labels!r}, ...].")
        self.labels = {_spaced(str(label)) for label in (() if labels is None else labels)}
        self._given, self._warned = labels is not None, False
        self._training: _Rows = ()
        self._usual: set[str] = set()

    def __call__(self, response: str, answer: Any, prompt: str = "") -> float | None:
        if answer is None:
            return None
        golds = golds_of({"answer": answer})
        # A choice's own text, as in "B. Vitamin C", must not be read as naming other choices.
        choices = re.findall(r"(?m)^\(?([A-Z])[.)] (.+)", prompt)
        quotes = [rf"\b({letter}\)?)[.:]? {re.escape(text)}(?!\w)" for letter, text in choices]
        if len(quoted := [quote for quote in quotes if re.search(quote, response)]) == 1:
            response = re.sub(quoted[0], r"\1", response)
        # Where the task is to judge something, "this is incorrect" takes nothing back.
        judges = self.labels & {"wrong", "incorrect"}
        reply = answers.without_reasoning(response) if judges else answers.standing(response)
        stated, right = answers.stated_answer(reply), {*map(_spaced, golds)} - {""}
        mentions = _mentions(stated, self.labels | right) if self.labels else []
        named = {label for label, is_denied in mentions if not is_denied}
        if named or any(label in right for label, _ in mentions):
            return float(bool(named) and named <= right)
        is_copy = _is_from(prompt, stated) and not any(_is_from(prompt, gold) for gold in golds)
        return float(not is_copy and answers.answers_match(response, answer))

    def read(self, rows: _Rows, training: _Rows) -> None:
        """Find the labels to judge ``rows`` by, and warn of answers that cannot be paid."""
        if training is not self._training:
            self._training, self._usual = training, _labels_among(_all_golds(training))
            self._warned = self._warned or warn_of_unpayable_rows(training)
        labels = self._usual
        if rows is not training:
            self._warned = self._warned or warn_of_unpayable_rows(rows)
            golds = _all_golds(rows)
            # Held-out rows are judged as training rows are, unless they are of another task.
            if training and 2 * sum(_spaced(gold) in labels for gold in golds) <= len(golds):
                labels = _labels_among(golds)
        self.labels = self.labels if self._given else labels


def _all_golds(rows: _Rows) -> list[str]:
    return [gold for row in rows for gold in golds_of(row)]


def warn_of_unpayable_rows(rows: _Rows) -> bool:
    """Warn if the built-in checker could not pay some rows' own answers, and say if it did."""
    if unpaid := [i for i, row in enumerate(rows) if not _payable(row)]:
        warnings.warn(
            f"In {len(unpaid)} of {len(rows)} rows the built-in checker finds no final answer "
            f"that it could pay, as in row {unpaid[0]}: {rows[unpaid[0]]['answer']!r:.100}. "
            "Name a column of short answers with answer_column= (--answer-column), or write a "
            "reward function.",
            stacklevel=2,
        )
    return bool(unpaid)


def check_answers(env: EnvBase) -> None:
    """Check the rows of an env whose reward function calls ``answers_match`` by itself."""
    for part in getattr(env, "envs", {"": env}).values():
        functions = (getattr(term, "fn", None) for term in getattr(part, "transforms", ()))
        codes = [fn.__code__ for fn in functions if fn and hasattr(fn, "__code__")]
        if any({"answers_match", "answer"} <= {*c.co_names, *c.co_varnames} for c in codes):
            warn_of_unpayable_rows(chat_env(part).prompts)


def _payable(row: Mapping[str, Any]) -> bool:
    """Whether a row's own answer is paid. A passage or a record is paid only if it is recited."""
    short = [g for g in golds_of(row) if not re.match(r"""\[?\{["']|(?:.*?\b[a-z]{2,} ){12}""", g)]
    return row.get("answer") is None or any(answers.answers_match(gold, gold) for gold in short)


class CheckedReward(reward.Reward):
    """A reward that shows its env's rows to its function, if that is an ``AnswerCheck``."""

    _rows: object = None

    def bind(self, env: EnvBase, policy: Policy | None) -> None:
        super().bind(env, policy)
        if isinstance(self.fn, AnswerCheck) and (rows := chat_env(env).prompts) is not self._rows:
            self.fn.read(rows, getattr(env, "training_prompts", rows))
            self._rows = rows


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
    rows, replies, holding = values(batch, "row"), values(batch, "response"), []
    for row, reply, score in zip(rows, replies, scores, strict=True):
        holding += [(score, reply, gold) for gold in golds_of(row) if _holds(reply, gold)][:1]
    unpaid = [(reply, gold) for score, reply, gold in holding if score <= 0]
    if len(unpaid) >= max(4, len(scores) / 5, len(holding) / 2):
        warnings.warn(
            f"{len(unpaid)} of {len(scores)} replies hold their row's answer and earned nothing, "
            f"such as {unpaid[0][0][-200:]!r} for {unpaid[0][1]!r:.80}. If they are right, ask in "
            "the prompt for the form that the reward reads, or change the reward (for labels, to "
            "wb.AnswerReward(labels=[...])). wb.probe_reward(env) shows what it pays for.",
            stacklevel=2,
        )


def _holds(reply: str, gold: str) -> bool:
    reply = answers.standing(reply)
    if len(gold) > 1:  # The option "A" is not the word "a".
        reply, gold = _spaced(reply), _spaced(gold)
    return bool(gold and re.search(rf"(?<![\w-])(?<!\d[.,]){re.escape(gold)}(?!\w|[.,]\d)", reply))
