"""Decide whether a reply's final answer is the gold answer.

The reply is read without looking at the gold value, so it commits to one answer at most, and
naming several can never pay.
"""

import re
from itertools import groupby, pairwise

from workbench.tasks.latex import latex_equal
from workbench.tasks.numerals import Numeral, numerals, plain_text

# Only the end of a text is read, which bounds the time that any input can take.
_WINDOW = 20_000

_THINK = re.compile(r"<think(?:ing)?>", re.IGNORECASE)
_THINK_END = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.IGNORECASE | re.DOTALL)
_HASHED = re.compile(r"(?<!#)####(?!#)\s*+([^\n]+)")
_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_PHRASE = re.compile(r"\banswer(?: to [^.:\n]{,80}?)?(?: is\b:?| would be\b| ?[:=])\s*", re.I)
_BOLD = re.compile(r"\*\*([^*\n]{1,40})\*\*")
_SENTENCE_END = re.compile(r"[.!?。](?:\s+|$)|\n")

_OPTIONS = ({"yes", "no", "true", "false"}, set("abcdefghij"))
_GLUE = {"the", "final", "correct", "it", "it's", "is", "or", "and", "maybe", "perhaps", "also"}
_ASIDE = re.compile(r"\b(?:i\.e|e\.g)\b\.?", re.IGNORECASE)

_DOUBT = r"(?:or|vs|maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also)? be)"
_FILLER = (
    rf"(?:{_DOUBT}|probably|it|s|is|be|the|answer|about|around|even|else|rather|also|just|\w ?=)"
)
# What stands between two numbers that are alternatives, or are parts of a list, range or sum.
_ALTERNATIVE = re.compile(
    rf"(?:\W*+\w++){{,3}}?\W*+{_DOUBT}\b(?:\W*+{_FILLER}(?![a-z])){{,6}}\W*+", re.I
)
_JOINED = re.compile(
    r":|[ ,;?|&~/*×x÷+^±()\[\]{}-]*+(?:(?:and|to|plus|minus|times|divided by) )?"
    r"|(?: [a-z]++)?,? and ",
    re.I,
)
_DENIED = re.compile(
    r"(?:\bnot|n't|\bnever|\b(?:more|less|greater|fewer) than|!=|≠|\\neq?)"
    r"(?: be| equal(?: to)?)? ?$",
    re.I,
)
_OPERATOR_BEFORE = re.compile(
    r"(?:[\^√±<≤≥]|[<>]=|\w ?>|[\w)}] ?[+×÷/]|\\[a-z]++[ {(]*+"
    r"|\b(?:sqrt|log|ln|sin|cos|tan|exp) ?\(?|\}\{|\b[a-z] ?-) ?$"
)
_OPERATOR_AFTER = re.compile(
    r"[abcinxyz]\b| ?(?:[\^√π]|[+×÷] ?[\w\\(]|[-/] ?[xyz]\b|pi\b"
    r"|\\(?:pi|sqrt|frac|pm)|or (?:more|less|so)\b)"
)
_UNIT = re.compile(r"(?! ?[ap]\.?m\b)(?: ?[^\W\d][^\W\d]*+(?:/[a-z]++|\^[23])?){,3} ?[.!]?", re.I)


def answers_match(response: str, gold: str | float) -> bool:
    r"""Whether the final answer of ``response`` is ``gold``.

    The final answer is the last ``<answer>`` tag, ``\boxed{}`` or ``####`` line; failing that, what
    follows "the answer is"; failing that, the last number. Text inside ``<think>`` does not count,
    closed or not. Numbers are compared by value (``$12,300.00`` is 12300), words without regard to
    case, and LaTeX by math-verify where it is installed. A hedge, like ``4 or 5``, matches nothing.

    It may be called from any thread, and takes about two seconds at worst.

    Args:
        response: The model's reply.
        gold: The right answer, alone or at the end of a worked solution.
    """
    if not isinstance(response, str):
        raise TypeError(f"The response must be a str, not {type(response).__name__}.")
    if gold is None:
        raise ValueError(
            "The gold answer is None, so there is nothing to compare with. Give every row an "
            "answer, or name the column: load_prompts(..., answer_column=NAME)."
        )
    expected = gold_answer(str(gold))
    reply = without_reasoning(response)
    marked = _marked(reply)
    text = reply if marked is None else marked
    if not text.strip() or not expected:
        return False
    if number := _lone_number(expected):
        if stated := _final_number(text):
            return stated.equals(number)
        # Plain sums are not worked out: "2 + 3" would let a model earn reward by copying.
        return bool(marked and re.search(r"\^|\\(?:sqrt|.?frac)", text)) and latex_equal(
            text, expected
        )
    for options in _OPTIONS:
        if _bare(expected) in options:
            return _final_choice(text, reply, options) == _bare(expected)
    stated_text = text if marked is not None else _final_words(text)
    if _bare(expected) in (_bare(text), _bare(stated_text)):
        return True
    return bool(re.search(r"[\\^=+(\[/]|\d[a-z]\b", expected)) and latex_equal(
        stated_text, expected
    )


