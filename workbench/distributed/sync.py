"""A policy's weights as a stream of whole tensors, for a sampler to take on."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.chat.interfaces import Bucket, Probe, Trainable, WeightReceiver
from workbench.distributed.ranks import whole

BUCKET_BYTES = 32 << 20


def send_weights(
    policy: Trainable, receiver: WeightReceiver, bucket_bytes: int = BUCKET_BYTES
) -> float:
    """Give a receiver the policy's weights and version. Returns their largest gap in log-probs.

    LoRA is merged on the way, and a sharded model is gathered one bucket at a time. A bucket has at
    most ``bucket_bytes``, or else a single tensor.
    """
    bucket: Bucket = []
    size = 0
    for name, weight in weights(policy.model):
        if bucket and size + weight.nbytes > bucket_bytes:
            receiver.load_weights(bucket)
            bucket, size = [], 0
        bucket.append((name, weight))
        size += weight.nbytes
    receiver.load_weights(bucket)
    del bucket, weight  # The probe needs memory too.
    return receiver.finish_sync(probe(policy), policy.version)


@torch.no_grad()
def copy_weights(arriving: Iterable[tuple[str, Tensor]], awaited: dict[str, Tensor]) -> None:
    """Copy each weight into the tensor of its name, and take that tensor out of ``awaited``."""
    for name, weight in arriving:
        if name not in awaited or awaited[name].shape != weight.shape:
            raise other_model(f"has no {name} of shape {list(weight.shape)}")
        awaited.pop(name).copy_(whole(weight))


def copy_state(state: Mapping[str, Tensor], model: nn.Module) -> None:
    """Load the state dict of a model with the same layers and the same adapters, if any."""
    own = model.state_dict()
    if {k: w.shape for k, w in own.items()} != {k: w.shape for k, w in state.items()}:
        raise ValueError("The two models differ in their layers. Load both in the same way.")
    copy_weights(state.items(), own)


def other_model(how: str) -> ValueError:
    return ValueError(f"The sampler's model {how}. Load the sampler from the policy's model.")


def causal_lm(model: Any) -> Any:
    """The transformers model inside a peft or ``torch.compile`` wrapper."""
    model = model._modules.get("_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each weight under the plain model's name for it: gathered, and with LoRA merged in.

    A tied weight comes once, under its first name. The model is never written to. A tensor may
    share the model's memory, so copy what you keep.
    """
    seen: dict[int, tuple[str, bool]] = {}
    for name, weight, adapted in _walk(causal_lm(model), ""):
        first, changed = seen.setdefault(id(weight), (name, adapted is not None))
        if first == name:
            yield name, whole(weight) if adapted is None else _merged(name, weight, adapted)
        elif changed or adapted is not None:
            raise ValueError(
                f"{first} and {name} are tied, so an adapter on them cannot be merged. Leave "
                "both out of the LoRA's target_modules."
            )


@torch.no_grad()
def probe(policy: Trainable) -> Probe:
    """A fixed row of token ids, and the policy's log-probs for it at temperature 1."""
    text = "A sampler that has 100% of the weights scores this line just as the trainer does."
    tokens = torch.tensor(policy.format.tokenizer.encode(text)[:24])
    (scores,) = policy.log_probs([tokens], [torch.arange(len(tokens)) > 0], temperature=1.0)
    dtype = policy.autocast or next(policy.model.parameters()).dtype
    return Probe(tokens, scores.float().cpu(), dtype.itemsize >= 4)


def _walk(module: Any, prefix: str) -> Iterator[tuple[str, Tensor, Any]]:
    """Names and weights without peft's wrappers, each with the LoRA layer that adapts it."""
    if "base_layer" in module._modules:
        if not hasattr(module, "lora_A") or hasattr(module, "parameter_name"):
            raise ValueError(f"The adapter on {prefix[:-1]} cannot be merged. Use plain LoRA.")
        for name, weight in module.base_layer.named_parameters():
            yield prefix + name, weight, module if name == "weight" else None
    elif "modules_to_save" in module._modules:
        copies = [module.modules_to_save[name] for name in module.active_adapters]
        yield from _walk(copies[0] if copies else module.original_module, prefix)
    else:
        for name, weight in (module._parameters | module._buffers).items():
            if weight is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, weight, None
        for name, child in module.named_children():
            yield from _walk(child, f"{prefix}{name}.")


def _merged(name: str, weight: Tensor, layer: Any) -> Tensor:
    merged = whole(weight).to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    for adapter in () if layer.merged or layer.disable_adapters else layer.active_adapters:
        if adapter in layer.lora_variant or layer.lora_bias.get(adapter):
            raise ValueError(
                f"The adapter on {name} is a variant, such as DoRA, or has a bias, so it cannot be "
                "merged. Use plain LoRA."
            )
        if adapter in layer.lora_A:
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
            transposed = layer.fan_in_fan_out
        elif adapter in layer.lora_embedding_A:
            a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
            transposed = True
        else:
            continue
        a, b = whole(a).to(merged), whole(b).to(merged)
        merged.addmm_(*((a.T, b.T) if transposed else (b, a)), alpha=layer.scaling[adapter])
    return merged
