"""Second handles on a model that share its weights.

The wrapper changes how a model runs: no dropout, tree attention, faster kernels. It does so on a
view, so the user's model is left as it was and two threads never switch it under each other.
"""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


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


def checkpoint_layers(model_view: nn.Module) -> None:
    """Recompute a view's layers in the backward pass. transformers would only in training mode."""
    for module in model_view.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
