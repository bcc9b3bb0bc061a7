"""Load prompts from files, lists and Hugging Face data sets into one kind of row."""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from workbench.data.choices import Choices, find_choices, list_readings
from workbench.data.columns import Cells, as_text, blank, find, parsed, with_dotted_names
from workbench.data.conversations import is_opening, to_messages
from workbench.data.files import TypedFloat, read_records
from workbench.data.tables import Reading

MAX_ROW_SIZE = 1_000_000
MAX_ROW_DEPTH = 32

_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "question", "problem")
_OTHER_QUESTIONS = ("question_stem", "instruction", "query", "input", "ctx")
_PROMPTS = (_CHATS, "question.stem", _QUESTIONS, *_OTHER_QUESTIONS)
_CONTEXTS = ("context", "passage", "story", "body", "article", "paragraph")
_ANSWERS = ("answer", "target", "solution")
_FINALS = (
    *("final_answer", "answer_number", "expected_answer", "correct_answer", "ground_truth"),
    *("reward_model.ground_truth", "answers", "golden_answers", "accepted_answers"),
)
# Beside a plain prompt these may be meant for a reward function, so there they are not the answer.
_LABELS = ("answerkey", "answer_idx", "answer_index", "correct", "label", "output", "response")
# Beside a column named `text`, these hold its class. A class's name is better than its number.
_CLASSES = ("label_text", "label_name", *_LABELS, "category", "class", "intent", "sentiment")

# A column is part of the question by its name, because the question mentions that name, or
# because it holds prose. Some names rule out the last of these signs, and some all three.
_PART = re.compile(
    rf"(?i)\b(({'|'.join(_CONTEXTS)}|question|instruction|input|choice|option|ending|premise"
    r"|hypothesis|document|table|sentence|schema|image|audio|distractor|scenario|situation"
    r"|background|fact|evidence|claim|statement|expression|nums|numbers)s?[ _]?[a-j\d]?"
    r"|(?-i:[A-D])|^text|^code)(\.text|\.bytes)?$|answer ?\d$"
)
_ASIDE = re.compile(r"(?i)equation|formula|note|comment|title|source(?!.?(text|sent|doc|code))")
_NO_PART = re.compile(
    r"(?i)answer(?! ?\d)|solution|target|truth|output|response|completion|chosen|rejected|rational"
    r"|explan|reason|think|test|url|categor|subject|type|topic|level|label|meta|(^|extra.)info"
    r"|system$|prefill|tools|reward|year|(\b|_)(id|name|cot)$"
)
_PROSE = re.compile(r"\b[^\W\d]{2,}((\W{0,2} \W?\w+){4}|( \W?\w+){2,3}[.?!])|[\u3040-\u9fff]{6}")
_MARKUP = re.compile(r"<[|｜][\w▁]+[|｜]>|\[INST\]|<start_of_turn>")
_TRAILING = re.compile(r"(,|\b(is|are|equals|that|the|of))\s*\Z")
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Row(dict[str, Any]):
    """A row that remembers the columns that were ``used``, and the ``originals`` that it lost."""

    first_answer: Any = None
    originals: Mapping[str, Any] = {}
    used: Sequence[str] = ()

    def as_given(self) -> Mapping[str, Any]:
        """The originals, unless the answer was changed after it was loaded."""
        return self.originals if self["answer"] == self.first_answer else {}


