"""The inside of a rollout worker: an env and a sampler, which take weights and give episodes."""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from workbench._base import random_state
from workbench.chat.rollouts import episodes
from workbench.distributed import sync
from workbench.envs.chat.env import chat_env
from workbench.runs import provenance

# A bucket of weights as name, bytes, dtype and shape. Ray shares arrays without copying them.
Packed = list[tuple[str, np.ndarray, torch.dtype, tuple[int, ...]]]


def pack(bucket: sync.Bucket) -> Packed:
    return [
        (name, weight.cpu().reshape(-1).view(torch.uint8).numpy(), weight.dtype, (*weight.shape,))
        for name, weight in bucket
    ]


def identity(env: Any, policy: Any) -> dict[str, str]:
    """What a worker and the trainer must agree on, by the name that an error gives it."""
    return {
        "prompts": provenance.rows_digest(env.prompts),
        "chat template or stop ids": provenance.format_digest(policy.format),
    }


class Worker:
    def __init__(self, make_env: Callable[[], Any], make_sampler: Callable[[], Any]) -> None:
        self.env, self.sampler = make_env(), make_sampler()
        if not hasattr(self.sampler, "format"):
            raise TypeError(
                "make_sampler must return a TransformersWrapper or a vLLMWrapper, not "
                f"{self.sampler!r:.80}."
            )
        own = hasattr(self.sampler, "load_weights")
        self.receiver = self.sampler if own else _Receiver(self.sampler)
        self.gap = torch.nan

    def hello(self) -> tuple[int, dict[str, str]]:
        return os.getpid(), identity(self.env, self.sampler)

    def load(self, packed: Packed) -> None:
        bucket = []
        for name, data, dtype, shape in packed:
            # Through DLPack, since torch warns of an array that is read-only, as a shared one is.
            bucket.append((name, torch.from_dlpack(data).view(dtype).view(shape)))
        self.receiver.load_weights(bucket)

    def finish(self, probe: sync.Probe, version: int) -> None:
        self.gap = self.receiver.finish_sync(probe, version)

    def sample(self, state: Any, sizes: Any, settings: Any, seed: int) -> TensorDict:
        """The episodes of the prompts that follow ``state``. Nothing earlier affects them."""
        start, base = time.perf_counter(), chat_env(self.env)
        random_state.seed_globals(seed)
        self.env.set_seed(seed)
        base.load_state_dict(state)
        base.prompts_per_batch, base.group_size = sizes
        self.sampler.temperature, self.sampler.max_new_tokens = settings
        self.sampler.generator = torch.Generator().manual_seed(seed)
        batch = episodes(self.env.rollout(policy=self.sampler))
        batch["probe_gap"] = torch.full([len(batch)], self.gap)
        batch["worker_seconds"] = torch.full([len(batch)], time.perf_counter() - start)
        return batch


class _Receiver:
    """Takes weights into a ``TransformersWrapper``, as a ``vLLMWrapper`` does for itself."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.loaded = sampler, set[str]()
        if getattr(sampler.model, "peft_config", None):
            raise ValueError(
                "make_sampler's model has adapters. Leave lora out there: the trainer merges its "
                "adapters into the weights that it sends."
            )
        self.weights = dict(sync.weights(sampler.model))

    def load_weights(self, bucket: sync.Bucket) -> None:
        for name, weight in bucket:
            if name not in self.weights or self.weights[name].shape != weight.shape:
                raise _other_model(f"has no {name} of shape {list(weight.shape)}")
            self.weights[name].copy_(weight)
            self.loaded.add(name)

    @torch.no_grad()
    def finish_sync(self, probe: sync.Probe, version: int) -> float:
        missing, self.loaded = self.weights.keys() - self.loaded, set()
        if missing:
            raise _other_model(f"has a weight that the policy lacks, {min(missing)}")
        own = sync.probe(self.sampler)
        gap = float((own.log_probs - probe.log_probs).abs().max())
        if not gap <= (1e-3 if own.exact and probe.exact else 0.5):
            raise _other_model(f"gives log-probs up to {gap:.2g} away with the policy's weights")
        self.sampler.version = version
        return gap


def _other_model(how: str) -> ValueError:
    return ValueError(f"The worker's model {how}. make_sampler must load the policy's model.")
