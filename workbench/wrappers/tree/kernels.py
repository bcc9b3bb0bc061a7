"""The native kernels for decoding on a CPU, and the conditions under which they serve."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from workbench._native import tree as native

# With more rows than this, torch's matmul catches up.
MAX_ROWS = 128


def can_decode(model: nn.Module) -> bool:
    """Whether plain float32 linear layers on an AVX2 CPU do nearly all of this model's work."""
    linear = other = 0
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if (
                weight.dtype != torch.float32
                or not weight.is_cpu
                or type(weight) is not nn.Parameter
            ):
                return False
            if _is_plain(module):
                linear += weight.numel()
            elif not isinstance(module, nn.Embedding):
                other += weight.numel()
    return native.has_avx2() and linear > 9 * other


def use_native_linear(model_view: nn.Module, threads: int) -> None:
    """Send the linear layers of a view through the native kernel, which has no gradient."""
    for module in model_view.modules():
        if _is_plain(module):
            assert isinstance(module, nn.Linear)
            weight = module.weight.detach().numpy()
            module.__dict__["forward"] = partial(_linear, weight, module.bias, threads)


def _is_plain(module: nn.Module) -> bool:
    own_forward = "forward" in module.__dict__
    return type(module) is nn.Linear and not own_forward and module.weight.is_contiguous()


def _linear(weight: np.ndarray, bias: Tensor | None, threads: int, x: Tensor) -> Tensor:
    out = torch.from_numpy(native.linear(x.numpy(), weight, threads))
    return out if bias is None else out.add_(bias)