def load_prompts(
    source: str | os.PathLike[str] | Iterable[Any],
    *,
    prompt_column: str | None = None,
    prompt_template: str | None = None,
    answer_column: str | None = None,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    config: str | None = None,
    encoding: str | None = None,
) -> list[dict[str, Any]]:
    """Load prompts as rows with ``messages``, ``answer`` and the data's other columns.

    A prompt is a string, or an OpenAI or ShareGPT conversation. A question is joined with its
    context, input and choices. An assistant message that ends a conversation is the row's
    ``prefill`` if it is unfinished, and otherwise the answer if the row has no other. An answer is
    a string as it was typed, a list of accepted strings, or None. Every row has every column, None
    where it had no value. Whatever may have been read wrongly gets a warning.

    Args:
        source: A JSON Lines, JSON, CSV, TSV, Parquet or xlsx file; a hub data set, as
            ``"owner/name"`` or ``"owner/name:config@split"``; a ``datasets.Dataset``; a pandas
            DataFrame; or a list of dicts, strings or conversations.
        prompt_column: By default ``messages``, ``prompt``, ``question`` or a like name. Names
            match in any letter case, and ``a.b`` names a nested column.
        prompt_template: Text that is the prompt once its columns are filled in, such as
            ``"{Body} {Question}"``. ``{{`` and ``}}`` stand for braces.
        answer_column: By default ``answer``, ``target``, ``solution`` or a like name.
        columns: The names of the columns of a table that has no header.
        split: The split of a Hugging Face data set; ``"train"`` by default.
        config: The configuration of a hub data set.
        encoding: Of a text file that is not Unicode.

    Raises:
        FileNotFoundError: There is no such file or data set.
        ValueError: The data is empty, broken or ambiguous. The message names the line.
    """
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, not the string {columns!r}.")
    reader = _Reader(prompt_column, prompt_template, answer_column)
    reading = Reading(reader.names, columns, encoding)
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"
    try:
        for place, record in read_records(source, reading, split, config):
            try:
                reader.add(record, place)
            except ValueError as error:
                raise ValueError(f"{place} {error}") from None
        rows = reader.finish()
    except ValueError as error:
        raise ValueError(" Also, ".join([f"{label}: {error}", *reading.doubts.values()])) from None
    for doubt in (*reading.doubts.values(), *reader.doubts.values()):
        warnings.warn(f"{label}: {doubt}", stacklevel=2)
    if not rows:
        raise ValueError(
            f'{label} is empty. Add rows such as {{"prompt": "2 + 3?", "answer": "5"}}.'
        )
    return rows


