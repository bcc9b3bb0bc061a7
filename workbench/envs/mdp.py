"""From one step's record to the next step's input."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from workbench.envs.records import FLAGS, REWARDS, Key, as_keys, is_group, path, rebuilt

# A tree of key parts, in which True marks an entry to leave out.
Dropped = dict[str, Any]


@lru_cache(maxsize=256)
def _tree(keys: tuple[Key, ...]) -> Dropped:
    tree: Dropped = {}
    for parts in sorted(map(path, keys), key=len, reverse=True):
        node = tree
        for part in parts[:-1]:
            node = node.setdefault(part, {})
        node[parts[-1]] = True
    return tree


def _merge(old: dict[str, Any], new: dict[str, Any], drop: Dropped) -> dict[str, Any]:
    out = {}
    for key, value in (old | new).items():
        inner = drop.get(key)
        if inner is True:
            continue
        if type(value) is not Tensor and is_group(value):
            # Groups are always rebuilt, so that a policy's writes leave the last record alone.
            below = old.get(key) if key in new else None
            given = dict(value.items())
            # A new prompt must not inherit the response to the last one.
            kept = dict(below.items()) if is_group(below) and "prompt" not in given else {}  # type: ignore[union-attr]
            merged = _merge(kept, given, inner or {})
            if inner and not merged:
                continue
            value = rebuilt(value, merged, value.batch_size)
        out[key] = value
    return out


def step_mdp(
    td: TensorDict,
    *,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: Key | Sequence[Key] | None = None,
    done_keys: Key | Sequence[Key] | None = None,
    action_keys: Key | Sequence[Key] | None = None,
) -> TensorDict:
    """The input of the next step: what is under `"next"`, moved to the root.

    The result shares its tensors with `td`, but none of its structure.

    Args:
        td: What `env.step` returned.
        keep_other: Keep the root's entries that `"next"` does not replace.
        exclude_reward: Leave out `reward_keys`, by default `"reward"` and `"rewards"`.
        exclude_done: Leave out `done_keys`, by default the three end flags.
        exclude_action: Leave out `action_keys`, by default `"action"`.
    """
    old = dict(td.items())
    new = old.pop("next", None)
    if new is None:
        raise KeyError(f'step_mdp needs "next", but got only {list(old)}. Call env.step first.')
    actions = ("action",) if action_keys is None else as_keys(action_keys)
    drop = actions if exclude_action else ()
    if exclude_reward:
        drop += REWARDS if reward_keys is None else as_keys(reward_keys)
    if exclude_done:
        drop += FLAGS if done_keys is None else as_keys(done_keys)
    if not keep_other:
        old = {} if exclude_action else dict(td.select(*actions, strict=False).items())
    return TensorDict(_merge(old, dict(new.items()), _tree(drop)), td.batch_size, td.device)
