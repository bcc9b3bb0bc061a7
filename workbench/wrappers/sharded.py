"""Sharding a ``TransformersWrapper`` over the ranks."""

import torch

from workbench.distributed import ranks
from workbench.wrappers.transformers import TransformersWrapper


def shard(policy: TransformersWrapper, device: str | None = None) -> TransformersWrapper:
    """Split a policy's weights over the ranks of ``torchrun``, in place, and return it.

    ``GRPOTrainer`` does this itself. In a single process it does nothing. Afterwards, every rank
    must make each call to the policy, with the same rows.

    Args:
        policy: The same policy on every rank.
        device: ``"cuda"`` moves a model that was loaded on the CPU to the ranks' GPUs, a layer at
            a time. By default it stays on its kind of device.
    """
    if ranks.count() > 1 and policy._shards is None:
        policy._shard(torch.device(device or policy.device).type)
    return policy