class _Reader:
    """Makes rows of one source's records. ``finish`` settles what only all of them can show."""

    def __init__(self, prompt: str | None, template: str | None, answer: str | None) -> None:
        self.fields = [name.strip().casefold() for name in _FIELD.findall(template or "") if name]
        if template is not None and (prompt or not self.fields):
            raise ValueError(
                "prompt_template=TEXT must name a column in braces, as in 'Solve: {question}', "
                "and cannot go with prompt_column=NAME."
            )
        self.template = template
        self.prompt, self.answer = ((n.strip().casefold(),) if n else () for n in (prompt, answer))
        self.names = self.fields or self.prompt or _CHATS + _QUESTIONS + _OTHER_QUESTIONS
        # These give way to `messages` and `answer`. Other columns stay, even if they are used.
        self.replaced = {*(self.prompt or _CHATS + _QUESTIONS), *(self.answer or _ANSWERS)}
        self.labels = self.answer or (_CLASSES if "text" in self.fields else _LABELS)
        self.rows: list[Row] = []
        self.doubts: dict[str, str] = {}
        self.seen: Counter[str] = Counter()
        self.left_out: Counter[str] = Counter()
        # Rows with the answer that each way of reading gives, under the advice for their kind.
        self.unsettled: dict[str, list[tuple[Row, Cells]]] = defaultdict(list)

    def add(self, record: Any, place: str) -> None:
        if not isinstance(record, Mapping):
            usual = _CHATS if isinstance(record, list) else _QUESTIONS
            record = {(self.fields or self.prompt or usual)[0]: record}
        budget = [MAX_ROW_SIZE]
        typed = {str(key).strip(): value for key, value in record.items()}
        record = {key: _checked(value, budget, 1) for key, value in typed.items()}
        if all(map(blank, record.values())):
            return
        cells = with_dotted_names(record)
        answer_key = self._answer_key(cells)
        gold_key = answer_key or find(cells, self.labels, "answer")
        gold = as_text(cells[gold_key]) if gold_key else ""
        choices = find_choices(cells, gold)
        messages, used = self._prompt(cells, choices, gold, place)
        if self.template or not {key.casefold() for key in used} <= self.replaced:
            answer_key = gold_key
        row = Row(messages=messages, answer=gold if answer_key else None)
        if answer_key and isinstance(number := typed.get(answer_key), TypedFloat):
            row["answer"] = number.text
        self._take_reply(row, used[0], place)
        if not any(m["role"] == "user" and m["content"].strip() for m in messages):
            raise ValueError("has no prompt: its conversation has no user message. Add one.")
        row.used = [*used, answer_key] if answer_key else used
        text = self._inspect(row, cells, place)
        may_be_letter = choices and (choices.columns[0] in used or gold.isdigit())
        if choices and may_be_letter and choices.are_lettered_in(text):
            self._offer(row, choices.readings(gold), "write the answers as letters")
        elif gold in ("0", "1") and answer_key in _CLASSES and not re.search("[01]", text):
            self.doubts["classes"] = (
                f"the answers in {answer_key!r} are numbers such as {gold}, which the prompt does "
                "not explain. Say what each stands for in prompt_template=TEXT."
            )
        elif answer_key and gold.startswith(("[", "{")):
            ways = list_readings(answer_key, cells[answer_key], as_text(cells[used[0]]))
            self._offer(row, ways, "put lists of accepted answers in a column named 'answers'")
        self._keep(row, record)

    def _keep(self, row: Row, record: Cells) -> None:
        """Add the row, with its system message and the record's other columns."""
        system, messages, originals = record.get("system"), row["messages"], {}
        if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system.strip()})
            row.used = [*row.used, "system"]
        for key, value in record.items():
            is_replaced = key.casefold() in self.replaced and (key in row.used or blank(value))
            if is_replaced or key in ("messages", "answer"):
                originals[key] = value
            if not is_replaced:  # If it was passed over, it keeps its data under a free name.
                row.setdefault(f"original_{key}" if key in originals else key, value)
        row.originals = originals
        self.rows.append(row)

    def finish(self) -> list[Cells]:
        for advice, rows in self.unsettled.items():
            ways = [way for way in rows[0][1] if all(way in offer for _, offer in rows)]
            if not ways:
                raise ValueError(
                    f"the answers number the choices in two ways. To fix it, {advice}."
                )
            for row, offer in rows:
                row["answer"] = offer[ways[0]]
                if any(offer[way] != row["answer"] for way in ways):
                    self.doubts[advice] = (
                        f"the answers could be {' or '.join(ways)}, and are read as {ways[0]}. "
                        f"If that is wrong, {advice}."
                    )
        missing = set(self.fields) - {key.casefold() for key in self.seen}
        if missing and self.rows:
            raise ValueError(
                f"prompt_template=TEXT names {sorted(missing)}, but the columns are "
                f"{list(self.seen)}. Write a brace that is only text twice, as in {{{{x}}}}."
            )
        if self.answer and self.rows and all(row["answer"] is None for row in self.rows):
            raise ValueError(
                f"there are no answers in a column {self.answer[0]!r}. Pass answer_column=NAME "
                f"with one of {list(self.seen)}."
            )
        counts = self.left_out.items()
        if parts := [key for key, n in counts if _PART.search(key) or 2 * n > self.seen[key]]:
            self.doubts["left out"] = (
                f"the columns {parts} look like part of the question, but the model will not see "
                f"them. To show them, pass prompt_template=TEXT with {{{parts[0]}}} in the text."
            )
        keys = ["messages", "answer", *sorted({key for row in self.rows for key in row})]
        keys = list(dict.fromkeys(keys))
        for row in self.rows:
            if list(row) != keys:  # A run's digest covers the order of the keys.
                row.update({key: row.pop(key, None) for key in keys})
            row.first_answer = row["answer"]
        return list(self.rows)

    def _answer_key(self, cells: Cells) -> str | None:
        key = find(cells, self.answer or _ANSWERS, "answer")
        final = None if self.answer or self.prompt else find(cells, _FINALS, "answer")
        if key and final and (text := as_text(cells[key])) != as_text(cells[final]):
            return final if key.casefold() == "solution" or len(text.split()) > 3 else key
        return key or final

    def _prompt(
        self, cells: Cells, choices: Choices | None, gold: str, place: str
    ) -> tuple[list[Cells], list[str]]:
        """The messages, and the columns that went into them, with the question's first."""

        def fill(field: re.Match[str]) -> str:
            name = (field[1] or "").strip()
            key = name if not blank(cells.get(name)) else find(cells, (name.casefold(),))
            if key is None and name.casefold() not in ("", "input", "context"):
                self.doubts.setdefault(name, f"{place} has no {name!r} for the template.")
            if key is None:
                return "" if name else field[0][0]
            used.append(key)
            if choices and [key] == choices.columns:
                return choices.lettered()
            return as_text(cells[key])

        key = None if self.template else find(cells, self.prompt or _PROMPTS)
        used = [key] if key else []
        prompt = cells[key] if key else _FIELD.sub(fill, self.template or "")
        if not used:
            raise ValueError(
                f"has no prompt: its filled columns are {[k for k in cells if not blank(cells[k])]}"
                f". Fill in one of {', '.join(self.names)}, or pass prompt_column=NAME or "
                "prompt_template=TEXT."
            )
        if not key or not isinstance(prompt, str) or isinstance(parsed(prompt.strip()), list):
            return to_messages(prompt), used
        parts = [prompt.strip()]
        context = None if self.prompt else find(cells, _CONTEXTS)
        if context and isinstance(cells[context], str) and not _holds(prompt, cells[context]):
            parts.insert(0, cells[context].strip())
            used.append(context)
        takes_input = key.casefold() == "instruction" and not self.prompt
        if takes_input and (given := find(cells, ("input",))):
            parts.append(as_text(cells[given]))
            used.append(given)
        if choices and choices.are_missing_from(prompt, gold):
            parts += [choices.lettered(), "Answer with the letter of the best choice."]
            used += choices.columns
        return to_messages("\n\n".join(parts)), used

    def _take_reply(self, row: Row, column: str, place: str) -> None:
        """Take the assistant's last messages out of the prompt, as a prefill or as the answer."""
        gold, replies = row["answer"], []
        while row["messages"] and row["messages"][-1]["role"] == "assistant":
            replies.append(row["messages"].pop())
        last = next((reply for reply in replies if reply["content"].strip()), None)
        if last is None:
            return
        if is_opening(last):
            row["prefill"] = last["content"]
            is_clear, taken = gold is not None, "the start of the reply"
        else:
            row["answer"] = gold or last["content"].strip()
            may_go_on = column.casefold() == "prompt" or _TRAILING.search(last["content"])
            is_clear = gold in last["content"] if gold else not may_go_on
            taken = "a whole reply, and is left out" if gold else "the answer"
        if not is_clear and "prefix" not in last:
            self.doubts[taken] = (
                f"the assistant's last message in {place}, {last['content'][-40:]!r}, is read as "
                f'{taken}. Give it "prefix": true if the model should continue it, or false if not.'
            )

    def _offer(self, row: Row, ways: Cells, advice: str) -> None:
        if "" in ways:  # The only way to read it, whatever the other rows hold.
            row["answer"] = ways[""]
        elif ways:
            self.unsettled[advice].append((row, ways))

    def _inspect(self, row: Row, cells: Cells, place: str) -> str:
        """Note what the prompt lacks or should not hold, and return its text."""
        text = "\n".join(message["content"] for message in row["messages"])
        if markup := _MARKUP.search(text):
            self.doubts["markup"] = (
                f"prompts such as that of {place} hold {markup[0]} from a chat template, and would "
                "be templated twice. Give their messages without the markup."
            )
        if row["answer"] and self.template and row.used[-1] in row.used[:-1]:
            self.doubts["shown"] = f"the template shows the answer, {row.used[-1]!r}, to the model."
        for key, value in cells.items():
            self.seen[key] += 1
            if key in row.used or isinstance(value, dict) or _NO_PART.search(key):
                continue
            question = as_text(cells[row.used[0]])
            is_mentioned = len(key) > 3 and key.casefold() in question.casefold()
            is_prose = not _ASIDE.search(key) and _PROSE.search(str(value))
            if _PART.search(key) or is_mentioned or is_prose:
                is_seen = _holds(text, value) or question in str(value)
                self.left_out.update([] if is_seen else [key])
        return text


def _holds(text: str, value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all("".join(as_text(item).split()) in "".join(text.split()) for item in items)


def _checked(value: Any, budget: list[int], depth: int) -> Any:
    """A copy of the value in plain lists and dicts, counted against the row's limits."""
    budget[0] -= len(value) if isinstance(value, (str, bytes)) else 1
    if budget[0] < 0:
        raise ValueError(f"holds more than {MAX_ROW_SIZE:,} characters. Shorten or remove it.")
    if isinstance(value, str) or type(value) is int:
        return value
    if depth > MAX_ROW_DEPTH:
        raise ValueError(f"is nested more than {MAX_ROW_DEPTH} deep. Flatten it.")
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {
            _checked(k, budget, depth): _checked(v, budget, depth + 1) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [_checked(item, budget, depth + 1) for item in value]
    return float(value) if isinstance(value, TypedFloat) else value
