"""Second handles on a model that share its weights.

The wrapper changes how a model runs: no dropout, tree attention, faster kernels. It does so on a
view, so the user's model is left as it was and two threads never switch it under each other.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def view(module: nn.Module, *, adapters: bool = True) -> Any:
    """New module objects over the same parameters and buffers, in evaluation mode.

    With ``adapters=False``, each peft layer is replaced by the layer that it wraps.
    """
    while not adapters and (inner := _wrapped_layer(module)) is not None:
        module = inner
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__, training=False, _compiled_call_impl=None)
    twin.__dict__["_buffers"] = dict(module._buffers)
    twin.__dict__["_modules"] = {
        name: None if child is None else view(child, adapters=adapters)
        for name, child in module._modules.items()
    }
    return twin


def causal_lm(model: Any) -> Any:
    """The transformers model inside a peft or ``torch.compile`` wrapper."""
    model = model._modules.get("_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def frozen(model: nn.Module) -> Any:
    """The model as a fixed reference. With adapters, it is the base model and shares its memory."""
    base = view(causal_lm(model), adapters=False)
    has_adapters = any(_wrapped_layer(module) is not None for module in model.modules())
    shared = {id(p): p for p in base.parameters() if has_adapters and not p.requires_grad}
    return copy.deepcopy(base, shared).requires_grad_(False)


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


def _wrapped_layer(module: nn.Module) -> nn.Module | None:
    return module._modules.get("base_layer", module._modules.get("original_module"))
