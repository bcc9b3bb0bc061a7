"""Text to token ids and back, keeping track of where each token ends."""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

# Marks a place that no token may span. It is plain ASCII, so that it passes through any filter in
# a template, and random, so that no text holds it. It never reaches the ids.
BREAK = f"b{secrets.token_hex(12)}"

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Span:
    """A text, its token ids, and the position in the text at which each token ends."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)

    def __add__(self, other: "Span") -> "Span":
        ends = [end + len(self.text) for end in other.ends]
        return Span(self.text + other.text, self.ids + other.ids, self.ends + ends)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of ``tokens``."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def defuse(value: Any, tokens: re.Pattern[str]) -> Any:
    """Put a ``BREAK`` inside each of ``tokens`` in a string or in JSON data, so it stays text."""
    if isinstance(value, str):
        pieces, start = [], 0
        while match := tokens.search(value, start):
            pieces.append(value[start : match.start() + 1])
            start = match.start() + 1
        return BREAK.join([*pieces, value[start:]])
    if isinstance(value, dict):
        return {defuse(key, tokens): defuse(item, tokens) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [defuse(item, tokens) for item in value]
    return value


class Codec:
    """A tokenizer that can start in the middle of a sequence, and adds nothing unasked."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._pieces: dict[int, str] = {}
        self._anchors: dict[str, list[int]] = {"": []}
        bare, wrapped = self._ids("a"), tokenizer.encode("a")
        bos = tokenizer.bos_token_id
        self.bos_id: int | None = bos if wrapped[:1] == [bos] != bare[:1] else None
        """The id that this tokenizer starts a sequence with, if it does."""
        self._lead = bare
        self._lead_length = len(self._text(bare))

    def encode(self, text: str, after: str | None = None) -> Span:
        """Encode ``text``, which follows the text ``after`` or else starts a sequence."""
        first, *rest = _SURROGATE.sub("\ufffd", text).split(BREAK)
        span = self._encode(first, after)
        for piece in rest:
            span += self._encode(piece, "\n")
        return span

    def start(self, text: str, show_bos: bool = True) -> Span:
        """Encode the start of a sequence, with exactly one BOS if this tokenizer uses one."""
        span = self.encode(text)
        if self.bos_id is None or span.ids[:1] == [self.bos_id]:
            return span
        shown = self.tokenizer.bos_token if show_bos else ""
        return Span(shown, [self.bos_id], [len(shown)]) + span

    def decode(self, ids: Sequence[int]) -> Span:
        """The text of ``ids`` as they read in the middle of a sequence, special tokens shown."""
        ids = list(ids)
        text = self._middle(ids)
        pieces = [self.piece(token) for token in ids]
        if "".join(pieces) == text:
            return Span(text, ids, list(accumulate(map(len, pieces))))
        # Some character is spread over several tokens. It goes to the one that completes it.
        ends, start, position = [], 0, 0
        for stop in range(1, len(ids) + 1):
            piece = self._middle(ids[start:stop])
            if stop - start >= 8 or text.startswith(piece, position):
                start, position = stop, min(position + len(piece), len(text))
            ends.append(position)
        return Span(text, ids, [*ends[:-1], len(text)])

    def piece(self, token: int) -> str:
        """The text of one token."""
        if token not in self._pieces:
            self._pieces[token] = self._middle([token])
        return self._pieces[token]

    def _encode(self, text: str, after: str | None) -> Span:
        # SentencePiece puts a space before the first word, and some special tokens swallow the
        # spaces after them. So encode behind an anchor, then drop the anchor's tokens.
        for anchor in ("",) if after is None else (after, "\n", "0", ""):
            if anchor not in self._anchors:
                self._anchors[anchor] = self._ids(anchor)
            skip = len(self._anchors[anchor])
            encoded = self._call(anchor + text, return_offsets_mapping=self.tokenizer.is_fast)
            if encoded["input_ids"][:skip] == self._anchors[anchor]:
                break
        ids = encoded["input_ids"][skip:]
        if self.tokenizer.is_fast:
            ends = [max(end - len(anchor), 0) for _, end in encoded["offset_mapping"][skip:]]
        else:
            ends = [min(end, len(text)) for end in self.decode(ids).ends]
        return Span(text, ids, [*accumulate(ends[:-1], max), len(text)] if ids else [])

    def _call(self, text: str, **options: Any) -> Any:
        return self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=False, verbose=False, **options
        )

    def _ids(self, text: str) -> list[int]:
        return self._call(text)["input_ids"]

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def _middle(self, ids: list[int]) -> str:
        return self._text(self._lead + ids)[self._lead_length :]
