"""Llama's layer on a CPU, with one native kernel for each run of small torch operations.

A view's norm, MLP and attention get a ``forward`` that calls the same child modules as their own
does, so adapters work as before. A model with hooks, or of any other family, keeps its own code,
which is the plain twin of this.
"""

import inspect
import re
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from workbench._native.tree import NORM_ROWS, Kernels
from workbench.wrappers import live
from workbench.wrappers.kernels import is_plain
from workbench.wrappers.tree import attention

_FAMILY = re.compile(
    "(?:Llama|Mistral|Qwen2|Qwen3|Qwen3Moe)(RMSNorm|MLP|Attention|RotaryEmbedding|DecoderLayer)"
)


def fuse(trunk: nn.Module, kernels: Kernels) -> None:
    """Change a view, wherever it would run the stock code of a known family in float32."""
    forwards: dict[str, Any] = {"RMSNorm": _norm, "MLP": _mlp, "Attention": _attention}
    for module in trunk.modules():
        if (part := part_of(module)) in forwards:
            module.__dict__["forward"] = partial(forwards[part], kernels, module)


def serves(trunk: nn.Module) -> bool:
    """Whether a trunk may be fused. It must be asked before the view is changed in any way."""
    # A hook could hand the kernels another dtype, or angles that differ between a head's halves.
    rotary: Any = getattr(trunk, "rotary_emb", None)
    if part_of(rotary) != "RotaryEmbedding":
        return False
    return is_plain(*trunk.parameters()) and not live.is_hooked(*trunk.modules())


def part_of(module: Any) -> str:
    """Which part of a known family this is, such as "MLP", if its code is stock. Otherwise ""."""
    named = _FAMILY.fullmatch(type(module).__name__)
    if not named or "forward" in vars(module) or not _is_stock(module.forward):
        return ""
    part, calls = named[1], []
    if part == "MLP":
        if not type(module.act_fn).__name__.startswith("SiLU"):
            return ""
        calls += [module.act_fn.forward, nn.functional.silu]
    elif part == "Attention":
        source = vars(sys.modules[type(module).__module__])
        rotate = source.get("apply_rotary_pos_emb")  # A module, if `kernels` is installed.
        calls += [getattr(rotate, "forward", rotate), source.get("rotate_half")]
    return part if _is_stock(*calls) else ""


def _is_stock(*functions: Any) -> bool:
    """Whether none was replaced or wrapped. A wrapper copies a function's name, not its globals."""
    ends = (*functions, *map(inspect.unwrap, functions))
    homes = (getattr(each, "__globals__", {}).get("__name__", "") for each in ends)
    return all(home.startswith(("transformers.", "torch.", "kernels.")) for home in homes)


def _norm(kernels: Kernels, norm: Any, hidden_states: Tensor) -> Tensor:
    return _call(_RMSNorm, kernels, hidden_states, norm.weight, norm.variance_epsilon)


def _mlp(kernels: Kernels, mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_call(_SwiGLU, kernels, mlp.gate_proj(x), mlp.up_proj(x)))


def _attention(
    kernels: Kernels,
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any,
    **rest: Any,
) -> tuple[Tensor, None]:
    if any(angles.requires_grad for angles in position_embeddings):  # The kernel gives them none.
        return type(layer).forward(
            layer, hidden_states, position_embeddings, attention_mask, **rest
        )
    x, shape = hidden_states, (hidden_states.shape[1], -1, layer.head_dim)
    query, key, value = (p(x).view(shape) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    if "q_norm" in layer._modules:
        query, key = layer.q_norm(query[None])[0], layer.k_norm(key[None])[0]
    query, key = (_call(_Rotate, kernels, each, *position_embeddings) for each in (query, key))
    out = attention.attend_nodes(query, key, value, attention_mask, layer.scaling)
    return layer.o_proj(out.view(1, shape[0], -1)), None


def _call(function: Any, *arguments: Any) -> Tensor:
    # In decoding, `apply` would take longer than the kernel.
    return (function.apply if torch.is_grad_enabled() else function.compute)(*arguments)


def _room(like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def compute(kernels: Kernels, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        kernels.rms_norm(x.numpy(), weight.numpy(), epsilon, (out := _room(x)).numpy())
        return out

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.kernels, ctx.epsilon = kernels, epsilon
        ctx.save_for_backward(x, weight)
        return _RMSNorm.compute(kernels, x, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        x_grad, parts = _room(x), x.new_empty(-(-x.shape[:-1].numel() // NORM_ROWS), len(weight))
        ctx.kernels.rms_norm_backward(
            x.numpy(), weight.numpy(), ctx.epsilon, grad.numpy(), x_grad.numpy(), parts.numpy()
        )
        return None, x_grad, parts.sum(0), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def compute(kernels: Kernels, gate: Tensor, up: Tensor) -> Tensor:
        kernels.swiglu(gate.numpy(), up.numpy(), (out := _room(up)).numpy())
        return out

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, gate: Tensor, up: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(gate, up)
        return _SwiGLU.compute(kernels, gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        grads = _room(grad), _room(grad)
        ctx.kernels.swiglu_backward(*(x.numpy() for x in (*ctx.saved_tensors, grad, *grads)))
        return None, *grads


class _Rotate(torch.autograd.Function):
    @staticmethod
    def compute(kernels: Kernels, x: Tensor, cos: Tensor, sin: Tensor, way: int = 1) -> Tensor:
        kernels.rotate(x.numpy(), cos.numpy()[0], sin.numpy()[0], way, (out := _room(x)).numpy())
        return out

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.kernels, ctx.angles = kernels, (cos, sin)
        return _Rotate.compute(kernels, x, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        cos, sin = ctx.angles
        return None, _Rotate.compute(ctx.kernels, grad, cos, sin, -1), None, None
