"""Gymnasium's spaces as specs, and their values as tensors and back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NonTensorData, TensorDict
from tensordict.utils import is_non_tensor

from workbench.envs.records import copied, is_group, objects
from workbench.envs.specs import Bounded, Categorical, Composite, NonTensor, Spec

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def _parts(space: Any) -> dict[Any, Any] | None:
    """The spaces inside a Dict or a Tuple, by what indexes their values."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def _dtype(space: Any) -> np.dtype[Any]:
    # torch has few operations on unsigned integers wider than a byte.
    wide = space.dtype.kind == "u" and space.dtype.itemsize > 1
    return np.dtype(np.int64) if wide or isinstance(space, spaces.Discrete) else space.dtype


def spec_of(space: Any) -> Spec:
    """The spec of a space. A Tuple's parts are named "0", "1" and so on."""
    if (parts := _parts(space)) is not None:
        return Composite({str(key): spec_of(part) for key, part in parts.items()})
    if not isinstance(space, _ARRAYS):
        return NonTensor(str if isinstance(space, spaces.Text) else object, sample=space.sample)
    dtype = torch.from_numpy(np.zeros(1, _dtype(space))).dtype
    if isinstance(space, spaces.Box):
        low, high = (bound.astype(_dtype(space)) for bound in (space.low, space.high))
        return Bounded(low, high, space.shape, dtype)
    if isinstance(space, spaces.MultiBinary):
        return Categorical(2, space.shape, dtype)
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return Categorical(int(space.n))
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return Bounded(space.start, space.start + count - 1, space.shape, dtype)


def reader(space: Any, batch_size: Sequence[int]) -> Callable[[Any], Any]:
    """A function that copies a value, or a vector env's batch of values, into an entry."""
    if (parts := _parts(space)) is not None:
        readers = {key: reader(part, batch_size) for key, part in parts.items()}
        return lambda value: TensorDict(
            {str(key): read(value[key]) for key, read in readers.items()}, batch_size
        )
    if isinstance(space, _ARRAYS):
        dtype = _dtype(space)
        return lambda value: torch.from_numpy(np.asarray(value, dtype).copy())
    if batch_size:
        return lambda values: objects(copied(values))
    return lambda value: NonTensorData(data=copied(value), batch_size=())


def writer(space: Any, batch_size: Sequence[int]) -> Callable[[Any], Any]:
    """A function that turns an entry into what Gymnasium's `step` takes."""
    if (parts := _parts(space)) is not None:
        writers = {key: writer(part, batch_size) for key, part in parts.items()}

        def write_parts(entry: Any) -> Any:
            if not is_group(entry):
                raise ValueError(f'"action" must be a TensorDict for {space}, not {entry!r}.')
            values = {key: write(entry.get(str(key))) for key, write in writers.items()}
            return values if isinstance(space, spaces.Dict) else tuple(values.values())

        return write_parts
    if not isinstance(space, _ARRAYS):

        def write_objects(entry: Any) -> Any:
            if not is_non_tensor(entry):
                raise ValueError(f'"action" must hold a value of {space}, not {entry!r}.')
            return entry.tolist()

        return write_objects
    shape = torch.Size([*batch_size, *(space.shape or ())])
    count, whole = shape.numel(), space.dtype.kind != "f"
    single = isinstance(space, spaces.Discrete) and not batch_size

    def write(action: Any) -> Any:
        if single and type(action) is torch.Tensor and type(index := action.tolist()) is int:
            return index
        if not isinstance(action, torch.Tensor) or not (
            action.shape == shape
            or (
                action.numel() == count
                and action.squeeze().shape == torch.empty(shape).squeeze().shape
            )
        ):
            got = f"shape {[*action.shape]}" if isinstance(action, torch.Tensor) else repr(action)
            raise ValueError(
                f'"action" must be a tensor of shape {[*shape]} for {space}, not {got}.'
            )
        if whole and action.is_floating_point() and not action.equal(action.round()):
            raise ValueError(f'"action" must hold whole numbers for {space}, not {action}.')
        if single:
            return int(action.item())
        action = action.float() if action.dtype == torch.bfloat16 else action
        return action.numpy(force=True).astype(space.dtype).reshape(shape)

    return write
