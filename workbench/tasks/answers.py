"""Decide whether a reply's final answer is the gold answer.

The reply is read without looking at the gold value, so it commits to one answer at most, and
naming several can never pay.
"""

import re
from collections.abc import Sequence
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
_OPENED = re.compile(r"\\(?:boxed|fbox) ?\{|<answer>(?! tag)", re.IGNORECASE)
_PHRASE = re.compile(r"\banswer(?: to [^.:\n]{,80}?)?(?: is\b:?| would be\b| ?[:=])\s*", re.I)
_RETRACTED = re.compile(
    r"(?:(?<!if )\b(?:that|this|the above|(?:my|that|this) (?:\w+ )?answer)|\A\W{,4}(?:which)?)"
    r"(?:['’]s| is| was| seems| would be|(?= ca| is| do)) ?(?:wrong|incorrect|a mistake"
    r"|(?:is|can|does)?(?: ?not|n?['’]t)(?: be| seem| look)? (?:right|correct|it|the answer))\b"
    r"|(?<!if )\bI (?:was (?:wrong|mistaken)|made an? (?:mistake|error)|take (?:that|it) back"
    r"|retract|withdraw (?:it|my|th..)|doubt (?:it|that|this)|mis(?:calculated|counted|read))\b"
    r"|\b(?:on second thoughts?|(?:let me|I need to) re(?:consider|think))\b"
    r"|\b(?:scratch|ignore|disregard|forget) (?:that(?=[,.:;!]|$)|the above|(?:my|that) answer)"
    r"|\b(?:no,? wait|never mind|just kidding|my mistake|let me (?:redo|(?:start|try) again))\b"
    r"|(?:\b(?:wait|actually)[,.!]? |\A\W{,4})(?:no|wrong)(?=[,.!]|$)|(?<!\w )\bcorrection:"
    r"|\b(?:no|wait|actually|sorry|oops),? "
    r"(?:it['’]s|it is|it should be|I meant?|the (?:correct|right) \w+ is)(?= \W?\d)"
    r"|\bactually,(?= -?[\d.]++\W*$)",
    re.IGNORECASE,
)
# An "or" that means "in other words": "2x = 18, or x = 9", "120 minutes, or \boxed{2} hours".
_RESTATED = re.compile(
    r"((?:\d[a-z]|[a-z] ?[-+*/^] ?\w{1,9}|[-+*/] ?[a-z]|[})]) ?=[^=\n]{1,30}?"
    r"|= ?\d++[a-z]\b\W{1,5})\bor\b(?=[\s$\\(]{,9}(?:boxed\{)?[a-z] ?=)"
    r"|(\d\$? ([a-z]++), )or(?= \W{,3}boxed\{[\d.,/]++\}\W{1,4}+(?!\3)[a-z])"
    r"|(\d ?(?:[+×*/^]|\\times|\\cdot|\}\{) ?\d++[}$]*+, )or(?= \W{,3}boxed)"
)
_ASKED = re.compile(r"\b(?:Simplify|Expand|Factor|Evaluate|Compute|Calculate|Find|Solve|Express)\b")
_FORMULA = r"(?:\$++[^$]{1,300}\$++|\\[(\[].{1,300}?\\[)\]])"
_FORMULAS = re.compile(rf"{_FORMULA}(?:[ ,;]*+(?:and )?{_FORMULA})*+", re.DOTALL)
_BOLD = re.compile(r"\*\*([^*\n]{1,40})\*\*")
_LEAD_IN = re.compile(r"\b(?:is|are|was)\b:? |'s |: |, so ")
_SENTENCE_END = re.compile(r"[.!?。](?:\s+|$)|\n")

