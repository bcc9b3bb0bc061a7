"""A model's whole distributions, in a form that is small enough to hold."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor


class Predictions(NamedTuple):
    """The logits for masked token ``i``, counted row after row, are ``head(states[rows[i]])``.

    Tokens that follow the same prefix may share a state.
    """

    states: Tensor
    rows: Tensor
    head: Callable[[Tensor], Tensor]


# From some rows' tokens and masks, and the masked tokens' predictions, to a number for each.
Measure = Callable[[Sequence[Tensor], Sequence[Tensor], Predictions], Tensor]
