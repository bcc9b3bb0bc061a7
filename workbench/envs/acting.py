"""Call a policy."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, runtime_checkable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from workbench.envs.records import FLAGS, Entries, snapshot, wrap

Policy = Callable[[TensorDict], TensorDict]


@runtime_checkable
class Tempered(Protocol):
    """A policy that samples at a temperature. A plain function around such a policy is not one."""

    temperature: float


def tokenizer_of(model: object) -> Any:
    """The tokenizer of a policy or a scorer. One of the user's own may have none."""
    return getattr(getattr(model, "format", None), "tokenizer", None)


def session(policy: Policy | None) -> AbstractContextManager[Any]:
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


class Actor:
    """Calls a policy on entries, and keeps it from rewriting the steps that are already recorded.

    The policy gets copies until it has shown, for a few steps, that it neither changes its input
    in place nor reuses its output's memory. From then on, a cheap check takes their place.
    """

    def __init__(self, policy: Policy, size: torch.Size) -> None:
        self.policy, self.size = policy, size
        self._trials: float = 3
        self._made: list[Tensor] = []

    def __call__(self, root: Entries) -> Entries:
        if self._trials or (before := _versions(root)) is None:
            return self._on_copies(root)
        out = dict(act(self.policy, wrap(root, self.size)).items())
        if (after := _versions(root) or []) != before:
            key = next(key for key, a, b in zip(root, before, after, strict=True) if a != b)
            if key in FLAGS:  # It may be the False that all steps share.
                root[key].fill_(False)
            raise ValueError(
                f"The policy changed {key!r} in place, which rewrote the step before. "
                f"Set a new tensor instead, as in td[{key!r}] = td[{key!r}] * 2."
            )
        return out

    def _on_copies(self, root: Entries) -> Entries:
        given = snapshot(root)
        before = _versions(given)
        out = dict(act(self.policy, wrap(dict(given), self.size)).items())
        if 0 < self._trials < math.inf:
            made = [value for key, value in out.items() if value is not given.get(key)]
            harmless = (
                None not in (before, _versions(out))
                and _versions(given) == before
                and all(given[key].equal(root[key]) for key in root)  # numpy bumps no version.
                and not any(a.data_ptr() == b.data_ptr() for a in made for b in self._made)
            )
            self._trials, self._made = self._trials - 1 if harmless else math.inf, made
        return snapshot(out)


def _versions(entries: Entries) -> list[int] | None:
    """How often each tensor has been written to, or None if some entry keeps no such count."""
    try:
        return [value._version for value in entries.values()]
    except (AttributeError, RuntimeError):  # Not a tensor, or one from inference mode.
        return None
