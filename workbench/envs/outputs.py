"""Bring what a user's env returned into the form that the rest relies on."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from workbench.envs.records import Entries, constant, device_of, snapshot


def completed(returned: Any, size: torch.Size, env: object, method: str) -> Entries:
    """The entries of what `method` returned, with the reward and the flags in their shapes.

    They are copies, so that an env that updates its values in place cannot rewrite the past.
    """
    name, shape = f"{type(env).__name__}.{method}", (*size, 1)
    if type(returned) is not TensorDict or returned.batch_size != size:
        if not isinstance(returned, TensorDictBase | dict):
            raise TypeError(f"{name} must return a TensorDict, not {returned!r}.")
        try:
            returned = TensorDict(dict(returned.items()), size)
        except RuntimeError as error:
            raise ValueError(f"{name} must return batch size {[*size]}: {error}") from error
    out = snapshot(returned)
    out.pop("_reset", None)
    if "next" in out:
        raise ValueError(f'{name} must return what goes under "next", not "next" itself.')

    def column(key: str, dtype: torch.dtype) -> Any:
        value = out.get(key)
        if value is None or (
            type(value) is Tensor and value.shape == shape and value.dtype == dtype
        ):
            return value
        if not isinstance(value, Tensor) or value.numel() != size.numel():
            raise ValueError(f"{name} must give {key!r} shape {[*shape]}, not {value!r}.")
        return value.reshape(shape).to(dtype)

    done, terminated, truncated = (
        column(k, torch.bool) for k in ("done", "terminated", "truncated")
    )
    if done is not None:
        done = done if truncated is None else done & ~truncated
        terminated = done if terminated is None else terminated | done
    if terminated is not None and truncated is not None:
        done = terminated | truncated
    else:
        never = constant(False, size).to(device_of(out))
        terminated = never if terminated is None else terminated
        truncated = never if truncated is None else truncated
        done = truncated if terminated is never else terminated
    out["done"], out["terminated"], out["truncated"] = done, terminated, truncated
    if method == "_step":
        reward = column("reward", torch.float32)
        out["reward"] = (
            torch.full(shape, torch.nan, device=done.device) if reward is None else reward
        )
    return out
