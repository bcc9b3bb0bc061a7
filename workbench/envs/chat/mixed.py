"""``MixedEnv``: several chat envs that feed one run."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from tensordict import TensorDict

from workbench._base.arguments import as_count
from workbench.chat.rollouts import episodes
from workbench.envs.acting import Policy
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import ChatEnv, chat_env
from workbench.envs.chat.prompts import as_rows, own_copy
from workbench.envs.chat.tools import Toolbox
from workbench.envs.graph.transformed import TransformedEnv
from workbench.envs.seeding import derive


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "A MixedEnv only gives whole episodes, to GRPOTrainer, wb.evaluate or its own rollout. It "
        "takes no transforms, steps or RolloutWorkers: give those to one of its envs."
    )


class _Totals(ChatEnv):
    """What a trainer reads of a mixture's envs taken together."""

    shuffle = seed = system = max_turns = max_total_tokens = None  # type: ignore[assignment]
    tools = Toolbox((), 1.0, 1)
    bind = _reset = _step = _refuse

    def __init__(self, envs: Mapping[str, ChatEnv]) -> None:
        self.envs = envs
        as_count(self.group_size, "group_size")

    @property
    def prompts(self) -> list[dict[str, Any]]:
        rows = []
        for name, env in self.envs.items():
            for row in map(own_copy, env.prompts):
                row["env"] = name
                rows.append(row)
        return rows

    @property
    def prompts_per_batch(self) -> int:  # type: ignore[override]
        return sum(env.prompts_per_batch for env in self.envs.values())

    @property
    def group_size(self) -> int:  # type: ignore[override]
        sizes = {name: env.group_size for name, env in self.envs.items()}
        if len(set(sizes.values())) != 1:
            raise ValueError(f"A MixedEnv takes envs by name, with one group_size, not {sizes}.")
        return max(sizes.values())

    def report_rewards(self, batch: TensorDict) -> None:
        for index, env in enumerate(self.envs.values()):
            env.report_rewards(batch[(batch["group"] % len(self.envs) == index).nonzero()[:, 0]])


class MixedEnv(TransformedEnv):
    """Several chat envs as one, each with its own prompts, rewards, tools and turns.

    A batch holds a batch of each env, and no two envs share a group id. An env's reward is logged
    as ``rewards/NAME``, and its terms as ``rewards/NAME/TERM``. A held-out row names its env in
    the column ``env``.

    Args:
        **envs: The envs by name, each with its rewards, and all with the same ``group_size``.
    """

    envs: dict[str, TransformedEnv]
    append_transform = _refuse
    _held_out: list[Any] | None = None

    def __init__(self, **envs: EnvBase) -> None:
        super().__init__(_Totals({name: chat_env(env) for name, env in envs.items()}))
        if bare := [name for name, env in envs.items() if type(env) is ChatEnv]:
            raise ValueError(f"The env {bare[0]!r} gives no reward. Append a wb.Reward to it.")
        vars(self)["envs"] = {  # Plain assignment would go to the base env, which has that name.
            name: env if isinstance(env, TransformedEnv) else TransformedEnv(env)
            for name, env in envs.items()
        }

    @property
    def transforms(self) -> tuple[Any, ...]:  # type: ignore[override]
        """Those of all the envs."""
        return tuple(transform for env in self.envs.values() for transform in env.transforms)

    @property
    def prompts(self) -> list[Any]:
        """The rows of all the envs, each with its env's name."""
        return self._held_out or chat_env(self).prompts

    def rollout(self, max_steps: int | None = None, policy: Policy | None = None) -> TensorDict:  # type: ignore[override]
        """A batch of each env in turn, as ``wb.episodes`` gives it."""
        parts, terms = [], []
        for index, (name, env) in enumerate(self.envs.items()):
            parts.append(part := episodes(env.rollout(max_steps, policy)))
            part["group"] = part["group"] * len(self.envs) + index
            own = dict(part.pop("rewards", {}).items())
            terms.append({name: part["reward"]} | {f"{name}/{k}": v for k, v in own.items()})
            if self._held_out:
                terms[-1]["correct"] = own.get("correct", part["reward"])
        shared = [key for key in parts[0].keys() if all(key in part for part in parts)]  # noqa: SIM118
        batch: TensorDict = torch.cat([part.select(*shared) for part in parts])
        unscored = [torch.full_like(part["reward"], torch.nan) for part in parts]
        for key in {key: None for own in terms for key in own}:
            cells = [own.get(key, nan) for own, nan in zip(terms, unscored, strict=True)]
            batch["rewards", key] = torch.cat(cells)
        if not self._held_out:
            return batch
        owners = torch.tensor([list(self.envs).index(row["env"]) for row in self._held_out])
        return batch[owners.repeat_interleave(self.group_size).argsort(stable=True).argsort()]

    def with_prompts(self, rows: Iterable[Any], group_size: int = 1) -> "MixedEnv":
        """A like env whose every batch is exactly ``rows``, each in the env that it names."""
        rows, names = as_rows(rows), list(self.envs)
        if strays := [i for i, row in enumerate(rows) if row.get("env") not in names]:
            raise ValueError(f"prompts[{strays[0]}] needs a column 'env' that is one of {names}.")
        shares = {name: [row for row in rows if row["env"] == name] for name in names}
        mixed = MixedEnv(
            **{n: self.envs[n].with_prompts(own, group_size) for n, own in shares.items() if own}
        )
        mixed._held_out = rows
        return mixed

    def without_shaping(self) -> "MixedEnv":
        return MixedEnv(**{name: env.without_shaping() for name, env in self.envs.items()})

    def bind(self, policy: Policy | None) -> None:
        for env in self.envs.values():
            env.bind(policy)

    def set_seed(self, seed: int) -> None:
        for index, env in enumerate(self.envs.values()):
            env.set_seed(derive(seed, index))

    def state_dict(self) -> dict[str, Any]:
        """Each env's name and state."""
        return {"names": list(self.envs), "envs": [env.state_dict() for env in self.envs.values()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("names") != list(self.envs):
            raise ValueError(
                f"The state is of the envs {state.get('names')}, not {list(self.envs)}. Give the "
                "same envs in the same order."
            )
        for env, own in zip(self.envs.values(), state["envs"], strict=True):
            env.load_state_dict(own)

    def close(self) -> None:
        for env in self.envs.values():
            env.close()

    def __repr__(self) -> str:
        return f"MixedEnv({', '.join(f'{name}={env!r}' for name, env in self.envs.items())})"

    def _repr_html_(self) -> str:
        return "".join(env._repr_html_() for env in self.envs.values())
