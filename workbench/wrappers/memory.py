"""How much memory a step will take, and the sizes at which it fits."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import psutil
import torch
from torch import Tensor, nn

from workbench._base import devices
from workbench.distributed.sync import causal_lm
from workbench.wrappers import head, trial
from workbench.wrappers.tree.decoding import most_rows

logger = logging.getLogger("workbench")

USED = 0.9  # Of the free memory. The rest is for fragmentation, and for prompts that rows share.
_SHORTEST = 64  # The smallest budget or cache that is worth trying.
_LONG_ROW = 1024  # Below this budget, one row would often be more than a pass should hold.


@dataclass(frozen=True)
class Needs:
    """What one model takes, in bytes."""

    held: int = 0  # Already in use: the weights, and on a CPU the rest of the process too.
    optimizer: int = 0  # Gradients, and Adam's two moments.
    each_pass: int = 0  # 16-bit copies of the weights.
    backward: int = 0  # The largest gradient on its way.
    chunk_rows: int = 0  # The most rows of logits that a training pass holds at once.
    token: int = 0  # Activations that one token keeps for the backward pass.
    checkpointed_token: int = 0
    taped_token: int = 0  # What a CPU keeps from sampling, for each token of the budget.
    cached_token: int = 0
    logit_row: int = 0

    @classmethod
    def of(cls, model: Any, autocast: torch.dtype | None, is_padded: bool) -> Self:
        """For the device of the embeddings, if the model is spread over several."""
        embeddings, config = model.get_input_embeddings().weight, model.config.get_text_config()
        device, (words, width) = embeddings.device, embeddings.shape
        own = [tensor for tensor in _tensors(model) if tensor.device == device]
        trained = [weight.nbytes for weight in own if weight.requires_grad]
        trunk = causal_lm(model).get_decoder().modules()
        outputs = sum(layer.out_features for layer in trunk if type(layer) is nn.Linear)
        element = (autocast or embeddings.dtype).itemsize
        copies = sum(element * tensor.numel() for tensor in own if tensor.itemsize > element)
        # If the trial fails, as it does when even that is too much, a usual model stands in.
        token, each_pass = trial.saved(model, autocast, is_padded) or (
            2 * element * outputs,
            copies,
        )

        layers, heads = (
            _count(config, f"num_{x}", 1) for x in ("hidden_layers", "attention_heads")
        )
        cached = cached_token(model, element)
        group = heads / _count(config, "num_key_value_heads", heads)
        is_host = not devices.is_asynchronous(device)
        if not is_padded:  # The tree gathers each key about three times; a GPU for each head.
            token += 2 * cached if is_host else round((3 * group - 1) * cached)
        # The padded path holds all of a pass's logits, and reads all of a batch's prompts at once.
        chunk, logits = (0, 12 * words) if is_padded else (head.chunk_rows(words), 0)
        checkpointed = layers * width * embeddings.element_size() + 2 * token // layers
        return cls(
            held=psutil.Process().memory_info().rss if is_host else sum(x.nbytes for x in own),
            optimizer=3 * sum(trained),
            each_pass=each_pass,
            backward=2 * max(trained, default=0),
            chunk_rows=chunk,
            token=token + logits,
            checkpointed_token=checkpointed + logits,
            taped_token=8 * outputs if is_host and autocast is None and not is_padded else 0,
            cached_token=cached + (token // layers // 2 if is_padded else 4 * width),
            logit_row=16 * words,
        )


@dataclass(frozen=True)
class Plan:
    """The sizes for a policy's steps, and the memory that they will take.

    Attributes:
        token_budget, cache_tokens, gradient_checkpointing: As for ``TransformersWrapper``.
        free: The bytes that were free on the device when the plan was made.
    """

    token_budget: int
    cache_tokens: int
    gradient_checkpointing: bool
    device: torch.device
    free: int
    needs: Needs = field(default_factory=Needs)

    @property
    def training(self) -> int:
        """The bytes that a full pass takes beside the weights and the optimiser."""
        needs = self.needs
        token = needs.token + needs.taped_token
        token = needs.checkpointed_token if self.gradient_checkpointing else token
        logits = min(self.token_budget, needs.chunk_rows) * needs.logit_row
        return needs.each_pass + needs.backward + logits + self.token_budget * token

    @property
    def sampling(self) -> int:
        """The same for sampling, with a full cache."""
        needs, rows = self.needs, most_rows(self.device, self.cache_tokens)
        cache = self.cache_tokens * needs.cached_token + rows * needs.logit_row
        return needs.each_pass + cache + self.token_budget * needs.checkpointed_token // 4

    @property
    def peak(self) -> int:
        """The most bytes that training will hold at once."""
        return self.needs.held + self.needs.optimizer + max(self.training, self.sampling)

    @property
    def least(self) -> int:
        """The bytes that training needs beside those that are held, with the smallest passes."""
        smallest = replace(self, token_budget=_SHORTEST, gradient_checkpointing=True)
        return self.needs.optimizer + smallest.training

    @property
    def can_train(self) -> bool:
        if self.least > devices.most_memory(self.device):
            gc.collect()  # A trainer that has been dropped holds its optimiser until now.
        return self.least <= devices.most_memory(self.device)

    @property
    def is_cramped(self) -> bool:
        """Whether the free memory has forced passes that are small enough to be slow."""
        return (
            self.token_budget < _LONG_ROW and self.needs.optimizer + 2 * self.training > self.free
        )

    def fitted(self) -> Self:
        """The largest plan that fits, within this one's sizes; or else the smallest.

        A model that is too large to train here may still sample and score, as a teacher does.
        """
        room = USED * self.free - (self.needs.optimizer if self.can_train else 0)
        plan = self
        while plan.training > room and (less := plan._smaller_passes()):
            plan = less
        while plan.gradient_checkpointing and plan.token_budget < self.token_budget:
            if (more := replace(plan, token_budget=2 * plan.token_budget)).training > room:
                break
            plan = more
        while plan.sampling > room and plan.cache_tokens > _LONG_ROW:
            plan = replace(plan, cache_tokens=plan.cache_tokens // 2)
        return plan

    def with_less(self, sampling: bool) -> Self | None:
        """The plan to try once memory has run out, if there is a smaller one."""
        less = self._smaller_cache() if sampling else self._smaller_passes()
        if less is not None:
            logger.warning(f"{self.device} ran out of memory. Trying again {less._sizes()}.")
        return less

    def __str__(self) -> str:
        return (
            f"Training will take about {gib(self.peak)} of {gib(self.needs.held + self.free)} on "
            f"{self.device}, {self._sizes()}."
        )

    def _sizes(self) -> str:
        rows = most_rows(self.device, self.cache_tokens)
        checkpointing = "with" if self.gradient_checkpointing else "without"
        passes = f"in passes of {self.token_budget} tokens {checkpointing} gradient checkpointing"
        cache = f"sampling up to {rows} replies at once in a cache of {self.cache_tokens} tokens"
        return f"{passes}, and {cache}" if self.cache_tokens else passes

    def _smaller_passes(self) -> Self | None:
        if self.token_budget <= _LONG_ROW and not self.gradient_checkpointing:
            return replace(self, gradient_checkpointing=True)
        half = self.token_budget // 2
        return replace(self, token_budget=half) if half >= _SHORTEST else None

    def _smaller_cache(self) -> Self | None:
        half = self.cache_tokens // 2
        smaller = replace(self, cache_tokens=half, token_budget=min(self.token_budget, half))
        return smaller if half >= _SHORTEST else None


def refuse_training(plan: Plan, model: nn.Module) -> None:
    if not plan.can_train:
        needed, room = (plan.needs.held + x for x in (plan.least, devices.most_memory(plan.device)))
        raise MemoryError(
            f"{_too_large('Training', model, plan.device, needed, room)}\nAll else on the device "
            "takes from that room, such as a KL term's reference, a teacher or an earlier trainer."
        )


def refuse_loading(model: nn.Module, device: torch.device) -> None:
    # With a device_map or quantisation, weights may be there already.
    size = sum(tensor.nbytes for tensor in _tensors(model) if tensor.device != device)
    if devices.is_asynchronous(device) and size > (free := devices.free_memory(device)):
        raise MemoryError(_too_large("Loading", model, device, size, free))


def cached_token(model: Any, element: int) -> int:
    """The bytes of one token's keys and values, at ``element`` bytes for each number."""
    config, width = model.config.get_text_config(), model.get_input_embeddings().weight.shape[1]
    heads = _count(config, "num_attention_heads", 1)
    layer = _count(config, "num_key_value_heads", heads) * _count(
        config, "head_dim", width // heads
    )
    return 2 * _count(config, "num_hidden_layers", 1) * layer * element


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**28 else f"{size / 2**20:.1f} MiB"