def gold_answer(gold: str) -> str:
    """The answer that a worked solution ends in. An answer alone comes back as it is."""
    gold = gold[-_WINDOW:].strip()
    if (marked := _marked(gold)) is not None:
        return marked
    return _final_words(gold) if _PHRASE.search(gold) else gold


def marked_answer(response: str) -> str | None:
    """The reply's last answer tag, box or ``####`` line after its reasoning, if it has one."""
    return _marked(without_reasoning(response))


def without_reasoning(response: str) -> str:
    """The end of what a reply says after its last ``</think>``, and before any unclosed thought."""
    return _THINK.split(_THINK_END.split(response)[-1], maxsplit=1)[0].rstrip()[-_WINDOW:]


def _marked(text: str) -> str | None:
    """What the last answer tag, box or ``####`` line holds; with its rival if it has one."""
    spans = [(*match.span(), match[1]) for match in _TAGGED.finditer(text)]
    opened: list[re.Match[str]] = []
    for brace in _BRACES.finditer(text):
        if brace[0].endswith("{") and brace[0] != r"\{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (box := opened.pop())[0] != "{":
            spans.append((box.start(), brace.end(), text[box.end() : brace.start()]))
    last = len(text.rstrip())
    for match in list(_HASHED.finditer(text))[-20:]:
        if match.end() >= last or _lone_number(match[1]):  # Otherwise it is a Markdown heading.
            spans.append((*match.span(), match[1]))
    if not spans:
        return None
    start, end, content = max(spans, key=lambda span: span[1])
    earlier = [span for span in spans if span[1] <= start]
    if earlier:
        _, rival_end, rival = max(earlier, key=lambda span: span[1])
        gap = plain_text(text[rival_end:start])
        if _bare(rival) != _bare(content) and (
            _ALTERNATIVE.fullmatch(gap) or gap in ("", ",", "and")
        ):
            return f"{rival} or {content}"
    before, after = plain_text(text[max(start - 60, 0) : start]), plain_text(text[end : end + 60])
    if (rivals := numerals(before)) and _ALTERNATIVE.fullmatch(before[rivals[-1].end :]):
        return f"{before[rivals[-1].start : rivals[-1].end]} or {content}"
    if (rivals := numerals(after)) and _ALTERNATIVE.fullmatch(after[: rivals[0].start]):
        return f"{content} or {after[rivals[0].start : rivals[0].end]}"
    # A box inside a tag, say. The bound on length is one on depth too.
    inner = _marked(content) if len(content) < 500 else None
    return content.strip() if inner is None else inner


def _lone_number(text: str) -> Numeral | None:
    """The number, if the text is nothing more than one with its unit, or ``x = 5``."""
    text = re.sub(r"^(?:[a-zA-Z] ?= ?|\+)", "", plain_text(text))
    found = numerals(text)
    if len(found) == 0 or found[0].start > 0 or found[0].value is None:
        return None
    rest = text[found[0].end :]
    if found[0].spelled and rest.strip("."):  # "One Direction"
        return None
    return found[0] if _UNIT.fullmatch(rest) and not _OPERATOR_AFTER.match(rest) else None


def _final_number(original: str) -> Numeral | None:
    """The one number that a text commits to."""
    text = plain_text(original)
    found = numerals(text)
    number = _pick(text, found, original)
    if number is None:
        return None
    before = text[max(number.start - 30, 0) : number.start]
    if (
        _DENIED.search(before)
        or _OPERATOR_BEFORE.search(before)
        or _OPERATOR_AFTER.match(text, number.end)
    ):
        return None
    # Follow restatements ("0.5 or 1/2") in both directions, to find any rival behind them.
    index = found.index(number)
    for side in (found[index::-1], found[index:]):
        for near, far in pairwise(side):
            left, right = sorted((near, far), key=lambda numeral: numeral.start)
            gap = text[left.end : right.start]
            listed = not gap.strip() and text[left.start - 1 : left.start] in ("", "\n")
            joined = _JOINED.fullmatch(gap) and not (far is right and gap == " (")
            if not (listed or joined or _ALTERNATIVE.fullmatch(gap)):
                break
            if not far.equals(number) or (joined and re.search(r"[-+*×x÷^/:]", gap)):
                return None
    return number


def _pick(text: str, found: list[Numeral], original: str) -> Numeral | None:
    """The number after "the answer is", or else a bold one in the last line, or else the last."""
    for phrase in list(_PHRASE.finditer(text))[:-6:-1]:
        stop = re.compile(r"[.!?,]\s|\n| \(| (?:because|since|as)\b|$").search(text, phrase.end())
        end = stop.start() if stop else len(text)
        start = max(phrase.end(), text.rfind("=", phrase.end(), end))  # "... is 2 + 3 = 5"
        stated = [
            n for n in found if start <= n.start < end and (not n.spelled or n.start == start)
        ]
        if stated:
            return stated[0]
    # "One" is more often a pronoun, and any number word may be an aside: "for the two of them".
    pool = [n for n in found if not n.spelled]
    pool = pool or [
        n for n in found if n.value != 1 or len(text) < 5 or text.endswith("is ", 0, n.start)
    ]
    bold = [
        n
        for words in _BOLD.findall(original.strip().rpartition("\n")[2])[-2:]
        if (n := _lone_number(words))
    ]
    if len(bold) == 1:
        pool = [n for n in pool if n.equals(bold[0])] or pool
    # Pass over an aside at the end: "18 (9 × 2)", "5, not 4", "12 m^2".
    aside = re.search(
        r"(?: \([^()]{,80}\)|,? not [\d.,]{1,20}|(?<=[a-z][mtn])\^[23]|(?<=\bm)\^[23])\.?$", text
    )
    pool = [n for n in pool if aside and n.end <= aside.start()] or pool
    return pool[-1] if pool else None


def _final_words(text: str) -> str:
    """The end of a reply that gives an answer in words or in LaTeX."""
    text = text.replace("**", "").strip()
    phrases = list(_PHRASE.finditer(text))
    rest = text[phrases[-1].end() :] if phrases else text
    sentences = [s for s in _SENTENCE_END.split(rest) if re.search(r"\w", s)] or [""]
    if re.search(
        r"\b(?:or|maybe|perhaps|either)\b",
        " ".join(sentences[:2] if phrases else sentences[-2:]),
        re.I,
    ):
        return rest
    return sentences[0] if phrases else re.split(r"\b(?:is|are|was)\b:? |'s |: ", sentences[-1])[-1]


def _bare(text: str) -> str:
    """A text without the case, spacing, article and punctuation around it that do not matter."""
    text = plain_text(text).casefold().strip(" \n.!\"'“”*_")
    text = re.sub(r"^(?:the|an?) (?=\w\w)|^\((?=[a-j]\)$)", "", text.replace(r"\dfrac", r"\frac"))
    return re.sub(r" (?!\w)|(?<!\w) |(?<=^[a-j])\)$", "", " ".join(text.split()))


def _final_choice(text: str, reply: str, options: set[str]) -> str | None:
    """The one option that a reply commits to in ``text``, as in "Yes, it is." or "B) Paris"."""
    choice = _opening(_final_words(text), options) or _opening(text, options)
    # Sentences that do nothing but name options belong together: "A. The answer is b."
    sentences = re.split(r"[.!?\n]|\banswer\b", _ASIDE.sub("", plain_text(reply)).casefold())
    words = ({*re.findall(r"[^\s,;:/&|()*#-]+", sentence)} - _GLUE for sentence in sentences)
    runs = [set().union(*run) for bare, run in groupby(words, options.issuperset) if bare]
    named = next((run for run in reversed(runs) if choice in run), {choice})
    return choice if named == {choice} else None


def _opening(text: str, options: set[str]) -> str | None:
    """The option that a text opens with, unless it goes on to name another or to doubt it."""
    text = _ASIDE.sub("", plain_text(text)).lstrip("(")
    first, *rest = re.split(r"[,.:;!)\n]", text, maxsplit=1)
    # "A" and "I" are words too, and so is any small letter in a formula.
    later = re.findall(r"\b(?:\w\w+|[B-H]\b|\w(?=[,.)]|$))", "".join(rest), re.MULTILINE)
    rivals = (options | {"or", "maybe", "perhaps"}) - {choice := _bare(first)}
    return choice if choice in options and rivals.isdisjoint(map(str.casefold, later)) else None
