"""Text that other libraries have coloured for a terminal."""

import re


def without_escapes(text: str) -> str:
    """The text without colours. Any other escape is spelled out, so no terminal acts on it."""
    return re.sub(r"\x1b\[[0-9;]*m", "", text).replace("\x1b", r"\x1b")