_OPTIONS = ({"yes", "no"}, set("abcdefghij"))
_TRUE, _FALSE = (re.compile(rf"\b{word}\b", re.IGNORECASE) for word in ("true", "false"))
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
# What stands between two boxes that are parts of one answer.
_LISTED = re.compile(r"(?:(?:[\w()]++ ?){,3}?,? ?and|[,;])? ?(?:[\w{}]{1,6} ?=)?")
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
    r"|\b(?:sqrt|log|ln|sin|cos|tan|exp) ?\(?|\}\{|\b[a-z] ?-|\b[fgh]\(|% of) ?$"
)
_OPERATOR_AFTER = re.compile(
    r"[abcinxyz]\b| ?(?:[\^√π]|[+×÷] ?[\w\\(]|[-/] ?[xyz]\b|pi\b"
    r"|\\(?:pi|sqrt|frac|pm)|or (?:more|less|so)\b)"
)
_UNIT = re.compile(
    r"(?! ?[ap]\.?m\b)(?: ?[^\W\d][^\W\d]*+(?:/[a-z]++|\^[23])?){,3}"
    r"(?: \((?:[^\W\d]|[ ./%'-]|\^[23])*+\))? ?[.!]?",
    re.IGNORECASE,
)


def answers_match(response: str, gold: str | float | Sequence[str]) -> bool:
    r"""Whether the final answer of ``response`` is ``gold``.

    The final answer is the last ``<answer>`` tag, ``\boxed{}`` or ``####`` line; failing that, what
    follows "the answer is"; failing that, the last number. Text inside ``<think>`` does not count,
    closed or not. Numbers are compared by value (``$12,300.00`` is 12300), words without regard to
    case, and LaTeX by math-verify where it is installed. A hedge, like ``4 or 5``, matches nothing,
    nor does an answer that the reply takes back, nor arithmetic that it has not worked out.

    It may be called from any thread, and takes about two seconds at worst.

    Args:
        response: The model's reply.
        gold: The right answer, alone or at the end of a worked solution. A list of strings holds
            several accepted answers, any one of which is enough.
    """
    if not isinstance(response, str):
        raise TypeError(f"The response must be a str, not {type(response).__name__}.")
    if gold is None:
        raise ValueError(
            "The gold answer is None, so there is nothing to compare with. Give every row an "
            "answer, or name the column: load_prompts(..., answer_column=NAME)."
        )
    return any(_matches(response, one) for one in accepted(gold))


def accepted(gold: object) -> list[str]:
    """The answers that a row's gold accepts. Only a list of strings holds more than one."""
    several = isinstance(gold, list | tuple) and all(isinstance(one, str) for one in gold)
    return list(gold) if several else [str(gold)]  # type: ignore[call-overload]


def _matches(response: str, gold: str) -> bool:
    expected, reply = gold_answer(gold), without_reasoning(response)
    if not expected:
        return False
    if reply.strip() in (gold.strip(), expected):
        return True
    if is_yes_or_no := _bare(expected) in (*_OPTIONS[0], "true", "false"):
        expected, reply = (_TRUE.sub("yes", _FALSE.sub("no", text)) for text in (expected, reply))
    if not is_yes_or_no or _OPENED.search(reply):  # "No, that is wrong." can be the answer.
        reply = standing(reply)
    marked = _marked(reply)
    text = reply if marked is None else marked
    for options in _OPTIONS:
        if _bare(expected) in options:
            return _final_choice(text, reply, options) == _bare(expected)
    if expected in (said := stated_answer(reply).strip(), said.removesuffix(".")):
        return True
    words = text if marked is not None else _final_words(text)
    if number := _lone_number(expected):
        if stated := _final_number(text):
            # A division that comes out even, like any other sum, could be copied from the question.
            undone = stated.divided and not number.divided and (stated.value or 0) % 1 == 0
            return stated.equals(number) and not undone
        return "," in expected and _same_list(words, expected)
    if _bare(expected) and _bare(expected) in (_bare(text), _bare(words)):
        return True
    words = text if marked is not None else _final_formula(text) or words
    if _same_list(words, expected):
        return True
    words, expected = words.replace(", and ", ", "), expected.replace(", and ", ", ")
    mathematical = re.search(r"[\\^=<>+(\[/]|\d[a-z]\b", expected)
    return bool(words and (mathematical or r"\pm" in words)) and latex_equal(words, expected)


