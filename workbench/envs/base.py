"""The env interface: reset, step and rollout on TensorDicts."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from workbench.envs.mdp import step_mdp
from workbench.envs.records import FLAGS, REWARDS, any_true, cloned, gather, is_group, stack, where
from workbench.envs.seeding import Seeded
from workbench.envs.specs import Composite, Spec

if TYPE_CHECKING:
    from workbench.envs.transform import Transform
    from workbench.envs.transformed import TransformedEnv

Policy = Callable[[TensorDict], TensorDict]


class EnvBase(Seeded):
    """An environment. Subclass it and write `_reset` and `_step`; the rest is optional.

    Attributes:
        batch_size: The leading shape of everything that the env takes and returns.
        batch_locked: False for an env that keeps all of its state in the TensorDict and can
            step any subset of its rows. Its `_reset` decides the batch size.
        observation_spec: A `Composite` for what `_reset` and `_step` return, less the reward
            and the end flags.
        action_spec: The spec of `"action"`. Random actions need it.
        generator: The env's own random generator, seeded by `set_seed`.
    """

    batch_size: torch.Size = torch.Size()
    batch_locked: bool = True
    observation_spec: Composite | None = None
    action_spec: Spec | None = None

    # The library's own envs set these two to save copies. `_complete`: `_reset` and `_step`
    # leave their input alone, and return new tensors with every flag in place.
    _complete = False
    _reads_only_action = False
    _last: TensorDict | None = None

    def __init__(self, batch_size: Sequence[int] = ()) -> None:
        self.batch_size = torch.Size(batch_size)

    def _reset(self, td: TensorDict | None) -> TensorDict:
        """Start episodes and return their first observations.

        `td` is what the caller gave to `reset`. If it has `"_reset"` (bool, `[*batch, 1]`), only
        those rows start again, and what is returned for the others is ignored.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a _reset(self, td) method.")

    def _step(self, td: TensorDict) -> TensorDict:
        """Apply `td["action"]` and return the observations, `"reward"` and the end flags.

        Absent flags are worked out from the others: `"done"` alone means terminated. An absent
        reward is NaN, for "not scored".
        """
        raise NotImplementedError(f"{type(self).__name__} needs a _step(self, td) method.")

    def bind(self, policy: Any) -> None:
        """Meet the policy that is about to act. `rollout` calls this before it resets."""

    def close(self) -> None:
        """Release what the env holds. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def reset(self, td: TensorDict | None = None, *, seed: int | None = None) -> TensorDict:
        """Start new episodes, and return their first observations and cleared end flags.

        Args:
            td: Anything for the env to start from. With a bool `"_reset"` entry, only those
                rows start again; the others keep their values in `td`, or else their latest.
            seed: Calls `set_seed` first.
        """
        if seed is not None:
            self.set_seed(seed)
        if td is not None and not isinstance(td, TensorDictBase):
            raise TypeError(f"reset takes a TensorDict or seed=..., not {td!r}.")
        if td is None or "_reset" not in td:
            out = self._first(td)
        else:
            size, mask = self.batch_size if self.batch_locked else td.batch_size, td["_reset"]
            if mask.dtype != torch.bool or mask.shape not in (size, (*size, 1)):
                raise ValueError(
                    f'"_reset" must be a bool tensor of shape {[*size]} or {[*size, 1]}, '
                    f"not {mask.dtype} of shape {[*mask.shape]}."
                )
            given = dict(td.items()) | {"_reset": mask.reshape(*size, 1)}
            last = {} if self._last is None else dict(self._last.items())
            if not mask.any() and last:
                return cloned(TensorDict({k: given.get(k, v) for k, v in last.items()}, size))
            out = self._first(TensorDict(given, size))
            if not mask.all():
                out = where(mask.reshape(size), out, given, last)
        if self.batch_locked:
            self._last = out.copy()
        return out

    def step(self, td: TensorDict) -> TensorDict:
        """Act on `td`, write the outcome under its `"next"` key, and return it."""
        if type(td) is not TensorDict and not isinstance(td, TensorDictBase):
            raise TypeError(f'step takes a TensorDict that holds "action", not {td!r}.')
        if self.batch_locked and td.batch_size != self.batch_size:
            raise ValueError(
                f"The env has batch size {[*self.batch_size]}, but step got {[*td.batch_size]}. "
                "Pass what reset or step_mdp returned, with the action added."
            )
        out = self._outcome(td)
        if "next" in td:  # A recurrent policy leaves its next state there.
            out = TensorDict(dict(td["next"].items()) | dict(out.items()), td.batch_size)
        if self.batch_locked:
            self._last = out
        return td.set("next", out)

    def _first(self, td: TensorDict | None) -> TensorDict:
        if self._complete:
            return self._reset(td)
        out = self._reset(None if td is None else cloned(td))
        free = not self.batch_locked and isinstance(out, TensorDictBase)
        return self._completed(out, out.batch_size if free else self.batch_size, "_reset")

    def _outcome(self, td: TensorDict) -> TensorDict:
        if self._complete:
            return self._step(td)
        return self._completed(self._step(cloned(td)), td.batch_size, "_step")

    def _completed(self, out: Any, size: Sequence[int], method: str) -> TensorDict:
        """A copy of what a subclass returned, with the reward and the flags in their shapes."""
        name = f"{type(self).__name__}.{method}"
        if not isinstance(out, TensorDictBase | dict):
            raise TypeError(f"{name} must return a TensorDict, not {out!r}.")
        if "next" in out:
            raise ValueError(f'{name} must return what goes under "next", not "next" itself.')
        try:  # The copy keeps an env that updates its tensors in place from rewriting the past.
            out = cloned(TensorDict(dict(out.items()), size))
        except RuntimeError as error:
            raise ValueError(f"{name} must return batch size {[*size]}: {error}") from error
        out.pop("_reset", None)

        def column(key: str, default: Tensor) -> Tensor:
            value = out.get(key, default)
            if not isinstance(value, Tensor) or value.numel() != default.numel():
                raise ValueError(f"{name} must give {key!r} shape {[*size, 1]}, not {value!r}.")
            return value.reshape(default.shape).to(default.dtype)

        done, terminated, truncated = (
            column(flag, torch.zeros(*size, 1, dtype=torch.bool)) for flag in FLAGS
        )
        terminated = terminated | (done & ~truncated.to(done.device))
        out["done"] = terminated | truncated.to(terminated.device)
        out["terminated"], out["truncated"] = terminated, truncated
        if method == "_step":
            out["reward"] = column("reward", torch.full((*size, 1), torch.nan))
        return out

    def rand_action(self, td: TensorDict) -> TensorDict:
        """The policy that draws `"action"` from `action_spec`."""
        if self.action_spec is None:
            raise ValueError(
                f"{type(self).__name__} has no action_spec to draw random actions from. "
                "Pass a policy, as in env.rollout(policy=policy), or set action_spec."
            )
        return td.set("action", self.action_spec.rand(td.batch_size, self.generator))

    def advance(self, td: TensorDict) -> TensorDict:
        """The input of the step after `td`: `step_mdp`, then a reset of the rows that ended."""
        done = td.get("next").get("done")
        if not any_true(done):
            return step_mdp(td)
        if done.numel() == 1 or done.all():
            return self.reset()
        kept = dict(step_mdp(td).items())
        # The env sees only the mask, as it could take a final state for one to start from.
        out = self._first(TensorDict({"_reset": done}, td.batch_size))
        others = {key: value for key, value in kept.items() if key not in out}
        if others:  # Such as a policy's memory, which starts from zero.
            out.update(TensorDict(others, td.batch_size).apply(torch.zeros_like))
        out = where(done.squeeze(-1), out, kept)
        self._last = out
        return out.copy()

    def rollout(
        self,
        max_steps: int | None = None,
        policy: Policy | None = None,
        break_when_any_done: bool = True,
        *,
        start: TensorDict | None = None,
        seed: int | None = None,
    ) -> TensorDict:
        """Reset, let a policy act, and return the steps as a TensorDict of `[*batch, time]`.

        An env that is not batch-locked runs each row to its own end. The result then has a bool
        `"valid"`; a row that ended early repeats its last step, not valid and with reward 0.

        Args:
            max_steps: The most steps to take. With None, the end of an episode stops it.
            policy: Any callable from TensorDict to TensorDict. None acts at random.
            break_when_any_done: Stop once a row ends. With False, rows reset as they end.
            start: What `reset` or `advance` returned, to go on from there with no reset.
            seed: Calls `set_seed` first.
        """
        if max_steps is not None and (not hasattr(max_steps, "__index__") or max_steps < 1):
            hint = " Pass the policy by name: rollout(policy=...)." if callable(max_steps) else ""
            raise ValueError(f"max_steps must be None or at least 1, not {max_steps!r}.{hint}")
        if max_steps is None and not break_when_any_done and self.batch_locked:
            raise ValueError("With break_when_any_done=False a rollout never ends: give max_steps.")
        if seed is not None:
            self.set_seed(seed)
        self.bind(policy)
        with session(policy):
            td = self.reset() if start is None else start.copy()
            if not self.batch_locked:
                return self._run_each_row(td, policy or self.rand_action, max_steps)
            steps = []
            while True:
                td = self.step(act(self.rand_action if policy is None else policy, td))
                steps.append(td)
                if len(steps) == max_steps or (
                    break_when_any_done and any_true(td.get("next").get("done"))
                ):
                    return stack(steps, len(self.batch_size))
                td = self.advance(td)

    def _run_each_row(self, td: TensorDict, policy: Policy, max_steps: int | None) -> TensorDict:
        if td.ndim != 1:
            raise ValueError(
                "An env with batch_locked = False must reset to one batch dimension, but "
                f"{type(self).__name__} gave {[*td.batch_size]}."
            )
        live, latest = torch.arange(len(td)), torch.zeros(len(td), dtype=torch.int64)
        steps, index, total = [], [], 0
        while True:
            td = self.step(act(policy, td))
            steps.append(td)
            latest = latest.index_put((live,), total + torch.arange(len(live)))
            index.append(latest)
            total += len(live)
            going = (~td["next", "done"]).flatten().nonzero().flatten().cpu()
            if len(steps) == max_steps or not len(going):
                break
            # Groups are replaced whole, so that no turn inherits the response of the last one.
            state = dict(td.items()) | dict(td["next"].items())
            kept = {k: v for k, v in state.items() if k not in ("next", "action", *REWARDS)}
            td, live = gather([TensorDict(kept, td.batch_size)], going, consume=False), live[going]
        rows = torch.stack(index, 1)
        out = gather(steps, rows)
        out["valid"] = valid = rows.diff(dim=1, prepend=rows[:, :1] - 1) != 0
        for key in REWARDS:
            value = out["next"].get(key, TensorDict())
            for term in value.values(True, True) if is_group(value) else [value]:
                term[~valid] = 0
        return out

    def append_transform(self, transform: "Transform") -> "TransformedEnv":
        """This env, seen through `transform`."""
        from workbench.envs.transformed import TransformedEnv

        return TransformedEnv(self, transform)


def session(policy: Any) -> AbstractContextManager[Any]:
    """The context in which a policy keeps its caches from one call to the next, if it has one."""
    method = getattr(policy, "session", None)
    return method() if callable(method) else nullcontext()


def act(policy: Policy, td: TensorDict) -> TensorDict:
    """Call a policy, which may write into `td` or return only what is new."""
    out = policy(td)
    if out is td or out is None:
        return td
    if not isinstance(out, TensorDictBase):
        raise TypeError(
            f"A policy must return a TensorDict, not a {type(out).__name__}. "
            'Wrap it, as in: lambda td: td.set("action", net(td["observation"])).'
        )
    return td.update(out)
