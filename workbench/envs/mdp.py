"""From one step's record to the next step's input."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from workbench.envs.records import FLAGS, REWARDS, Entries, Key, as_keys, is_group, path, wrap

# Keys as a tree of their parts, with True at each key's end.
Tree = dict[str, Any]


def _tree(keys: Sequence[Key]) -> Tree:
    tree: Tree = {}
    for parts in sorted(map(path, keys), key=len, reverse=True):
        node = tree
        for part in parts[:-1]:
            node = node.setdefault(part, {})
        node[parts[-1]] = True
    return tree


@lru_cache(maxsize=256)
def _plan(excluded: tuple[bool, ...], *given: Any) -> tuple[Tree, Tree]:
    """What to leave out, and the actions. A list of keys arrives as a frozenset."""
    groups = [
        default if keys is None else as_keys(list(keys) if type(keys) is frozenset else keys)
        for keys, default in zip(given, (REWARDS, FLAGS, ("action",)), strict=True)
    ]
    dropped = [key for keys, out in zip(groups, excluded, strict=True) if out for key in keys]
    return _tree(dropped), _tree(groups[-1])


def _only(td: Any, tree: Tree) -> Entries:
    out = {}
    for key, value in td.items():
        inner = tree.get(key)
        if inner is True:
            out[key] = value
        elif inner and is_group(value) and (kept := _only(value, inner)):
            out[key] = wrap(kept, value.batch_size, value)
    return out


_USUAL = _tree([*REWARDS, "action"])


def carried(old: Entries, new: Entries, drop: Tree = _USUAL) -> Entries:
    """`new` laid over `old`, less `drop`: by default, `step_mdp` on entries."""
    out = {}
    for key, value in (old | new).items():
        inner = drop.get(key)
        if inner is True:
            continue
        if type(value) is not Tensor and is_group(value):
            # Groups are always rebuilt, so that a policy's writes leave the last record alone.
            below, given = old.get(key), dict(value.items())
            # A new prompt must not inherit the response to the last one.
            alone = below is None or below is value or "prompt" in given or not is_group(below)
            merged = carried({} if alone else dict(old[key].items()), given, inner or {})
            if inner and not merged:
                continue
            value = wrap(merged, value.batch_size, value)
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
    drop, actions = _plan(
        (exclude_reward, exclude_done, exclude_action),
        frozenset(reward_keys) if type(reward_keys) is list else reward_keys,
        frozenset(done_keys) if type(done_keys) is list else done_keys,
        frozenset(action_keys) if type(action_keys) is list else action_keys,
    )
    if not keep_other:
        old = {} if exclude_action else _only(old, actions)
    out = wrap(carried(old, dict(new.items()), drop), td.batch_size)
    return out if td.device is None else out.to(td.device)
