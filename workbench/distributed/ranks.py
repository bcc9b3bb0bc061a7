"""The processes that ``torchrun`` starts, and how they stay in step.

Every rank runs the same script on the same batches, and they split the model's work. What must
happen once, such as a rollout or a write, runs on rank 0 in ``on_first_rank``. The other ranks
meanwhile join each ``collective`` call that it makes. In a single process, all of this is a plain
call.
"""

import atexit
import itertools
import os
import pickle
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import cache, wraps
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from workbench._base.devices import pick_device

T = TypeVar("T")

_calls: dict[str, Callable[..., Any]] = {}
_known: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count()
_lock = threading.RLock()  # Transforms may call a model from several threads.
_leading = False  # Whether the other ranks are waiting for this one's calls.
_out_of_step = False  # Whether this rank has left a collective call that the others are still in.


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def rank() -> int:
    return int(os.environ["RANK"]) if count() > 1 else 0


def can_shard(device: torch.device) -> bool:
    """Whether ranks can exchange a device's tensors. gloo serves only the CPU's well."""
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    return device.type == "cpu" or backend != "gloo"


@cache
def group() -> Any:
    """Join the other ranks. This group carries messages; the default one carries the model."""
    if os.environ.get("LOCAL_WORLD_SIZE") == str(count()):  # One machine needs no open port.
        for name in {"lo", "lo0"}.intersection(name for _, name in socket.if_nameindex()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    if not dist.is_initialized():
        device, backend = pick_device(), "gloo"
        if can_shard(device) and device.type != "cpu":
            torch.accelerator.set_device_index(device.index)
            backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
        dist.init_process_group(backend)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if dist.get_world_size() != count():
        raise RuntimeError(
            f"There are {count()} ranks, but torch.distributed was set up for "
            f"{dist.get_world_size()}, as a vLLM engine in this process does. Under torchrun, "
            "start `vllm serve` and pass its url."
        )
    # A rollout may take long. A rank that dies closes its sockets, which ends the wait at once.
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def on_first_rank(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a function on rank 0 only. Every rank gets its result, or its error.

    It may use a sharded policy, without gradients. With no ``torchrun``, this is a plain call.

    Example:
        >>> rollout = wb.on_first_rank(env.rollout, policy=policy)
    """
    global _leading
    if count() == 1 or _leading:
        return function(*args, **kwargs)
    if rank():
        return _follow()
    group()
    _leading = True
    try:
        result = function(*args, **kwargs)
        message = pickle.dumps(("result", result))
    except BaseException as error:
        if not _out_of_step:
            _broadcast(pickle.dumps(("error", _portable(shared(error)))))
        raise
    finally:
        _leading = False
    _broadcast(message)
    return result


def on_each_rank(function: Callable[[], T]) -> list[T]:
    """Every rank's result of a function that needs no other rank. If one raises, all do."""
    if count() == 1:
        return [function()]
    outcomes: list[Any] = [None] * count()
    try:
        result = function()
    except Exception as error:
        dist.all_gather_object(outcomes, (None, _portable(shared(error))), group())
        raise
    dist.all_gather_object(outcomes, (result, None), group())
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def shared(error: BaseException) -> BaseException:
    """Mark an error that every rank raises at the same point, so that they can still save."""
    vars(error)["on_every_rank"] = True
    return error


def is_shared(error: BaseException) -> bool:
    return count() == 1 or vars(error).get("on_every_rank", False)


def register(thing: Any) -> None:
    """Name an object that every rank makes in the same order, for ``collective`` calls on it."""
    if _leading:
        raise RuntimeError("Every rank must shard a model. Do so outside wb.on_first_rank.")
    thing._number_on_ranks = next(_numbers)
    _known[thing._number_on_ranks] = thing


def collective(function: Callable[..., T]) -> Callable[..., T]:
    """For a function that all ranks must run together, whose first argument is registered."""

    @wraps(function)
    def call(thing: Any, *args: Any) -> T:
        global _leading, _out_of_step
        with _lock, torch.set_grad_enabled(torch.is_grad_enabled() and not _leading):
            if leading := _leading:
                order = (function.__qualname__, thing._number_on_ranks, args)
                _broadcast(pickle.dumps(("call", order)))
            _leading = False
            try:
                return function(thing, *args)
            except BaseException as error:
                _out_of_step |= not is_shared(error)
                raise
            finally:
                _leading = leading

    _calls[function.__qualname__] = call
    return call


def whole(weight: Tensor) -> Tensor:
    """A weight, detached, and gathered from the ranks if it is sharded."""
    return _gather(weight) if hasattr(weight, "full_tensor") else weight.detach()


@collective
def _gather(weight: Any) -> Tensor:
    return weight.detach().full_tensor()


@torch.no_grad()
def _follow() -> Any:
    while True:
        kind, content = pickle.loads(_broadcast(None))
        if kind == "result":
            return content
        if kind == "error":
            raise content
        name, number, args = content
        try:
            _calls[name](_known[number], *args)
        except Exception as error:
            if not is_shared(error):  # Otherwise rank 0 has it too, and decides.
                raise


def _broadcast(message: bytes | None) -> bytes:
    box: list[Any] = [message]
    dist.broadcast_object_list(box, 0, group())
    return box[0]


def _portable(error: BaseException) -> BaseException:
    try:
        return shared(pickle.loads(pickle.dumps(error)))
    except Exception:
        return shared(RuntimeError(f"{type(error).__name__}: {error}"))
