"""Drawing tokens, and recording each one as it is drawn. Both sampling paths use this."""

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from workbench._base.devices import fetch, send
from workbench.chat.interfaces import Sample, Sampling

_BLOCK = 256


class Replies:
    """The replies to a batch of prompts, as they grow.

    Each row has its random numbers from the start, so its reply does not depend on the path, on
    how rows are batched, or on when the others finish.
    """

    def __init__(self, limits: Sequence[int], stop_ids: Set[int], sampling: Sampling) -> None:
        self.limits = limits
        self.stop_ids = stop_ids
        self.temperature = sampling.temperature
        self.start_again()
        # In (0, 1], so that a token of probability 0 is never the first to reach the mark.
        shape = (len(limits), max(limits, default=0), 2)
        self._marks = (
            1 - torch.rand(shape, generator=sampling.generator) if self.temperature else None
        )

    def start_again(self) -> None:
        """Forget the tokens, but keep the random numbers, which will draw the same ones again."""
        self.tokens: list[list[int]] = [[] for _ in self.limits]
        self._scores: list[list[list[float]]] = [[] for _ in self.limits]

    def remaining(self, row: int) -> int:
        """How many more tokens this row may get; 0 once it has stopped."""
        return 0 if self._stopped(row) else self.limits[row] - len(self.tokens[row])

    def draw(self, rows: Sequence[int], logits: Tensor, sources: Tensor | None = None) -> None:
        """Add a token to each of ``rows``: the ``i``-th from ``logits[sources[i]]``.

        ``logits`` is overwritten. ``sources`` may have padding after its entries for the rows.
        """
        if sources is None:
            sources = torch.arange(len(rows), device=logits.device)
        scaled = logits.float()
        scaled = scaled.sub_(scaled.amax(-1, keepdim=True)).div_(self.temperature or 1.0)
        # The floor keeps 0 × -inf and slow subnormal numbers out. No mark is that small.
        mass = scaled.clamp_(min=-60).exp()
        total = mass.sum(-1)
        entropy = total.log() - (mass * scaled).sum(-1) / total
        if self._marks is None:
            tokens = scaled.argmax(-1)[sources]
        else:
            marks = self._marks[list(rows), [len(self.tokens[row]) for row in rows]]
            marks = torch.cat([marks, marks.new_ones(len(sources) - len(rows), 2)])
            tokens = _search(mass, sources, send(marks, mass.device))
        log_probs = scaled[sources, tokens] - total.log()[sources]
        # One wait for the device brings all three. A float32 holds any token id exactly.
        drawn = fetch(torch.stack([tokens.float(), log_probs, entropy[sources]], -1))[: len(rows)]
        if drawn.isnan().any():
            raise FloatingPointError(
                "The model's logits are not finite, so there is nothing to sample from. If it was "
                "being trained, lower the learning rate; if it runs in float16, use float32."
            )
        for row, (token, *score) in zip(rows, drawn.tolist(), strict=True):
            self.tokens[row].append(int(token))
            self._scores[row].append(score)

    def samples(self) -> list[Sample]:
        samples = []
        for row, tokens in enumerate(self.tokens):
            log_probs, entropy = torch.tensor(self._scores[row]).reshape(-1, 2).T.contiguous()
            ids = torch.tensor(tokens, dtype=torch.long)
            samples.append(
                Sample(ids, log_probs, "stop" if self._stopped(row) else "length", entropy)
            )
        return samples

    def _stopped(self, row: int) -> bool:
        return bool(self.tokens[row]) and self.tokens[row][-1] in self.stop_ids


def _search(mass: Tensor, sources: Tensor, marks: Tensor) -> Tensor:
    """Where each row's running share of ``mass`` reaches its mark: first a block, then within it.

    A running sum is slow, and this takes two short ones in place of one over the vocabulary.
    """
    if spare := -mass.shape[1] % _BLOCK:
        mass = torch.nn.functional.pad(mass, (0, spare))
    blocks = mass.view(len(mass), -1, _BLOCK)
    block = _first_to_reach(blocks.sum(-1)[sources], marks[:, :1])
    return block * _BLOCK + _first_to_reach(blocks[sources, block], marks[:, 1:])


def _first_to_reach(mass: Tensor, marks: Tensor) -> Tensor:
    running = mass.cumsum(-1)
    return (running < marks * running[:, -1:]).sum(-1)
