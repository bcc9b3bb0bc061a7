"""CUDA's autocast rules, from ATen/autocast_mode.h, for the operators that our models use."""

from functools import partial

import torch

from tests.devices.simulation.hollow import replaced
from tests.devices.simulation.operators import operator

_KEY = torch._C.DispatchKey.AutocastPrivateUse1
_LOWERED = (
    *("addmm", "baddbmm", "bmm", "conv1d", "conv2d", "einsum", "linear", "matmul", "mm", "mv"),
    "scaled_dot_product_attention",
)
_WIDENED = (
    *("cumsum", "exp", "expm1", "layer_norm", "linalg_vector_norm", "log", "log1p", "logsumexp"),
    *("log_softmax.int", "mse_loss", "nll_loss", "pow.Tensor_Scalar", "reciprocal", "rms_norm"),
    *("rsqrt", "softmax.int", "softplus", "sum", "sum.dim_IntList"),
)


def register(library, fallbacks):
    fallbacks.fallback(torch.library.fallthrough_kernel, _KEY.name)
    for name in (*_LOWERED, *_WIDENED):
        library.impl(name, partial(_run, operator(name), name in _LOWERED), _KEY.name)


def _run(op, lowered, *args, **kwargs):
    dtype = torch.get_autocast_dtype("sim") if lowered else torch.float32

    def cast(tensor):
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible and not tensor.is_cpu else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        args, kwargs = replaced(cast, (args, kwargs))
        return op(*args, **kwargs)
