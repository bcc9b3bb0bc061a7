"""Second handles on a model that share its weights.

The wrapper changes how a model runs: no dropout, tree attention, faster kernels. It does so on a
view, so the user's model is left as it was and two threads never switch it under each other.
"""

import copy
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from workbench.distributed.sync import causal_lm


def view(module: nn.Module, *, adapters: bool = True) -> Any:
    """New module objects over the same parameters and buffers, in evaluation mode.

    With ``adapters=False``, each LoRA layer is replaced by the layer that it wraps.
    """
    while not adapters and (inner := module._modules.get("base_layer")) is not None:
        module = inner
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__, training=False, _compiled_call_impl=None)
    twin.__dict__["_buffers"] = dict(module._buffers)
    twin.__dict__["_modules"] = {
        name: None if child is None else view(child, adapters=adapters)
        for name, child in module._modules.items()
    }
    for name in ("forward", "_old_forward"):  # Set on the instance, as accelerate's hooks do.
        own = module.__dict__.get(name)
        if isinstance(own, MethodType) and own.__self__ is module:
            twin.__dict__[name] = MethodType(own.__func__, twin)
        elif isinstance(own, partial) and own.args[:1] == (module,):
            twin.__dict__[name] = partial(own.func, twin, *own.args[1:], **own.keywords)
    return twin


def frozen(model: nn.Module) -> Any:
    """The model as it is now, fixed. With adapters, the frozen base is shared and not copied."""
    adapters = {name: w for name, w in model.named_parameters() if "lora_" in name}
    # New adapters change nothing, so they are switched off, which saves their arithmetic.
    off = bool(adapters) and not any(
        w.any() for name, w in adapters.items() if "lora_A" not in name
    )
    twin = view(causal_lm(model), adapters=not off)
    shared = {id(w): w for w in twin.parameters() if adapters and not w.requires_grad}
    return copy.deepcopy(twin, shared).requires_grad_(False)


def checkpoint_layers(model_view: nn.Module) -> None:
    """Recompute a view's layers in the backward pass. transformers would only in training mode."""
    for module in model_view.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)


@torch.no_grad()
def fingerprint(model: nn.Module) -> torch.Tensor:
    """Changes when the weights do. Version counters would miss ``.data`` and fused optimisers."""
    sums = []
    for weight in model.parameters():
        with torch.autocast(weight.device.type, enabled=False):
            columns = torch.arange(1, weight.shape[-1:].numel() + 1, device=weight.device).sin()
            sums.append((weight.reshape(-1, len(columns)).float() @ columns).cpu())
    return torch.cat(sums)
