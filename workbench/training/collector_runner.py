"""The work behind a `Collector`: one env, one policy, and the episodes under way."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from tensordict import TensorDict

from workbench.chat.interfaces import Trainable
from workbench.chat.rollouts import episodes as chat_episodes
from workbench.distributed import sync
from workbench.envs.acting import Policy, act, session
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import ChatEnv
from workbench.envs.records import concatenate, device_of

TRAJECTORY = ("collector", "traj_ids")


class Runner:
    """Collects batches of `frames` or of `episodes`, as one of several workers `(index, count)`."""

    def __init__(
        self,
        env: EnvBase,
        policy: Policy | None,
        frames: int | None,
        episodes: int | None,
        device: Any,
        seed: int | None,
        place: tuple[int, int] = (0, 1),
    ) -> None:
        self.rows, self.chat = env.batch_size.numel(), isinstance(env.base_env, ChatEnv)
        if self.chat and (frames or episodes):
            raise ValueError(
                "A ChatEnv's batch is prompts_per_batch x group_size episodes. Set those, and "
                "leave out frames_per_batch and episodes_per_batch."
            )
        if not self.chat and (frames is None) == (episodes is None):
            raise ValueError("Give either frames_per_batch or episodes_per_batch.")
        if frames and not env.batch_locked:
            raise ValueError("This env runs whole episodes. Give episodes_per_batch instead.")
        if frames and frames % self.rows:
            raise ValueError(
                f"frames_per_batch must be a multiple of {self.rows * place[1]}, the number of "
                f"envs, not {frames * place[1]}."
            )
        if seed is not None:
            env.set_seed(seed)
        self.env, self.policy, self.frames, self.episodes = env, policy, frames, episodes
        self.device = None if device is None else torch.device(device)
        self.index, self.count = place
        self.td: TensorDict | None = None
        self.resets = 0  # The env's count of them when `td` was current.
        self.numbered = 0  # Episodes that have been given an id.
        self.ids = torch.zeros(0, dtype=torch.int64)  # Of each row's current episode.
        self.unfinished: dict[int, list[TensorDict]] = {}
        self.finished: deque[TensorDict] = deque()

    def _new_ids(self, n: int) -> torch.Tensor:
        self.numbered += n
        return torch.arange(self.numbered - n, self.numbered) * self.count + self.index

    @property
    def _act(self) -> Policy | None:
        if self.policy is None or self.device is None:
            return self.policy
        return partial(self._act_on_device, self.policy)

    def _act_on_device(self, policy: Policy, td: TensorDict) -> TensorDict:
        moved = td.to(self.device).copy()
        before, home = dict(moved.items()), device_of(td)
        for key, value in act(policy, moved).items():
            if before.get(key) is not value or not isinstance(value, torch.Tensor):
                td.set(key, value.to(home))
        return td

    @torch.no_grad()
    def collect(self) -> TensorDict:
        """The next batch."""
        if self.chat:
            batch = chat_episodes(self.env.rollout(policy=self.policy))
            batch["group"] = batch["group"] * self.count + self.index
            return batch.set(TRAJECTORY, self._new_ids(len(batch)))
        self.env.bind(self.policy)
        with session(self.policy):
            if self.frames:
                return self._steps(self.frames // self.rows, False)
            assert self.episodes is not None
            while len(self.finished) < self.episodes:
                self._finish_some()
        return concatenate([self.finished.popleft() for _ in range(self.episodes)])

    def _steps(self, most: int | None, stop_at_end: bool) -> TensorDict:
        # New episodes start after an error, an interrupt, or another's use of the env.
        env, td, self.td = self.env, self.td, None
        if td is None or self.resets != env.base_env.times_reset:
            td, self.ids, self.unfinished = env.reset(), self._new_ids(self.rows), {}
        batch = env.rollout_from(td, self._act, most, stop_at_end)
        ended = batch["next", "done"].reshape(self.rows, -1).cpu()
        # The ids that rows take when they start again, given out in the order of time.
        fresh = torch.full(ended.shape[::-1], -1).masked_scatter(
            ended.T, self._new_ids(int(ended.sum()))
        )
        ids = torch.cat([self.ids[None], fresh]).cummax(0).values.T
        self.ids, self.td = ids[:, -1], env.advance(batch[..., -1])
        self.resets = env.base_env.times_reset
        return batch.set(TRAJECTORY, ids[:, :-1].reshape(batch.batch_size).clone())

    def _finish_some(self) -> None:
        if not self.env.batch_locked:
            rollout = self.env.rollout_from(self.env.reset(), self._act)
            for row, number in zip(rollout.unbind(0), self._new_ids(len(rollout)), strict=True):
                row = row[: int(row["valid"].sum())].exclude("valid")
                self.finished.append(row.set(TRAJECTORY, number.repeat(len(row))))
            return
        batch = self._steps(None, True)
        rows = [batch] if batch.ndim == 1 else batch.reshape(self.rows, -1).unbind(0)
        for i, row in enumerate(rows):
            self.unfinished.setdefault(i, []).append(row)
            if row["next", "done"][-1]:
                self.finished.append(concatenate(self.unfinished.pop(i)))

    def set_policy(self, policy: Policy | None) -> None:
        """In a worker: act with this copy, whose generator must not repeat the other copies'."""
        self.policy = policy
        if isinstance(generator := getattr(policy, "generator", None), torch.Generator):
            generator.manual_seed(int(torch.randint(2**31, ())))

    def update_policy(self, weights: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """In a worker: bring the copy of the policy up to date."""
        sync.copy_state(weights, cast(Trainable, self.policy).model)
        vars(self.policy).update(settings)

    def close(self) -> None:
        self.env.close()
