"""Counting what a model keeps for its backward pass, for any architecture, adapter and dtype."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from workbench.wrappers import live
from workbench.wrappers.base import _context_length

_counted: WeakKeyDictionary[nn.Module, tuple[object, tuple[int, int]]] = WeakKeyDictionary()


def saved(model: Any, autocast: torch.dtype | None, is_padded: bool) -> tuple[int, int] | None:
    """The bytes that autograd keeps for each token and once for a pass; None if a pass fails."""
    weights = [(weight.requires_grad, weight.dtype, weight.device) for weight in model.parameters()]
    key = live.setup(model), weights, autocast, is_padded
    if model not in _counted or _counted[model][0] != key:
        context = _context_length(model.config.get_text_config()) or 128
        tokens = min(64 if is_padded else 4, context // 2)  # Recurrent layers pad to chunks of 64.
        try:
            short, long = (_in_pass(model, autocast, count) for count in (tokens, 2 * tokens))
        except Exception:  # Memory has run out, or the model or a hook allows no gradient.
            return None
        _counted[model] = key, (max(long - short, 0) // tokens, max(2 * short - long, 0))
    return _counted[model][1]


def _in_pass(model: Any, autocast: torch.dtype | None, tokens: int) -> int:
    device = model.get_input_embeddings().weight.device
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        address = tensor.untyped_storage().data_ptr()
        if tensor.device == device and address not in weights:
            kept[address] = tensor.detach()

    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.random.fork_rng(devices=[]),
            live.precision(device.type, autocast),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
        ):
            # Equal tokens go to the same experts, however many they are.
            live.plain_logits(model, torch.zeros(tokens, dtype=torch.long))
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
    finally:
        kept.clear()  # A hook that keeps an output keeps the graph, and with it `keep`.
