"""The inside of a rollout worker: an env and a sampler, which take weights and give episodes."""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from workbench._base import random_state
from workbench.chat.format import ChatFormat
from workbench.chat.interfaces import Bucket, Probe, Sampling, WeightReceiver
from workbench.chat.policy import ChatPolicy, sampling_with
from workbench.chat.rollouts import episodes
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import chat_env
from workbench.runs import provenance

# A bucket of weights as name, bytes, dtype and shape. Ray shares arrays without copying them.
Packed = list[tuple[str, np.ndarray, torch.dtype, tuple[int, ...]]]


def pack(bucket: Bucket) -> Packed:
    return [
        (name, weight.cpu().reshape(-1).view(torch.uint8).numpy(), weight.dtype, (*weight.shape,))
        for name, weight in bucket
    ]


def identity(env: EnvBase, format: ChatFormat) -> dict[str, str]:
    """What a worker and the trainer must agree on, by the name that an error gives it."""
    return {
        "prompts": provenance.rows_digest(chat_env(env).prompts),
        "chat template or stop ids": provenance.format_digest(format),
    }


class Worker:
    def __init__(
        self, make_env: Callable[[], EnvBase], make_sampler: Callable[[], ChatPolicy]
    ) -> None:
        self.env, sampler = make_env(), make_sampler()
        if not isinstance(sampler, ChatPolicy) or not isinstance(sampler, WeightReceiver):
            raise TypeError(
                "make_sampler must return a TransformersWrapper or a vLLMWrapper, not "
                f"{sampler!r:.80}."
            )
        self.sampler, self.gap = sampler, torch.nan

    def hello(self) -> tuple[int, dict[str, str]]:
        return os.getpid(), identity(self.env, self.sampler.format)

    def load(self, packed: Packed) -> None:
        bucket = []
        for name, data, dtype, shape in packed:
            # Through DLPack, since torch warns of an array that is read-only, as a shared one is.
            bucket.append((name, torch.from_dlpack(data).view(dtype).view(shape)))
        self.sampler.load_weights(bucket)

    def finish(self, probe: Probe, version: int) -> float:
        self.gap = self.sampler.finish_sync(probe, version)
        return self.gap

    def sample(self, state: Any, sizes: Any, settings: Any, seed: int) -> TensorDict:
        """The episodes of the prompts that follow ``state``. Nothing earlier affects them."""
        start, base = time.perf_counter(), chat_env(self.env)
        random_state.seed_globals(seed)
        self.env.set_seed(seed)
        base.load_state_dict(state)
        base.prompts_per_batch, base.group_size = sizes
        temperature, self.sampler.max_new_tokens = settings
        sampling = Sampling(temperature, torch.Generator().manual_seed(seed))
        with sampling_with(self.sampler, sampling) as policy:
            batch = episodes(self.env.rollout(policy=policy))
        batch["probe_gap"] = torch.full([len(batch)], self.gap)
        batch["worker_seconds"] = torch.full([len(batch)], time.perf_counter() - start)
        return batch
