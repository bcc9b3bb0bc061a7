"""The native kernels for decoding on a CPU, and the conditions under which they serve."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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


class NativeMatmuls(TorchFunctionMode):
    """A block without gradients, in which torch's own ``linear`` goes through the native kernel.

    No module is touched. With a few rows, torch would spend half its time repacking the weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self._threads = torch.get_num_threads()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._nn.linear and len(args) == 3 and type(args[1]) is nn.Parameter:
            x, weight, bias = args
            is_plain = type(x) is Tensor and x.is_cpu and x.dtype == weight.dtype == torch.float32
            is_plain = is_plain and weight.ndim == 2 and weight.is_contiguous()
            if is_plain and not torch.is_autocast_enabled("cpu"):
                return _linear(weight.detach().numpy(), bias, self._threads, x.detach())
        return func(*args, **kwargs or {})


def _is_plain(module: nn.Module) -> bool:
    # Pruning and weight norm make the weight anew in a hook, before each call.
    weight = module._parameters.get("weight")
    stock = type(module) is nn.Linear and "forward" not in module.__dict__
    return stock and weight is not None and weight.is_contiguous()


def _linear(weight: np.ndarray, bias: Tensor | None, threads: int, x: Tensor) -> Tensor:
    out = torch.from_numpy(native.linear(x.numpy(), weight, threads))
    return out if bias is None else out.add_(bias)
