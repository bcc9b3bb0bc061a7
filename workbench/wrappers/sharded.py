"""A ``TransformersWrapper`` whose model is split over the ranks with FSDP2.

Every rank passes the same rows and gets the same results, but computes only its own part. So a
loss sees the whole batch, with its true divisor, and needs to know nothing of ranks.
"""

import copy
import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from workbench.chat.policy import Sample
from workbench.distributed import ranks
from workbench.wrappers.transformers import TransformersWrapper
from workbench.wrappers.tree.model import depth_first


def shard(policy: TransformersWrapper, device: str | None = None) -> TransformersWrapper:
    """Split a policy's weights over the ranks of ``torchrun``, in place, and return it.

    ``GRPOTrainer`` does this itself. In a single process it does nothing.

    Args:
        policy: The same policy on every rank.
        device: ``"cuda"`` moves a model that was loaded on the CPU to the ranks' GPUs, a layer at
            a time. By default it stays on its kind of device.
    """
    if ranks.count() == 1 or isinstance(policy, Sharded):
        return policy
    kind = torch.device(device or policy.device).type
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"A model on {kind} cannot be sharded. Load it with device='cpu'.")
    if any(isinstance(module, FSDPModule) for module in policy.model.modules()):
        raise ValueError("This model is sharded already. Leave fully_shard to wb.shard(policy).")
    ranks.register(policy)
    ranks.group()
    policy.__class__ = type(f"Sharded{type(policy).__name__}", (Sharded, type(policy)), {})
    assert isinstance(policy, Sharded)
    policy._split(kind)
    return policy


