"""How the tokens' losses add up to one number.

An aggregation maps the mask ``[rows, tokens]`` of a whole batch to a weight for each token, and
the loss is ``(weights * token_losses).sum()``. The weights are known before any forward pass, so
micro-batches cannot change the result. A row with no token in the mask is in no divisor.
"""

from collections.abc import Callable

from torch import Tensor

__all__ = ["by_constant", "by_sequence", "by_token"]

Aggregation = Callable[[Tensor], Tensor]


def by_token(mask: Tensor) -> Tensor:
    """The mean over all tokens of the batch, as in DAPO: a long reply counts for more."""
    return mask / mask.sum().clamp(min=1)


def by_sequence(mask: Tensor) -> Tensor:
    """The mean over rows of each row's mean, as in the GRPO paper: every reply counts the same."""
    return by_constant(mask, 1) / mask.sum(-1, keepdim=True).clamp(min=1)


def by_constant(mask: Tensor, length: float = 1) -> Tensor:
    """The mean over rows of each row's sum divided by ``length``, as in Dr. GRPO."""
    return mask / (mask.any(-1).sum().clamp(min=1) * length)
