"""A policy's model split over the ranks with FSDP2.

Every rank passes the same rows and gets the same results, but computes only its own part. So a
loss sees the whole batch, with its true divisor, and needs to know nothing of ranks.
"""

import copy
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from workbench.chat.interfaces import Sample, Trainable
from workbench.distributed import ranks

_IDLE = torch.tensor([0, 0]), torch.tensor([False, True])  # A row and its mask.


class Shards:
    """Splits a policy's model in place, onto a kind of device, and shares out its work."""

    def __init__(self, policy: Trainable, device: str) -> None:
        from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

        if not ranks.can_shard(torch.device(device)):
            raise ValueError(f"A model on {device} cannot be sharded. Load it with device='cpu'.")
        model = policy.model
        if any(isinstance(module, FSDPModule) for module in model.modules()):
            raise ValueError("This model is sharded already. Leave fully_shard to wb.shard.")
        ranks.register(policy)
        ranks.group()
        self._outline = _with_weights(model, lambda weight: weight.detach().to("meta"))
        self._root = _Root(model)
        mesh = dist.init_device_mesh(device, (ranks.count(),))
        # Autocast alone would keep a 16-bit copy of every whole weight for the backward pass.
        precision = MixedPrecisionPolicy(policy.autocast, torch.float32, cast_forward_inputs=False)
        layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        units: list[Any] = [*reversed(layers), self._root]
        # One rank may leave an expert idle, and must still send a gradient for it.
        sends_unused = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # From torch 2.13.
        for module in units:
            if not sends_unused:
                module.register_forward_hook(_use_every_weight)
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
            # The loss has the whole batch's divisor, so the ranks' gradients add up.
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)
        if sends_unused:
            units[-1].set_reduce_scatter_unused_params(True)
        for weight in model.parameters():
            ranks.register(weight)

    def gather(self, device: str | torch.device, dtype: torch.dtype | None = None) -> nn.Module:
        """An ordinary model with the present weights."""
        shards: dict[Tensor, Tensor] = dict(
            zip(self._outline.parameters(), self._root.parameters(), strict=True)
        )
        model = _with_weights(self._outline, lambda w: ranks.whole(shards[w]).to(device, dtype))
        return model.to(device)

    def sample(
        self, sample: Callable[[list[int]], list[Sample]], order: list[int], limits: list[int]
    ) -> list[Sample]:
        """Each rank samples a run of the rows in ``order``. ``sample`` takes each row's limit."""
        mine = set(np.array_split(order, ranks.count())[ranks.rank()].tolist())
        # With all rows and the same longest limit, each row gets the random numbers that it would
        # in one process. A row with a limit of 0 costs nothing.
        own = [limit * (row in mine) for row, limit in enumerate(limits)]
        if limits and max(own) < max(limits):
            own[limits.index(max(limits))] = max(limits)
        parts = ranks.on_each_rank(lambda: [p for p in enumerate(sample(own)) if p[0] in mine])
        samples = dict(pair for part in parts for pair in part)
        return [samples[row] for row in range(len(limits))]

    def score(
        self,
        score: Callable[..., list[Tensor]],
        rows: list[tuple[Tensor, Tensor]],
        parts: list[list[int]],
        zeros: Tensor,
    ) -> list[Tensor]:
        """All rows' scores, with a gradient through the rows that this rank ran.

        Args:
            score: Scores some rows' tokens and masks in one pass through the model.
            rows: Each row's tokens and mask.
            parts: The row numbers of each pass.
            zeros: The result for rows that no pass has, with a line for each token of all rows.
        """
        sizes = [len(tokens) for tokens, _ in rows]
        places, scores = torch.arange(sum(sizes)).split(sizes), zeros
        for part in _even_out(parts)[ranks.rank() :: ranks.count()]:
            # A rank with no rows still joins each layer's gather, and adds a gradient of 0.
            found = self._root(score, *zip(*[rows[row] for row in part] or [_IDLE], strict=True))
            at = torch.cat([_IDLE[0][:0], *(places[row] for row in part)]).to(zeros.device)
            scores = scores.to(found).index_copy(0, at, found[: len(at)])
        others = scores.detach().clone()
        dist.all_reduce(others)
        others = (others - scores.detach()).where(scores.isfinite(), 0)
        return list((scores + others).split(sizes))


def check_same(rows: Sequence[Tensor]) -> None:
    """Raise on every rank unless all ranks have the same rows."""
    digest = hashlib.sha256(b"|".join(row.numpy().tobytes() for row in rows)).digest()
    if len(set(ranks.on_each_rank(lambda: digest))) > 1:
        raise ranks.shared(
            ValueError(
                "The ranks gave a sharded policy different rows. Make the batch once for all of "
                "them, as in wb.on_first_rank(env.rollout, policy=policy)."
            )
        )


class _Root(nn.Module):
    """Holds the embeddings and the head for FSDP, since the tree never calls the model whole."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, score: Callable[..., list[Tensor]], *args: Any) -> Tensor:
        return torch.cat(score(*args))


def _use_every_weight(module: nn.Module, inputs: Any, output: Any) -> Any:
    """Add a zero that depends on each gathered weight, so that each gets a gradient."""
    gathered = (w for w in module.parameters() if w.requires_grad and not hasattr(w, "full_tensor"))
    zero = sum(weight.flatten()[:0].sum() for weight in gathered)
    return output + zero if isinstance(output, Tensor) else (output[0] + zero, *output[1:])


def _even_out(parts: list[list[int]]) -> list[list[int]]:
    """Cut up the last passes, so that every rank has as many. Some may be empty."""
    if spare := len(parts) % ranks.count():
        takers = np.array_split(range(ranks.count()), spare)
        parts[-spare:] = [
            piece.tolist()
            for part, these in zip(parts[-spare:], takers, strict=True)
            for piece in np.array_split(part, len(these))
        ]
    return parts


def _with_weights(model: nn.Module, make: Callable[[Tensor], Tensor]) -> nn.Module:
    weights = {id(w): nn.Parameter(make(w), w.requires_grad) for w in model.parameters()}
    return copy.deepcopy(model, weights)
