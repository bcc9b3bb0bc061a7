"""An object that is built in a Ray actor, and calls to it that never wait without end."""

import io
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from workbench._base.terminal import without_escapes
from workbench.cluster.start import check_room, gpu_count
from workbench.envs.channel import TensorPickler

# The least time that an actor gets to be placed and to build its object: it may fetch a model.
START_SECONDS = 900.0
_gpus: WeakKeyDictionary["Actor", float] = WeakKeyDictionary()  # What each open actor asked for.


class ActorLostError(RuntimeError):
    """A Ray actor died, or did not answer in time."""


class Actor:
    """A handle on ``make()`` in another process. A copy of the handle reaches the same object.

    Args:
        make: Builds the object, at the first call and again after a restart.
        name: What errors call it.
        options: Ray's actor options, such as ``num_gpus``.
    """

    def __init__(self, make: Callable[[], Any], name: str, options: Mapping[str, Any]) -> None:
        try:
            recipe = _pack(make)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"What builds {name} cannot be sent to another process: {error}. Make that "
                "object inside the function."
            ) from error
        check_room(options, 1)
        self.name, self._handle = name, _host().options(**options).remote(recipe)
        self._session, _gpus[self] = _session(), options.get("num_gpus") or 0

    @property
    def reachable(self) -> bool:
        """Whether this process still uses the Ray that the actor was made in."""
        return _session() == self._session

    def submit(self, function: Callable[..., Any], *args: Any, shared: Sequence[Any] = ()) -> Any:
        """Queue ``function(object, *args, *shared)``, where ``shared`` come from ``share``."""
        self._ray()
        return self._handle.call.remote(_pack((function, args)), *shared)

    def share(self, value: Any) -> Any:
        """Put a value in the object store, where any number of actors read its arrays."""
        return self._ray().put(value)

    def result(self, call: Any, timeout: float) -> Any:
        """What a queued call returns. What it raises is raised here, with its traceback."""
        from ray.exceptions import GetTimeoutError, RayError, RayTaskError

        ray = self._ray()
        try:
            return pickle.loads(ray.get(call, timeout=timeout))
        except RayTaskError as error:  # Ray colours its text, whether or not for a terminal.
            plain = RayTaskError(self.name, without_escapes(str(error)), error.cause)
            raise plain.as_instanceof_cause() from None
        except GetTimeoutError:
            raise ActorLostError(
                f"{self.name} gave no answer in {timeout:g} s. If it is only slow, raise timeout. "
                "If it never started, check that Ray has the resources for it."
            ) from None
        except RayError as error:
            raise ActorLostError(
                f"{self.name} died. It may have been killed, or run out of memory."
            ) from error

    def close(self) -> None:
        """End the process, whatever it is doing."""
        _gpus.pop(self, None)
        if self.reachable:
            self._ray().kill(self._handle)

    def _ray(self) -> Any:
        import ray

        if not self.reachable:  # Ray would start a new cluster, with its own defaults.
            raise RuntimeError(f"{self.name} ended with ray.shutdown(). Make a new one.")
        return ray


def with_gpus(options: Mapping[str, Any], count: int) -> Mapping[str, Any]:
    """Options that spread ``count`` actors over the free GPUs, unless ``num_gpus`` is given.

    An actor that asks for no GPU sees them all, so each would put its model on the first.
    """
    taken = sum(share for actor, share in list(_gpus.items()) if actor.reachable)
    if "num_gpus" in options or (free := math.floor(gpu_count() - taken)) < 1:
        return options
    share = math.floor(1000 / math.ceil(count / free)) / 1000
    return {"num_gpus": share, "num_cpus": 0, **options}  # Ray would add a CPU to a GPU.


def as_timeout(seconds: float) -> float:
    if not isinstance(seconds, int | float) or not 0 < seconds < float("inf"):
        raise ValueError(f"timeout must be a number of seconds above 0, not {seconds!r}.")
    return seconds


class _Host:
    def __init__(self, recipe: bytes) -> None:
        self._recipe = recipe
        self._object: Any = None

    def call(self, message: bytes, *shared: Any) -> bytes:
        if self._object is None:  # An error here reaches the caller. In __init__, it is a death.
            self._object = pickle.loads(self._recipe)()
        function, args = pickle.loads(message)
        return _pack(function(self._object, *args, *shared))


@cache
def _host() -> Any:
    import ray

    return ray.remote(_Host)


def _session() -> str | None:
    import ray

    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else None


def _pack(message: Any) -> bytes:
    """Torch's own pickling is slow for many small tensors, and sends a view's whole storage."""
    stream = io.BytesIO()
    TensorPickler(stream, 5).dump(message)
    return stream.getvalue()
