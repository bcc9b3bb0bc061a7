"""A policy's scored episodes as a source of batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict

from workbench.chat.interfaces import Generator, Sampling, Trainable, WeightReceiver
from workbench.chat.policy import ChatPolicy, sampling_with
from workbench.chat.rollouts import episodes
from workbench.distributed.ranks import on_first_rank
from workbench.distributed.sync import send_weights
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import chat_env
from workbench.runs import metrics
from workbench.tasks.correct import warn_of_unpaid_answers

# What people read in an episode, and no loss does.
NOT_TRAINED = ("row", "history", "text", "offsets")


class Rollouts:
    """Runs a sampler in a ``ChatEnv`` once for each step, with the policy's latest weights.

    Args:
        env: A ``ChatEnv`` with any transforms.
        policy: The policy that is being trained.
        sampler: The policy itself, or another generator. One that can take weights gets the
            policy's after each update.
        seed: Seeds the sampling.
        resample: How many more batches a step may draw to replace groups with no spread.

    Attributes:
        branch: For tree rollouts, a function like ``wb.branched`` that wraps the sampler.
    """

    branch: Callable[[ChatPolicy], ChatPolicy] | None = None

    def __init__(
        self, env: EnvBase, policy: Trainable, sampler: Generator, seed: int, resample: int = 0
    ) -> None:
        self.env, self.policy, self.sampler, self.resample = env, policy, sampler, resample
        self.generator = torch.Generator().manual_seed(seed)
        self._synced: tuple[Generator, int] | None = None

    def __call__(self, step: int) -> TensorDict:
        """The step's episodes. Rank 0 runs the env, and the others get what training needs."""
        own: list[TensorDict] = []

        def collect() -> TensorDict:
            batch = self.draw()
            wanted = len(batch)
            for _ in range(self.resample):
                if metrics.has_spread(batch).sum() < wanted:
                    batch = torch.cat([batch, self.draw()])
            chat_env(self.env).report_rewards(batch)
            if step == 1:
                warn_of_unpaid_answers(batch)
            own.append(batch)
            return batch.exclude(*NOT_TRAINED)

        self.sync()
        sent = on_first_rank(collect)
        return own[0] if own else sent

    def draw(self) -> TensorDict:
        """The episodes of the env's next prompts."""
        with self.acting() as actor:
            return episodes(self.env.rollout(policy=self.branch(actor) if self.branch else actor))

    @contextmanager
    def acting(self) -> Iterator[ChatPolicy]:
        """The sampler as a policy that draws from this source's random numbers."""
        sampling = Sampling(self.policy.temperature, self.generator)
        with sampling_with(self.sampler, sampling, like=self.policy) as actor:
            yield actor

    @property
    def size(self) -> int:
        """The number of episodes in one draw."""
        base = chat_env(self.env)
        return base.prompts_per_batch * base.group_size

    @property
    def max_new_tokens(self) -> int:
        with self.acting() as actor:
            return actor.max_new_tokens

    def sync(self) -> None:
        """Give the sampler the policy's weights, unless it has this version already."""
        sampler, policy = self.sampler, self.policy
        if sampler is policy or self._synced == (sampler, policy.version):
            return
        if own_way := getattr(sampler, "sync", None):  # The wrappers', or a user's own.
            on_first_rank(own_way, policy)
        elif isinstance(sampler, WeightReceiver):
            on_first_rank(send_weights, policy, sampler)
        elif hasattr(sampler, "load_weights") or hasattr(sampler, "finish_sync"):
            raise TypeError(
                f"The sampler, a {type(sampler).__name__}, would keep its first weights. To get "
                "the policy's it needs both load_weights(bucket) and finish_sync(expected, "
                "version), which may just return 0.0."
            )
        self._synced = sampler, policy.version

    def after_update(self) -> dict[str, Any]:
        self.sync()
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"env": self.env, "generator": self.generator}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The env and the generator are live objects, which the loop restores in place."""
