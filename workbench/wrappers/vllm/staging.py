"""Weights on their way to a vLLM engine.

They go through files, a bucket at a time. That is the one way that every engine takes, in any
process and at any degree of parallelism, and a push that breaks off leaves the engine as it was.
"""

import os
import tempfile
from contextlib import suppress
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from workbench.distributed import sync
from workbench.wrappers.loading import brief


def load_skeleton(name: str, tokenizer: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """A model with no weights, for its names, shapes and stop ids; and its tokenizer."""
    hub = {key: options[key] for key in ("revision", "trust_remote_code") if key in options}
    try:
        config = AutoConfig.from_pretrained(name, **hub)
        tokenizer = AutoTokenizer.from_pretrained(name, **hub) if tokenizer is None else tokenizer
        with torch.device("meta"):
            remote = hub.get("trust_remote_code", False)
            skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=remote)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The model {name!r} cannot be loaded: {brief(error)}\nGive the "
            "hub id or the folder of a causal language model. For LoRA, give its base, and sync."
        ) from error
    if type(skeleton.config) is not type(config):
        # This is the text half of a multimodal checkpoint. vLLM builds the whole, and maps names
        # from the checkpoint's. transformers restores their prefix only for a model that it loaded.
        skeleton._weight_conversions = get_model_conversion_mapping(skeleton, add_legacy=False)
    with suppress(OSError):  # It may have none.
        skeleton.generation_config = GenerationConfig.from_pretrained(name, **hub)
    return skeleton, tokenizer


class Staging:
    """One push. ``skeleton`` is the engine's architecture, on the meta device."""

    def __init__(self, skeleton: Any, parent: str | os.PathLike[str] | None) -> None:
        self._skeleton = skeleton
        self._shapes = {name: weight.shape for name, weight in sync.weights(skeleton)}
        self.names: set[str] = set()
        self._folder = tempfile.TemporaryDirectory(prefix="workbench-sync-", dir=parent)

    def add(self, bucket: sync.Bucket, dtype: torch.dtype | None) -> None:
        tensors = {}
        for name, weight in bucket:
            if self._shapes.get(name) != weight.shape:
                theirs = list(self._shapes[name]) if name in self._shapes else "no such weight"
                raise ValueError(
                    f"The policy has {name} of shape {list(weight.shape)}, and the engine's model "
                    f"has {theirs}. Start the engine from the model that is being trained."
                )
            cast = dtype if weight.is_floating_point() else None
            tensors[name] = weight.to("cpu", cast)
        # vLLM reads a checkpoint's layout, which for experts is not the one in memory.
        tensors = revert_weight_conversion(self._skeleton, tensors)
        path = os.path.join(self._folder.name, f"{len(self.names):06}.safetensors")
        try:
            save_file({name: weight.contiguous() for name, weight in tensors.items()}, path)
        except SafetensorError as error:
            raise OSError(
                f"The weights cannot be written to {path} ({error}). Set sync_folder to a folder "
                "with room for a copy of the model."
            ) from None
        self.names.update(name for name, _ in bucket)

    def whole(self) -> str:
        """The folder, if it has every weight."""
        if missing := sorted(self._shapes.keys() - self.names):
            raise ValueError(
                f"The push is partial: {missing[0]} is missing ({len(missing)} in all). The engine "
                "keeps its weights. Send every bucket, from a model with the same architecture."
            )
        return os.path.abspath(self._folder.name)

    def discard(self) -> None:
        self._folder.cleanup()
