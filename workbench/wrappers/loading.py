"""Loading and saving checkpoints, and choosing a device and a precision for them."""

import logging
import os
import re
import textwrap
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedConfig

from workbench._base.devices import has_bfloat16, pick_device
from workbench._base.progress import bars_as_text
from workbench.distributed.sync import causal_lm
from workbench.wrappers import adapters
from workbench.wrappers.base import refuse_encoder

logger = logging.getLogger("workbench")


def pick_autocast(device: torch.device) -> torch.dtype | None:
    """bfloat16 on a GPU that has it. On most CPUs it is several times slower than float32."""
    return torch.bfloat16 if has_bfloat16(device) else None


def as_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return pick_device()
    try:
        return torch.zeros(1, device=device).nonzero().device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"The device {str(device)!r} cannot be used ({brief(error)}). "
            "Leave the device out to get the best one that this machine has."
        ) from None


def as_dtype(dtype: str | torch.dtype) -> torch.dtype:
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if found not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ValueError(f"The dtype {dtype!r} is not one of float32, bfloat16 and float16.")
    return found


@bars_as_text()
def load(
    name: str | os.PathLike[str],
    dtype: torch.dtype,
    frozen: torch.dtype | None = None,
    /,
    **options: Any,
) -> tuple[Any, Any]:
    """The model and the tokenizer for a hub id or a folder. ``frozen`` is for an adapter's base."""
    name = os.path.expanduser(name)
    if not Path(name).is_dir() and _is_path(name):
        raise FileNotFoundError(f"There is no model folder {name}. Give a folder or a hub id.")
    if Path(name, "state.json").is_file() and not Path(name, "config.json").is_file():
        raise ValueError(
            f"{name} is a checkpoint, for resuming, and not a model. A run's latest model is in "
            "RUN/model, and wb.Run.load(RUN).model_folder(step) finds that of a kept checkpoint."
        )
    shared = ("revision", "token", "cache_dir", "trust_remote_code", "local_files_only")
    hub = {key: options[key] for key in shared if key in options}
    base = name
    try:
        if adapter := adapters.stored_config(name, hub):
            base = adapter["base_model_name_or_path"] or "."
            options["revision"] = adapter.get("revision")
            dtype = frozen if frozen and adapters.leaves_base_alone(adapter) else dtype
            if _is_path(base) and not Path(base, "config.json").is_file():
                raise FileNotFoundError("There is no such model folder.")
        else:
            refuse_encoder(config := PreTrainedConfig.get_config_dict(name, **hub)[0])
            # With tied embeddings it would load, as no weight is missing.
            if "SequenceClassification" in str(config.get("architectures")):
                raise ValueError("It is a classifier, for wb.RewardModel.from_pretrained.")
        model, report = AutoModelForCausalLM.from_pretrained(
            base, dtype=dtype, output_loading_info=True, **options
        )
        base = name
        tokenizer = AutoTokenizer.from_pretrained(name, **hub)
        if adapter:
            model = adapters.load(model, name, hub)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if base != name:
            raise ValueError(
                f"{name} holds adapters, and their base model {base!r} cannot be loaded: "
                f"{brief(error)}\nIf it has moved, set base_model_name_or_path in "
                f"{Path(name, 'adapter_config.json')} to its new folder."
            ) from error
        raise ValueError(
            f"The model {name!r} cannot be loaded: {brief(error)}\nGive the hub id of a "
            "causal language model, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder "
            "that holds a saved model and its tokenizer."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"The checkpoint {name!r} has no weights for {missing[0]} ({len(missing)} missing in "
            "all), so they would be random. Use a complete causal language model."
        )
    for key, weight in model.named_parameters():
        if "lora_" in key:  # transformers freezes adapters that lie beside their base.
            weight.requires_grad_()
    return model, tokenizer


def with_lora(model: Any, lora: Any, seed: int | None) -> Any:
    """The model with new adapters, from a rank or a ``peft.LoraConfig``."""
    if getattr(model, "peft_config", None):
        logger.warning(
            "This model has adapters already. They are merged into it, under the new ones, so it "
            "will be saved whole. To train the old ones further instead, leave lora out."
        )
        model = adapters.as_base(model)
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        return adapters.import_peft().get_peft_model(model, adapters.as_config(lora))


@bars_as_text()
def save(model: Any, tokenizer: Any, folder: str | os.PathLike[str]) -> None:
    inner = causal_lm(model)
    settings = inner.generation_config
    try:
        settings.validate(strict=True)
    except ValueError:
        # transformers loads generation settings that it refuses to save. The weights matter more.
        ids = ("bos_token_id", "eos_token_id", "pad_token_id")
        inner.generation_config = GenerationConfig(**{key: getattr(settings, key) for key in ids})
    try:
        adapters.save(model, folder)
    finally:
        inner.generation_config = settings
    tokenizer.save_pretrained(folder)


def brief(error: BaseException) -> str:
    """The start of a library's message, without its terminal escape codes."""
    return textwrap.shorten(re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", str(error)), 240)


def _is_path(name: str) -> bool:
    """Whether a name could not be a hub id."""
    return os.path.isabs(name) or name.startswith(".") or name.count("/") > 1
