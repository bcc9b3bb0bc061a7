"""Several envs as one batch, in this process or in one process each."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from workbench._base.arguments import as_count
from workbench.envs.acting import Policy
from workbench.envs.base import EnvBase
from workbench.envs.records import Entries, any_true, stack_entries, wrap
from workbench.envs.seeding import derive
from workbench.envs.specs import Unbounded

Maker = Callable[[], EnvBase]


def make_env(maker: Maker, torch_seed: int | None = None) -> EnvBase:
    """Call `maker`, in a worker after seeding torch, and check what it gives."""
    if torch_seed is not None:
        torch.manual_seed(torch_seed)
    env = maker()
    if not isinstance(env, EnvBase):
        raise TypeError(f"make_env must return an env, not {env!r}. Wrap Gymnasium's in wb.GymEnv.")
    return env


def _describe(env: EnvBase) -> tuple[Any, ...]:
    if not env.batch_locked:
        raise ValueError(
            f"{type(env).__name__} decides its own batch size, so it cannot be batched again. "
            "To run it in several processes, use wb.Collector(..., workers=n)."
        )
    return env.batch_size, env.observation_spec, env.action_spec, env.reads_only_action


def _rows(entries: Entries, n: int) -> list[Entries]:
    columns = {key: value.unbind(0) for key, value in entries.items()}
    return [{key: column[i] for key, column in columns.items()} for i in range(n)]


class _BatchedEnv(EnvBase):
    _trusted = True

    def __init__(self, n: int, make_env: Maker | Sequence[Maker]) -> None:
        self._n = n = as_count(n, "The number of envs")
        makers = list(make_env) if isinstance(make_env, list | tuple) else [make_env] * n
        if len(makers) != n or not all(map(callable, makers)):
            raise TypeError(
                f"Expected a function that makes an env, or a list of {n}, not {make_env!r}. "
                'For example: lambda: wb.GymEnv("CartPole-v1").'
            )
        self._start(makers)
        try:
            first, *others = self._all(_describe)
            for i, other in enumerate(others, 1):
                if _layout(other) != _layout(first):
                    raise ValueError(
                        f"The envs of a batch must be alike, but env 0 has the batch size and "
                        f"specs {first[:3]}, and env {i} has {other[:3]}."
                    )
        except BaseException:
            self.close()
            raise
        super().__init__([n, *first[0]])
        self.observation_spec, self.action_spec = first[1:3]
        self._row_size, self._only_actions = first[0], all(each[3] for each in (first, *others))
        self.reads_only_action = self._trusted and self._only_actions

    def _start(self, makers: Sequence[Any]) -> None:
        raise NotImplementedError

    def _call(self, method: Any, args: Mapping[int, Any]) -> dict[int, Any]:
        raise NotImplementedError

    def _all(self, method: Any, *args: Any) -> list[Any]:
        return list(self._call(method, dict.fromkeys(range(self._n), args)).values())

    def _reset(self, td: TensorDict | None) -> TensorDict:
        size, given = self._row_size, dict[int, Any]()
        for i, row in enumerate(_rows({} if td is None else dict(td.items()), self._n)):
            mask = row.get("_reset")
            if mask is None or not any_true(~mask):
                row.pop("_reset", None)
                given[i] = row or None, size
            elif any_true(mask):
                given[i] = row, size
        if not given:
            raise ValueError('"_reset" marks no row, and the env has not been reset before.')
        out = self._call("reset_entries", given)
        ignored = next(iter(out.values()))
        rows = [out.get(i, ignored)[0] for i in range(self._n)]
        return wrap(stack_entries(rows, 0), self.batch_size)

    def step_entries(self, root: Entries, size: torch.Size) -> Entries:
        needed = [key for key in root if (key == "action" if self._only_actions else key != "next")]
        rows = _rows({key: root[key] for key in needed}, self._n)
        out = self._call("step_entries", {i: (row, self._row_size) for i, row in enumerate(rows)})
        return stack_entries(list(out.values()), 0)

    def set_seed(self, seed: int) -> None:
        """Row `i` gets `seed + i`, as in Gymnasium's vector envs."""
        super().set_seed(seed)
        self.generator.manual_seed(derive(seed, 0))
        width = self.batch_size[1:].numel()
        self._call("set_seed", {i: (seed + i * width,) for i in range(self._n)})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"envs": self._all("state_dict")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["envs"]) != self._n:
            raise ValueError(f"The state is of {len(state['envs'])} envs, but there are {self._n}.")
        super().load_state_dict(state)
        self._call("load_state_dict", {i: (part,) for i, part in enumerate(state["envs"])})


def _layout(value: Any) -> Any:
    """What must match for envs to stack: keys, shapes and dtypes."""
    if isinstance(value, Mapping):
        return {key: _layout(spec) for key, spec in value.items()}
    if type(value) is tuple:
        return value[0], _layout(value[1]), _layout(value[2])
    return (value.shape, value.dtype) if isinstance(value, Unbounded) else None


class SerialEnv(_BatchedEnv):
    """`n` envs as one of batch size `[n]`, stepped in turn in this process.

    Args:
        n: The number of envs.
        make_env: A function or class that makes one, or a list with one for each.

    Attributes:
        envs: The envs.
    """

    def _start(self, makers: Sequence[Any]) -> None:
        self.envs = [make_env(maker) for maker in makers]
        if len({id(env.base_env) for env in self.envs}) < len(self.envs):
            raise ValueError(
                "make_env returned the same env twice. It must make a new one each time."
            )

    def _call(self, method: Any, args: Mapping[int, Any]) -> dict[int, Any]:
        if callable(method):
            return {i: method(self.envs[i], *each) for i, each in args.items()}
        return {i: getattr(self.envs[i], method)(*each) for i, each in args.items()}

    def bind(self, policy: Policy | None) -> None:
        self._all("bind", policy)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class ParallelEnv(_BatchedEnv):
    """`n` envs as one of batch size `[n]`, each in its own process. It gives what `SerialEnv` does.

    Classes and lambdas from a notebook cell work, and a script needs no main guard. Close it, or
    use it in a `with` block. The policy stays in this process, so the envs are bound to None.

    Args:
        n: The number of envs.
        make_env: A function or class that makes one, or a list with one for each.
    """

    def _start(self, makers: Sequence[Any]) -> None:
        from workbench.envs.workers import Workers

        seeds = torch.randint(2**31, (len(makers),)).tolist()
        self._workers = Workers(
            [partial(make_env, *each) for each in zip(makers, seeds, strict=True)]
        )

    def _call(self, method: Any, args: Mapping[int, Any]) -> dict[int, Any]:
        return self._workers.call(method, args)

    def bind(self, policy: Policy | None) -> None:
        self._all("bind", None)

    def close(self) -> None:
        self._workers.close()
