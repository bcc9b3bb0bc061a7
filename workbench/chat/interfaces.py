"""The interfaces at which language models meet losses, envs and trainers.

Each is a protocol: an object of your own fits by having the methods, with no base class.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from workbench.chat.format import ChatFormat


@dataclass(frozen=True)
class Sampling:
    """How to draw tokens.

    Attributes:
        temperature: Tokens come from ``softmax(logits / temperature)``. 0 is greedy.
        generator: The random numbers to draw with, or ``None`` for torch's global ones.
    """

    temperature: float = 1.0
    generator: torch.Generator | None = None


@dataclass(frozen=True)
class Sample:
    """One sampled reply.

    Attributes:
        tokens: The sampled ids, with the stop id if there was one.
        log_probs: The log-probability of each, under the distribution that it was drawn from.
        stop_reason: "stop" if the model ended the reply, "length" if a limit did.
        entropy: The entropy of each of those distributions, if the sampler has it.
    """

    tokens: Tensor
    log_probs: Tensor
    stop_reason: str
    entropy: Tensor | None = None


@runtime_checkable
class Generator(Protocol):
    """Samples replies. A trainer takes any generator as its ``sampler``."""

    def sample(
        self, prompts: Sequence[Tensor], max_new_tokens: Sequence[int], sampling: Sampling
    ) -> list[Sample]:
        """One reply to each prompt's token ids, of at most that row's ``max_new_tokens``."""


@runtime_checkable
class Scorer(Protocol):
    """Gives the log-probabilities of tokens, as a policy, a reference or a teacher does."""

    def log_probs(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], *, temperature: float | None = None
    ) -> list[Tensor]:
        """Each token's log-probability given those before it, and 0 where its mask is False."""


class Trainable(Scorer, Protocol):
    """A scorer whose log-probabilities have gradients. Losses and trainers take one.

    Attributes:
        model: The module that holds the weights.
        format: The model's tokenizer, template and stop ids.
        context_length: The most tokens that a sequence may have, or ``None`` for no limit.
        temperature: The temperature at which tokens are sampled and scored.
        max_new_tokens: The most tokens in one reply.
        autocast: The dtype of mixed precision, or ``None``.
        version: The number of steps that the weights have been trained for.
    """

    model: nn.Module
    format: ChatFormat
    context_length: int | None
    temperature: float
    max_new_tokens: int
    autocast: torch.dtype | None
    version: int

    @property
    def device(self) -> torch.device:
        """Where the model takes its input."""

    def parameters(self) -> list[nn.Parameter]:
        """The weights to train."""

    def micro_batches(self, tokens: Sequence[Tensor]) -> list[list[int]]:
        """The rows' indices, in parts that ``log_probs`` can take at once."""

    def log_probs_and_entropy(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """``log_probs``, and the entropy of the distribution that each token was drawn from."""

    def accumulating(self) -> AbstractContextManager[None]:
        """A block in which the weights stand still, and scores serve only for ``backward()``."""

    def reusing_activations(self) -> AbstractContextManager[None]:
        """A block in which rollouts may keep work for the next training pass. Blocks can nest."""

    def reference(self) -> Scorer:
        """A frozen copy, for a KL term."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its tokenizer."""


Bucket = list[tuple[str, Tensor]]


class Probe(NamedTuple):
    """A row of tokens, and the log-probs that a sampler must give it once it has new weights."""

    tokens: Tensor
    log_probs: Tensor
    exact: bool  # False if the log-probs come from 16-bit arithmetic.


@runtime_checkable
class WeightReceiver(Protocol):
    """Takes a new version of a policy's weights, as a sampler with a model of its own must."""

    def load_weights(self, bucket: Bucket) -> None:
        """Take some of the weights, under the plain model's names, with any adapters merged."""

    def finish_sync(self, expected: Probe, version: int) -> float:
        """Use the weights from now on. Returns the largest difference from ``expected``."""