def _too_large(doing: str, model: nn.Module, device: torch.device, needed: int, room: int) -> str:
    options = "".join(f"\n- {option}" for option in _options(model, device, max(USED * room, 1)))
    return (
        f"{doing} this model needs at least {gib(needed)}, and {device} has {gib(room)} for it. "
        f"These would fit:{options}"
    )


def _options(model: nn.Module, device: torch.device, room: float) -> Iterator[str]:
    count = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    # Adapters with their optimiser, and checkpointed passes, add about a fifth to a frozen base.
    half, whole = 1.2 * 2 * count, 1.2 * 4 * count
    frozen = half if devices.has_bfloat16(device) else whole
    if trained > count / 2 and frozen <= room:
        yield f"LoRA, in about {gib(frozen)}: lora=16, or --lora 16."
    elif half <= room < frozen:
        yield f"LoRA on a 16-bit base, in about {gib(half)}: lora=16, dtype='bfloat16'. It is slow."
    if devices.is_asynchronous(device):
        cards = max(2, math.ceil((whole + 12 * trained) / room))
        yield f"Sharding over {cards} such devices with torchrun; see docs/sharding.md."
    yield f"A model of up to {room / 20 / 1e6:,.0f} million weights, all of them trained."


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _count(config: Any, name: str, default: int) -> int:
    """A size from a config, which may lack it or give one for each layer."""
    with suppress(AttributeError, RuntimeError):
        if isinstance(value := getattr(config, name), int) and value > 0:
            return value
    return default
