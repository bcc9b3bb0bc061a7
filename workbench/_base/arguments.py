"""The one check for every argument that is a whole number."""

import operator
from typing import Any

MAX_SEED = 2**64 - 1  # The largest that torch's generators take.


class NotWholeError(TypeError, ValueError):
    """An argument is not a whole number. Callers may catch it as either of its two bases."""


def as_count(value: Any, name: str, least: int = 1, most: int | None = None) -> int:
    """``value`` as an ``int``. NumPy's and torch's integers are accepted, and ``True`` is not."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise NotWholeError(f"{name} must be a whole number, not {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}.")
    return number
