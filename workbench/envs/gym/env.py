"""Gymnasium's envs, single and vector, behind the env interface."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDict

from workbench._base.arguments import as_count
from workbench.envs.base import EnvBase
from workbench.envs.records import FLAGS, Entries, constant, own, where, wrap
from workbench.envs.seeding import derive
from workbench.envs.specs import Composite, Unbounded

try:
    import gymnasium
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
except ImportError as error:
    raise ImportError("GymEnv needs Gymnasium 1.1 or later: pip install -U gymnasium") from error

from workbench.envs.gym.spaces import reader, spec_of, writer


class GymEnv(EnvBase):
    """A Gymnasium env. With the same seed and actions, it gives Gymnasium's own trajectory.

    The observation is under `"observation"`, as a nested TensorDict for a Dict or Tuple space.
    A Discrete action is an index. In every autoreset mode, the step that ends an episode holds its
    final observation, and no step leads from one episode into the next.

    Args:
        env: An id such as `"CartPole-v1"`, an env or a vector env.
        num_envs: Make a vector env of this many, in this process. Only with an id.
        info_keys: Numbers to copy from `info` to `("info", key)`. They are NaN when absent.
        **options: For `gymnasium.make`.
    """

    _trusted = reads_only_action = True

    def __init__(
        self,
        env: str | gymnasium.Env | VectorEnv,
        *,
        num_envs: int | None = None,
        info_keys: Sequence[str] = (),
        **options: Any,
    ) -> None:
        if isinstance(env, str) and num_envs is not None:
            manual = {"autoreset_mode": AutoresetMode.DISABLED}
            env = gymnasium.make_vec(env, as_count(num_envs, "num_envs"), "sync", manual, **options)
        elif isinstance(env, str):
            env = gymnasium.make(env, **options)
        elif not isinstance(env, gymnasium.Env | VectorEnv):
            raise TypeError(f"GymEnv takes an id or a Gymnasium env, not {env!r}.")
        elif options or num_envs is not None:
            raise ValueError("num_envs and options for gymnasium.make go with an id, not an env.")
        self.env, self._vector = cast(Any, env), isinstance(env, VectorEnv)
        super().__init__([env.num_envs] if isinstance(env, VectorEnv) else [])
        if isinstance(env, VectorEnv):
            self._observations, self._actions = (
                env.single_observation_space,
                env.single_action_space,
            )
        else:
            self._observations, self._actions = env.observation_space, env.action_space
        self._same_step = isinstance(env, VectorEnv) and _resets_in_the_same_step(env)
        self._info_keys = [info_keys] if isinstance(info_keys, str) else list(info_keys)
        self.observation_spec = Composite(observation=spec_of(self._observations))
        for key in self._info_keys:
            self.observation_spec["info", key] = _Number(1)
        self.action_spec = spec_of(self._actions)
        self._connect()
        self._next_seed: int | None = None
        # In same-step mode: the rows that Gymnasium has already reset, and what it returned.
        self._early: tuple[Any, dict[str, Any]] | None = None

    def _connect(self) -> None:
        self._read = reader(self._observations, self.batch_size)
        self._write = writer(self._actions, self.batch_size)
        # Most steps of a discrete task end nothing, and pay one of a few rewards.
        self._usual = {
            reward: self._flagged({"reward": constant(reward, self.batch_size)}, False, False)
            for reward in (() if self._info_keys else (-1.0, 0.0, 1.0))
        }

    def _entries(self, observation: Any, info: Mapping[str, Any]) -> dict[str, Any]:
        entries = {"observation": self._read(observation)}
        if self._info_keys:
            numbers = {}
            for key in self._info_keys:
                there = info.get(f"_{key}", True) if self._vector else True
                value = np.where(there, info.get(key, np.nan), np.nan).astype(np.float32)
                numbers[key] = torch.from_numpy(
                    np.broadcast_to(value, self.batch_size)[..., None].copy()
                )
            entries["info"] = TensorDict(numbers, self.batch_size)
        return entries

    def _flagged(self, entries: Entries, terminated: Any, truncated: Any) -> Entries:
        size = self.batch_size
        if self._vector and isinstance(terminated, np.ndarray):
            flags = np.array([terminated | truncated, terminated, truncated], bool)[..., None]
            entries.update(zip(FLAGS, map(torch.from_numpy, flags), strict=True))
        elif terminated or truncated:
            said = True, terminated, truncated
            entries.update(zip(FLAGS, (constant(bool(each), size) for each in said), strict=True))
        else:
            entries["done"] = entries["terminated"] = entries["truncated"] = constant(False, size)
        return entries

    def _reset(self, td: TensorDict | None) -> TensorDict:
        entries = self._flagged(self._restart(td), False, False)
        return wrap(entries if self._trusted else own(entries), self.batch_size)

    def _restart(self, td: TensorDict | None) -> Entries:
        seed, self._next_seed = self._next_seed, None
        early, self._early = self._early, None
        if not self._vector:
            return self._entries(*self.env.reset(seed=seed))
        mask = None if td is None else td.get("_reset", None)
        rows = np.ones(self.batch_size, bool) if mask is None else mask.numpy(force=True).flatten()
        if early and seed is None:
            rows = rows & ~early[0]
            if not rows.any():
                return early[1]
        if not rows.all() and not isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            raise ValueError(f"{self.env} cannot reset single rows. {_USE_SYNC}")
        options = None if rows.all() else {"reset_mask": rows}
        return self._entries(*self.env.reset(seed=seed, options=options))

    def step_entries(self, root: Entries, size: torch.Size) -> Entries:
        action = self._write(root.get("action"))
        observation, reward, terminated, truncated, info = self.env.step(action)
        if type(reward) in (int, float) and not (terminated or truncated):
            usual = self._usual.get(reward)
            if usual:
                return {"observation": self._read(observation), **usual}
        entries = self._entries(observation, info)
        if self._same_step:
            entries = self._with_final(entries, terminated | truncated, info)
        entries["reward"] = torch.from_numpy(np.array(reward, np.float32).reshape(*size, 1))
        return self._flagged(entries, terminated, truncated)

    def _with_final(self, entries: dict[str, Any], ended: Any, info: Any) -> dict[str, Any]:
        """Put back the final observations that a same-step reset has replaced."""
        self._early = (ended, entries) if ended.any() else None
        if not self._early:
            return entries
        like = info["final_obs"][ended][0]
        rows = [final if end else like for final, end in zip(info["final_obs"], ended, strict=True)]
        empty: Any = gymnasium.vector.utils.create_empty_array(self._observations, len(rows))
        batch = gymnasium.vector.utils.concatenate(self._observations, rows, empty)
        final = self._entries(batch, info.get("final_info", {}))
        return where(torch.from_numpy(ended), final, entries)

    def set_seed(self, seed: int) -> None:
        """Seed the next reset, as `env.reset(seed=seed)` does in Gymnasium, and random actions."""
        super().set_seed(seed)
        self._next_seed = int(seed)
        self._actions.seed(derive(seed, 0))

    def _generators(self) -> list[Any]:
        core = self.env.unwrapped
        return [env.np_random for env in core.envs] if hasattr(core, "envs") else [core.np_random]

    def state_dict(self) -> dict[str, Any]:
        """The generators, which decide the episodes to come. An episode under way is not saved."""
        if isinstance(self.env.unwrapped, AsyncVectorEnv):
            raise ValueError("The state of an AsyncVectorEnv cannot be saved. Use wb.ParallelEnv.")
        states = [generator.bit_generator.state for generator in self._generators()]
        return super().state_dict() | {"gymnasium": states, "next_seed": self._next_seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._next_seed, self._early = state["next_seed"], None
        for generator, saved in zip(self._generators(), state["gymnasium"], strict=True):
            generator.bit_generator.state = saved

    def close(self) -> None:
        self.env.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_read", "_write", "_usual"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    def __repr__(self) -> str:
        return f"GymEnv({self.env.spec.id if self.env.spec else self.env})"


class _Number(Unbounded):
    """An entry of `info`, which is NaN where the env left it out."""

    def _allowed(self, value: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(value, dtype=torch.bool)


_USE_SYNC = "Use wb.GymEnv(id, num_envs=n), or make_vec(..., vectorization_mode='sync')."


def _resets_in_the_same_step(env: VectorEnv) -> bool:
    """Raises for a vector env whose rows cannot be kept from stepping across a reset."""
    core = env.unwrapped
    mode = getattr(core, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
    if mode != AutoresetMode.SAME_STEP and not isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        raise ValueError(f"{env} cannot reset single rows on request. {_USE_SYNC}")
    if mode == AutoresetMode.NEXT_STEP and not getattr(core, "shared_memory", True):
        raise ValueError(
            "An AsyncVectorEnv without shared memory resets twice in next-step mode. "
            "Build it with autoreset_mode=AutoresetMode.DISABLED."
        )
    return mode == AutoresetMode.SAME_STEP
