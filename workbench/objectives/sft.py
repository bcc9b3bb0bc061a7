"""Supervised fine-tuning: the likelihood of what the assistant says in written conversations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor

from workbench.chat.history import History, Message
from workbench.chat.interfaces import Trainable
from workbench.chat.ragged import values
from workbench.chat.rollouts import episodes
from workbench.chat.supervised import examples, whole_reply


@dataclass
class EncodedConversation:
    """The sequences that teach one conversation, and the masks of their trained tokens."""

    tokens: list[Tensor]
    masks: list[Tensor]


class SFTLoss:
    """``-Σ log π(token | tokens before it) / N`` over the N tokens that the assistant writes.

    Stop tokens are trained; prompts, headers and tool results are not. Each turn is learned after
    the prompt that would be sent to ask for it, and conversations share their common prefixes.

    A batch is a list of conversations: each a ``History``, OpenAI-style messages, or a row with
    ``messages`` (and ``tools``, as schemas). A row whose messages end with the user's has its
    ``answer`` (the first, if it accepts several) as the reply, after any ``prefill``. A rollout or
    its episodes work too, and train the sampled tokens.

    Args:
        policy: The policy to train. Its sampling temperature plays no part.
        turns: "all" assistant turns, or only the "last", as after worked examples.

    Example:
        >>> loss = SFTLoss(policy)
        >>> loss.backward([History("What is 2 + 2?") + Message("assistant", "4")])
        >>> optimizer.step()
    """

    def __init__(self, policy: Trainable, *, turns: Literal["all", "last"] = "all") -> None:
        if turns not in ("all", "last"):
            raise ValueError(f"turns must be 'all' or 'last', not {turns!r}.")
        self.policy = policy
        self.turns = turns

    def __call__(self, batch: Iterable[Any] | TensorDictBase) -> Tensor:
        """The loss, with the graph of the whole batch. ``backward`` needs less memory."""
        return torch.stack(list(self._parts(batch))).sum()

    def backward(self, batch: Iterable[Any] | TensorDictBase) -> dict[str, float]:
        """Add the loss's gradient to the policy's, one micro-batch at a time. Returns ``loss``."""
        loss = 0.0
        for part in self._parts(batch):
            part.backward()
            loss += part.item()
        return {"loss": loss}

    def encode(self, batch: Iterable[Any] | TensorDictBase) -> tuple[list[Tensor], list[Tensor]]:
        """The sequences that a batch becomes, and the masks of the tokens that are trained."""
        if isinstance(batch, TensorDictBase):
            batch = episodes(batch)
            sampled = values(batch, ("masks", "full"))
            if self.turns == "last":  # A reply's tokens have as many unsampled ones before them.
                sampled = [m & ((~m).cumsum(0) == (~m).cumsum(0)[m].max()) for m in sampled]
            return values(batch, ("tokens", "full")), sampled
        encoded = self.encode_each(batch)
        tokens = [row for each in encoded for row in each.tokens]
        return tokens, [mask for each in encoded for mask in each.masks]

    def encode_each(self, batch: Iterable[Any]) -> list[EncodedConversation]:
        """The conversations in a form that a batch may hold, so that each is tokenised once."""
        if isinstance(batch, History | Mapping | str):
            raise TypeError("SFTLoss takes a list of conversations. Put a single one in a list.")
        encoded, context = [], self.policy.context_length
        for index, conversation in enumerate(batch):
            if isinstance(conversation, EncodedConversation):
                encoded.append(conversation)
                continue
            try:
                found = examples(self.policy.format, _history(conversation), self.turns == "last")
            except ValueError as error:
                raise type(error)(f"Conversation {index}: {error}") from error.__cause__
            if context is not None and (longest := max(len(mask) for _, mask in found)) > context:
                raise ValueError(
                    f"Conversation {index} has {longest} tokens, but the model's context holds "
                    f"{context}. Shorten or remove it."
                )
            tokens = [torch.tensor(span.ids) for span, _ in found]
            encoded.append(EncodedConversation(tokens, [torch.tensor(mask) for _, mask in found]))
        return encoded

    def _parts(self, batch: Iterable[Any] | TensorDictBase) -> Iterable[Tensor]:
        tokens, masks = self.encode(batch)
        count = sum(int(mask.sum()) for mask in masks)
        if not count:
            raise ValueError("The batch has no token to train. Give at least one conversation.")
        for rows in self.policy.micro_batches(tokens):
            part = [tokens[i] for i in rows], [masks[i] for i in rows]
            yield -torch.cat(self.policy.log_probs(*part, temperature=1.0)).sum() / count


def _history(conversation: Any) -> History:
    if not isinstance(conversation, Mapping):
        return History(conversation)
    if conversation.get("messages") is None:
        raise ValueError(
            f"Expected messages, or a row with 'messages', but got the keys {list(conversation)}. "
            "A batch is a list of whole conversations; wb.load_conversations makes one."
        )
    history = History(conversation["messages"], conversation.get("tools") or ())
    answer = conversation.get("answer")
    has_answer = len(answer) > 0 if isinstance(answer, list | tuple) else answer is not None
    if len(history) and history[-1].role != "assistant" and has_answer:
        return history + Message("assistant", whole_reply(conversation.get("prefill"), answer))
    return history