def gold_answer(gold: str) -> str:
    """The answer that a worked solution ends in. An answer alone comes back as it is."""
    gold = gold[-_WINDOW:].strip()
    if (marked := _marked(gold, hedges=False)) is not None:
        return marked
    return _final_words(gold) if _PHRASE.search(gold) else gold


def marked_answer(response: str) -> str | None:
    """The reply's last answer tag, box or ``####`` line that stands, if it has one."""
    return _marked(standing(response))


def stated_answer(reply: str) -> str:
    """What a reply marks as its answer, or says after "the answer is", or else all of it."""
    marked = _marked(reply)
    return _PHRASE.split(reply)[-1] if marked is None else marked


def standing(response: str) -> str:
    """The part of a reply that counts: what follows its reasoning and all that it takes back."""
    reply = _RESTATED.sub(r"\1\2\4so", without_reasoning(response))
    start, end, marked = max(_spans(reply), key=lambda span: span[1], default=(0, 0, ""))
    before, rest = reply[max(start - 30, 0) : start], reply[end:]
    # To begin another answer is to give up the last one, even if the reply is then cut off.
    cuts = [match.start() for match in _OPENED.finditer(rest)]
    cuts += [match.end() for match in _RETRACTED.finditer(rest) if end or match.start()]
    cuts += [0] if re.search(r"(?i)\b(?:answer|it) is(?: not|n['’]t)\W*$", before) else []
    if (kind := _kind(marked)) and kind == _kind(_final_words(rest)):  # "The answer is 6" follows.
        cuts += [match.start() for match in _PHRASE.finditer(rest)]
    return rest[max(cuts) :] if cuts else reply


def without_reasoning(response: str) -> str:
    """The end of what a reply says after its last ``</think>``, and before any unclosed thought."""
    return _THINK.split(_THINK_END.split(response)[-1], maxsplit=1)[0].rstrip()[-_WINDOW:]


def _spans(text: str) -> list[tuple[int, int, str]]:
    """The start, end and content of each answer tag, box and ``####`` line."""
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
    return spans


def _marked(text: str, hedges: bool = True) -> str | None:
    """What the last marker holds, together with the markers or the rival listed beside it."""
    spans = sorted(_spans(text), key=lambda span: span[1])
    if not spans:
        return None
    start, end, content = spans.pop()
    parts = [content]
    for other_start, other_end, other in reversed(spans):
        if other_end <= start:
            gap = " ".join(plain_text(text[other_end:start]).split())
            if not (_ALTERNATIVE.fullmatch(gap) or _LISTED.fullmatch(gap)):
                break
            start, parts = other_start, [other, *parts]
    if len({*map(_bare, parts)}) > 1:
        return ", and ".join(parts)
    before, after = plain_text(text[max(start - 60, 0) : start]), plain_text(text[end : end + 60])
    if hedges and (rivals := numerals(before)) and _ALTERNATIVE.fullmatch(before[rivals[-1].end :]):
        return f"{before[rivals[-1].start : rivals[-1].end]} or {content}"
    if hedges and (rivals := numerals(after)) and _ALTERNATIVE.fullmatch(after[: rivals[0].start]):
        return f"{content} or {after[rivals[0].start : rivals[0].end]}"
    # A box inside a tag, say. The bound on length is one on depth too.
    inner = _marked(content, hedges) if len(content) < 500 else None
    return content.strip() if inner is None else inner


def _kind(answer: str) -> str | None:
    return "number" if _lone_number(answer) else "letter" if _bare(answer) in _OPTIONS[1] else None


