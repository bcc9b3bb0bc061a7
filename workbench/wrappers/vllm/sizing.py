"""How much of a device an engine takes, so that a trainer of the same model fits beside it."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch

from workbench._base import devices
from workbench.wrappers.memory import USED, cached_token, gib

_WORKSPACE = 3 << 29  # A pass's activations and logits, and CUDA graphs. It does not sleep.
_FEWEST_TOKENS = 4096
_MOST_TOKENS = {"accelerator": 1 << 18, "host": 1 << 15}
# The bytes for each weight that a trainer holds between its passes, from the most to the least:
# float32 with gradients and Adam's moments, LoRA on a float32 or a 16-bit base, and no trainer.
_TRAINERS = (16, 4.4, 2.4, 0)


@dataclass(frozen=True)
class Room:
    """A device's memory in bytes. ``held`` is what this process has there already."""

    free: int
    held: int
    total: int
    is_host: bool = False

    @classmethod
    def on(cls, device: torch.device) -> "Room":
        free = devices.free_memory(device)
        if not devices.is_asynchronous(device):
            return cls(free, psutil.Process().memory_info().rss, 0, is_host=True)
        module = torch.get_device_module(device)
        return cls(free, module.memory_allocated(device), module.mem_get_info(device)[1])


def memory_options(model: Any, room: Room, options: dict[str, Any]) -> dict[str, Any]:
    """Defaults for ``vllm.LLM`` that suit its other ``options``. ``model`` may have no weights.

    The trainer may not be loaded yet, and its optimiser is empty until the first step. So room is
    kept for the largest kind of trainer that could fit.
    """
    if "gpu_memory_utilization" in options:
        return {}  # vLLM would ignore it if the cache had a size.
    count = model.num_parameters()
    element = 4 if str(options["dtype"]).endswith(("float", "float32")) else 2
    cards = options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1)
    fixed = count * element // cards + (0 if room.is_host else _WORKSPACE)
    token = cached_token(model, element)

    if not (cache := options.get("kv_cache_memory_bytes")):
        context = options.get("max_model_len")
        least = token * max(_FEWEST_TOKENS, context if isinstance(context, int) else 0)
        if not room.is_host and fixed + least > room.free:
            raise MemoryError(
                f"vLLM needs at least {gib(fixed + least)} for this model, and {gib(room.free)} is "
                "free. Run `vllm serve` on another GPU and pass its url, or sample with "
                "transformers. To try anyway, set gpu_memory_utilization in engine_options."
            )
        spares = (USED * room.free - fixed - max(0, n * count - room.held) for n in _TRAINERS)
        spare = next((spare for spare in spares if spare >= least), 0)
        # The rest is for a reference or a reward model, and for training if the engine stays awake.
        share = int(spare / (2 if options.get("enable_sleep_mode") else 4))
        most = token * _MOST_TOKENS["host" if room.is_host else "accelerator"]
        cache = max(least, min(share, most))
    if room.is_host:
        return {"kv_cache_memory_bytes": cache}
    # vLLM refuses more rows than the cache has states for, and a recurrent state is large.
    row = token * (512 if getattr(model, "_is_stateful", False) else 64)
    return {
        "kv_cache_memory_bytes": cache,
        "max_num_seqs": max(1, min(cache // row, 256, options.get("max_num_batched_tokens", 256))),
        # With a sized cache, this is only the share that vLLM insists on finding free.
        "gpu_memory_utilization": min(fixed + cache, USED * room.free) / room.total,
    }