class Sharded(TransformersWrapper):
    """What ``shard`` makes of a policy. Every rank must make each call, with the same rows."""

    def sample(self, prompts: Sequence[Tensor], max_new_tokens: Sequence[int]) -> list[Sample]:
        """A reply to each prompt. Each rank takes a part, with a whole copy of the weights."""
        prompts = self._checked(prompts, max_new_tokens)
        return self._sample(prompts, list(max_new_tokens), self.temperature, self.generator)

    def micro_batches(self, tokens: Sequence[Tensor]) -> list[list[int]]:
        """Row numbers in batches that keep to the token budget on each rank."""
        parts, size = super().micro_batches(tokens), ranks.count()
        return [
            [row for part in parts[start : start + size] for row in part]
            for start in range(0, len(parts), size)
        ]

    def reference(self) -> Self:
        """A frozen copy, sharded as well."""
        twin = self._plain(self._whole("cpu").requires_grad_(False))
        twin.generator = None
        shard(twin, self.device.type)
        return twin

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Gather the weights in the main memory of rank 0, which writes them."""
        ranks.on_first_rank(lambda: self._plain(self._whole("cpu")).save(folder))

    def _split(self, device: str) -> None:
        self._outline = _with_weights(self.model, lambda weight: weight.detach().to("meta"))
        self._root: Any = _Root(self.model)
        mesh = init_device_mesh(device, (ranks.count(),))
        # Autocast alone would keep a 16-bit copy of every whole weight for the backward pass.
        precision = MixedPrecisionPolicy(self.autocast, torch.float32, cast_forward_inputs=False)
        layers = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]
        units: list[Any] = [*reversed(layers), self._root]
        for module in units:
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
            # The loss has the whole batch's divisor, so the ranks' gradients add up.
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)
        units[-1].set_reduce_scatter_unused_params(True)  # One rank may leave an expert idle.
        for weight in self.model.parameters():
            ranks.register(weight)

    @ranks.collective
    def _sample(
        self, prompts: list[Tensor], limits: list[int], temperature: float, generator: Any
    ) -> list[Sample]:
        _check_same(prompts)
        local = self._plain(self._whole(self.device, self.autocast))
        local.temperature, local.generator = temperature, generator
        mine = set(np.array_split(depth_first(prompts), ranks.count())[ranks.rank()].tolist())
        # With all rows and the same longest limit, each row gets the random numbers that it would
        # in one process. A row with a limit of 0 costs nothing.
        own = [limit * (row in mine) for row, limit in enumerate(limits)]
        if limits and max(own) < max(limits):
            own[limits.index(max(limits))] = max(limits)
        parts = ranks.on_each_rank(
            lambda: {row: s for row, s in enumerate(local.sample(prompts, own)) if row in mine}
        )
        self.tokens_computed = local.tokens_computed
        samples = {row: sample for part in parts for row, sample in part.items()}
        return [samples[row] for row in range(len(prompts))]

    def _score(
        self,
        tokens: Sequence[Tensor],
        masks: Sequence[Tensor],
        temperature: float | None,
        entropy: bool,
    ) -> list[Tensor]:
        return self._score_together(
            self._checked(tokens, [0] * len(tokens)),
            [torch.as_tensor(mask).to("cpu", torch.bool) for mask in masks],
            self.temperature if temperature is None else temperature,
            entropy,
        )

    @ranks.collective
    def _score_together(
        self, tokens: list[Tensor], masks: list[Tensor], temperature: float, entropy: bool
    ) -> list[Tensor]:
        """All rows' scores, with a gradient through the rows that this rank ran."""
        _check_same([*tokens, *masks])
        local = self._plain(self.model)
        local.token_budget = sys.maxsize  # A part is one pass, as it is on every other rank.
        live = [row for row, mask in enumerate(masks) if mask.any()]
        places = torch.arange(sum(map(len, tokens))).split([len(row) for row in tokens])
        scores = torch.zeros(sum(map(len, tokens)), 1 + entropy, device=self.device)
        for part in self._parts([tokens[row] for row in live])[ranks.rank() :: ranks.count()]:
            rows = [live[number] for number in part]
            # A rank with no rows still joins each layer's gather, and adds a gradient of 0.
            work = [(tokens[row], masks[row]) for row in rows] or [_IDLE]
            found = self._root(local._score, *zip(*work, strict=True), temperature, entropy)
            at = torch.cat([_IDLE[0][:0], *(places[row] for row in rows)]).to(self.device)
            scores = scores.to(found).index_copy(0, at, found[: len(at)])
        self.tokens_computed = local.tokens_computed
        others = scores.detach().clone()
        dist.all_reduce(others)
        others = (others - scores.detach()).where(scores.isfinite(), 0)
        return list((scores + others).split([len(row) for row in tokens]))

    def _parts(self, tokens: Sequence[Tensor]) -> list[list[int]]:
        """Micro-batches, the last ones cut up so that every rank has as many. Some may be empty."""
        parts = super().micro_batches(tokens)
        if spare := len(parts) % ranks.count():
            takers = np.array_split(range(ranks.count()), spare)
            parts[-spare:] = [
                piece.tolist()
                for part, these in zip(parts[-spare:], takers, strict=True)
                for piece in np.array_split(part, len(these))
            ]
        return parts

    def _whole(self, device: Any, dtype: torch.dtype | None = None) -> nn.Module:
        """An ordinary model with the present weights."""
        shards: dict[Tensor, Tensor] = dict(
            zip(self._outline.parameters(), self.model.parameters(), strict=True)
        )
        model = _with_weights(self._outline, lambda w: ranks.whole(shards[w]).to(device, dtype))
        return model.to(device)

    def _plain(self, model: nn.Module) -> Any:
        """An ordinary policy with these settings."""
        twin: Any = copy.copy(self)
        twin.__class__, twin.model, twin._sessions = type(self).__bases__[1], model, {}
        del twin._root, twin._outline
        return twin


_IDLE = torch.tensor([0, 0]), torch.tensor([False, True])


class _Root(nn.Module):
    """Holds the embeddings and the head for FSDP, since the tree never calls the model whole."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, score: Callable[..., list[Tensor]], *args: Any) -> Tensor:
        return torch.cat(score(*args))


def _with_weights(model: nn.Module, make: Callable[[Tensor], Tensor]) -> nn.Module:
    weights = {id(w): nn.Parameter(make(w), w.requires_grad) for w in model.parameters()}
    return copy.deepcopy(model, weights)


def _check_same(rows: Sequence[Tensor]) -> None:
    digest = hashlib.sha256(b"|".join(row.numpy().tobytes() for row in rows)).digest()
    if len(set(ranks.on_each_rank(lambda: digest))) > 1:
        raise ranks.shared(
            ValueError(
                "The ranks gave a sharded policy different rows. Make the batch once for all of "
                "them, as in wb.on_first_rank(env.rollout, policy=policy)."
            )
        )
