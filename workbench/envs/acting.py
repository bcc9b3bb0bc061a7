"""Call a policy."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from workbench.envs.records import Entries, snapshot, wrap

Policy = Callable[[TensorDict], TensorDict]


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


def act_on_copies(policy: Policy, root: Entries, size: torch.Size) -> Entries:
    """`act`, safe from a policy that changes its input in place or reuses its output's memory."""
    given = snapshot(root)
    out = dict(act(policy, wrap(dict(given), size)).items())
    # A group that it was given may have new entries.
    new = {k: v for k, v in out.items() if v is not given.get(k) or type(v) is not torch.Tensor}
    return out | snapshot(new)
