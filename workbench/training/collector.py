"""Batches of experience from an env and a policy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self, cast

import torch
from tensordict import TensorDict

from workbench._base.arguments import as_count
from workbench.chat.policy import ChatPolicy
from workbench.envs.acting import Policy
from workbench.envs.base import EnvBase
from workbench.envs.batched import Maker, make_env
from workbench.envs.records import concatenate, stack
from workbench.envs.seeding import derive
from workbench.training.collector_runner import Runner


class Collector:
    """Runs a policy in an env without gradients, and yields batches as you iterate.

    A batch of frames is `[*env.batch_size, time]`, and episodes go on from one batch to the next.
    A batch of episodes is `[frames]`, with whole episodes one after another. Each frame has its
    episode's number under `("collector", "traj_ids")`. A `ChatEnv` needs no size: a batch is one
    rollout as `wb.episodes` gives it, and each episode counts as one frame.

    Args:
        env: An env, or a function that makes one. Workers need the function.
        policy: Any callable from TensorDict to TensorDict. None acts at random.
        frames_per_batch: The size of a batch, in steps over all rows and workers.
        episodes_per_batch: The size of a batch, in episodes. Give this or `frames_per_batch`.
        total_frames: Stop after the batch that reaches this many. By default, never.
        buffer: Anything with `extend(td)`. It gets each batch flat, a row's steps in order.
        workers: The number of processes, each with its own env and a copy of the policy. A batch
            of frames then has a leading dimension of this size. With 0, it runs in this process.
        device: Where the policy takes its input.
        storing_device: Where batches go.
        seed: Seeds the env, or each worker's env and torch generator.

    Attributes:
        frames: How many frames it has yielded.
    """

    def __init__(
        self,
        env: EnvBase | Callable[[], EnvBase],
        policy: Policy | None = None,
        *,
        frames_per_batch: int | None = None,
        episodes_per_batch: int | None = None,
        total_frames: int | None = None,
        buffer: Any = None,
        workers: int = 0,
        device: str | torch.device | None = None,
        storing_device: str | torch.device | None = None,
        seed: int | None = None,
    ) -> None:
        sizes = {"frames_per_batch": frames_per_batch, "episodes_per_batch": episodes_per_batch}
        workers = as_count(workers, "workers", least=0)
        total_frames = None if total_frames is None else as_count(total_frames, "total_frames")
        for name, size in sizes.items():
            if size is not None and as_count(size, name) % (workers or 1):
                raise ValueError(f"{name} must be a multiple of {workers} workers, not {size}.")
        if buffer is not None and not callable(getattr(buffer, "extend", None)):
            raise TypeError(f"buffer needs an extend method, as a ReplayBuffer has: {buffer!r}.")
        if not callable(env) and (workers or not isinstance(env, EnvBase)):
            raise TypeError(
                f"Expected {'a function that makes an env' if workers else 'an env'}, not {env!r}. "
                'For example: lambda: wb.GymEnv("CartPole-v1").'
            )
        self.policy, self.buffer, self.total_frames = policy, buffer, total_frames
        self.storing_device, self.frames = storing_device, 0
        self._count, self._stacks = workers, frames_per_batch is not None
        self._owns_env = not isinstance(env, EnvBase)
        frames, episodes = (size and size // (workers or 1) for size in sizes.values())
        if not workers:
            self.env = env if isinstance(env, EnvBase) else make_env(env)
            self._runner = Runner(self.env, policy, frames, episodes, device, seed)
            return
        from workbench.envs.workers import Workers

        def start(seed: int, index: int) -> Runner:
            own = make_env(maker, derive(seed, 0))
            runner = Runner(own, policy, frames, episodes, device, seed, (index, workers))
            runner.set_policy(policy)
            return runner

        maker, seed = cast(Maker, env), int(torch.randint(2**31, ())) if seed is None else seed
        self._workers = Workers([partial(start, derive(seed, i), i) for i in range(workers)])

    def collect(self) -> TensorDict:
        """The next batch, whatever `total_frames` says."""
        if self._count:
            parts = list(self._each("collect").values())
            batch = stack(parts, 0) if self._stacks else concatenate(parts)
        else:
            batch = self._runner.collect()
        if self.storing_device is not None:
            batch = batch.to(self.storing_device)
        if self.buffer is not None:
            self.buffer.extend(batch if batch.ndim == 1 else batch.reshape(-1))
        self.frames += batch.numel()
        return batch

    def __iter__(self) -> Iterator[TensorDict]:
        while self.total_frames is None or self.frames < self.total_frames:
            yield self.collect()

    def update_policy(self, policy: Policy | None = None) -> None:
        """Give the workers the policy as it is now, or switch to another, from the next batch on.

        Workers get the weights and settings of a language model, and a new copy of any other
        policy. In this process the live policy acts, so only a switch does anything.
        """
        same = policy is None or policy is self.policy
        policy = self.policy = self.policy if policy is None else policy
        model = getattr(policy, "model", None) if isinstance(policy, ChatPolicy) else None
        if not self._count:
            self._runner.policy = policy
        elif same and isinstance(model, torch.nn.Module):
            plain = {k: v for k, v in vars(policy).items() if isinstance(v, int | float | str)}
            self._each("update_policy", dict(model.state_dict()), plain)
        else:
            self._each("set_policy", policy)

    def _each(self, method: str, *args: Any) -> dict[int, Any]:
        return self._workers.call(method, dict.fromkeys(range(self._count), args))

    def close(self) -> None:
        """End the workers, and close an env that the collector made. Closing twice is harmless."""
        if self._count:
            self._workers.close()
        elif self._owns_env:
            self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
