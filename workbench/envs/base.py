"""The env interface: reset, step and rollout on TensorDicts."""

from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDict, TensorDictBase

from workbench._base.arguments import as_count
from workbench.envs.acting import Actor, Policy, act, session
from workbench.envs.mdp import carried
from workbench.envs.outputs import completed
from workbench.envs.records import (
    FLAGS,
    REWARDS,
    Entries,
    any_true,
    cloned,
    constant,
    gather,
    is_group,
    over_cleared,
    own,
    snapshot,
    stack_entries,
    where,
    wrap,
)
from workbench.envs.seeding import Seeded
from workbench.envs.specs import Composite, Spec


class _Itself:
    """An attribute whose value is its owner. Unlike a property, it can be set."""

    def __get__(self, owner: object, kind: type | None = None) -> object:
        return self if owner is None else owner


class EnvBase(Seeded):
    """An environment. Subclass it and write `_reset` and `_step`; the rest is optional.

    `reset`, `step` and `advance` are built on `reset_entries`, `step_entries` and
    `advance_entries`, which do the same on plain dicts whose tensors nobody may change in place.
    Rollouts and envs that wrap others call those, to spare a TensorDict and a copy at each step.

    Attributes:
        batch_size: The leading shape of everything that the env takes and returns.
        batch_locked: False for an env that keeps all of its state in the TensorDict and can
            step any subset of its rows. Its `_reset` decides the batch size.
        observation_spec: A `Composite` for what `_reset` and `_step` return, less the reward
            and the end flags.
        action_spec: The spec of `"action"`. Random actions need it.
        generator: The env's own random generator, seeded by `set_seed`.
        reads_only_action: Whether a step ignores the rest of its input, which then need not be
            sent to a worker or kept through transforms.
        base_env: The env under any transforms, so usually the env itself.
        transforms: Empty, except in a `TransformedEnv`.
        times_reset: How often it has been reset. A collector compares the base env's count with
            the last that it saw, to learn that other code has used the env.
    """

    batch_size: torch.Size = torch.Size()
    batch_locked: bool = True
    observation_spec: Composite | None = None
    action_spec: Spec | None = None
    reads_only_action = False
    base_env: "EnvBase" = _Itself()  # type: ignore[assignment]
    transforms: tuple[Any, ...] = ()
    times_reset = 0

    # The library's own envs set this to skip copies and checks: their hooks leave the input alone,
    # and return every flag, in tensors that they will not change.
    _trusted = False
    _last: Entries | None = None  # The latest output, which a partial reset keeps for other rows.
    _with_transform: ClassVar[Callable[..., "EnvBase"]]  # See this package's `__init__`.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in vars(cls).keys() & {"reset", "step"}:
            raise TypeError(
                f"{cls.__name__} defines {name}, which rollouts would not call. Name it _{name}: "
                "it takes and returns a TensorDict. Wrap a Gymnasium env in wb.GymEnv."
            )
        mine, checked = vars(cls), EnvBase.step_entries
        step_entries = mine.get("step_entries", checked)
        if "_trusted" not in mine and mine.keys() & {"_reset", "_step"}:
            cls._trusted, cls.reads_only_action = False, mine.get("reads_only_action", False)
            cls.step_entries = step_entries  # type: ignore[method-assign]
        if step_entries is not checked:  # A subclass's `_step` can then call `super()._step`.
            cls._step = partialmethod(_step_through, step_entries)  # type: ignore[method-assign,assignment]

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

    def bind(self, policy: Policy | None) -> None:
        """Meet the policy that is about to act. `rollout` calls this before it resets."""

    def end_rollout(self) -> None:
        """Release what unfinished episodes hold. Every rollout of separate rows ends with this."""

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
        given = None if td is None else dict(td.items())
        size = self.batch_size if self.batch_locked or td is None else td.batch_size
        if given is None or "_reset" not in given:
            out, size = self.reset_entries(given, size)
        else:
            mask, last = given["_reset"], self._last or {}
            if mask.dtype != torch.bool or mask.shape not in (size, (*size, 1)):
                raise ValueError(
                    f'"_reset" must be a bool tensor of shape {[*size]} or {[*size, 1]}, '
                    f"not {mask.dtype} of shape {[*mask.shape]}."
                )
            if mask.any() or not last:
                out, size = self.reset_entries(given | {"_reset": mask.reshape(*size, 1)}, size)
            else:
                out = carried({}, last)
            if not mask.all():
                out = where(mask.reshape(size), out, given, last)
        self._last = out if self.batch_locked else None
        return wrap(own(out), size)

    def step(self, td: TensorDict) -> TensorDict:
        """Act on `td`, write the outcome under its `"next"` key, and return it."""
        if type(td) is not TensorDict and not isinstance(td, TensorDictBase):
            raise TypeError(f'step takes a TensorDict that holds "action", not {td!r}.')
        root = self._entries_of(td)
        out = self.step_entries(root, td.batch_size)
        self._last = out if self.batch_locked else None
        # A recurrent policy leaves its next state under "next".
        left = dict(root["next"].items()) if "next" in root else {}
        return td.set("next", wrap(left | own(out), td.batch_size))

    def _entries_of(self, td: TensorDict) -> Entries:
        if self.batch_locked and td.batch_size != self.batch_size:
            raise ValueError(
                f"The env has batch size {[*self.batch_size]}, but got {[*td.batch_size]}. "
                "Pass what reset or step_mdp returned, with the action added."
            )
        return dict(td.items())

    def reset_entries(self, given: Entries | None, size: torch.Size) -> tuple[Entries, torch.Size]:
        """What `_reset` returns for `given`, with every end flag, and its batch size."""
        self.times_reset += 1
        if given is not None:
            td = TensorDict(given if self._trusted else snapshot(given), size)
        out = self._reset(None if given is None else td)
        if not self.batch_locked and isinstance(out, TensorDictBase):
            size = out.batch_size
        return dict(out.items()) if self._trusted else completed(out, size, self, "_reset"), size

    def step_entries(self, root: Entries, size: torch.Size) -> Entries:
        """What goes under `"next"`. An env may write this in place of `_step`, to skip checks."""
        if self._trusted:
            return dict(self._step(wrap(root, size)).items())
        return completed(self._step(wrap(snapshot(root), size)), size, self, "_step")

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
        root = dict(td.items())
        out, size = self.advance_entries(root, dict(root.pop("next").items()), td.batch_size)
        return wrap(own(out), size)

    def advance_entries(
        self, root: Entries, outcome: Entries, size: torch.Size
    ) -> tuple[Entries, torch.Size]:
        """The next step's input and its batch size, from a step's input and outcome."""
        done = outcome["done"]
        if not any_true(done):
            return carried(root, outcome), size
        if done.numel() == 1 or done.all():
            out, size = self.reset_entries(None, self.batch_size)
        else:
            # The env sees only the mask, as it could take a final state for one to start from.
            kept, new = carried(root, outcome), self.reset_entries({"_reset": done}, size)[0]
            # What a reset does not give, such as a policy's memory, starts from zero.
            new = over_cleared(new, kept)
            out = where(done.squeeze(-1), {k: v for k, v in new.items() if k not in FLAGS}, kept)
            out |= dict.fromkeys(FLAGS, constant(False, size).to(done.device))
        self._last = out if self.batch_locked else None
        return carried({}, out), size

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
        if callable(max_steps):
            raise ValueError("max_steps comes first. Pass the policy by name: rollout(policy=...).")
        max_steps = None if max_steps is None else as_count(max_steps, "max_steps")
        if max_steps is None and not break_when_any_done and self.batch_locked:
            raise ValueError("With break_when_any_done=False a rollout never ends: give max_steps.")
        if seed is not None:
            self.set_seed(seed)
        self.bind(policy)
        with session(policy):
            td = self.reset() if start is None else start.copy()
            return self.rollout_from(td, policy, max_steps, break_when_any_done)

    def rollout_from(
        self,
        td: TensorDict,
        policy: Policy | None,
        max_steps: int | None = None,
        break_when_any_done: bool = True,
    ) -> TensorDict:
        """The steps of `rollout(start=td)`, for a caller that has already bound the policy."""
        if not self.batch_locked:
            try:
                return self._run_each_row(td, policy, max_steps)
            finally:
                self.base_env.end_rollout()
        root, size = self._entries_of(td), self.batch_size
        roots, outcomes, never = [], [], constant(False, size)
        actor = None if policy is None else Actor(policy, size)
        while True:
            root = actor(root) if actor else dict(self.rand_action(wrap(root, size)).items())
            outcome = self.step_entries(root, size)
            if "next" in root:
                outcome = dict(root.pop("next").items()) | outcome
            roots.append(root)
            outcomes.append(outcome)
            ended = outcome["done"] is not never and any_true(outcome["done"])
            if len(roots) == max_steps or (ended and break_when_any_done):
                break
            root = self.advance_entries(root, outcome, size)[0] if ended else carried(root, outcome)
        self._last = outcome
        dim, size = len(size), torch.Size([*size, len(roots)])
        return wrap(
            stack_entries(roots, dim) | {"next": wrap(stack_entries(outcomes, dim), size)}, size
        )

    def _run_each_row(
        self, td: TensorDict, policy: Policy | None, max_steps: int | None
    ) -> TensorDict:
        if td.ndim != 1:
            raise ValueError(
                "An env with batch_locked = False must reset to one batch dimension, but "
                f"{type(self).__name__} gave {[*td.batch_size]}."
            )
        live, latest = torch.arange(len(td)), torch.zeros(len(td), dtype=torch.int64)
        steps, index, total = [], [], 0
        while True:
            td = self.step(cloned(act(self.rand_action if policy is None else policy, td)))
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

    def append_transform(self, transform: Any) -> "EnvBase":
        """A `TransformedEnv`: this env, seen through a `Transform`."""
        return EnvBase._with_transform(self, transform)


def _step_through(env: EnvBase, step_entries: Callable[..., Entries], td: TensorDict) -> TensorDict:
    return wrap(own(step_entries(env, dict(td.items()), td.batch_size)), td.batch_size)
