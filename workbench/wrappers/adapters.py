"""Models with peft adapters: loading them, saving them, and sharing their base with a reference."""

import copy
import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.utils import find_adapter_config_file

from workbench._base.arguments import as_count
from workbench.distributed.sync import causal_lm
from workbench.wrappers.live import is_hooked
from workbench.wrappers.view import view

logger = logging.getLogger("workbench")

_stored_bases: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ImportError("LoRA needs peft. Install it with: pip install peft") from None
    return peft


def as_config(lora: Any) -> Any:
    """A peft config from a rank or a config, or None for no adapters."""
    if lora is None or lora is False:
        return None
    if hasattr(lora, "peft_type"):
        return lora
    rank = as_count(lora, "The LoRA rank (or None, to train every weight)")
    return import_peft().LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear")


def check(model: nn.Module) -> None:
    """Refuse the kinds of adapter that cannot be trained or saved correctly."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning:
            raise ValueError("Prompt and prefix tuning add tokens that have no ids. Use LoRA.")
        if getattr(config, "alora_invocation_tokens", None):
            raise ValueError("Activated LoRA is not supported. Leave alora_invocation_tokens out.")
    if causal_lm(causal_lm(model)) is not causal_lm(model):
        raise ValueError(
            "This model went through get_peft_model twice, which overwrites its first adapters. "
            "Call merge_and_unload() before adding the second ones."
        )


def stored_config(name: str, hub: dict[str, Any]) -> dict[str, Any] | None:
    """The config of the adapters in a folder or on the hub, if they are there without a base."""
    if Path(name, "config.json").is_file():
        return None
    file = find_adapter_config_file(name, **{k: hub[k] for k in hub.keys() - {"trust_remote_code"}})
    return None if file is None else json.loads(Path(file).read_text("utf-8"))


def leaves_base_alone(config: dict[str, Any]) -> bool:
    """Whether no weight of the base is trained or rewritten, so that 16 bits are enough for it."""
    trains = config.get("modules_to_save") or config.get("trainable_token_indices")
    starts_at_random = config.get("init_lora_weights") in (True, False, "gaussian")
    return starts_at_random and not trains and config.get("bias") == "none"


def load(base: Any, name: str, hub: dict[str, Any]) -> Any:
    """``base`` with stored adapters, ready to train. transformers gets some kinds of them wrong."""
    options = {"is_trainable": True, "torch_device": "cpu", "strict_adapter_check": "error"}
    import_peft().PeftModel.from_pretrained(base, name, **options, **hub)
    # The layers are changed in place. With no wrapper, weights have the names that checkpoints use.
    base._hf_peft_config_loaded = True
    return base


def note_base(model: Any) -> None:
    """Record the base of a model that has just been loaded, if loading would rebuild it."""
    starts = [
        getattr(c, "init_lora_weights", 0) for c in getattr(model, "peft_config", {}).values()
    ]
    if starts and all(start in (True, False, "gaussian", "pissa", "olora") for start in starts):
        _stored_bases.setdefault(causal_lm(model), _marks(causal_lm(model)))


def save(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write a model. It is merged if its adapters and their stored base would not rebuild it."""
    inner = causal_lm(model)
    layers = [module for module in inner.modules() if "base_layer" in module._modules]
    if layers:
        for config in model.peft_config.values():
            if os.path.isdir(base := config.base_model_name_or_path or ""):
                config.base_model_name_or_path = os.path.join(".", Path(base))  # Not a hub id.
        if any(layer.active_adapters != ["default"] for layer in layers) or _base_differs(inner):
            logger.warning(
                "Saving the whole model, merged, with the adapters in its folder adapters/. Their "
                "base is not the stored one, or the active adapter is not 'default'."
            )
            merged(inner).save_pretrained(folder)
            folder = Path(folder, "adapters")
        # Unlike peft, transformers refuses to save adapters on tied weights.
        model = _untied(model) if model is inner else model
    model.save_pretrained(folder)


def merged(model: nn.Module) -> Any:
    """A float32 copy on the CPU, with the active adapters merged in by peft's own layers."""
    source = _untied(causal_lm(model))  # An adapter may change just one of two tied weights.
    copies = {id(w): nn.Parameter(w.to("cpu", torch.float, copy=True)) for w in source.parameters()}
    whole = copy.deepcopy(source, copies)
    _unload(whole)
    whole.config.tie_word_embeddings = whole.config.get_text_config().tie_word_embeddings = False
    whole._hf_peft_config_loaded = False
    vars(whole).pop("peft_config", None)
    return whole


