"""Find numbers in text, in the forms that people and models write them."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_WORDS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
_WORDS += " fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {word: i for i, word in enumerate(_WORDS.split())}
_SMALL |= {word: 20 + 10 * i for i, word in enumerate(_TENS.split())}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12}
_ONES, _SCALE = "|".join(list(_SMALL)[1:10]), "|".join(_SCALES)
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})[- ](?:{_ONES})|{'|'.join(_SMALL)})\b"

_NUMERAL = re.compile(
    rf"""
    (?P<minus>(?<![\w)\]}}%-])-(?=\S)|\bnegative\ |(?<!\d\ )\bminus\ )?
    (?:
        (?<![a-z_\d])
        (?:(?P<whole>\d++)\ (?:and\ )?(?=\d\d?/\d))?
        (?P<digits>\d{{1,3}}(?:[ ']\d{{3}}(?!\d))++(?:[.,]\d++)?|\d++(?:[.,]\d++)*+|(?<!\.)\.\d++)
        (?:\ ?/\ ?(?P<divisor>\d++(?:[.,]\d++)*+))?
        (?:(?:e|\ ?[x×*·]\ ?10\ ?\^\ ?)(?P<exponent>[-+]?\d++))?
        (?P<scale>k\b|(?:\ (?:{_SCALE})\b){{1,2}})?
      | \b(?P<words>{_BELOW_100}
          (?:(?:\ (?:{_SCALE})\b){{1,2}}(?:,?\ (?:and\ )?{_BELOW_100})?){{,9}})
    )
    (?P<percent>\ ?(?:%|per\ ?cent\b))?
    """,
    re.VERBOSE | re.IGNORECASE,
)

# Typesetting that does not change a value, in the order in which it is removed.
_TYPESETTING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]{,200}>>|</?[a-zA-Z]\w{,20}>|<\|\w{,30}\|>", " "),
        (r"\\(?:text\w{,4}|math(?:rm|bf|it)|mbox|boxed|fbox) ?\{([^{}]{,200})\}", r" \1 "),
        (r"\{([,.])\}", r"\1"),
        (r"\\! ?|\\left\b|\\right\b|\\displaystyle|\\?[$€£¥₹]|\*\*(?!\d)|(?<!\d)\*\*|`|\u200b", ""),
        (r"\^\{?\\circ\}?|°|\\[,;: ]|\\q?quad|\\[][()]", " "),
        (r"(?<=\d)(?=\\[cdt]?frac)", " "),
        (r"\\[cdt]?frac(?: ?\{ ?(-?[\d.,]+) ?\}| ?(\d))(?:\{ ?([\d.,]+) ?\}|(\d))", r"\1\2/\3\4"),
        (r"\\[cdt]?frac\{([\d.]+)\}\{-([\d.]+)\}", r"-\1/\2"),
        (r"\^\{([-+]?\d+)\}", r"^\1"),
        (r"\\times|\\cdot", "×"),
        (r"\\(?:approx|implies|therefore|to|rightarrow)(?![a-z])|≈", "="),
        (r"\\%", "%"),
        (r"(?<![\w*])[*_]{1,2}(-?\d[\d.,]{,40})[*_]{1,2}(?![\w*])", r"\1"),
        (r"\b(?:USD|EUR|GBP|US|Rs\.?)(?=\d)", ""),
        (r"[^\S\n]+", " "),
        (r" \^", "^"),
    ]
]
_SUPERSCRIPTS = re.compile("[⁻⁰¹²³⁴-⁹]+")
_VULGAR = re.compile("(?<=\\d)(?=[¼-¾⅐-⅞])")
_LOOKALIKES = str.maketrans("−–‐‑⁄’", "----/'")


class Numeral(NamedTuple):
    """A number as written. ``value`` is None for the likes of ``1.5,2.5`` and ``1/0``."""

    start: int
    end: int
    value: Fraction | None
    percent: bool
    spelled: bool
    divided: bool
    rounding: Fraction

    def equals(self, other: "Numeral") -> bool:
        """Whether both name one value. ``50%`` stands for 50 as well as for 0.5."""
        if self.value is None or other.value is None:
            return False
        if self.value == other.value:
            return True
        for rounding, exact in ((self.rounding, other.value), (other.rounding, self.value)):
            # A rounded decimal stands for a value whose digits go on, not for a nearby decimal.
            if abs(self.value - other.value) <= rounding and (1000 * exact / rounding) % 1:
                return True
        share, plain = (self.value, other.value) if self.percent else (other.value, self.value)
        return self.percent != other.percent and share == 100 * plain


def plain_text(text: str) -> str:
    """Strip currency signs, Markdown and the LaTeX that only typesets a number."""
    text = _SUPERSCRIPTS.sub(r"^\g<0>", _VULGAR.sub(" ", text))
    text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    for pattern, replacement in _TYPESETTING:
        text = pattern.sub(replacement, text)
    return text.strip()


def numerals(text: str) -> list[Numeral]:
    """Every number in a text that has been through :func:`plain_text`."""
    found = []
    for match in _NUMERAL.finditer(text):
        start, end = match.span()
        try:
            value = _value(match)
        except (ValueError, ZeroDivisionError):
            value = None
        around = text[start - 1 : start] + text[end : end + 1]
        if "," in match[0] and around in ("()", "[]", "(]", "[)"):
            value = None  # A point or an interval.
        # Six significant decimals may be a rounded value, such as 0.333333 for a third.
        rounding = Fraction(0)
        if value and (decimal := re.fullmatch(r"-?\d*\.(0*[1-9]\d{5,})", match[0])):
            rounding = Fraction(1, 2 * 10 ** len(decimal[1]))
            if repr(float(match[0])) == match[0]:  # The last digit of a printed float is noise.
                rounding = max(rounding, abs(value) / 10**15)
        percent, spelled, divided = (bool(match[part]) for part in ("percent", "words", "divisor"))
        found.append(Numeral(start, end, value, percent, spelled, divided, rounding))
    return found


def _value(match: re.Match[str]) -> Fraction:
    exponent = int(match["exponent"] or 0)
    if len(match[0]) > 1000 or abs(exponent) > 1000:
        raise ValueError("too large to be an answer")
    if match["words"]:
        value = Fraction(_spelled(match["words"]))
    else:
        value = _decimal(match["digits"]) / _decimal(match["divisor"] or "1")
        value = (value + int(match["whole"] or 0)) * Fraction(10) ** exponent
        for word in (match["scale"] or "").lower().split():
            value *= _SCALES.get(word, 1000)
    return -value if match["minus"] else value


def _decimal(digits: str) -> Fraction:
    digits = digits.replace(" ", "").replace("'", "")
    if re.fullmatch(r"[1-9]\d{,2}(,\d{2,3})*,\d{3}(\.\d+)?", digits):  # 12,300 and 1,23,000
        return Fraction(digits.replace(",", ""))
    if re.fullmatch(r"[1-9]\d{,2}(\.\d{3})+(\.\d{3}|,\d+)", digits):  # 1.234.567 and 1.234,5
        digits = digits.replace(".", "")
    return Fraction(digits.replace(",", "."))


def _spelled(words: str) -> int:
    total = part = 0
    for word in re.findall(r"\w+", words.casefold()):
        if _SCALES.get(word, 0) >= 1000:
            total, part = total + part * _SCALES[word], 0
        else:
            part = part * _SCALES.get(word, 1) + _SMALL.get(word, 0)
    return total + part
