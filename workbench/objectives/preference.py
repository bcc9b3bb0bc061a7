"""Learning from pairs of replies, of which one is preferred: DPO and its variants.

Each loss gives one number for each pair. It takes ``log_ratios``, which is ``log π(reply) - log
π_ref(reply)``, and the replies' ``lengths``, both ``[pairs, 2]`` with the chosen reply first.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from workbench.chat.history import History, Message
from workbench.chat.interfaces import Scorer, Trainable
from workbench.chat.supervised import examples

PairLoss = Callable[[Tensor, Tensor, float], Tensor]


def sigmoid(log_ratios: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """``-log sigmoid(β (chosen - rejected))`` (Rafailov et al., 2023)."""
    return -logsigmoid(beta * (log_ratios[:, 0] - log_ratios[:, 1]))


def sigmoid_norm(log_ratios: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """``sigmoid``, with each reply's log-ratio divided by its length."""
    return sigmoid(log_ratios / lengths, lengths, beta)


def ipo(log_ratios: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """``(chosen - rejected - 1 / 2β)²`` (Azar et al., 2023), on log-ratios per token."""
    chosen, rejected = (log_ratios / lengths).unbind(1)
    return (chosen - rejected - 1 / (2 * beta)) ** 2


LOSSES: dict[str, PairLoss] = {"sigmoid": sigmoid, "ipo": ipo, "sigmoid_norm": sigmoid_norm}


@dataclass
class EncodedPair:
    """A pair's two sequences and reply masks, and the ``reference``'s two log-probs once known."""

    tokens: list[Tensor]
    masks: list[Tensor]
    reference: Tensor | None = None


def encode_pairs(policy: Trainable, pairs: Iterable[Any]) -> list[EncodedPair]:
    """Pairs as token ids. A reply's mask includes its stop token."""
    encoded = []
    for index, pair in enumerate(pairs):
        try:
            encoded.append(pair if isinstance(pair, EncodedPair) else _encode(policy, pair))
        except ValueError as error:
            raise type(error)(f"Pair {index}: {error}") from error.__cause__
    return encoded


def _encode(policy: Trainable, pair: Any) -> EncodedPair:
    replies = [pair.get(k) for k in ("chosen", "rejected")] if isinstance(pair, Mapping) else [None]
    if not all(isinstance(reply, str | Mapping) for reply in replies) or not pair.get("prompt"):
        raise ValueError(
            f"Expected a 'prompt' with the texts 'chosen' and 'rejected', but got {pair!r:.200}. "
            "Give a list of pairs; wb.load_pairs makes one from data of other shapes."
        )
    prompt, encoded = History(pair["prompt"], pair.get("tools") or ()), EncodedPair([], [])
    for reply in replies:
        whole = prompt + (reply if isinstance(reply, Mapping) else Message("assistant", str(reply)))
        [(span, mask)] = examples(policy.format, whole, last_only=True)
        if len(mask) > (policy.context_length or math.inf):
            raise ValueError(
                f"It has {len(mask)} tokens, but the model's context holds "
                f"{policy.context_length}. Shorten or remove it."
            )
        encoded.tokens.append(torch.tensor(span.ids))
        encoded.masks.append(torch.tensor(mask))
    return encoded


def whole_pairs(policy: Trainable, pairs: Sequence[EncodedPair]) -> list[list[EncodedPair]]:
    """The policy's micro-batches, with no pair split between two."""
    # A pair has as many nodes in the tree as one row that holds the prompt and both replies.
    rows = [torch.cat([pair.tokens[0], pair.tokens[1][pair.masks[1]]]) for pair in pairs]
    return [[pairs[row] for row in part] for part in policy.micro_batches(rows)]


class DPOLoss:
    """The mean over pairs of a loss that raises the chosen reply above the rejected one.

    A batch is a list of ``{"prompt": messages or a string, "chosen": str, "rejected": str}``. The
    two replies share their prompt's computation. The sampling temperature plays no part.

    Args:
        policy: The policy to train.
        reference: The frozen model that the log-ratios are measured from.
        beta: The higher it is, the nearer the policy stays to the reference.
        loss: "sigmoid", "ipo", "sigmoid_norm", or a function like those.

    Example:
        >>> loss = wb.DPOLoss(policy, policy.reference())
        >>> round(loss([{"prompt": "2 + 2?", "chosen": "4", "rejected": "5"}]).item(), 3)
        0.693
    """

    def __init__(
        self,
        policy: Trainable,
        reference: Scorer,
        beta: float = 0.1,
        loss: str | PairLoss = "sigmoid",
    ) -> None:
        if not 0 < beta < math.inf:
            raise ValueError(f"beta must be more than 0, not {beta}.")
        if not callable(loss) and loss not in LOSSES:
            raise ValueError(f"loss must be {', '.join(LOSSES)} or a function, not {loss!r}.")
        if not isinstance(reference, Scorer):
            raise TypeError(
                "The reference must be policy.reference() or another wb.TransformersWrapper, not "
                f"{reference!r:.80}."
            )
        # A scorer of another kind may hold the policy's model and switch its adapters off.
        held = reference.model.parameters() if isinstance(reference, type(policy)) else ()
        if reference is policy or {*policy.parameters()}.intersection(held):
            raise ValueError(
                "The reference must stand still, but it holds weights that the policy trains. "
                "Pass policy.reference()."
            )
        if getattr(reference, "format", policy.format).tokenizer.get_vocab() != (
            policy.format.tokenizer.get_vocab()
        ):
            raise ValueError("The reference has another tokenizer. Use one of the policy's family.")
        self.policy, self.reference, self.beta = policy, reference, float(beta)
        self.function = loss if callable(loss) else LOSSES[loss]

    def __call__(self, pairs: Iterable[Any]) -> Tensor:
        """The loss, with the graph of the whole batch. ``backward`` needs less memory."""
        return torch.cat([self._terms(part)["loss"] for part in self._parts(pairs)]).mean()

    def backward(self, pairs: Iterable[Any]) -> dict[str, float]:
        """Add the loss's gradient to the policy's, one micro-batch at a time. Returns metrics."""
        parts = self._parts(pairs)
        count, found = sum(map(len, parts)), []
        with getattr(self.policy, "accumulating", nullcontext)():
            for part in parts:
                found.append(self._terms(part))
                (found[-1]["loss"].sum() / count).backward()
        return _means(found)

    @torch.no_grad()
    def measure(self, pairs: Iterable[Any]) -> dict[str, float]:
        """The metrics of ``backward``, with no gradient."""
        return _means([self._terms(part) for part in self._parts(pairs)])

    def _parts(self, pairs: Iterable[Any]) -> list[list[EncodedPair]]:
        """The micro-batches, with the reference's scores in every pair."""
        if not (encoded := encode_pairs(self.policy, pairs)):
            raise ValueError("The batch is empty. Give at least one pair.")
        new = {id(pair): pair for pair in encoded if pair.reference is None}
        for part in whole_pairs(self.policy, list(new.values())):
            with torch.no_grad():
                for pair, scores in zip(part, _log_probs(self.reference, part).cpu(), strict=True):
                    pair.reference = scores
        return whole_pairs(self.policy, encoded)

    def _terms(self, pairs: list[EncodedPair]) -> dict[str, Tensor]:
        scores = _log_probs(self.policy, pairs)
        known = [pair.reference for pair in pairs if pair.reference is not None]
        ratios = scores - torch.stack(known).to(scores)
        lengths = scores.new_tensor([[int(mask.sum()) for mask in pair.masks] for pair in pairs])
        chosen, rejected = self.beta * ratios.detach().T
        if (losses := self.function(ratios, lengths, self.beta)).shape != (len(pairs),):
            raise ValueError(
                f"The loss function must give one number for each pair, [{len(pairs)}], but gave "
                f"{[*losses.shape]}. Leave the mean over pairs to DPOLoss."
            )
        return {
            "loss": losses,
            # Before any training the two differ only by rounding, and such a tie counts as half.
            "pair_accuracy": ((chosen - rejected).div(self.beta).round(decimals=3).sign() + 1) / 2,
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }


def _log_probs(scorer: Scorer, pairs: list[EncodedPair]) -> Tensor:
    tokens = [row for pair in pairs for row in pair.tokens]
    masks = [mask for pair in pairs for mask in pair.masks]
    scores = scorer.log_probs(tokens, masks, temperature=1.0)
    return torch.stack([row.sum() for row in scores]).view(-1, 2)


def _means(found: list[dict[str, Tensor]]) -> dict[str, float]:
    return {key: torch.cat([part[key] for part in found]).mean().item() for key in found[0]}
