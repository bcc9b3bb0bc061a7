"""A replay buffer that several processes share."""

import copy
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any, Self

import torch
from tensordict import TensorDict

from workbench.buffers.replay_buffer import BatchTransform, ReplayBuffer
from workbench.buffers.samplers import Sampler
from workbench.buffers.storage import Storage
from workbench.cluster.actor import START_SECONDS, Actor, ActorLostError, as_timeout


class RayReplayBuffer:
    """A ``ReplayBuffer`` in a Ray actor, with the same arguments, methods and results.

    Pass it to a Ray task or actor, and that reaches the same items. The storage, the sampler and
    the transforms move to the actor: read and set their attributes through ``buffer.storage`` and
    ``buffer.sampler``. Folders are on the actor's machine.

    Args:
        options: Ray's actor options, such as ``memory``.
        timeout: The most seconds to wait for a call.
    """

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler | None = None,
        batch_size: int | None = None,
        *,
        transform: BatchTransform | None = None,
        seed: int | None = None,
        options: Mapping[str, Any] | None = None,
        timeout: float = 600.0,
    ) -> None:
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        make = partial(
            _Served, _recipe(storage), sampler, batch_size, transform=transform, seed=seed
        )
        vars(self)["_timeout"] = as_timeout(timeout)
        vars(self)["_actor"] = actor = Actor(make, "The replay buffer's actor", options or {})
        actor.result(actor.submit(len), max(timeout, START_SECONDS))

    def __getattr__(self, name: str) -> Any:
        if name in ("storage", "sampler"):
            return _Part(self._call, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(ReplayBuffer, name, None)):
            return lambda *args, **kwargs: self._call(methodcaller(name, *args, **kwargs))
        return self._call(getattr, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._call(setattr, name, value)

    def __len__(self) -> int:
        return self._call(len)

    def __getitem__(self, index: Any) -> TensorDict:
        return self._call(ReplayBuffer.__getitem__, index)

    def __iter__(self) -> Iterator[TensorDict]:
        key = uuid.uuid4().hex
        try:
            while (batch := self._call(_Served.next_batch, key)) is not None:
                yield batch
        finally:
            if self._actor.reachable:  # An abandoned pass may be collected after Ray has gone.
                self._actor.submit(_Served.end_pass, key)

    def __repr__(self) -> str:
        return f"Ray{self._call(repr)}"

    def _repr_html_(self) -> str:
        return self._call(ReplayBuffer._repr_html_)

    def append_transform(self, transform: BatchTransform) -> Self:
        """Adds a function that is applied in the actor, to everything that is read."""
        self._call(_Served.change, "append_transform", transform)
        return self

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the buffer, in the format of ``ReplayBuffer.save``."""
        self._call(ReplayBuffer.save, Path(folder).expanduser().absolute())

    def load(self, folder: str | os.PathLike[str]) -> Self:
        """Replaces the contents with what either kind of buffer saved, and returns self."""
        self._call(_Served.change, "load", Path(folder).expanduser().absolute())
        return self

    def close(self) -> None:
        """Ends the actor, and with it the items, for every process that shares them."""
        self._actor.close()

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return self._actor.result(self._actor.submit(function, *args), self._timeout)
        except ActorLostError as error:
            error.add_note(
                "A closed or dead buffer has lost its items. Load a save into a new one."
            )
            raise


def _recipe(storage: Storage) -> tuple[type[Storage], dict[str, Any]]:
    """A storage's class and settings. What ``reset`` makes, such as native memory, stays behind."""
    if not isinstance(storage, Storage):
        raise TypeError(f"storage must be like LazyTensorStorage(1000), not {storage!r}.")
    (blank := copy.copy(storage)).reset()
    return type(storage), {k: v for k, v in vars(storage).items() if vars(blank)[k] is v}


class _Served(ReplayBuffer):
    def __init__(self, recipe: Any, *args: Any, **kwargs: Any) -> None:
        storage = object.__new__(recipe[0])
        vars(storage).update(recipe[1])
        storage.reset()
        super().__init__(storage, *args, **kwargs)
        self._passes: dict[str, Iterator[TensorDict]] = {}

    def next_batch(self, key: str) -> TensorDict | None:
        return next(self._passes.setdefault(key, iter(self)), None)

    def end_pass(self, key: str) -> None:
        self._passes.pop(key, None)

    def change(self, method: str, argument: Any) -> None:
        getattr(self, method)(argument)  # It returns the buffer, which must stay here.

    def set_part(self, part: str, name: str, value: Any) -> None:
        setattr(getattr(self, part), name, value)


class _Part:
    """The attributes of the actor's storage or sampler."""

    def __init__(self, call: Callable[..., Any], part: str) -> None:
        vars(self).update(_call=call, _part=part)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._call(attrgetter(f"{self._part}.{name}"))

    def __setattr__(self, name: str, value: Any) -> None:
        self._call(_Served.set_part, self._part, name, value)