def as_base(model: Any) -> Any:
    """The model with its adapters merged, to take new ones."""
    whole = merged(model).to(model.device, model.dtype)
    _stored_bases[whole] = {"": torch.zeros(0)}  # No stored model is this base.
    return whole


def frozen(model: nn.Module) -> Any:
    """The model as it is now, fixed. With adapters, the frozen base is shared and not copied."""
    weights = dict(model.named_parameters())
    adapters = {name: w for name, w in weights.items() if "lora_" in name}
    own = {name for name, w in weights.items() if w.requires_grad or not adapters} | set(adapters)
    # New adapters change nothing, so they are switched off, which saves their arithmetic.
    off = own == set(adapters) and not any(adapters[n].any() for n in own if "lora_A" not in n)
    inner, outer = causal_lm(model), model._modules.get("_orig_mod") or model
    off = off and not is_hooked(*inner.modules())  # A hook would go with its adapter's layer.
    twin = view(outer) if is_hooked(outer, inner) else view(inner, adapters=not off)
    shared = {id(w): w for name, w in weights.items() if name not in own}
    return copy.deepcopy(twin, shared).requires_grad_(False)


class SharedBase:
    """Watches the weights that a reference shares with its policy."""

    def __init__(self, reference: Any, policy: nn.Module) -> None:
        live = set(policy.parameters())
        self._marks = [(w, _mark(w)) for w in reference.parameters() if w in live]
        if is_hooked(*reference.modules()):
            ids = torch.zeros(1, 2, dtype=torch.long, device=reference.device)
            with torch.inference_mode(False):
                if reference(input_ids=ids.clone(), return_dict=True).logits.requires_grad:
                    raise ValueError(
                        "A hook or a forward of your own calls the policy's trained weights, so a "
                        "reference would move with them. Put that code in an nn.Module instead."
                    )

    def check(self) -> None:
        # The tolerance lets an adapter be merged and unmerged again.
        if not all(torch.allclose(_mark(w).to(mark), mark, atol=1e-6) for w, mark in self._marks):
            raise ValueError(
                "The base weights that this reference shares with its policy have changed, as "
                "merge_adapter() changes them. Call unmerge_adapter(), or make a new reference."
            )


def _unload(parent: nn.Module) -> None:
    for name, child in parent.named_children():
        if hasattr(type(child), "unload_and_optionally_merge_module"):
            layer: Any = child
            setattr(parent, name, layer.unload_and_optionally_merge_module(True, False, None))
        elif "base_layer" in child._modules:
            layer = child
            layer.merge()
            setattr(parent, name, layer.base_layer)
        _unload(getattr(parent, name))


def _untied(model: nn.Module) -> Any:
    """A view whose head has weights of its own."""
    twin = view(model)
    for module in twin.get_output_embeddings().modules():
        module._parameters = copy.deepcopy(module._parameters)
    return twin


def _base_differs(model: Any) -> bool:
    """Whether a model's base is known to be another than the one that its name leads to."""
    if model not in _stored_bases:
        _stored_bases[model] = {}
        with suppress(OSError, ValueError, RuntimeError):
            if not getattr(model, "is_quantized", False):
                options = {"local_files_only": True, "trust_remote_code": False}
                stored = AutoModelForCausalLM.from_pretrained(model.name_or_path, **options)
                _stored_bases[model] = _marks(stored)
    now = _marks(model)
    return not all(
        name in now and torch.equal(mark.to(now[name]), now[name])
        for name, mark in _stored_bases[model].items()
    )


def _marks(model: nn.Module) -> dict[str, Tensor]:
    """A mark of each base weight, under the name that it has without adapters."""
    wrappers = r"\.(base_layer|original_module|token_adapter)\b"
    weights = model.named_parameters(remove_duplicate=False)
    return {re.sub(wrappers, "", name): _mark(w) for name, w in weights if ".default" not in name}


def _mark(weight: Tensor) -> Tensor:
    """A weight's first row and first column, which are cheap to read and which any merge alters."""
    matrix = torch.atleast_2d(weight.detach()).flatten(0, -2)
    return torch.cat([matrix[0], matrix[:, 0]]).cpu()