def _items(text: str) -> list[str]:
    """The parts of a list such as ``3, -4`` or ``{(1, 2), (2, 1)}``."""
    text = re.sub(r"^\\?\{(.*?)\\?\}$", r"\1", plain_text(text).rstrip("."))
    items, depth = [""], 0
    for index, piece in enumerate(re.split(r"(,? (?:and|or) |;|(?<!\d),|,(?!\d{3}\b))", text)):
        if index % 2 and not depth:
            items.append("")
        else:
            items[-1] += piece
            depth += sum(map(piece.count, "([{")) - sum(map(piece.count, ")]}"))
    return [item.strip() for item in items]


def _same_list(text: str, gold: str) -> bool:
    """Whether a text gives every value in a list, and no other."""
    given, wanted = _items(text), _items(gold)
    if not 1 < len(given) == len(wanted) <= 20 or not all(re.search(r"[\d\\]", w) for w in wanted):
        return False
    if len({item.partition("=")[0].strip() for item in wanted if "=" in item}) > 1:
        return False  # In "x = 3, y = 4" the names matter, and math-verify reads those.
    # A longer list with only commas may be a sequence, such as the answer to a sorting task.
    if len(wanted) > 2 and not re.search(r"\b(?:and|or)\b|(?<![\w}^])\{", f"{text} {gold}"):
        return all(map(_matches, given, wanted))
    for item in given:
        if (match := next((one for one in wanted if _matches(item, one)), None)) is None:
            return False
        wanted.remove(match)
    return True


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
    last_line = original.strip().rpartition("\n")[2]
    bold = [n for words in _BOLD.findall(last_line)[-2:] if (n := _lone_number(words))]
    if len(bold) == 1:
        pool = [n for n in pool if n.equals(bold[0])] or pool
    # Pass over an aside at the end: "18 (9 × 2)", "5, not 4", "12 m^2".
    aside = re.search(
        r"(?: \([^()]{,80}\)|,? not [\d.,]{1,20}|(?<=[a-z][mtn])\^[23]|(?<=[\d ]m)\^[23])\.?$",
        text,
    )
    pool = [n for n in pool if aside and n.end <= aside.start()] or pool
    return pool[-1] if pool else None


def _final_words(text: str) -> str:
    """The end of a reply that gives an answer in words or in LaTeX."""
    text = text.replace("**", "").strip()
    phrases = list(_PHRASE.finditer(text))
    rest = text[phrases[-1].end() :] if phrases else text
    sentences = [s for s in _SENTENCE_END.split(rest) if re.search(r"\w", s)] or [""]
    nearby = " ".join(sentences[:2] if phrases else sentences[-2:])
    if re.search(r"\b(?:or|maybe|perhaps|either)\b", nearby, re.I):
        return rest
    return sentences[0] if phrases else _LEAD_IN.split(sentences[-1])[-1]


def _final_formula(text: str) -> str | None:
    """The formulas that a reply ends on, as in "So $x < 3$ is the solution."."""
    *before, rest = _PHRASE.split(text)
    sentences = [s for s in re.split(r"[.!?]\s", rest) if _FORMULAS.search(s)]
    sentence = sentences[0 if before else -1] if sentences else ""
    doubted = re.search(rf"\b(?:{_DOUBT}|not)\b|n't|\?", rest[rest.find(sentence) :], re.I)
    stated = sentence and not doubted and not _ASKED.search(sentence.partition("$")[0])
    return _FORMULAS.findall(sentence)[-1] if stated else None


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
    text = re.sub(r"(?i)^(?:option |choice )?[(\[]*", "", _ASIDE.sub("", plain_text(text)))
    first, *rest = re.split(r"[,.:;!)\]\n]| (?:[-(]|because\b|is correct\b)", text, maxsplit=1)
    # "A" and "I" are words too, and so is any small letter in a formula.
    later = re.findall(r"\b(?:\w\w+|[B-H]\b|\w(?=[,.)]|$))", "".join(rest), re.MULTILINE)
    rivals = (options | {"or", "maybe", "perhaps"}) - {choice := _bare(first)}
    return choice if choice in options and rivals.isdisjoint(map(str.casefold, later)) else None
