"""A decoding step through a layer that nobody has changed, as one run of native kernels.

With few rows, calling modules and making tensors would take a third as long as the arithmetic.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench._native.tree import Kernels
from workbench.wrappers import kernels
from workbench.wrappers.tree import attention, fused
from workbench.wrappers.tree.shortcuts import Tape


def use(trunk: nn.Module, native: Kernels, tape: Tape | None) -> None:
    """Change each such layer of a view. It must be one that ``fused.serves``."""
    for name, layer in trunk.named_modules():
        if fused.part_of(layer) == "DecoderLayer" and _is_unchanged(layer):
            layer.__dict__["forward"] = _Layer(native, name, layer, tape)


def _is_unchanged(layer: Any) -> bool:
    if fused.part_of(layer.mlp) != "MLP":
        return False
    others = (module for module in layer.modules() if module is not layer.mlp.act_fn)
    return all(fused.part_of(module) or kernels.is_stock_linear(module) for module in others)


class _Layer:
    def __init__(self, native: Kernels, name: str, layer: Any, tape: Tape | None) -> None:
        self._native, self._tape, self._stock = native, tape, layer.forward
        self._dim, self._scale = layer.self_attn.head_dim, layer.self_attn.scaling
        self._parts: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
        for path, part in layer.named_modules(prefix=name):
            own = {key: w.detach().numpy() for key, w in part.named_parameters(recurse=False)}
            key = path.rpartition(".")[2]
            if type(part) is nn.Linear:
                self._parts[key] = partial(self._linear, path, own["weight"].T, own.get("bias"))
            elif fused.part_of(part) == "RMSNorm":
                self._parts[key] = partial(self._norm, own["weight"], part.variance_epsilon)

    def __call__(self, hidden_states: Tensor, **inputs: Any) -> Tensor:
        mask, parts, rows = inputs["attention_mask"], self._parts, hidden_states.shape[1]
        if mask.run.kernels is None or not kernels.wins(rows):
            return self._stock(hidden_states, **inputs)
        x = hidden_states.numpy()[0]
        cos, sin = (angles.numpy()[0] for angles in inputs["position_embeddings"])

        normed, heads = parts["input_layernorm"](x), []
        for kind in "qkv":
            head = parts[f"{kind}_proj"](normed).reshape(rows, -1, self._dim)
            if kind != "v":
                plain = parts[f"{kind}_norm"](head) if f"{kind}_norm" in parts else head
                self._native.rotate(plain, cos, sin, 1, head := np.empty_like(plain))
            heads.append(torch.from_numpy(head))
        mixed = attention.attend_nodes(heads[0], heads[1], heads[2], mask, self._scale)
        x = x + parts["o_proj"](mixed.numpy().reshape(rows, -1))

        normed = parts["post_attention_layernorm"](x)
        gate = parts["gate_proj"](normed)
        self._native.swiglu(gate, parts["up_proj"](normed), gated := np.empty_like(gate))
        return torch.from_numpy((x + parts["down_proj"](gated))[None])

    def _norm(self, weight: np.ndarray, epsilon: float, x: np.ndarray) -> np.ndarray:
        self._native.rms_norm(x, weight, epsilon, out := np.empty(x.shape, np.float32))
        return out

    def _linear(
        self, name: str, transposed: np.ndarray, bias: np.ndarray | None, x: np.ndarray
    ) -> np.ndarray:
        out = np.empty((len(x), transposed.shape[1]), np.float32)
        self._native.matmul(x, transposed, out, False)
        if bias is not None:
            out += bias
        if self._tape is not None:
            self._tape.write(name, out[None])
        return out
