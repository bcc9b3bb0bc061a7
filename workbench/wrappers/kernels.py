"""The native kernels of a CPU, the conditions under which they serve, and their matmuls."""

import sys
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench._native import tree as native

# The most rows of a pass that counts as a decoding step.
MAX_ROWS = 128
HAS_VECTORS = native.forms()[0] != "scalar"
# On AMD's CPUs, torch's library (MKL) is slower than the native matmul at every size.
WINS_WHEN_LARGE = native.is_amd()

_for_threads = cache(native.Kernels)


def current() -> native.Kernels:
    """The fastest form of the kernels, on as many threads as torch has now."""
    return _for_threads(torch.get_num_threads())


def wins(rows: int) -> bool:
    """Whether a linear layer on this many rows is faster with the native matmul."""
    # Apple's library has a matrix unit, with which it catches up sooner.
    return WINS_WHEN_LARGE or rows <= (16 if sys.platform == "darwin" else MAX_ROWS)


def is_plain(*tensors: Tensor) -> bool:
    """Whether the kernels can read these."""
    return HAS_VECTORS and all(
        type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32 for x in tensors
    )


def can_decode(model: nn.Module) -> bool:
    """Whether plain float32 linear layers on a CPU do nearly all of this model's work."""
    linear = other = 0
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if not is_plain(weight):
                return False
            if is_stock_linear(module):
                linear += weight.numel()
            elif not isinstance(module, nn.Embedding):
                other += weight.numel()
    return linear > 9 * other


def matmul(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """``a @ b`` without a gradient, by whichever is faster. It is added to ``onto``, if given."""
    if not (WINS_WHEN_LARGE and is_plain(a, b) and len(b)):
        return a @ b if onto is None else onto.addmm_(a, b)
    out = a.new_empty(len(a), b.shape[1]) if onto is None else onto
    # `numpy()` would fix a storage's size for good, and FSDP frees a weight by resizing it.
    arrays: list[Any] = [np.from_dlpack(x.detach()) for x in (a, b)]
    current().matmul(arrays[0], arrays[1], out.numpy(), onto is not None)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's ``linear`` without a gradient, by whichever is faster."""
    if is_plain(x, weight):
        return _linear(current(), weight, weight.numpy().T, bias, x)
    return nn.functional.linear(x, weight, bias)


def use_native_linear(model_view: nn.Module, kernels: native.Kernels) -> None:
    """Send the linear layers of a view through the native kernel, which has no gradient."""
    for module in model_view.modules():
        if is_stock_linear(module):
            assert isinstance(module, nn.Linear)
            weight, array = module.weight, module.weight.detach().numpy().T
            module.__dict__["forward"] = partial(_linear, kernels, weight, array, module.bias)


class NativeMatmuls(TorchFunctionMode):
    """A block without gradients, in which torch's own ``linear`` goes through the native kernel.

    No module is touched. With a few rows, torch would spend half its time repacking the weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kernels = current()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._nn.linear and len(args) == 3 and type(args[1]) is nn.Parameter:
            x, weight, bias = args
            if is_plain(x, weight) and weight.ndim == 2 and not torch.is_autocast_enabled("cpu"):
                return _linear(self._kernels, weight, weight.detach().numpy().T, bias, x.detach())
        return func(*args, **kwargs or {})


def is_stock_linear(module: nn.Module) -> bool:
    # Pruning and weight norm make the weight anew in a hook, before each call.
    stock = type(module) is nn.Linear and "forward" not in module.__dict__
    return stock and module._parameters.get("weight") is not None


def _linear(
    kernels: native.Kernels, weight: Tensor, transposed: np.ndarray, bias: Tensor | None, x: Tensor
) -> Tensor:
    inputs, outputs = transposed.shape
    rows = x.numpy().reshape(-1, inputs)
    if not wins(len(rows)):
        return nn.functional.linear(x, weight, bias)
    out = x.new_empty(*x.shape[:-1], outputs)
    kernels.matmul(rows, transposed, out.numpy().reshape(-1, outputs), False)
    return out if bias is None else out.add_(bias)
