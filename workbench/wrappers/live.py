"""The user's model as it is now: what has been done to it, and what it gives when called."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformers import PreTrainedConfig

from workbench._base.devices import fetch, uses_tf32
from workbench.wrappers.kernels import matmul

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OBSERVERS = ("torch.utils.", "transformers.utils.")  # Their hooks only count or record.
_COMPARED = 64  # The most places at which `gap` holds whole distributions.
_PLAIN = (str, int, float, type(None))
_NOT_SETUP = frozenset({"training", "_parameters", "_buffers", "_modules"})


def setup(model: nn.Module) -> int:
    """A hash of all but the tensors: each module's class, hooks, settings and config."""
    configs: dict[int, PreTrainedConfig] = {}
    parts: list[Any] = _global_hooks()
    modules = list(model.modules())
    if any("forward" in vars(module) for module in modules):
        # Such a forward may call the original modules, whose dropout a view does not switch off.
        parts += [module.training for module in modules]
    for module in modules:
        parts += [type(module), type(module).forward]
        for name, value in vars(module).items():
            if isinstance(value, (dict, list, tuple, set)):  # A dict of hooks has numbers as keys.
                if value and name not in _NOT_SETUP and "state_dict" not in name:
                    items = [*value, *value.values()] if isinstance(value, dict) else value
                    parts += [name, *(item for item in items if isinstance(item, _PLAIN))]
            elif isinstance(value, _PLAIN):
                parts.append(name if name in _NOT_SETUP else value)
            elif isinstance(value, PreTrainedConfig):
                configs[id(value)] = value
            elif callable(value):
                parts.append(id(value))
    return hash((*parts, *(repr(vars(config)) for config in configs.values())))


def is_hooked(*modules: nn.Module) -> bool:
    """Whether the user's own code runs with these modules. Its state cannot be seen from here."""
    hooks = [hook for module in modules for name in _HOOKS for hook in vars(module)[name].values()]
    patched = any("forward" in vars(module) for module in modules)
    return patched or bool(_global_hooks()) or any(map(_may_interfere, hooks))


def has_backward_hooks(model: nn.Module) -> bool:
    tables = [vars(module)[name] for module in model.modules() for name in _HOOKS[2:]]
    return any(_may_interfere(hook) for table in tables for hook in table.values())


def is_rounded(model: nn.Module) -> bool:
    """Whether a pass through the model would now compute in 16 bits, or in TF32."""
    weights = list(model.parameters())
    if _autocast(weights[0].device.type) or uses_tf32(weights[0].device):
        return True
    return any(weight.element_size() < 4 for weight in weights)


def stamp(model: nn.Module, its_setup: int) -> object:
    """What must stay the same for activations to be used again; None if that cannot be known."""
    if is_hooked(*(module for module in model.modules() if "_orig_mod" not in module._modules)):
        return None
    return its_setup, _fingerprint(model), _autocast(next(model.parameters()).device.type)


@contextmanager
def precision(device: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Autocast to ``dtype``, if there is one, with new 16-bit copies of the weights.

    Autocast keeps its copies until its outermost block ends. If that block is the user's, they may
    be from before an update, or have no gradient.
    """
    torch.clear_autocast_cache()
    try:
        with nullcontext() if dtype is None else torch.autocast(device, dtype):
            yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """A block in which a model has no dropout."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def plain_logits(model: Any, tokens: Tensor) -> Tensor:
    """One row through the user's own model object, with no view, cache, mask or shortcut."""
    ids = tokens[None].to(model.get_input_embeddings().weight.device)
    with evaluating(model), torch.compiler.set_stance("force_eager"):  # Compiles no new shape.
        return model(input_ids=ids, use_cache=False, return_dict=True).logits[0]


@torch.no_grad()
def gap(model: Any, fast: Callable[[Tensor], Tensor], tokens: Tensor) -> float:
    """The largest difference in any log-prob between a fast path's logits and the plain ones."""
    both = fast(tokens)[-_COMPARED:], plain_logits(model, tokens)[-_COMPARED:]
    found, wanted = (logits.float().log_softmax(-1).clamp(min=-60) for logits in both)
    gaps = (found - wanted).abs()
    if is_rounded(model):
        # The worst of all tokens would be mostly rounding, so each counts by its probability.
        gaps = (gaps * found.exp()).sum(-1)
    return float(gaps.max())


@torch.no_grad()
def _fingerprint(model: nn.Module) -> bytes:
    """Changes when the weights do. Version counters would miss ``.data`` and fused optimisers."""
    weights = [w for w in (*model.parameters(), *model.buffers()) if w.numel()]
    columns = cache(lambda width, device: torch.arange(1, width + 1, device=device).sin()[:, None])
    with torch.autocast(weights[0].device.type, enabled=False):
        # In parts, as a float32 copy of a large 16-bit weight might not fit.
        parts = (p for w in weights for p in w.reshape(-1, w.shape[-1:].numel()).split(2**14))
        sums = [matmul(p.float(), columns(p.shape[1], p.device)) for p in parts]
    return fetch(torch.cat([each.to(weights[0].device) for each in sums])).numpy().tobytes()


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _global_hooks() -> list[Any]:
    tables = [getattr(torch_modules, f"_global{name}") for name in _HOOKS]
    return [key for table in tables for key, hook in table.items() if _may_interfere(hook)]


def _may_interfere(hook: Any) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith(_OBSERVERS)
